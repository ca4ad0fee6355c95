"""From one lane's listing to the files that it starts, with a reason for each that it does not."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from testlanes.model.errors import UsageError, lookalike, suggest
from testlanes.model.plan import Listing, MarkerInUse
from testlanes.model.results import PRE_SCAN, SKIP_LIST, LeftOut
from testlanes.model.wording import counted
from testlanes.plan.project import Project
from testlanes.plan.scope import Scope
from testlanes.selection.expression import names_in, parse
from testlanes.selection.prescan import Prescan, far_reaching_conftests
from testlanes.selection.source import unreadable


@dataclass
class Choice:
    """The files of one lane that are to run. Each step of planning may drop some."""

    scope: Scope
    listing: Listing
    # The absolute path of each file that is still in, by its path from the root.
    files: dict[str, str]
    left_out: list[LeftOut] = field(default_factory=list)
    emptied_by: str = ""
    is_all_skip_listed: bool = False
    # Conftests that pytest loads only on its way through their folder, but that mark any test.
    marking_conftests: list[str] = field(default_factory=list)

    @property
    def marker_in_use(self) -> MarkerInUse:
        return self.listing.marker_in_use(self.scope.marker(self.listing), self.scope.lane)

    @property
    def marker(self) -> str:
        """The `-m` after hooks have changed it. Empty if none was given, so nothing is scanned."""
        return self.marker_in_use.expression if self.scope.marker(self.listing) else ""

    @property
    def scanned_for(self) -> str | None:
        return self.marker if any(left.step == PRE_SCAN for left in self.left_out) else None

    def drop(self, step: str, what: str, reason_to_drop: Callable[[str], str | None]) -> None:
        before = len(self.files)
        for path in list(self.files):
            if (reason := reason_to_drop(path)) is not None:
                del self.files[path]
                left = LeftOut(path=path, lane=self.scope.lane, step=step, reason=reason)
                self.left_out.append(left)
        if before and not self.files:
            self.emptied_by = f"{what} left none of {counted(before, 'file')}"


def filtered(project: Project, listing: Listing, scope: Scope) -> Choice:
    """Returns the listed files that the lane's path rules and the skip list keep."""
    choice = Choice(scope, listing, {project.relative(path): path for path in listing.files})
    if scope.arguments is None:
        choice.files, choice.emptied_by = {}, "the paths asked for lie outside the lane's"
        return choice
    if not choice.files:
        where = ", ".join(scope.arguments) or "its testpaths, or this folder"
        choice.emptied_by = f"pytest finds no test file in {where}"
    for rule in scope.rules:
        reasons = {path: str(rule) for path in choice.files if not rule.keeps(path)}
        choice.drop(rule.kind, str(rule), reasons.get)
    if choice.files and not scope.settings.no_skip_list:
        choice.drop(SKIP_LIST, "the skip list", project.config.skip_reason)
        choice.is_all_skip_listed = not choice.files
    _require_readable(project, choice)
    return choice


def prescan(project: Project, choices: list[Choice]) -> list[str]:
    """Drops the files that certainly have no test that `-m` matches. Returns notes for the user."""
    notes = []
    for listing in {id(choice.listing): choice.listing for choice in choices}.values():
        group = [choice for choice in choices if choice.listing is listing]
        for choice in group:
            choice.marking_conftests = _conftests_that_change_the_marker(choice)
        names = {name for choice in group for name in _marker_names(choice)}
        files = {path for it in group if it.scope.marker(listing) for path in it.files.values()}
        conftests = [_far_reaching_conftests(project, choice) for choice in group]
        if any(conftests):
            names.update(name for choice in group for name in _names_in_keyword(choice))
        if not names:
            continue
        scan = Prescan(project.root, listing, names, files)
        for choice, candidates in zip(group, conftests, strict=True):
            if candidates:
                asked = _marker_names(choice) | _names_in_keyword(choice)
                choice.marking_conftests += [it for it in candidates if scan.may_apply(it, asked)]
            notes += _require_known_markers(scan, choice)
            is_wanted = choice.marker and not choice.scope.settings.no_prescan
            if is_wanted and (hook := choice.marker_in_use.may_change_in):
                notes.append(f"no file is left out by the pre-scan, since a {hook} may change -m")
            elif is_wanted:
                _drop_what_cannot_match(scan, choice)
        notes += scan.notes
    return notes


def _drop_what_cannot_match(scan: Prescan, choice: Choice) -> None:
    marker = choice.marker
    expression = parse(marker)
    # Only pytest can tell whether a node id exists.
    node_ids = [argument for argument in choice.scope.arguments or () if "::" in argument]
    named = {os.path.abspath(node_id.partition("::")[0]) for node_id in node_ids}
    reasons = {
        path: f"no test in it can match {marker!r}"
        for path, absolute in choice.files.items()
        if absolute not in named and not scan.may_match(expression, absolute)
    }
    choice.drop(PRE_SCAN, f"the pre-scan for {marker!r}", reasons.get)


def _conftests_that_change_the_marker(choice: Choice) -> list[str]:
    """Returns the sub-folders' conftests that change `-m`, which then holds for every file."""
    listing, typed = choice.listing, choice.scope.marker(choice.listing)
    if choice.marker_in_use.expression == typed and not choice.marker_in_use.may_change_in:
        return []
    later = set(listing.conftests).difference(listing.initial_conftests)
    return [path for path in choice.marker_in_use.files if path in later]


def _marker_names(choice: Choice) -> set[str]:
    texts = choice.scope.marker(choice.listing), choice.marker
    return {name.name for text in texts for name in names_in(parse(text, "the -m in addopts"))}


def _names_in_keyword(choice: Choice) -> set[str]:
    """Returns the words of `-k`, and the markers that they match: any part, in any case."""
    expression = parse(choice.scope.keyword(choice.listing), "the -k in addopts")
    words = {word.name for word in names_in(expression)}
    markers = choice.listing.markers
    return words | {name for name in markers for word in words if word.lower() in name.lower()}


def _far_reaching_conftests(project: Project, choice: Choice) -> list[str]:
    scope, listing = choice.scope, choice.listing
    if not (scope.marker(listing) or scope.keyword(listing)):
        return []
    excluded = [rule for rule in scope.rules if rule.kind == "exclude-paths"]
    return [
        conftest
        for conftest in far_reaching_conftests(listing, choice.files.values())
        if all(rule.keeps(project.relative(conftest)) for rule in excluded)
    ]


def listing_notes(project: Project, listings: list[Listing]) -> list[str]:
    notes = []
    for conftest, why in (broken for listing in listings for broken in listing.broken.items()):
        if conftest:
            problem = f"{project.relative(conftest)} could not be loaded ({why})"
            notes.append(f"{problem}, so its folder was listed by file name")
        else:
            problem = f"pytest failed with the suite's conftests ({why})"
            notes.append(f"{problem}, so files were listed by name")
    return list(dict.fromkeys(notes))


def _require_readable(project: Project, choice: Choice) -> None:
    problems = {
        path: "permission denied" for path in choice.files.values() if not os.access(path, os.R_OK)
    }
    for path, why in (choice.listing.unreadable | problems).items():
        name = project.relative(path)
        # Only exclusions count: an unreadable folder may hold files that a filter would keep.
        rules = [it for it in choice.scope.rules if it.kind.startswith("exclude")]
        is_listed = any(project.config.skip_reason(it) is not None for it in (name, name + "/"))
        is_skipped = is_listed and not choice.scope.settings.no_skip_list
        if not is_skipped and all(rule.keeps(name) for rule in rules):
            raise unreadable(name, why)


def _require_known_markers(scan: Prescan, choice: Choice) -> list[str]:
    """Raises for an unknown marker in `-m`, or returns a note if the suite may compute its name."""
    notes = []
    for text, origin in choice.scope.markers:
        for name in dict.fromkeys(it.name for it in names_in(parse(text))):
            if name in choice.listing.markers or scan.is_known(name):
                continue
            message = f"{origin}: the marker {name!r} is neither registered nor applied"
            own = {*choice.listing.options.declared_markers, *scan.spelled_names()}
            # A marker of pytest or of a plugin is suggested only if it is close.
            nearest = suggest(name, filter(None, {*own, lookalike(name, choice.listing.markers)}))
            if not (place := scan.computed_somewhere()):
                hint = f"{nearest} A new marker goes in pytest's `markers`."
                raise UsageError(message, hint.strip())
            notes.append(f"{message}, unless {place} computes it. {nearest}")
    return notes
