"""Decides which of a file's collected tests this process runs, and journals them."""

from collections import Counter
from collections.abc import Generator, Sequence

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import REPEAT_SEPARATOR, Request, Step
from testlanes.mask import Mask

__tracebackhide__ = True

# The name of a test in the journal: its node id, made unique.
KEY = pytest.StashKey[str]()


class Selector:
    def __init__(self, request: Request, journal: JournalWriter) -> None:
        self._request = request
        self._journal = journal
        self._deselected: list[str] = []
        self._runs_nothing = False

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += [item.nodeid for item in items]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        request, items = self._request, session.items
        _give_keys(items)
        deselected = len(self._deselected)
        narrowed = self._narrow(items)
        items = self._deselect_by_mask(session.config, narrowed)
        needs = self._device_needs(items)
        unmet = {key: n for key, n in needs.items() if n > (request.pool_size or 0)}
        need = max((n for key, n in needs.items() if key not in unmet), default=None)
        needs_other_lease = request.devices_granted is not None and need not in (
            None,
            request.devices_granted,
        )
        runnable = [item for item in items if item.stash[KEY] not in unmet]
        self._runs_nothing = needs_other_lease or request.survey is not None
        self._journal.write(
            Step.COLLECTED,
            tests=[item.stash[KEY] for item in items],
            to_run=min(len(runnable), 1) if request.first_only else len(runnable),
            deselected=deselected,
            masked=len(narrowed) - len(items),
            unmet=unmet,
            needs=need if needs_other_lease else None,
            survey=self._survey(session.config, items),
            at=self._journal.clock(),
        )
        session.items[:] = runnable[:1] if request.first_only else runnable
        if self._runs_nothing:
            # Not even a conftest's own run loop may start.
            internals.end_session(session)
        return result

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._runs_nothing:
            session.exitstatus = pytest.ExitCode.OK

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

    def _deselect_by_mask(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> list[pytest.Item]:
        if not self._request.mask or not (mask := Mask(self._request.mask)).is_shard:
            return items
        is_kept = {item: mask.allows(_device_parameter(item)) for item in items}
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


def _device_parameter(item: pytest.Item) -> str:
    callspec = getattr(item, "callspec", None)
    return str(callspec.params.get("device", "")) if callspec else ""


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
