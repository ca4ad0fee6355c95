"""Whether a process forked from a template could differ from a new interpreter, and why."""

import re
from collections.abc import Mapping

from testlanes import variables
from testlanes.child.protocol import Inheritance, Request
from testlanes.model.plan import SuiteOptions
from testlanes.model.settings import Settings

_NOT_READ_BY_LIBRARIES_AT_LOAD = re.compile(r"RUN_TESTS_.*|PYTEST_XDIST_.*|XDG_.*|HOME|TMPDIR")


def any_hazard(
    request: Request,
    settings: Settings,
    suite: SuiteOptions,
    template_env: Mapping[str, str],
    preloads: Inheritance,
) -> str:
    """What the preloads alone would force a spawn for."""
    no_plugins = Inheritance()
    # Each slot can have a template with these.
    template_env = {**template_env, **variables_of_slot(request)}
    hazard = shared_state(no_plugins, preloads)
    hazard = hazard or conftest_values_come_late(dict(suite.variables_set), settings, preloads)
    return hazard or own_values_come_late(request, settings, template_env, no_plugins, preloads)


def variables_of_slot(request: Request) -> dict[str, str]:
    """Returns those of a process's own variables that the next process of its slot has too."""
    names = {*request.node.variables(), *request.node.env} if request.node else set()
    return {name: value for name, value in request.env.items() if name in names}


def shared_state(plugins: Inheritance, preloads: Inheritance) -> str:
    """What rules out every fork of this template."""
    if plugins.hazards:
        return f"a plugin {plugins.hazards[0]}"
    return f"a preloaded module {preloads.hazards[0]}" if preloads.hazards else ""


def own_values_come_late(
    request: Request,
    settings: Settings,
    template_env: Mapping[str, str],
    plugins: Inheritance,
    preloads: Inheritance,
) -> str:
    """What rules out this fork: a value of its own that the imports should have seen."""
    if settings.pass_argv and request.args != request.opening_args:
        return "sys.argv differs by process, and must be set before the template's imports"
    for name, value in request.env.items():
        is_early = variables.is_read_at_start(name) or _may_use(preloads, name, settings)
        is_early = is_early or _python_code_may_use(plugins, name)
        if is_early and template_env.get(name) != value:
            return f"{name} differs by process, and must be set before the template's imports"
    return ""


def conftest_values_come_late(
    set_by_conftests: Mapping[str, str | None], settings: Settings, preloads: Inheritance
) -> str:
    """In plain pytest, a conftest sets its variables before a test module's imports."""
    for name, value in set_by_conftests.items():
        if _may_use(preloads, name, settings) and preloads.environment.get(name) != value:
            return (
                f"a conftest or a plugin sets {name}, which a preloaded module may read before "
                "that. Set it in `env` too"
            )
    return ""


def _may_use(imports: Inheritance, name: str, settings: Settings) -> bool:
    # Drivers read the device variables when they first open a device, and that is a hazard.
    is_read_later = name in (*variables.MASKS, *variables.OF_VENDORS, *(settings.device_env or ()))
    is_read_later = is_read_later or bool(_NOT_READ_BY_LIBRARIES_AT_LOAD.fullmatch(name))
    return _python_code_may_use(imports, name) or (imports.has_native_code and not is_read_later)


def _python_code_may_use(imports: Inheritance, name: str) -> bool:
    if imports.walked_variables:
        # Only the runner has a use for these in a copy.
        return name not in (
            variables.PROCESS,
            variables.GIVEN,
            variables.LEASE,
            variables.ARTIFACTS,
        )
    return name in imports.variables_used
