"""Decides which of a file's collected tests this process runs, and journals them."""

import os
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import REPEAT_SEPARATOR, Request, Step
from testlanes.mask import Mask

__tracebackhide__ = True

# The name of a test in the journal: its node id, made unique.
KEY = pytest.StashKey[str]()
_NO_TEST = "<none>"


@dataclass(frozen=True, kw_only=True)
class _Selection:
    items: list[pytest.Item]
    to_run: list[pytest.Item]
    deselected: int
    masked: int
    unmet: dict[str, str]
    # The number of devices that it must start again with, if it has the wrong one.
    needs: int | None
    is_part_of_file: bool


class Selector:
    def __init__(self, request: Request, journal: JournalWriter) -> None:
        self._request = request
        self._journal = journal
        self._deselected: list[str] = []
        self._runs_nothing = False
        self._is_part_of_file = False

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += [item.nodeid for item in items]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, object, object]:
        # Before any plugin takes the items for those that will run.
        self._selection = self._select(session.config, session.items)
        session.items[:] = self._selection.to_run
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        selection, to_run = self._selection, session.items
        # A plugin may have changed them even after that.
        dropped = set(selection.to_run).difference(to_run)
        _give_keys([item for item in to_run if KEY not in item.stash])
        items = list(dict.fromkeys(it for it in (*selection.items, *to_run) if it not in dropped))
        self._runs_nothing = selection.needs is not None or self._request.survey is not None
        self._journal.write(
            Step.COLLECTED,
            tests=[item.stash[KEY] for item in items],
            to_run=len(set(to_run)),
            deselected=selection.deselected,
            masked=selection.masked,
            unmet=selection.unmet,
            needs=selection.needs,
            survey=self._survey(session.config, items),
            at=self._journal.clock(),
        )
        if selection.is_part_of_file or self._runs_nothing:
            self._look_like_pytest_given(session.config, [] if self._runs_nothing else to_run)
        if self._runs_nothing:
            # Not even a conftest's own run loop may start.
            internals.end_session(session)
        return result

    def _select(self, config: pytest.Config, collected: list[pytest.Item]) -> _Selection:
        request = self._request
        _give_keys(collected)
        deselected = len(self._deselected)
        narrowed = self._narrow(collected)
        unmet = self._without_their_device(narrowed)
        items = self._deselect_by_mask(config, narrowed, unmet)
        needs = self._device_needs(items)
        for key, count in needs.items():
            if count > (request.pool_size or 0):
                devices = "1 device" if count == 1 else f"{count} devices"
                unmet[key] = f"it needs {devices}, more than the pool has: widen --devices"
        need = max((n for key, n in needs.items() if key not in unmet), default=None)
        runnable = [item for item in items if item.stash[KEY] not in unmet]
        to_run = runnable[:1] if request.first_only else runnable
        return _Selection(
            items=list(items),
            to_run=to_run,
            deselected=deselected,
            masked=len(narrowed) - len(items),
            unmet=unmet,
            needs=None if request.devices_granted in (None, need) else need,
            is_part_of_file=len(to_run) < len(collected),
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._is_part_of_file:
            # Fixtures may read -k, but a plugin that sums up would take it for the selection.
            session.config.option.keyword = ""
        result = yield
        if self._runs_nothing:
            session.exitstatus = pytest.ExitCode.OK
        return result

    def _narrow(self, items: list[pytest.Item]) -> list[pytest.Item]:
        request = self._request
        if request.only is not None:
            only = set(request.only)
            return [item for item in items if item.stash[KEY] in only]
        failed = set(request.last_failed)
        # As in pytest: if none of the failed tests is there any more, the whole file runs.
        if failed.isdisjoint([*self._deselected, *(item.nodeid for item in items)]):
            return items
        return [item for item in items if item.nodeid in failed]

    def _look_like_pytest_given(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        self._is_part_of_file = True
        target = os.path.abspath(self._request.target)
        names = [item.nodeid.partition("::")[2] for item in items]
        # With no argument at all, it would look like the whole suite.
        node_ids = [f"{target}::{name}" for name in names or [_NO_TEST]]
        internals.look_as_if_given(config, node_ids, self._request.path_count)

    def _without_their_device(self, items: list[pytest.Item]) -> dict[str, str]:
        """Tests that the run's mask selects, but that have no case for this process's device."""
        request = self._request
        if request.mask == request.run_mask:
            return {}
        own, whole = Mask(request.mask), Mask(request.run_mask)
        served = {_function(item) for item in items if own.allows(_device_parameter(item))}
        return {
            item.stash[KEY]: (
                f"the device mask {whole.text} selects it, but its file runs once, under the mask "
                f"{own.text}. Parametrize it over testlanes.active_devices(), or drop --devices"
            )
            for item in items
            if whole.allows(_device_parameter(item)) and _function(item) not in served
        }

    def _deselect_by_mask(
        self, config: pytest.Config, items: list[pytest.Item], unmet: dict[str, str]
    ) -> list[pytest.Item]:
        if not self._request.mask or not (mask := Mask(self._request.mask)).is_shard:
            return items
        is_kept = {
            item: mask.allows(_device_parameter(item)) or item.stash[KEY] in unmet for item in items
        }
        config.hook.pytest_deselected(items=[item for item in items if not is_kept[item]])
        return [item for item in items if is_kept[item]]

    def _device_needs(self, items: list[pytest.Item]) -> dict[str, int]:
        if self._request.pool_size is None:
            return {}
        default = self._request.devices_per_process
        return {item.stash[KEY]: _device_count(item, default) for item in items}

    def _survey(self, config: pytest.Config, items: list[pytest.Item]) -> list[list[str]]:
        return [
            [item.stash[KEY] for item in internals.matching(config, items, marker, keyword)]
            for marker, keyword in self._request.survey or ()
        ]


def _give_keys(items: list[pytest.Item]) -> None:
    seen: Counter[str] = Counter()
    # A plugin may list one item twice to repeat it: it is still one test.
    for item in dict.fromkeys(items):
        seen[item.nodeid] += 1
        repeat = seen[item.nodeid]
        item.stash[KEY] = item.nodeid if repeat == 1 else f"{item.nodeid}{REPEAT_SEPARATOR}{repeat}"


def _function(item: pytest.Item) -> str:
    path, _, name = item.nodeid.partition("::")
    return f"{path}::{name.partition('[')[0]}"


def _device_parameter(item: pytest.Item) -> str:
    return str(internals.parameter(item, "device"))


def _device_count(item: pytest.Item, default: int) -> int:
    marker = item.get_closest_marker("device_count")
    if marker is None:
        return default
    match [*marker.args, *marker.kwargs.values()]:
        case [int(count)] if count >= 0:
            return count
    raise pytest.UsageError(
        f"{item.nodeid}: device_count takes one whole number, as in device_count(2)"
    )
