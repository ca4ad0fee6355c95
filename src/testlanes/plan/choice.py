"""From one lane's listing to the files that it starts, with a reason for each that it does not."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from testlanes.model.errors import UsageError, lookalike, suggest
from testlanes.model.plan import Listing
from testlanes.model.results import SKIP_LIST, LeftOut
from testlanes.model.wording import counted
from testlanes.plan.scope import Scope
from testlanes.plan.workspace import Workspace
from testlanes.selection.expression import names_in, parse
from testlanes.selection.prescan import Prescan, conftests_marking_any_test
from testlanes.selection.source import unreadable


@dataclass
class Choice:
    scope: Scope
    listing: Listing
    # The absolute path of each file that is still in, by its path from the root.
    files: dict[str, str]
    left_out: list[LeftOut] = field(default_factory=list)
    emptied_by: str = ""
    # Conftests that pytest loads only on its way through their folder, but that mark any test.
    marking_conftests: list[str] = field(default_factory=list)

    def drop(self, step: str, what: str, reason_to_drop: Callable[[str], str | None]) -> None:
        before = len(self.files)
        for path in list(self.files):
            if (reason := reason_to_drop(path)) is not None:
                del self.files[path]
                left = LeftOut(path=path, lane=self.scope.lane, step=step, reason=reason)
                self.left_out.append(left)
        if before and not self.files:
            self.emptied_by = f"{what} left none of {counted(before, 'file')}"


def filtered(workspace: Workspace, scope: Scope) -> Choice:
    """The listing, after the path rules and the skip list."""
    listing = workspace.listing(scope.arguments or (), scope.settings)
    choice = Choice(scope, listing, {workspace.relative(path): path for path in listing.files})
    if scope.arguments is None:
        choice.files, choice.emptied_by = {}, "the paths asked for lie outside the lane's"
        return choice
    if not choice.files:
        where = ", ".join(scope.arguments) or "its testpaths, or this folder"
        choice.emptied_by = f"pytest finds no test file in {where}"
    for rule in scope.rules:
        reasons = {path: str(rule) for path in choice.files if not rule.keeps(path)}
        choice.drop(rule.kind, str(rule), reasons.get)
    choice.drop(SKIP_LIST, "the skip list", workspace.config.skip_reason)
    _require_readable(workspace, choice)
    return choice


def prescan(workspace: Workspace, choices: list[Choice]) -> list[str]:
    """Drop what certainly has no matching test. Returns what the user should be told."""
    notes = []
    for choice in choices:
        choice.marking_conftests = _marking_conftests(workspace, choice)
    for listing in {id(choice.listing): choice.listing for choice in choices}.values():
        sharing = [it for it in choices if it.listing is listing and it.scope.marker(listing)]
        expressions = [parse(it.scope.marker(listing), "the -m in addopts") for it in sharing]
        names = {it.name for expression in expressions for it in names_in(expression)}
        if not names:
            continue
        files = {path for choice in sharing for path in choice.files.values()}
        scan = Prescan(workspace.root, listing, names, files)
        for choice, expression in zip(sharing, expressions, strict=True):
            notes += _require_known_markers(scan, choice)
            if not choice.scope.settings.no_prescan:
                marker = choice.scope.marker(listing)
                # Only pytest can tell whether a node id exists.
                ids = [it.partition("::") for it in choice.scope.arguments or ()]
                named = {os.path.abspath(file) for file, separator, _ in ids if separator}
                paths = [(it, path) for it, path in choice.files.items() if path not in named]
                dropped = {it for it, path in paths if not scan.may_match(expression, path)}
                reasons = dict.fromkeys(dropped, f"no test in it can match {marker!r}")
                choice.drop("pre-scan", f"the pre-scan for {marker!r}", reasons.get)
        notes += scan.notes
    return notes


def _marking_conftests(workspace: Workspace, choice: Choice) -> list[str]:
    scope, listing = choice.scope, choice.listing
    names = {it.name for it in names_in(parse(scope.marker(listing), "the -m in addopts"))}
    for word in (it.name for it in names_in(parse(scope.keyword(listing), "the -k in addopts"))):
        # -k matches a part of a marker's name, in any case.
        names.update([word], (name for name in listing.markers if word.lower() in name.lower()))
    excluded = [rule for rule in scope.rules if rule.kind == "exclude-paths"]
    return [
        conftest
        for conftest in conftests_marking_any_test(
            workspace.root, listing, names, choice.files.values()
        )
        if all(rule.keeps(workspace.relative(conftest)) for rule in excluded)
    ]


def listing_notes(workspace: Workspace) -> list[str]:
    notes = [
        f"{workspace.relative(conftest)} could not be loaded ({why}), so its folder was listed "
        "by file name"
        if conftest
        else f"pytest failed with the suite's conftests ({why}), so files were listed by name"
        for listing in workspace.listings.values()
        for conftest, why in listing.broken.items()
    ]
    return list(dict.fromkeys(notes))


def _require_readable(workspace: Workspace, choice: Choice) -> None:
    problems = {
        path: "permission denied" for path in choice.files.values() if not os.access(path, os.R_OK)
    }
    for path, why in (choice.listing.unreadable | problems).items():
        name = workspace.relative(path)
        # A filter on names cannot vouch for what a folder holds.
        rules = [it for it in choice.scope.rules if it.kind.startswith("exclude")]
        is_excused = any(workspace.config.skip_reason(it) is not None for it in (name, name + "/"))
        if not is_excused and all(rule.keeps(name) for rule in rules):
            raise unreadable(name, why)


def _require_known_markers(scan: Prescan, choice: Choice) -> list[str]:
    notes = []
    for text, origin in choice.scope.markers:
        for name in dict.fromkeys(it.name for it in names_in(parse(text))):
            if name in choice.listing.markers or scan.is_known(name):
                continue
            message = f"{origin}: the marker {name!r} is neither registered nor applied"
            own = {*choice.listing.options.declared_markers, *scan.spelled_names()}
            # Those of pytest and its plugins are offered only if one is close.
            nearest = suggest(name, filter(None, {*own, lookalike(name, choice.listing.markers)}))
            if not (place := scan.computed_somewhere()):
                hint = f"{nearest} A new marker goes in pytest's `markers`."
                raise UsageError(message, hint.strip())
            notes.append(f"{message}, unless {place} computes it. {nearest}")
    return notes
