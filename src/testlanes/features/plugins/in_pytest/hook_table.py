"""The one table of which hooks run in which process, as in docs/reference/plugins.md."""

import functools
from collections.abc import Generator
from enum import Enum, auto

import pytest

from testlanes.child import internals
from testlanes.child.protocol import Role
from testlanes.features.plugins.in_pytest import inventory
from testlanes.features.plugins.in_pytest.inventory import CONTROLLER_HOOKS, Plugin, RoleOf

__tracebackhide__ = True

START, REPORT = "pytest_sessionstart", "pytest_runtest_logreport"
FINISH, SUMMARY = "pytest_sessionfinish", "pytest_terminal_summary"
UNCONFIGURE = "pytest_unconfigure"


class Place(Enum):
    """The processes that leave hooks out. Any other test process runs them all."""

    # A process that runs no test and is no lead, such as the listing.
    LISTING = auto()
    # A test process under `-s`, whose lead prints the summaries.
    STREAMED = auto()
    LEAD = auto()


def is_left_out(place: Place, plugin: Plugin, role: Role, hook: str) -> bool:
    """Returns whether this hook of the plugin does not run there."""
    is_in_the_lead = role.calls_for_a_lead or (role.kind == "worker" and not plugin.is_own)
    match place:
        case Place.LISTING if plugin.is_own:
            # After its start, a conftest's finish may have to give a lock or a device back.
            return hook == SUMMARY or (hook == FINISH and START not in plugin.hooks)
        case Place.LISTING:
            return hook in (FINISH, SUMMARY) or (hook == UNCONFIGURE and role.calls_for_a_lead)
        case Place.STREAMED:
            return hook == SUMMARY and is_in_the_lead
        case Place.LEAD if is_in_the_lead:
            return False
        case Place.LEAD if plugin.is_own:
            return hook in (START, REPORT, FINISH, SUMMARY, *CONTROLLER_HOOKS)
        case Place.LEAD:
            return hook not in ("pytest_configure", START, UNCONFIGURE)


def waits_for_the_results(plugin: Plugin, role: Role) -> bool:
    """Returns whether the plugin's `pytest_sessionstart` in the lead waits for the last test.

    A conftest that is not written for xdist may bind a port there, or open a device.
    """
    return plugin.is_own and not role.sets_up


class HookTable:
    """Mutes the hooks that the table leaves out. A role may change until a hook is called."""

    def __init__(self, place: Place, role_of: RoleOf, config: pytest.Config) -> None:
        self._place, self._role_of, self._config = place, role_of, config
        self._wrapped: set[internals.Hook] = set()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, object, object]:
        self.apply_to_new_hooks()
        return (yield)

    def apply_to_new_hooks(self) -> None:
        for plugin in inventory.plugins_of(self._config):
            for name, hooks in plugin.hooks.items():
                new = [hook for hook in hooks if hook not in self._wrapped]
                self._wrapped.update(new)
                internals.mute(new, only_if=functools.partial(self._is_left_out, plugin, name))

    def _is_left_out(self, plugin: Plugin, hook: str) -> bool:
        return is_left_out(self._place, plugin, self._role_of(plugin), hook)
