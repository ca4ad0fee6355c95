"""A session's plugins and conftests, by the names under which they have their roles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from testlanes.child import internals
from testlanes.child.protocol import Role
from testlanes.features.plugins.known import KNOWN, KnownPlugin
from testlanes.system import paths

START_HOOKS = ("pytest_cmdline_main", "pytest_configure", "pytest_sessionstart")
END_HOOKS = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
# xdist's hooks for a controller, as far as a lead calls them.
CONTROLLER_HOOKS = (
    "pytest_xdist_setupnodes",
    "pytest_configure_node",
    "pytest_testnodeready",
    "pytest_testnodedown",
)


@dataclass
class Plugin:
    """An installed package, a conftest, or another module that the suite loads as a plugin."""

    name: str
    is_own: bool
    files: set[str] = field(default_factory=set)
    hooks: dict[str, list[internals.Hook]] = field(default_factory=dict)

    @classmethod
    def of_conftest(cls, config: pytest.Config, path: Path) -> "Plugin":
        """Returns the plugin for a conftest that is not loaded yet, and so shows no hooks."""
        return cls(conftest_name(config, path), is_own=True, files={str(path)})

    @property
    def row(self) -> KnownPlugin | None:
        """The plugin's row in the table of known plugins."""
        return None if self.is_own else KNOWN.get(self.name)

    def hooks_named(self, *names: str) -> list[internals.Hook]:
        return [hook for name in names for hook in self.hooks.get(name, ())]


RoleOf = Callable[[Plugin], Role]


def plugins_of(config: pytest.Config) -> list[Plugin]:
    """Returns all plugins that have a hook, apart from pytest's and ours."""
    installed = {*internals.installed_packages(config), *KNOWN}
    found: dict[str, Plugin] = {}
    for hook_name, hook in internals.every_hook_of_others(config):
        module = internals.module_of(hook)
        name, file = str(module.get("__name__")), str(module.get("__file__"))
        is_own = True
        if file.endswith("conftest.py"):
            name = conftest_name(config, file)
        elif internals.package_of(module) in installed:
            name, is_own = internals.package_of(module), False
        plugin = found.setdefault(name, Plugin(name, is_own))
        plugin.files.add(file)
        plugin.hooks.setdefault(hook_name, []).append(hook)
    return list(found.values())


def conftest_name(config: pytest.Config, path: str | Path) -> str:
    """Returns a name that is the same on every machine of a cluster."""
    return paths.relative(path, config.rootpath)


def roles_from(roles: Iterable[Role], unknown: Role) -> RoleOf:
    """Returns a look-up of the listing's roles, with `unknown` for a plugin that it missed."""
    by_name = {role.name: role for role in roles}
    return lambda plugin: by_name.get(plugin.name, unknown)
