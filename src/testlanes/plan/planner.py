"""From settings to the plan: which files run, in which order, and what is left out."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from testlanes.model.digests import digest
from testlanes.model.errors import UsageError, suggest
from testlanes.model.plan import Job, Plan, SuiteOptions
from testlanes.model.results import SHARD, FileResult, LaneResult, Shard
from testlanes.model.settings import AUTO_PRELOAD, Settings
from testlanes.plan.cautions import cautions
from testlanes.plan.choice import Choice, filtered, listing_notes, prescan
from testlanes.plan.lister import Lister
from testlanes.plan.notes import notes_on_settings, selections
from testlanes.plan.order import ordered
from testlanes.plan.override_markers import Collect, with_marker_overrides
from testlanes.plan.project import Project
from testlanes.plan.scope import Scope, paths_outside
from testlanes.plan.shards import shard_of
from testlanes.selection.filters import is_named
from testlanes.selection.implicit_imports import implicit_imports
from testlanes.selection.preloads import common_imports
from testlanes.store.history import History
from testlanes.store.saved import read_results

# The step for `--changed`. Returns the jobs to run, and adds to the choices and the notes.
LeaveOutUnchanged = Callable[[list[Choice], list[Job], History, list[str]], list[Job]]
# The step for `[[known]]`. Returns the jobs with their patterns, and may drop files from choices.
ApplyKnown = Callable[[list[Choice], list[Job]], list[Job]]


def make_plan(
    project: Project,
    lister: Lister,
    scopes: list[Scope],
    known: ApplyKnown,
    changed: LeaveOutUnchanged,
    collect: Collect,
    follows_history: bool = True,
) -> Plan:
    """Returns the plan. Unless `follows_history`, `--lf` and `--changed` leave nothing out."""
    sources = project.sources
    lanes = [scope.lane for scope in scopes if scope.lane]
    settings = sources.run_settings(lanes)
    choices = [
        filtered(project, lister.listing(scope.arguments or (), scope.settings), scope)
        for scope in scopes
    ]
    _require_included_files(project, lister, choices)
    _require_a_lane_for_each_path(project, scopes)
    notes = [*listing_notes(project, lister.listings), *prescan(project, choices)]
    history = History.load(project.root)
    all_jobs = _jobs(project, choices, history)
    all_jobs = known(choices, _with_final_settings(project, choices, all_jobs, collect, notes))
    shard = sources.invocation.shard
    saved = _saved_files(settings.durations_from, is_needed=bool(shard))
    sharding = shard_of(project, choices, all_jobs, saved)
    jobs, selected_by = sharding.jobs, sharding.selected_by
    in_this_shard = {job.id for job in jobs}
    others = tuple(job for job in all_jobs if job.id not in in_this_shard)
    _leave_out(choices, others, SHARD, "it belongs to another shard")
    if sources.invocation.last_failed and follows_history:
        jobs = _last_failed(choices, jobs, history, notes)
    if settings.changed and follows_history:
        jobs = changed(choices, jobs, history, notes)
    jobs = _with_automatic_preloads(project, choices, jobs, notes)
    on_settings = notes_on_settings(project, choices, jobs)
    partitions = project.config.partitions.items()
    return Plan(
        root=project.root,
        settings=settings,
        jobs=ordered(jobs, history, saved),
        found=len({path for choice in choices for path in choice.listing.files}),
        lanes=tuple(_lane_result(project, choice, jobs) for choice in choices),
        left_out=tuple(left for choice in choices for left in choice.left_out),
        selections=tuple(dict.fromkeys(selections(project, choices))),
        notes=tuple(dict.fromkeys([*notes, *history.notes, *on_settings])),
        groups=project.config.groups,
        partitions={name: members for name, members in partitions if set(members) & set(lanes)},
        shard=Shard(index=shard[0], total=shard[1], files=sharding.entries) if shard else None,
        other_shards=others,
        digest=digest(sorted(selected_by.items())) if shard else "",
        selected_by=selected_by,
        cautions=tuple(dict.fromkeys(cautions(project, choices, jobs))),
        config_digest=project.config.digest,
        suites=tuple(dict.fromkeys(choice.listing.options for choice in choices)),
    )


def with_options_of_overrides(project: Project, lister: Lister, plan: Plan) -> Plan:
    """Gives each job its overrides' pytest options, which the runner may have to honour."""
    # --max-warnings is one such option.
    jobs = tuple(replace(job, suite=options_of_job(project, lister, job)) for job in plan.jobs)
    by_identity = {id(job.suite): job.suite for job in jobs}
    suites = tuple(dict.fromkeys([*plan.suites, *by_identity.values()]))
    return replace(plan, jobs=jobs, suites=suites)


def options_of_job(project: Project, lister: Lister, job: Job) -> SuiteOptions:
    """Returns a job's pytest options: its lane's, unless an override passes other arguments."""

    def given_to_pytest(settings: Settings) -> object:
        return settings.pytest_args, settings.env.get("PYTEST_ADDOPTS")

    lane = job.suite
    if given_to_pytest(job.settings) == given_to_pytest(project.sources.settings(job.lane)):
        return lane
    try:
        own = lister.options(job.arguments, job.settings)
    except UsageError:
        # The file's own process will report it, and the other files still run.
        return lane
    # The lane's lead does the one-time setup. An override gets a lead only for a report of its own.
    requirements = replace(own.lead, sets_up=lane.lead.sets_up, setup_values=lane.lead.setup_values)
    has_own_report = not set(own.lead.report_values) <= set(lane.lead.report_values)
    return replace(
        own,
        # `lister.options` walks no folders, so it has loaded only some of the conftests.
        roles=tuple({role.name: role for role in (*lane.roles, *own.roles)}.values()),
        sys_path=lane.sys_path,
        variables_set=lane.variables_set,
        random_seed=lane.random_seed,
        lead=requirements if has_own_report else lane.lead,
    )


def _require_included_files(project: Project, lister: Lister, choices: list[Choice]) -> None:
    rules = [rule for it in choices for rule in it.scope.rules if rule.kind == "include-files"]
    for rule in dict.fromkeys(rules):
        for name in rule.values:
            suite: list[str] = []
            for paths in _ever_wider_file_lists(project, lister):
                suite += paths
                if any(is_named(path, [name]) for path in paths):
                    break
            else:
                known = suite if "/" in name else map(posixpath.basename, suite)
                raise UsageError(
                    f"{rule.origin} names {name}, which is not a test file of the suite",
                    suggest(name, known) or "Give a base name, or a path from the root.",
                )


def _require_a_lane_for_each_path(project: Project, scopes: list[Scope]) -> None:
    """Refuses a path that no default lane covers. With `--lane`, that is only a warning."""
    outside = paths_outside(project, scopes)
    is_empty = all(scope.arguments is None for scope in scopes)
    if outside and not is_empty and project.sources.selected_lanes()[1] == "default-lanes":
        raise UsageError(
            f"{outside[0]} lies outside the paths of every default lane, so it would not run",
            "Leave it out, name the lanes with --lane, or add it to a lane's `paths`.",
        )


def _ever_wider_file_lists(project: Project, lister: Lister) -> Iterator[list[str]]:
    """Yields the files of each listing so far, and then lists the whole suite and every lane."""
    for listing in lister.listings:
        yield [project.relative(path) for path in listing.files]
    for lane in (None, *project.config.lanes):
        settings = project.sources.settings(lane)
        listing = lister.listing([project.from_cwd(it) for it in settings.paths], settings)
        yield [project.relative(path) for path in listing.files]


def _jobs(project: Project, choices: list[Choice], history: History) -> list[Job]:
    files = [(choice, *file) for choice in choices for file in choice.files.items()]
    scanned_for = {choice.scope.lane: choice.scanned_for for choice in choices}
    implicit = {
        choice.scope.lane: implicit_imports(project.root, choice.listing, choice.files.values())
        for choice in choices
    }
    return [
        Job(
            id=number,
            path=path,
            target=project.from_cwd(absolute),
            lane=choice.scope.lane,
            settings=project.sources.settings(choice.scope.lane, path),
            arguments=choice.scope.arguments or (),
            marker=choice.scope.marker(choice.listing),
            keyword=choice.scope.keyword(choice.listing),
            scanned_for=scanned_for[choice.scope.lane],
            lane_selection=choice.scope.lane_selection(choice.listing),
            ends_the_suite=path == next(reversed(choice.files)),
            red_before=history.red_tests(choice.scope.lane, path),
            suite=choice.listing.options,
            implicit_imports=tuple(implicit[choice.scope.lane].get(absolute, ())),
            other_conftests=tuple(map(project.from_cwd, choice.marking_conftests)),
            no_capture=project.sources.invocation.stream,
            verbosity=max(project.sources.invocation.verbosity, 0),
        )
        for number, (choice, path, absolute) in enumerate(files)
    ]


def _with_final_settings(
    project: Project, choices: list[Choice], jobs: list[Job], collect: Collect, notes: list[str]
) -> list[Job]:
    settled = []
    for choice in choices:
        own = [job for job in jobs if job.lane == choice.scope.lane]
        own = with_marker_overrides(project, choice.listing, own, collect, notes)
        if choice.listing.options.lacks_conftests:
            # No preloads: what the conftests set first is unknown, and one process gains nothing.
            own = [replace(job, settings=replace(job.settings, preload=())) for job in own]
        settled += own
    return settled


def _with_automatic_preloads(
    project: Project, choices: list[Choice], jobs: list[Job], notes: list[str]
) -> list[Job]:
    by_template: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        settings = job.settings
        can_preload = settings.start != "spawn" and not job.suite.coverage
        if can_preload and AUTO_PRELOAD in settings.preload:
            by_template[job.lane, settings.pytest_args, tuple(settings.env.items())].append(job)
    listings = {choice.scope.lane: choice.listing for choice in choices}
    chosen: dict[int, tuple[str, ...]] = {}
    for group in by_template.values():
        paths = [os.path.normpath(os.path.join(project.root, job.path)) for job in group]
        modules = tuple(common_imports(project.root, listings[group[0].lane], paths))
        chosen |= {job.id: modules for job in group}
    if chosen and not any(chosen.values()):
        notes.append(
            "--preload auto chose nothing: no module is imported by every file before "
            "other code, such as a conftest's, could change it"
        )
    return [replace(job, auto_preload=chosen[job.id]) if job.id in chosen else job for job in jobs]


def _leave_out(choices: list[Choice], jobs: Sequence[Job], step: str, reason: str) -> None:
    for choice in choices:
        reasons = {job.path: reason for job in jobs if job.lane == choice.scope.lane}
        # A lane does not count as empty just because `--shard` or `--lf` took all its files.
        emptied_by = choice.emptied_by
        choice.drop(step, step, reasons.get)
        choice.emptied_by = emptied_by


def _last_failed(
    choices: list[Choice], jobs: list[Job], history: History, notes: list[str]
) -> list[Job]:
    if not any(history.is_red(job.lane, job.path) for job in jobs):
        if any(job.suite.runs_none_without_failures for job in jobs):
            notes.append("--last-failed: nothing selected failed last time, and --lfnf is none")
            _leave_out(choices, jobs, "last-failed", "it did not fail last time")
            return []
        notes.append("--last-failed: nothing selected failed last time, so all of it runs")
        return jobs
    passed = [job for job in jobs if not history.is_red(job.lane, job.path)]
    _leave_out(choices, passed, "last-failed", "it did not fail last time")
    return [
        replace(job, last_failed=history.failed_tests(job.lane, job.path))
        for job in jobs
        if history.is_red(job.lane, job.path)
    ]


def _saved_files(path: str, is_needed: bool) -> Sequence[FileResult]:
    """Reads `--durations-from`. Shards need it to agree; for memory peaks it may be missing."""
    try:
        return read_results(path).files if path else ()
    except UsageError:
        if is_needed:
            raise
        return ()


def _lane_result(project: Project, choice: Choice, jobs: list[Job]) -> LaneResult:
    scope, last_failed = choice.scope, project.sources.invocation.last_failed
    are_default_lanes = project.sources.selected_lanes()[1] == "default-lanes"
    # --last-failed passes over a lane that had no failure.
    had_no_failure = last_failed and bool(jobs) and not any(job.lane == scope.lane for job in jobs)
    return LaneResult(
        name=scope.lane,
        allow_empty=scope.settings.allow_empty or had_no_failure,
        fail_on_flaky=scope.settings.fail_on_flaky,
        narrowed=scope.narrowed,
        narrowed_by=digest(scope.narrowing) if scope.narrowing else "",
        is_optional=are_default_lanes and bool(scope.narrowing),
        expect_tests=scope.settings.expect_tests,
        emptied_by=choice.emptied_by,
        is_all_skip_listed=choice.is_all_skip_listed,
    )
