"""What one lane selects, once flags and variables have narrowed it."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from testlanes.model.plan import Listing, SuiteOptions
from testlanes.model.settings import Settings
from testlanes.plan.lister import Lister
from testlanes.plan.project import Project
from testlanes.selection.expression import parse
from testlanes.selection.filters import RULE_KINDS, PathRule, RuleKind, narrowed_paths
from testlanes.system.paths import slashed

_NARROWING_KEYS = ("marker", "k", "filter", "exclude", "include-files")
_NARROWING_PYTEST_ARGS = ("--deselect", "--ignore", "-k", "-m")


@dataclass(frozen=True, kw_only=True)
class Scope:
    lane: str | None
    settings: Settings
    # pytest's path arguments. None if the paths asked for lie outside the lane.
    arguments: tuple[str, ...] | None
    # Each `-m` and `-k` expression, with its origin. With none, the one in addopts applies.
    markers: tuple[tuple[str, str], ...]
    keywords: tuple[tuple[str, str], ...]
    # The marker and the keyword by the config alone, if it has them.
    configured: tuple[str | None, str | None]
    rules: tuple[PathRule, ...]
    # A flag, a variable, the current folder or a device mask may leave out some of its tests.
    narrowed: bool
    # The selections that the user gave. Equal for lanes that were narrowed in the same way.
    narrowing: tuple[object, ...]

    def marker(self, listing: Listing) -> str:
        return _joined(self.markers) if self.markers else listing.options.marker

    def lane_selection(self, listing: Listing) -> tuple[str, str]:
        """Returns the lane's `-m` and `-k` before flags narrow them; empty if there is no lane."""
        if self.lane is None:
            return "", ""
        marker, keyword = self.configured
        options = listing.options
        return (
            options.marker if marker is None else marker,
            options.keyword if keyword is None else keyword,
        )

    def keyword(self, listing: Listing) -> str:
        return _joined(self.keywords) if self.keywords else listing.options.keyword


def scopes_of_run(lister: Lister) -> list[Scope]:
    """Returns each selected lane's scope, and starts its template to import while we go on."""
    project = lister.project
    lanes: list[str | None] = [*project.sources.selected_lanes()[0]]
    scopes = [_scope_of(project, lister, lane) for lane in lanes or [None]]
    for scope in scopes:
        lister.start_early(scope.arguments or (), scope.settings)
    return scopes


def _scope_of(project: Project, lister: Lister, lane: str | None) -> Scope:
    sources, invocation = project.sources, project.sources.invocation
    settings = sources.settings(lane)
    expressions = {key: tuple(_values_in_force(project, lane, key)) for key in ("marker", "k")}
    for text, origin in (*expressions["marker"], *expressions["k"]):
        parse(text, origin)
    is_in_a_folder = not (lane or settings.paths) and sources.cwd != project.root
    by_keys = [(key, sources.given[key]) for key in _NARROWING_KEYS if sources.given.get(key)]
    by_paths = [project.relative(project.absolute(path)) for path in invocation.paths]
    configured = sources.config.top | sources.lane_layer(lane)
    typed = [*by_keys, *by_paths, *narrowing_arguments(invocation.pytest_args)]
    if invocation.last_failed:
        typed.append("--last-failed")
    if invocation.known == "only":
        typed.append("--known only")
    return Scope(
        lane=lane,
        settings=settings,
        arguments=_arguments(project, lister, lane),
        markers=expressions["marker"],
        keywords=expressions["k"],
        configured=(configured.get("marker"), configured.get("k")),
        rules=tuple(
            PathRule(kind, _rule_values(project, kind, values), origin)
            for kind in RULE_KINDS
            for values, origin in _values_in_force(project, lane, kind)
            if values
        ),
        narrowed=bool(typed) or is_in_a_folder or settings.has_shard_mask,
        narrowing=(*typed, *narrowing_arguments(os.environ.get("PYTEST_ADDOPTS", "").split())),
    )


def paths_outside(project: Project, scopes: Sequence[Scope]) -> list[str]:
    """Returns the typed paths and node ids that lie outside the `paths` of all these lanes."""
    own = [project.sources.lane_layer(scope.lane).get("paths") for scope in scopes]
    if not all(own):
        return []
    walked = [project.relative(path) for paths in own for path in paths or ()]
    return [
        asked
        for asked in project.sources.invocation.paths
        if os.path.exists(asked.partition("::")[0])
        and not narrowed_paths(walked, [project.relative(project.absolute(asked))])
    ]


def narrowing_arguments(pytest_args: Sequence[str]) -> list[str]:
    """Returns those of pytest's options that drop tests, each joined with its value."""
    found = []
    for argument, following in zip(pytest_args, [*pytest_args[1:], ""], strict=False):
        if argument.startswith(_NARROWING_PYTEST_ARGS):
            has_value = "=" in argument or (argument[1] != "-" and len(argument) > 2)
            found.append(argument if has_value else f"{argument}={following}")
    return found


def default_paths(suite: SuiteOptions) -> list[str]:
    """Returns the paths that pytest collects when it is started in its rootdir with none."""
    rootdir = suite.rootdir
    patterns = [os.path.join(glob.escape(rootdir), it) for it in suite.testpaths]
    found = [os.path.normpath(it) for p in patterns for it in sorted(glob.glob(p, recursive=True))]
    return found or [rootdir]


def _values_in_force(project: Project, lane: str | None, key: str) -> list[tuple[Any, str]]:
    """Returns the values of a selecting key that apply together, each with its origin.

    A flag or a variable adds to a lane's value, but replaces the one at the top of the config.
    """
    sources = project.sources
    own = sources.lane_layer(lane)
    in_force = [(own[key], f"lane {lane}")] if key in own else []
    if key in sources.given:
        in_force.append((sources.given[key], sources.origin(key)))
    elif not in_force and key in sources.config.top:
        in_force.append((sources.config.top[key], sources.origin(key)))
    return in_force


def _rule_values(project: Project, kind: RuleKind, values: tuple[str, ...]) -> tuple[str, ...]:
    if kind == "exclude-paths":
        return tuple(map(project.relative, values))
    values = tuple(map(slashed, values))
    if kind != "include-files":
        return values

    def from_root(name: str) -> str:
        is_from_here = "/" in name and os.path.exists(name)
        return project.relative(project.absolute(name)) if is_from_here else name

    return tuple(map(from_root, values))


def _arguments(project: Project, lister: Lister, lane: str | None) -> tuple[str, ...] | None:
    sources = project.sources
    asked = sources.invocation.paths
    if not asked:
        settings = sources.settings(lane)
        paths: Sequence[str] = settings.paths
        if lane and not paths and sources.cwd != project.root:
            # pytest would walk only the current folder.
            suite = lister.options([project.from_cwd(project.root)], settings)
            paths = default_paths(suite) if suite.rootdir == project.root else [project.root]
        return tuple(map(project.from_cwd, paths))
    own = sources.lane_layer(lane).get("paths")
    if not own or not all(os.path.exists(it.partition("::")[0]) for it in asked):
        # What is not a path may be a module for --pyargs. pytest will say.
        return tuple(project.from_cwd(project.absolute(it)) for it in asked)
    kept = narrowed_paths(
        [project.relative(path) for path in own],
        [project.relative(project.absolute(it)) for it in asked],
    )
    return tuple(project.from_cwd(os.path.join(project.root, it)) for it in kept) or None


def _joined(expressions: tuple[tuple[str, str], ...]) -> str:
    texts = [text.strip() for text, _ in expressions if text.strip()]
    return texts[0] if len(texts) == 1 else " and ".join(f"({text})" for text in texts)
