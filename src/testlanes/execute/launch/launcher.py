"""Starts a test process: by forking a template where that is safe, else as a new interpreter."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from testlanes import variables
from testlanes.child.protocol import Request, TestTask
from testlanes.execute.fork.safety import WantedFork
from testlanes.execute.fork.starting import drop_early
from testlanes.execute.fork.template import Template, TemplateLost
from testlanes.execute.launch.environment import TemplateKey
from testlanes.execute.launch.process import DirectProcess, Process
from testlanes.model.control import Control
from testlanes.model.errors import RunnerError, UsageError
from testlanes.model.plan import SuiteOptions
from testlanes.model.settings import Settings
from testlanes.system import system

MAX_TEMPLATES = 8
# Templates that serve one slot are counted apart. Each holds its imports in memory.
_MAX_TEMPLATES_OF_SLOTS = 64
_STARTS_PER_TEMPLATE = 3
_BARE_TEMPLATE_STARTS_WITHIN = 60


class _CannotFork(Exception):
    """The message ends the sentence "spawning instead of forking, because ..."."""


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
        # The key None has the bare template, whose children each exec a new interpreter.
        self._current: dict[TemplateKey | None, Template] = {}
        self._all: list[Template] = []
        self._losses: Counter[TemplateKey | None] = Counter()
        self._refusals: dict[TemplateKey | None, str] = {}
        # The automatic preloads that would force a spawn, and why.
        self._left_out: dict[TemplateKey, dict[str, str]] = {}
        # The keys whose imports read a worker's variables, so that each slot needs a template.
        self._needed_by_slot: set[TemplateKey] = set()
        self._warms_up = False
        self.uses_keepers = "fork" not in system.lacks

    def start_early(self, key: TemplateKey, settings: Settings) -> None:
        """Starts the template now, so that its imports overlap with the runner's own."""
        if self.uses_keepers:
            self._template(key if _wants_fork(settings) else None)

    def warm_up(self, key: TemplateKey) -> None:
        """Warms up this template and all later ones, for a run of many processes."""
        self._warms_up = True
        if template := self._current.get(key):
            template.warm_up()

    def launch(
        self,
        request: Request,
        key: TemplateKey,
        settings: Settings,
        suite: SuiteOptions,
        locks: Sequence[int] = (),
    ) -> Process:
        request.save()
        # The early interpreter is of no use if no template has taken it by now.
        drop_early()
        try:
            if request.wrapper:
                raise _CannotFork("it has a wrapper")
            if not _wants_fork(settings):
                raise _CannotFork(f"start is {settings.start}")
            process = self._fork(WantedFork(request, settings, suite), key, locks)
            how = "forked"
        except _CannotFork as why:
            if request.runs_tests and _wants_fork(settings) and not request.wrapper:
                self._notify(f"spawning instead of forking, because {why}")
            process = self._spawn(request, settings, locks)
            how = f"spawned, because {why}"
        self._control.log.write(f"pid {process.pid} {how}: {_purpose(request)}")
        return process

    def close(self) -> None:
        for template in self._all:
            template.hang_up()
        for template in self._all:
            template.wait()

    def _fork(self, fork: WantedFork, common_key: TemplateKey, locks: Sequence[int]) -> Process:
        while True:
            key = common_key
            if key in self._needed_by_slot and fork.variables_of_slot:
                key = key.of_one_slot(fork.variables_of_slot)
            if not (template := self._template(key)):
                raise _CannotFork(self._refusals[key])
            try:
                if fork.request.runs_tests and not self._prepare(template, key, fork):
                    continue
                self._require_forkable(template, key, fork)
                if not self._lacks_slots_variables(template, fork):
                    return template.launch(fork.request, locks, fork.settings.startup_limit())
                self._divide_by_slot(key, template)
            except TemplateLost as lost:
                self._forget(key, template, lost)

    def _lacks_slots_variables(self, template: Template, fork: WantedFork) -> bool:
        """Returns whether the imports missed the slot's variables. Raises if they missed others."""
        imports = template.plugins(fork.settings.startup_limit()), template.preloads
        if why := fork.check_values(template.env | fork.variables_of_slot, *imports):
            raise _CannotFork(why)
        if (why := fork.check_values(template.env, *imports)) and not fork.request.runs_tests:
            raise _CannotFork(why)
        return bool(why)

    def _divide_by_slot(self, key: TemplateKey, template: Template) -> None:
        with self._lock:
            self._needed_by_slot.add(key)
            if self._current.get(key) is template and not template.has_forked_tests:
                del self._current[key]
                template.retire()

    def _prepare(self, template: Template, key: TemplateKey, fork: WantedFork) -> bool:
        """Has the template preload. Returns False if an automatic preload has spoilt it."""
        limit = fork.settings.startup_limit()
        with template.preparing(limit) as is_first:
            if not is_first:
                return not template.is_retired
            if self._warms_up:
                template.warm_up()
            template.preload(key.preload, key.sys_path, limit)
            chosen: dict[str, float] = {}
            left_out = self._left_out.setdefault(key, {})
            candidates = [module for module in key.auto_preload if module not in left_out]
            if fork.check_preloads(template.env, template.preloads):
                candidates = []
            for module in candidates:
                began = time.monotonic()
                template.preload([module], key.sys_path, limit)
                if why := fork.check_preloads(template.env, template.preloads):
                    # The next template goes without this module.
                    left_out[module] = why
                    with self._lock:
                        del self._current[key]
                        template.retire()
                    return False
                chosen[module] = time.monotonic() - began
            if key.auto_preload and not key.is_of_one_slot:
                self._notify(_automatic_preloads(chosen, left_out))
        return True

    def _spawn(self, request: Request, settings: Settings, locks: Sequence[int]) -> Process:
        # Only our own child can be in the terminal's foreground.
        if request.on_terminal or not self.uses_keepers:
            env = variables.inherited() | request.env
            command = [*request.wrapper, *self._command, "run", request.folder]
            return DirectProcess(request, command, self._cwd, env)
        limit = max(settings.startup_limit(), _BARE_TEMPLATE_STARTS_WITHIN)
        while template := self._template(None):
            try:
                template.plugins(limit)
                return template.launch(request, locks, limit)
            except TemplateLost as lost:
                self._forget(None, template, lost)
        raise RunnerError(
            f"cannot start a test process: {self._refusals[None]}",
            "Check the free memory, and that `python -c 'import testlanes'` works in this folder.",
        )

    def _template(self, key: TemplateKey | None) -> Template | None:
        with self._lock:
            if key in self._current:
                return self._current[key]
            if key in self._refusals:
                return None
            plain = key.without_preloads if key else None
            if plain and plain in self._current and not self._current[plain].runs_tests:
                # A template that has only listed files so far can still take the preloads.
                self._current[key] = self._current.pop(plain)
            elif key and (why := self._why_no_more(key)):
                self._refusals[key] = why
                return None
            else:
                template = Template(key, self._cwd, self._command, self._scratch, self._control)
                self._current[key] = template
                self._all.append(template)
            return self._current[key]

    def _why_no_more(self, key: TemplateKey) -> str:
        of_slots = sum(bool(other and other.is_of_one_slot) for other in self._current)
        if key.is_of_one_slot:
            is_full = of_slots >= _MAX_TEMPLATES_OF_SLOTS
            return f"{of_slots} slots each have a template already" if is_full else ""
        if len(self._current) - of_slots >= MAX_TEMPLATES:
            return f"more than {MAX_TEMPLATES} sets of paths, pytest-args and env are in use"
        return ""

    def _forget(self, key: TemplateKey | None, template: Template, lost: TemplateLost) -> None:
        with self._lock:
            if self._current.get(key) is template:
                del self._current[key]
                self._losses[key] += 1
                # Spawning is a way out for any template but the bare one.
                is_hopeless = key is not None and not template.has_started
                if is_hopeless or self._losses[key] >= _STARTS_PER_TEMPLATE:
                    self._refusals[key] = f"the template {lost}"

    def _require_forkable(self, template: Template, key: TemplateKey, fork: WantedFork) -> None:
        plugins, preloads = template.plugins(fork.settings.startup_limit()), template.preloads
        if preloads.error:
            self._retire(key, template, "a preload failed")
            raise UsageError(
                f"cannot preload {', '.join(key.preload)}: {preloads.error}",
                "Preload only modules that import in this environment, or drop the preload.",
            )
        why = fork.check_imports(plugins, preloads)
        if why and fork.settings.start == "auto":
            self._retire(key, template, why)
            raise _CannotFork(why)
        if why and fork.request.runs_tests:
            self._notify(f"forking as asked, although {why}")

    def _retire(self, key: TemplateKey, template: Template, why: str) -> None:
        # The lock keeps every slot from spawning while the template still holds a device.
        with self._lock:
            if self._current.get(key) is template and not template.has_forked_tests:
                del self._current[key]
                self._refusals[key] = why
                template.retire()


def _automatic_preloads(chosen: dict[str, float], left_out: dict[str, str]) -> str:
    by_package: dict[str, float] = defaultdict(float)
    for module, seconds in chosen.items():
        by_package[module.partition(".")[0]] += seconds
    names = ", ".join(f"{package} ({seconds:.2f}s)" for package, seconds in by_package.items())
    reasons = [f"It leaves out {module}, because {why}." for module, why in left_out.items()]
    return " ".join([f"--preload auto chose {names or 'nothing'}.", *reasons])


def _purpose(request: Request) -> str:
    if not isinstance(task := request.task, TestTask):
        return type(task).__name__
    return f"test {task.targets[0]}" if task.assignment else f"share {len(task.targets)} files"


def _wants_fork(settings: Settings) -> bool:
    if "fork" in system.lacks:
        return False
    return settings.start == "fork" or (settings.start == "auto" and system.prefers_fork)
