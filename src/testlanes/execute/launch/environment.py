"""A test process's arguments and environment."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from testlanes import variables
from testlanes.devices.pool import Pool
from testlanes.execute.fork import starting
from testlanes.mask import Mask
from testlanes.model.placeholders import fill, placeholders_in
from testlanes.model.plan import Job
from testlanes.model.settings import AUTO_PRELOAD, Settings

# What pytest sees for each placeholder until the process has its own value.
_SAMPLES = {
    "devices": "0",
    "device_count": "1",
    "device_memory": "0",
    "mask": "110",
    "slot": "0",
    "tmp": "{tmp}",
    "artifacts": "{artifacts}",
}

# Matches a word of Python's command line: switches, then perhaps an option that takes a value.
_WORD = re.compile(r"-([bBdEiIOPqRsSuvx]*)(?:([WXcm])(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Interpreter:
    flags: tuple[str, ...] = ()
    cwd_is_on_path: bool = False

    @classmethod
    def of_this_process(cls) -> "Interpreter":
        # `python -m testlanes` puts the current folder on the path, as `python -m pytest` does.
        is_module = getattr(sys.modules["__main__"].__spec__, "name", None) == "testlanes.__main__"
        is_safe = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
        return cls(flags_in(sys.orig_argv[1:]), cwd_is_on_path=is_module and not is_safe)

    def child_command(self, cwd: str) -> list[str]:
        return starting.child_command(self.flags, [cwd] if self.cwd_is_on_path else [])

    def pytest_command(self) -> list[str]:
        """Returns the command for plain pytest. It starts with a program, as gdb needs."""
        found = shutil.which("python")
        is_on_path = found and os.path.dirname(found) == os.path.dirname(sys.executable)
        python = ["python" if is_on_path else sys.executable, *self.flags]
        script = os.path.join(os.path.dirname(sys.executable), "pytest")
        # Unlike `pytest`, -m puts the current folder on the path.
        if not self.cwd_is_on_path and sys.version_info >= (3, 11):
            return [*python, "-P", "-m", "pytest"]
        if not self.cwd_is_on_path and os.path.isfile(script):
            return [*python, script]
        return [*python, "-m", "pytest"]


def flags_in(command_line: Sequence[str]) -> tuple[str, ...]:
    """Returns Python's own flags. `sys.flags` lacks some, and adds those set by variables."""
    flags: list[str] = []
    words = iter(command_line)
    for word in words:
        if word == "--check-hash-based-pycs":
            flags += [word, next(words)]
            continue
        if not (match := _WORD.fullmatch(word)):
            break
        switches, option, value = match.groups()
        # -i would wait at a prompt, and -x concerns the script.
        flags += [f"-{switch}" for switch in switches if switch not in "ix"]
        if option in ("c", "m"):
            break
        if option:
            flags += [f"-{option}", value or next(words)]
    return tuple(flags)


@dataclass(frozen=True)
class TemplateKey:
    """What processes must have in common to be forked from one template."""

    args: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    pass_argv: bool = False
    preload: tuple[str, ...] = ()
    auto_preload: tuple[str, ...] = ()
    # The path on which the preloads are sought.
    sys_path: tuple[str, ...] = ()
    # The template has one worker's variables in `env`, and serves only that worker's slot.
    is_of_one_slot: bool = False

    @classmethod
    def of(cls, paths: Sequence[str], settings: Settings) -> "TemplateKey":
        fixed = {name: it for name, it in settings.env.items() if not placeholders_in(it)}
        fixed |= recording(settings)
        return cls(
            args=(*paths, *(fill(argument, _SAMPLES) for argument in settings.pytest_args)),
            env=tuple(sorted((name, fill(value, {})) for name, value in fixed.items())),
            pass_argv=settings.pass_argv,
        )

    @property
    def without_preloads(self) -> "TemplateKey":
        return replace(self, preload=(), auto_preload=(), sys_path=())

    def of_one_slot(self, env: Mapping[str, str]) -> "TemplateKey":
        merged = dict(self.env) | dict(env)
        return replace(self, env=tuple(sorted(merged.items())), is_of_one_slot=True)

    def preloading(self, job: Job) -> "TemplateKey":
        named = tuple(module for module in job.settings.preload if module != AUTO_PRELOAD)
        # Coverage would miss what runs at import.
        if job.suite.coverage or not (named or job.auto_preload):
            return self
        path = job.suite.sys_path
        return replace(self, preload=named, auto_preload=job.auto_preload, sys_path=path)

    def argv(self, args: Sequence[str]) -> list[str]:
        # Simulators parse the command line when they are imported, and reject pytest's.
        return ["pytest", *args] if self.pass_argv else ["pytest"]


@dataclass(frozen=True)
class Lease:
    """What a process gets for itself. `devices` is None if the file uses no pool."""

    settings: Settings
    slot: int = 0
    devices: tuple[str, ...] | None = None
    # The bytes that the file has declared for each of its devices.
    memory: int = 0
    pool: Pool = field(default_factory=Pool)

    @property
    def is_spread(self) -> bool:
        """Whether a shard mask is being spread over the pool, with no device hidden."""
        return self.devices is not None and self.settings.has_shard_mask

    @property
    def mask(self) -> str:
        if self.is_spread and self.devices:
            return Mask.of_gpus([self.pool.devices[name].ordinal for name in self.devices]).text
        return self.settings.device_mask

    def values(self, tmp: str, artifacts: str) -> dict[str, str]:
        devices = self.devices or ()
        smallest = min((self.pool.devices[name].memory for name in devices), default=0)
        return {
            "devices": ",".join(devices),
            "device_count": str(len(devices)),
            "device_memory": str(self.memory or smallest // self.settings.processes_per_device),
            "mask": self.mask,
            "slot": str(self.slot),
            "tmp": tmp,
            "artifacts": artifacts,
        }

    def env(self, values: Mapping[str, str]) -> dict[str, str]:
        env = dict.fromkeys(variables.MASKS, self.mask) if self.mask else {}
        if self.devices is not None:
            env |= self.pool.env | {variables.DEVICES: values["devices"]}
            if not self.is_spread:
                env |= self._hiding_other_devices(values["devices"], len(self.devices))
        return env | {name: fill(value, values) for name, value in self.settings.env.items()}

    def _hiding_other_devices(self, ids: str, count: int) -> dict[str, str]:
        if self.settings.device_env is not None:
            return dict.fromkeys(self.settings.device_env, ids)
        env = dict.fromkeys(self.pool.variables, ids)
        return env | dict.fromkeys(self.pool.counting_variables, ",".join(map(str, range(count))))

    def args(self, values: Mapping[str, str]) -> list[str]:
        return [fill(argument, values) for argument in self.settings.pytest_args]

    def wrapper(self, values: Mapping[str, str]) -> list[str]:
        # A file that needs no device still needs one rank.
        counted = {**values, "device_count": str(max(len(self.devices or ()), 1))}
        return [fill(word, counted) for word in self.settings.wrapper]


def recording(settings: Settings) -> dict[str, str]:
    """Returns the variable that has a process record its inputs, under `--changed`."""
    return {variables.RECORDING: "1"} if settings.changed and not settings.cluster else {}


def sample_values(tmp: str, artifacts: str) -> dict[str, str]:
    return _SAMPLES | {"tmp": tmp, "artifacts": artifacts}


def bookkeeping(env: Mapping[str, str], values: Mapping[str, str], folder: str) -> dict[str, str]:
    """Returns the variables by which orphans are found, and a nested run knows of this one."""
    given = [f"{name}={value}" for name, value in env.items() if name in variables.OWN]
    own = {variables.PROCESS: folder, variables.SET_BY_OUTER_RUN: " ".join(given)}
    own[variables.ARTIFACTS] = values["artifacts"]
    if variables.DEVICES in env:
        own[variables.LEASE] = f"{env[variables.DEVICES]} {values['device_memory']} {folder}"
    return own
