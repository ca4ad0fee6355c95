"""Decides which of a file's collected tests a unit runs, and journals them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from testlanes.child import internals, protocol
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import REPEAT_SEPARATOR, Assignment, Step, TestTask
from testlanes.child.selecting import demands, splitting
from testlanes.child.selecting.focus import file_of
from testlanes.mask import Mask

__tracebackhide__ = True

# The name of a test in the journal: its node id, made unique.
KEY = pytest.StashKey[str]()
# Set on a test that the config skips, and that so needs no device.
IS_SKIPPED = pytest.StashKey[bool]()


@dataclass(frozen=True, kw_only=True)
class Selection:
    items: list[pytest.Item]
    to_run: list[pytest.Item]
    # How many items pytest made for the file, and the node ids before shards divided them.
    collected: int
    whole: list[str] | None
    deselected: int
    masked: int
    # The tests that cannot have the devices that they need, by key, each with the reason.
    unmet: dict[str, str]
    # The devices, and bytes on each, that the tests need, if the process has another lease.
    needs: tuple[int, int] | None
    # The tests' `xdist_group`s, if the process must start again to hold them.
    groups: list[str]
    # Tests that were red before and are still the lane's, but that this run does not select.
    passed_over: list[str]

    @property
    def must_start_again(self) -> bool:
        return self.needs is not None or bool(self.groups)


class Selector:
    def __init__(self, task: TestTask, journal: JournalWriter) -> None:
        self._task = task
        self._journal = journal
        self._collected: dict[Path, list[pytest.Item]] = defaultdict(list)
        self._deselected: dict[Path, list[str]] = defaultdict(list)

    @property
    def only_collects(self) -> bool:
        return self._task.collect_only is not None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected[file_of(item)].append(item)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        for item in items:
            self._deselected[file_of(item)].append(item.nodeid)

    def select(
        self,
        config: pytest.Config,
        assignment: Assignment,
        path: Path,
        collected: list[pytest.Item],
    ) -> Selection:
        give_keys(collected)
        deselected = self._deselected[path][:]
        narrowed = _narrow(collected, assignment, deselected)
        unmet = self._without_their_device(narrowed)
        items = unmasked = self._deselect_by_mask(config, narrowed, unmet)
        whole = None
        if assignment.part and assignment.only is None:
            whole = [item.nodeid for item in dict.fromkeys(items)]
            items = splitting.items_of_part(items, assignment.part)
        need = self._joint_demand(items, assignment.devices_per_process, unmet)
        runnable = [item for item in items if item.stash[KEY] not in unmet]
        if assignment.isolate_by:
            self._report_parameters(self._collected[path], assignment.isolate_by)
            runnable = _agreeing_with_the_first(runnable, assignment.isolate_by)
            # The runner takes the tests that will run for the first ones.
            will_run = set(runnable)
            items = [*runnable, *(item for item in items if item not in will_run)]
        if assignment.first_only:
            runnable = splitting.with_inseparable_tests(runnable[:1], runnable)
        keys = {item.stash[KEY] for item in items}
        granted = assignment.groups_granted
        groups = [] if granted is None else splitting.xdist_groups(items)
        return Selection(
            items=list(items),
            to_run=runnable,
            collected=len(collected),
            whole=whole,
            deselected=len(deselected),
            masked=len(narrowed) - len(unmasked),
            unmet={key: why for key, why in unmet.items() if key in keys},
            needs=None if assignment.granted in (None, need) else need,
            groups=[] if set(groups) <= set(granted or ()) else groups,
            passed_over=self._passed_over(config, assignment, path, items),
        )

    def announce(self, config: pytest.Config, selection: Selection, may_split: bool) -> list[int]:
        """Journals the selection. Returns the positions at which `--split` may divide it."""
        items = selection.items
        # The runner counts positions among the selected tests, and a process among those it runs.
        is_plain = selection.to_run == items[: len(selection.to_run)] and not selection.unmet
        cut_points = splitting.cut_points(items) if may_split and is_plain else []
        self._journal.write(
            Step.COLLECTED,
            tests=[item.stash[KEY] for item in dict.fromkeys(items)],
            to_run=len(set(selection.to_run)),
            collected=selection.collected,
            whole=selection.whole,
            deselected=selection.deselected,
            masked=selection.masked,
            unmet=selection.unmet,
            needs=selection.needs,
            groups=selection.groups,
            cut_points=cut_points,
            inseparable=[[item.stash[KEY] for item in it] for it in splitting.inseparable(items)],
            passed_over=selection.passed_over,
            taken=self._keys_taken(config, items),
            at=self._journal.clock(),
        )
        return cut_points

    def _report_parameters(self, items: list[pytest.Item], names: Sequence[str]) -> None:
        found = [name for name in names if any(name in internals.parameters(it) for it in items)]
        self._journal.write(Step.OBSERVED, topic=protocol.PARAMETERS_FOUND, fact=found)

    def _passed_over(
        self, config: pytest.Config, assignment: Assignment, path: Path, items: list[pytest.Item]
    ) -> list[str]:
        unselected = set(assignment.red_before).difference(item.nodeid for item in items)
        if not unselected or assignment.only is not None:
            return []
        red = [item for item in self._collected[path] if item.nodeid in unselected]
        in_the_lane = internals.matching_items(config, red, *assignment.lane_selection)
        return [item.nodeid for item in in_the_lane]

    def _without_their_device(self, items: list[pytest.Item]) -> dict[str, str]:
        """Returns, with a reason, the run's tests that have no case for this process's device."""
        task = self._task
        if task.mask == task.run_mask:
            return {}
        own, whole = Mask(task.mask), Mask(task.run_mask)
        served = {_function_id(item) for item in items if own.allows(_device_parameter(item))}
        return {
            item.stash[KEY]: (
                f"the device mask {whole.text} selects it, but its file runs once, under the mask "
                f"{own.text}. Parametrize it over testlanes.active_devices(), or drop --devices"
            )
            for item in items
            if whole.allows(_device_parameter(item)) and _function_id(item) not in served
        }

    def _deselect_by_mask(
        self, config: pytest.Config, items: list[pytest.Item], unmet: dict[str, str]
    ) -> list[pytest.Item]:
        if not self._task.mask or not (mask := Mask(self._task.mask)).is_shard:
            return items
        is_kept = {
            item: mask.allows(_device_parameter(item)) or item.stash[KEY] in unmet for item in items
        }
        config.hook.pytest_deselected(items=[item for item in items if not is_kept[item]])
        return [item for item in items if is_kept[item]]

    def _joint_demand(
        self, items: list[pytest.Item], default: int, unmet: dict[str, str]
    ) -> tuple[int, int] | None:
        """Returns the demand of the tests that the pool can serve. Adds the others to `unmet`."""
        if (capacities := self._task.capacities) is None:
            return None
        running = [item for item in items if IS_SKIPPED not in item.stash]
        each = {item.stash[KEY]: demands.demand_of(item, default) for item in running}
        for key, demand in each.items():
            if why := demands.shortfall(demand, capacities):
                unmet[key] = why
        met = [demand for key, demand in each.items() if key not in unmet]
        return demands.joint_demand(met) if met else None

    def _keys_taken(self, config: pytest.Config, items: list[pytest.Item]) -> list[list[str]]:
        """Returns the keys that each marker and keyword of `collect_only` selects."""
        return [
            [item.stash[KEY] for item in internals.matching_items(config, items, marker, keyword)]
            for marker, keyword in self._task.collect_only or ()
        ]


def _narrow(
    items: list[pytest.Item], assignment: Assignment, deselected: list[str]
) -> list[pytest.Item]:
    if assignment.only is not None:
        only = set(assignment.only)
        return [item for item in items if item.stash[KEY] in only]
    failed = set(assignment.last_failed)
    # As in pytest: if none of the failed tests is there any more, the whole file runs.
    if failed.isdisjoint([*deselected, *(item.nodeid for item in items)]):
        return items
    to_rerun = [item for item in items if item.nodeid in failed]
    return splitting.with_inseparable_tests(to_rerun, items)


def _agreeing_with_the_first(items: list[pytest.Item], names: Sequence[str]) -> list[pytest.Item]:
    """Returns the tests for one process: each parameter keeps the first value that is met.

    A test without the parameter agrees with any value.
    """
    chosen: dict[str, str] = {}
    agreeing = []
    for item in items:
        parameters = internals.parameters(item)
        # Values are compared as text, since one may be an array, or not comparable at all.
        values = {name: protocol.as_text(parameters[name]) for name in names if name in parameters}
        if all(chosen.get(name, value) == value for name, value in values.items()):
            chosen |= values
            agreeing.append(item)
    return agreeing


def key_of(item: pytest.Item) -> str:
    return item.stash.get(KEY, item.nodeid)


def give_keys(items: list[pytest.Item]) -> None:
    seen: Counter[str] = Counter()
    # A plugin may list one item twice to repeat it: it is still one test.
    for item in dict.fromkeys(items):
        seen[item.nodeid] += 1
        repeat = seen[item.nodeid]
        item.stash[KEY] = item.nodeid if repeat == 1 else f"{item.nodeid}{REPEAT_SEPARATOR}{repeat}"


def _function_id(item: pytest.Item) -> str:
    path, _, name = item.nodeid.partition("::")
    return f"{path}::{name.partition('[')[0]}"


def _device_parameter(item: pytest.Item) -> str:
    return str(internals.parameters(item).get("device", ""))
