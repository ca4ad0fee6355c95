"""Advice that ends a run: where its time went, and what may be set up wrongly."""

from collections import Counter
from collections.abc import Iterator, Sequence

from testlanes import system
from testlanes.model.plan import Plan
from testlanes.model.results import FileResult
from testlanes.model.wording import counted
from testlanes.plan.environments import other_environment

_LONG_SERIAL_RUN = 30
_WORTH_SAVING = 1.0
_SHARE_WORTH_SAVING = 0.25


def closing_hints(
    plan: Plan,
    files: Sequence[FileResult],
    import_seconds: Sequence[dict[str, float]],
    fixture_seconds: Sequence[dict[str, float]],
    slots: int,
) -> Iterator[str]:
    faults = [it for file in files for it in (file.fault, *file.tests) if it]
    if any("ModuleNotFoundError" in it.message + it.detail for it in faults):
        yield from filter(None, [other_environment(plan.root)])
    total = sum(file.duration for file in files)
    worth_telling = max(total * _SHARE_WORTH_SAVING, _WORTH_SAVING)
    seconds, name, times = _costliest(import_seconds)
    if seconds > worth_telling and times > 1:
        yield (
            f"imports took {seconds / total:.0%} of the files' time, most of all {name}, in "
            f"{counted(times, 'process')}. To import it once, pass --preload {name}."
        )
    seconds, name, times = _costliest(fixture_seconds)
    if seconds > worth_telling and times > 1:
        yield (
            f"session fixtures took {seconds / total:.0%} of the files' time, most of all {name}, "
            f"which ran in {counted(times, 'process')}. Cache its result on disk, or move its work "
            "into a module and --preload that."
        )
    is_default = all(job.settings.jobs is None for job in plan.jobs)
    if slots == 1 and is_default and total > _LONG_SERIAL_RUN and len(files) > 1:
        cpus = system.usable_cpus()
        if cpus > 1 and not plan.settings.devices and not plan.settings.cluster:
            yield f"files ran one at a time. If they can share the machine, -j auto runs {cpus}."


def _costliest(processes: Sequence[dict[str, float]]) -> tuple[float, str, int]:
    """The seconds of all costs, the name of the greatest, and how many processes paid it."""
    totals: Counter[str] = Counter()
    for costs in processes:
        totals.update(costs)
    name = totals.most_common(1)[0][0] if totals else ""
    return totals.total(), name, sum(name in costs for costs in processes)
