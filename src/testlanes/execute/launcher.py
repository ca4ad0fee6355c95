"""Starts a test process: by forking a template where that is safe, else as a new interpreter."""

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from testlanes import system
from testlanes.child.protocol import Request
from testlanes.execute.control import Control
from testlanes.execute.environment import Recipe, inherited_environment
from testlanes.execute.process import DirectProcess, Process
from testlanes.execute.template import Template, TemplateLost
from testlanes.mask import MASK_VARIABLES
from testlanes.model.errors import RunnerError, UsageError
from testlanes.model.settings import Settings

MAX_TEMPLATES = 8
_STARTS_PER_TEMPLATE = 3
_READ_AT_START = re.compile(
    r"(LD_|DYLD_|PYTHON|PYTEST_|MALLOC_|LC_).*|GLIBC_TUNABLES|LANG|TZ|[A-Z]+SAN_OPTIONS"
)
_NOT_READ_BY_LIBRARIES_AT_LOAD = re.compile(r"RUN_TESTS_.*|XDG_.*|HOME|TMPDIR")


class Launcher:
    def __init__(
        self,
        cwd: str,
        command: list[str],
        scratch: str,
        control: Control,
        notify: Callable[[str], None],
    ) -> None:
        self._cwd, self._command, self._scratch, self._control = cwd, command, scratch, control
        self._notify = notify
        self._lock = threading.Lock()
        self._current: dict[Recipe | None, Template] = {}
        self._all: list[Template] = []
        self._losses: Counter[Recipe | None] = Counter()
        self._refusals: dict[Recipe, str] = {}
        self.uses_keepers = system.POSIX

    def start_early(self, recipe: Recipe, settings: Settings) -> None:
        """Start the template now, so that its imports overlap with the runner's own."""
        if self.uses_keepers:
            self._template(recipe if _wants_fork(settings) else None)

    def warm_up(self, recipe: Recipe) -> None:
        if template := self._current.get(recipe):
            template.warm_up()

    def launch(
        self,
        request: Request,
        recipe: Recipe,
        settings: Settings,
        sys_path: Sequence[str] = (),
        locks: Sequence[int] = (),
    ) -> Process:
        request.save()
        if not self.uses_keepers:
            env = inherited_environment() | request.env
            return DirectProcess(request, [*self._command, "run", request.folder], self._cwd, env)
        limit = settings.startup_limit()
        while _wants_fork(settings) and (template := self._template(recipe)):
            try:
                if request.role == "test":
                    template.prepare(recipe.preload, sys_path, limit)
                if not (doubt := self._doubt(template, request, recipe, settings)):
                    return template.launch(request, locks, limit)
                if request.role == "test":
                    self._notify(f"spawning instead of forking, because {doubt}")
                break
            except TemplateLost:
                self._forget(recipe, template)
        if recipe in self._refusals and request.role == "test" and _wants_fork(settings):
            self._notify(f"spawning instead of forking, because {self._refusals[recipe]}")
        while template := self._template(None):
            try:
                template.state(max(limit, 60))
                return template.launch(request, locks, max(limit, 60))
            except TemplateLost:
                self._forget(None, template)
        raise RunnerError(
            "cannot start a test process: the helper process dies each time",
            "Check the free memory, the limit on processes (ulimit -u), and that "
            "`python -c 'import testlanes'` works in this folder.",
        )

    def close(self) -> None:
        for template in self._all:
            template.hang_up()
        for template in self._all:
            template.wait()

    def _template(self, recipe: Recipe | None) -> Template | None:
        with self._lock:
            if recipe in self._current:
                return self._current[recipe]
            if recipe in self._refusals or self._losses[recipe] >= _STARTS_PER_TEMPLATE:
                return None
            plain = recipe and replace(recipe, preload=())
            if plain and plain in self._current and not self._current[plain].runs_tests:
                # It has only listed files so far, so it can still take the preloads.
                self._current[recipe] = self._current.pop(plain)
            elif recipe and len(self._current) >= MAX_TEMPLATES:
                self._refusals[recipe] = (
                    f"more than {MAX_TEMPLATES} sets of paths, pytest-args and env are in use"
                )
                return None
            else:
                self._current[recipe] = Template(
                    recipe, self._cwd, self._command, self._scratch, self._control
                )
                self._all.append(self._current[recipe])
            return self._current[recipe]

    def _forget(self, recipe: Recipe | None, template: Template) -> None:
        with self._lock:
            if self._current.get(recipe) is template:
                del self._current[recipe]
                self._losses[recipe] += 1
                gave_up = not template.has_started or self._losses[recipe] >= _STARTS_PER_TEMPLATE
                if recipe and gave_up:
                    self._refusals[recipe] = "the fork template died, or did not start in time"

    def _doubt(
        self, template: Template, request: Request, recipe: Recipe, settings: Settings
    ) -> str:
        state = template.state(settings.startup_limit())
        if state["error"]:
            raise UsageError(
                f"cannot preload {', '.join(recipe.preload)}: {state['error']}",
                "Preload only modules that import in this environment, or drop the preload.",
            )
        if state["doubts"]:
            doubt = f"a plugin or a preloaded module {state['doubts'][0]}"
            if settings.start == "auto":
                # It may hold a device that the tests need.
                with self._lock, contextlib.suppress(KeyError):
                    self._refusals[recipe] = doubt
                    self._current.pop(recipe).kill()
                return doubt
            if request.role == "test":
                self._notify(f"forking as asked, although {doubt}")
        for name, value in request.env.items():
            is_ours = name in (*MASK_VARIABLES, *settings.device_env)
            native_code_may_read = state["native"] and not (
                is_ours or _NOT_READ_BY_LIBRARIES_AT_LOAD.fullmatch(name)
            )
            is_early = _READ_AT_START.fullmatch(name) or name in state["variables_read"]
            if (is_early or native_code_may_read) and template.env.get(name) != value:
                return f"{name} differs by process, and must be set before the template's imports"
        return ""


def _wants_fork(settings: Settings) -> bool:
    return settings.start == "fork" or (settings.start == "auto" and system.LINUX)
