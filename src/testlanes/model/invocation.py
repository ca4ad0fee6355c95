"""What a command line asked for."""

from dataclasses import dataclass, field
from typing import Literal

MAX_SHARDS = 10_000


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """`flags` holds the options that are also config keys, by key, as they were typed."""

    flags: dict[str, str | bool | tuple[str, ...]] = field(default_factory=dict)
    # The whole command line, after the command's name.
    words: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    pytest_args: tuple[str, ...] = ()
    # Those of them that may be paths, by their indexes: how many `paths` were typed before each.
    doubtful_args: dict[int, int] = field(default_factory=dict)
    # One of them has pytest only print something, as `--fixtures` does.
    runs_no_test: bool = False
    # The flags that the command has.
    own_options: tuple[str, ...] = ()
    lanes: tuple[str, ...] = ()
    config: str | None = None
    shard: tuple[int, int] | None = None
    last_failed: bool = False
    # Not a setting, since `known` is the config's list.
    known: Literal["apply", "ignore", "only"] = "apply"
    verbosity: int = 0
    stream: bool = False
    pdb: bool = False
