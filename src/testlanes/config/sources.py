"""Flags, variables and the config file, and which of them wins."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from testlanes import variables
from testlanes.config import values
from testlanes.config.file import load_config
from testlanes.config.keys import KEYS, TIMEOUT_KEYS
from testlanes.config.tables import Config, Layer
from testlanes.model.errors import UsageError
from testlanes.model.invocation import Invocation
from testlanes.model.placeholders import escape_other_braces
from testlanes.model.settings import Settings

# `--pdb` forces these settings over the flags and the config. The watchdog drops its deadlines too.
_FOR_A_DEBUGGER: Layer = {
    "pdb": True,
    "jobs": 1,
    "start": "spawn",
    "split": False,
    "retries": 0,
    "run-timeout": 0,
    "cluster": "",
}


class Sources:
    def __init__(self, invocation: Invocation, environ: Mapping[str, str], cwd: str) -> None:
        self.invocation = invocation
        self.cwd = cwd
        self.config: Config = load_config(invocation.config, Path(cwd))
        inherited = environ.get(variables.SET_BY_OUTER_RUN, "").split()
        self._environ = {
            name: value.strip()
            for name in variables.OWN
            if (value := environ.get(name, "")).strip() and f"{name}={value}" not in inherited
        }
        # The settings from flags and variables: as typed, with their origins, and parsed.
        self.typed: dict[str, Any] = {}
        self._origins: dict[str, str] = {}
        self.given: Layer = self._read_given()
        self._cache: dict[tuple[str | None, tuple[int, ...]], Settings] = {}

    @property
    def root(self) -> str | None:
        return str(self.config.path.parent) if self.config.path else None

    def selected_lanes(self) -> tuple[list[str], str]:
        """Returns the lanes to run, and the flag, variable or key that chose them."""
        choices = {
            "--lane": values.names(",".join(self.invocation.lanes)),
            variables.LANE: values.names(self._environ.get(variables.LANE, "")),
            "default-lanes": self.config.default_lanes,
        }
        origin = next((origin for origin, names in choices.items() if names), "--lane")
        return self.config.lanes_named(choices[origin], origin), origin

    def origin(self, key: str) -> str:
        return self._origins.get(key) or os.path.basename(self.config.path or "")

    def lane_layer(self, lane: str | None) -> Layer:
        return self.config.lanes[lane] if lane else {}

    def settings(
        self, lane: str | None = None, path: str | None = None, markers: Collection[str] = ()
    ) -> Settings:
        """Returns the settings of a lane, or of a file in it whose tests have these markers."""
        overrides = self.config.overrides
        matches = self.config.overrides_for(path, markers) if path else ()
        if (lane, matches) not in self._cache:
            specific = [overrides[at].layer for at in matches]
            timeouts = [{k: v for k, v in it.items() if k in TIMEOUT_KEYS} for it in specific]
            layers = [self.config.top, self.lane_layer(lane), *specific, self.given, *timeouts]
            self._cache[lane, matches] = _merged(layers)
        return self._cache[lane, matches]

    def run_settings(self, lanes: Sequence[str]) -> Settings:
        """Returns the settings of the whole run. Raises if the lanes disagree on a shared key."""
        if len(lanes) == 1:
            return self.settings(lanes[0])
        agreed: Layer = {}
        for key in (name for name, it in KEYS.items() if it.is_shared and name not in self.given):
            setters = [lane for lane in lanes if key in self.config.lanes[lane]]
            if len({self.config.lanes[lane][key] for lane in setters}) > 1:
                raise UsageError(
                    f"the lanes {', '.join(setters)} set {key} differently, but a run has only one",
                    f"Run them one at a time, or give them the same {key}.",
                )
            if setters:
                agreed[key] = self.config.lanes[setters[0]][key]
        return _merged([self.config.top, agreed, self.given])

    def _read_given(self) -> Layer:
        for key, names in variables.BY_KEY.items():
            if name := next((name for name in names if name in self._environ), None):
                self.typed[key], self._origins[key] = self._environ[name], name
        for key, value in self.invocation.flags.items():
            # Of repeated flags, only names are joined: a regular expression may hold a comma.
            if isinstance(value, tuple) and KEYS[key].parse is values.names:
                value = ",".join(value)
            self.typed[key] = value
            self._origins[key] = "-k" if key == "k" else f"--{key}"
        given = {}
        try:
            for key, value in self.typed.items():
                origin = self._origins[key]
                given[key] = KEYS[key].read(value, self.cwd, from_text=True)
            origin = "the command line"
            arguments = [escape_other_braces(it) for it in self.invocation.pytest_args]
            given["pytest-args"] = values.pytest_args(arguments)
        except ValueError as error:
            raise UsageError(f"{origin}: {error}") from None
        return given | (_FOR_A_DEBUGGER if self.invocation.pdb else {})


def flag_settings(invocation: Invocation) -> Settings:
    """Returns the settings from the flags alone, without the config or any variable."""
    flags = invocation.flags.items()
    return _merged([{key: KEYS[key].read(it, os.getcwd(), from_text=True) for key, it in flags}])


def _merged(layers: Sequence[Layer]) -> Settings:
    """Returns the settings of all layers. A later layer wins, but adds to the four keys below."""
    merged: Layer = {"env": {}, "plugin-roles": {}, "pytest-args": (), "restart-on": ()}
    for layer in layers:
        tables = {key: merged[key] | layer.get(key, {}) for key in ("env", "plugin-roles")}
        lists = {key: merged[key] + layer.get(key, ()) for key in ("pytest-args", "restart-on")}
        merged |= layer | tables | lists
    return Settings(**{key.replace("-", "_"): value for key, value in merged.items()})
