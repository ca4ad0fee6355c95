"""`run-tests lanes`: the config's lanes, and which of them a change concerns."""

import os

from testlanes.config.patterns import Patterns
from testlanes.config.sources import Sources
from testlanes.model.checks import LaneEntry
from testlanes.model.invocation import Invocation
from testlanes.system import git, paths


def lanes(invocation: Invocation, changed_since: str | None) -> tuple[list[LaneEntry], list[str]]:
    """Returns the lanes to show, and notes, with one for each that `--changed-since` leaves out."""
    sources = Sources(invocation, {}, os.getcwd())
    config, root = sources.config, sources.root or sources.cwd
    names = sources.selected_lanes()[0] if invocation.lanes else list(config.lanes)
    default = config.lanes_named(config.default_lanes, "default-lanes")
    reasons: dict[str, str | None] = dict.fromkeys(names, "")
    notes = [] if config.lanes else [f"no lanes: define them under {config.heading('lanes')}"]
    notes += config.cautions
    if changed_since is not None:
        try:
            changed = git.changed_files(root, changed_since)
            reasons = {name: _why_it_stays(sources, name, changed) for name in names}
        except git.GitFailed as error:
            notes.append(
                f"every lane stays, because git cannot tell what changed since {changed_since}: "
                f"{error}. In a shallow clone, fetch more history."
            )
    entries = []
    for name, why in reasons.items():
        settings = sources.settings(name)
        if why is None:
            notes.append(f"{name} is left out: no changed file matches {', '.join(settings.watch)}")
            continue
        entry = LaneEntry(
            lane=name,
            marker=settings.marker,
            k=settings.k,
            paths=tuple(paths.relative(it, root) for it in settings.paths),
            exclusive=settings.exclusive,
            default=name in default,
            partitions=tuple(it for it, members in config.partitions.items() if name in members),
            why=why,
        )
        entries.append(entry)
    return entries, notes


def _why_it_stays(sources: Sources, lane: str, changed: list[str]) -> str | None:
    watch = sources.settings(lane).watch
    if sources.config.path and sources.config.path.name in changed:
        return f"{sources.config.path.name} changed"
    if not watch:
        return "it has no watch patterns"
    patterns = Patterns(watch)
    if not (matched := [path for path in changed if patterns.match(path)]):
        return None
    pattern = next(it for it in watch if Patterns([it]).match(matched[0]))
    more = f", and {len(matched) - 1} more changed files match" if matched[1:] else ""
    return f"{pattern} matches {matched[0]}{more}"
