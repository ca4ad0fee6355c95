"""What a command line asked for."""

from dataclasses import dataclass, field
from typing import Literal

MAX_SHARDS = 10_000


@dataclass(frozen=True, kw_only=True)
class Invocation:
    # The options that are also config keys, by key, as they were typed.
    flags: dict[str, str | bool | tuple[str, ...]] = field(default_factory=dict)
    words: tuple[str, ...] = ()  # the whole command line, after the command's name
    paths: tuple[str, ...] = ()
    pytest_args: tuple[str, ...] = ()
    # By index, for each of `pytest_args` that may be a path: how many `paths` came before it.
    possible_paths: dict[int, int] = field(default_factory=dict)
    # An argument has pytest only print something, as `--fixtures` does.
    runs_no_test: bool = False
    # The flags that this command of run-tests accepts.
    own_options: tuple[str, ...] = ()
    lanes: tuple[str, ...] = ()
    config: str | None = None
    shard: tuple[int, int] | None = None
    last_failed: bool = False
    # `--known` is no setting, since the config key `known` is the list of known failures.
    known: Literal["apply", "ignore", "only"] = "apply"
    verbosity: int = 0
    stream: bool = False
    pdb: bool = False
