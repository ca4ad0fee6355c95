"""Says why a process that is forked from a template could differ from a new interpreter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from testlanes import variables
from testlanes.child.protocol import Inheritance, Request
from testlanes.model.plan import SuiteOptions
from testlanes.model.settings import Settings

_NOT_READ_BY_LIBRARIES_AT_LOAD = re.compile(r"RUN_TESTS_.*|PYTEST_XDIST_.*|XDG_.*|HOME|TMPDIR")
# An import that has copied the whole environment has no use for the runner's own variables.
_OF_THE_RUNNER = (
    variables.PROCESS,
    variables.SET_BY_OUTER_RUN,
    variables.LEASE,
    variables.ARTIFACTS,
)


@dataclass(frozen=True)
class WantedFork:
    """A process that is to be forked if that is safe. Each check returns a reason, or nothing."""

    request: Request
    settings: Settings
    suite: SuiteOptions

    @property
    def variables_of_slot(self) -> dict[str, str]:
        """The process's own variables that the next process of its slot has too."""
        node = self.request.node
        names = {*node.variables(), *node.env} if node else set()
        return {name: value for name, value in self.request.env.items() if name in names}

    def check_preloads(self, template_env: Mapping[str, str], preloads: Inheritance) -> str:
        """Returns why the preloads alone have failed, or would force a spawn."""
        no_plugins = Inheritance()
        if why := preloads.error or self.check_imports(no_plugins, preloads):
            return why
        # A slot's own variables force no spawn, since each slot can have a template with them.
        return self.check_values({**template_env, **self.variables_of_slot}, no_plugins, preloads)

    def check_imports(self, plugins: Inheritance, preloads: Inheritance) -> str:
        """Returns what rules out every fork of a template with these imports."""
        if plugins.hazards:
            return f"a plugin {plugins.hazards[0]}"
        if preloads.hazards:
            return f"a preloaded module {preloads.hazards[0]}"
        # In plain pytest, a conftest sets its variables before a test module's imports.
        for name, value in dict(self.suite.variables_set).items():
            if self._may_use(preloads, name) and preloads.environment.get(name) != value:
                return (
                    f"a conftest or a plugin sets {name}, which a preloaded module may read before "
                    "that. Set it in `env` too"
                )
        return ""

    def check_values(
        self, template_env: Mapping[str, str], plugins: Inheritance, preloads: Inheritance
    ) -> str:
        """Returns what rules out this fork: a value of its own that the imports did not see."""
        if self.settings.pass_argv and self.request.args != self.request.opening_args:
            return "sys.argv differs by process, and must be set before the template's imports"
        for name, value in self.request.env.items():
            is_used = self._may_use(preloads, name) or _python_code_may_use(plugins, name)
            if (is_used or variables.is_read_at_start(name)) and template_env.get(name) != value:
                return f"{name} differs by process, and must be set before the template's imports"
        return ""

    def _may_use(self, imports: Inheritance, name: str) -> bool:
        # Drivers read their variables only as they open a device, which rules out a fork anyway.
        of_devices = (*variables.MASKS, *variables.OF_VENDORS, *(self.settings.device_env or ()))
        read_later = name in of_devices or _NOT_READ_BY_LIBRARIES_AT_LOAD.fullmatch(name)
        return _python_code_may_use(imports, name) or (imports.has_native_code and not read_later)


def _python_code_may_use(imports: Inheritance, name: str) -> bool:
    if imports.walked_variables:
        return name not in _OF_THE_RUNNER
    return name in imports.variables_used
