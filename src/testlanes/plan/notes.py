"""The first lines of a run: what selected its tests, and notes on settings that interact."""

from collections.abc import Iterator

from testlanes.model.placeholders import placeholders_in
from testlanes.model.plan import Job
from testlanes.model.results import Shard
from testlanes.plan.choice import Choice
from testlanes.plan.project import Project


def selections(project: Project, choices: list[Choice]) -> Iterator[str]:
    """Yields a line for each selection in force, with where it came from."""
    sources, invocation = project.sources, project.sources.invocation
    lanes, origin = sources.selected_lanes()
    if lanes:
        yield f"{'lanes' if lanes[1:] else 'lane'} {', '.join(lanes)} (from {origin})"
    if invocation.paths:
        yield f"paths {' '.join(invocation.paths)} (from the command line)"
    for choice in choices:
        scope, suite = choice.scope, choice.listing.options
        own_paths = "paths" in sources.lane_layer(scope.lane)
        if scope.settings.paths and (own_paths or not invocation.paths):
            origin = f"lane {scope.lane}" if own_paths else sources.origin("paths")
            yield f"paths {' '.join(map(project.relative, scope.settings.paths))} (from {origin})"
        elif not (invocation.paths or scope.lane) and sources.cwd != project.root:
            yield f"paths {project.relative(sources.cwd)} (from the current folder)"
        for kind, stated, own in (
            ("marker", scope.markers, suite.marker),
            ("-k", scope.keywords, suite.keyword),
        ):
            for text, origin in stated or [(own, "pytest's addopts")]:
                if text:
                    yield f"{kind} {text!r} (from {origin})"
        yield from map(str, scope.rules)
        if mask := scope.settings.device_mask:
            yield f"device mask {mask} (from {sources.origin('device-mask')})"
    if invocation.shard:
        yield Shard(index=invocation.shard[0], total=invocation.shard[1]).as_selection
    if any(choice.scope.settings.changed for choice in choices):
        yield f"what has changed since it was green (from {sources.origin('changed')})"
    if invocation.known != "apply":
        what = "only known failures" if invocation.known == "only" else "no failure is known"
        yield f"{what} (from --known)"
    if invocation.last_failed:
        yield "what failed or did not run last time (from --last-failed)"


def notes_on_settings(project: Project, choices: list[Choice], jobs: list[Job]) -> Iterator[str]:
    if project.config.is_above_the_repository:
        yield (
            f"the settings are from {project.config.path}, which lies above this repository. For "
            "others, pass --config, or add a run-tests.toml here."
        )
    for choice in choices:
        scope, suite = choice.scope, choice.listing.options
        if scope.markers and suite.marker:
            yield f"the marker replaces the -m {suite.marker!r} in pytest's addopts, as in pytest"
        if scope.keywords and suite.keyword:
            yield f"-k replaces the -k {suite.keyword!r} in pytest's addopts, as in pytest"
        if suite.xdist:
            yield "the -n in pytest's addopts is turned off: pass -n or --jobs to run-tests"
    for job in {id(job.settings): job for job in jobs}.values():
        settings = job.settings
        if settings.preload and job.suite.coverage:
            yield "nothing is preloaded, because coverage would miss what runs at import"
        elif settings.preload and (settings.start == "spawn" or settings.wrapper):
            yield "nothing is preloaded, because each process is spawned"
        if settings.isolate == "slot" and settings.trust_exit_code:
            yield "a file with trust-exit-code gets its own process, whose exit code it needs"
        elif settings.isolate == "slot" and settings.devices and settings.has_shard_mask:
            yield "each file gets its own process, since a device mask is spread over the pool"
        if settings.isolate == "slot" and settings.isolate_by:
            yield "a file with isolate-by gets its own processes"
        if settings.wrapper and (settings.isolate == "slot" or settings.split):
            yield "a file with a wrapper gets its own process, and is not split"
        uses_devices = "devices" in placeholders_in(*settings.pytest_args, *settings.env.values())
        if uses_devices and not (settings.devices or settings.cluster):
            yield "{devices} is empty, because there is no pool: pass --devices"
