"""Holds the test processes of one host, together, to the memory budget."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from testlanes.execute.launch.process import Process
from testlanes.model.events import Event, MemoryInUse
from testlanes.model.results import Fault, Status
from testlanes.model.wording import size_text
from testlanes.system import cgroups

_SMALLEST_MARGIN, _LARGEST_MARGIN = 2**26, 2**31
# Memory is measured again before each process, at these bytes a second, could use up the rest.
_FASTEST_GROWTH = 2**31
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.03, 2.0


class MemoryGuard:
    def __init__(self, worker: str, emit: Callable[[Event], None]) -> None:
        self._worker, self._emit = worker, emit
        self._fixed_budget: int | None = 0
        self._margin = 0
        # What the machine had free when no test process was alive.
        self._free_when_idle = 0
        # The running processes by reservation, the oldest first.
        self._processes: dict[int, Process] = {}
        self._lock = threading.Lock()
        self._is_over = threading.Event()

    def begin(self, budget: int | None, slots: int) -> int:
        """Starts to watch, and returns the budget. None asks for what is free, and 0 for none."""
        self._fixed_budget = budget
        if budget is None:
            self._free_when_idle = _free_on_the_machine()
            free = _free_memory()
            self._margin = min(max(free // 10, _SMALLEST_MARGIN), _LARGEST_MARGIN)
            budget = max(free - self._margin, 1)
        if budget:
            threading.Thread(target=self._watch, args=(budget, slots), daemon=True).start()
        return budget

    def close(self) -> None:
        self._is_over.set()

    @contextlib.contextmanager
    def following(self, reservation: int, process: Process) -> Iterator[None]:
        with self._lock:
            self._processes[reservation] = process
        try:
            yield
        finally:
            with self._lock:
                del self._processes[reservation]

    def _watch(self, left: int, slots: int) -> None:
        cost = 0.0
        while not self._is_over.wait(max(_pause(left, slots), 4 * cost)):
            began = time.monotonic()
            left = self._measure()
            cost = time.monotonic() - began

    def _measure(self) -> int:
        """Measures the processes, kills some if they are over budget, and returns what is left."""
        with self._lock:
            processes = dict(self._processes)
        # A keeper serves its next process as soon as this one has ended.
        live = {key: it for key, it in processes.items() if it.returncode is None}
        used = {key: process.proportional_memory() for key, process in live.items()}
        if self._fixed_budget and sum(used.values()) > self._fixed_budget:
            used = {key: process.tree_memory(exact=True) for key, process in live.items()}
        used = {key: size for key, size in used.items() if live[key].returncode is None}
        hidden_each = self._hidden_memory(used) // max(len(used), 1)
        for key, size in used.items():
            live[key].peak_of_tree = max(live[key].peak_of_tree, size)
            used[key] = size + hidden_each
            live[key].peak_needed = max(live[key].peak_needed, used[key])
        total = sum(used.values())
        budget = self._fixed_budget or max(total + _free_memory() - self._margin, 1)
        self._emit(MemoryInUse(self._worker, budget, used))
        # The memory of a process that is being killed will soon be free.
        if total > budget and not any(process.killed_for for process in processes.values()):
            self._evict([(live[key], size) for key, size in used.items()], budget)
        return budget - total

    def _hidden_memory(self, used: dict[int, int]) -> int:
        """Returns what the machine has lost to the tests without any process showing it.

        Where a GPU shares the machine's memory, as on a DGX Spark, its allocations count towards
        no process and no cgroup. This is a guess, so it only schedules, and fails no test.
        """
        if self._fixed_budget:
            return 0
        free = _free_on_the_machine()
        hidden = self._free_when_idle - free - sum(used.values())
        if not used or hidden < 0:
            self._free_when_idle = free + sum(used.values())
        is_machine_the_limit = free <= (cgroups.memory_left() or free)
        return hidden if used and is_machine_the_limit and hidden > self._margin else 0

    def _evict(self, sizes: list[tuple[Process, int]], budget: int) -> None:
        """Evicts the youngest processes. A lone one that is over a fixed budget fails instead."""
        total = sum(size for _, size in sizes)
        if len(sizes) == 1 and self._fixed_budget:
            message = (
                f"killed for using {size_text(total)} of memory with nothing else running, over "
                f"the memory-budget of {size_text(budget)}"
            )
            sizes[0][0].kill_for(Fault(status=Status.CRASHED, message=message))
        why = f"the tests had {size_text(total)}, over the memory budget of {size_text(budget)}"
        while len(sizes) > 1 and total > budget:
            youngest, size = sizes.pop()
            total -= size
            youngest.kill_for(Fault(status=Status.NOT_RUN, message=why))


def _pause(left: int, slots: int) -> float:
    return min(max(left / (max(slots, 1) * _FASTEST_GROWTH), _SHORTEST_PAUSE), _LONGEST_PAUSE)


def _free_on_the_machine() -> int:
    return int(psutil.virtual_memory().available)


def _free_memory() -> int:
    of_machine, of_cgroup = _free_on_the_machine(), cgroups.memory_left()
    return of_machine if of_cgroup is None else min(of_machine, of_cgroup)
