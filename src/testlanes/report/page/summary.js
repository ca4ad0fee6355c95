// The run as a whole: its totals, and what else it said.

function tally(title, view, items) {
  const counts = presentCounts(countByStatus(items));
  const segments = counts.map(([status, count]) => {
    const segment = el(`span.${status}`, { title: `${number(count)} ${status}` });
    segment.style.flexGrow = count;
    return segment;
  });
  const links = counts.map(([status, count]) =>
    link(`.count.${status}`, { view, status }, el("b", number(count)), " ", status));
  return el("div.card.tally",
    el("h3", title, el("span.aside", number(items.length))),
    el("div.meter", segments),
    el("div.counts", links));
}

function overviewSection(run) {
  return section("overview", "Totals",
    el("div.tallies", tally("Tests", "tests", run.tests), tally("Files", "files", run.files)),
    factList(run.facts),
    expandingList(run.notes, 5, (note) => el("p.note", note)));
}

function entry(path, text) {
  return el("div.entry", breakableName(path), el("span.muted", text));
}

function leftOutSection(run) {
  if (!run.leftOut.length) return null;
  const steps = [...groupBy(run.leftOut, (file) => file.step).values()];
  steps.sort((one, other) => other[0].skipListed - one[0].skipListed);
  const folds = steps.map((files) => fold(
    [el("b", files[0].step), el("span.aside", counted(files.length, "file"))],
    () => expandingList(files, 50, (file) => entry(file.path, file.reason)),
    files[0].skipListed));
  return section("left-out", "Left out", el("div.card", folds));
}

function warningsSection(run) {
  if (!run.warnings.length) return null;
  const draw = ({ message, location, nodeid, count }) => el("div.warning",
    el("span.tag", `${number(count)}×`),
    el("div", el("p.message", message), el("p.muted", location, nodeid && `, first in ${nodeid}`)));
  return section("warnings", "Warnings", el("div.card", expandingList(run.warnings, 10, draw)));
}

function coverageSection(run) {
  return run.coverage && section("coverage", "Coverage", codeBlock("Coverage report", run.coverage));
}

function pluginsSection(run) {
  return run.pluginSummary && section("plugins", "Plugins", codeBlock("What they printed", run.pluginSummary));
}
