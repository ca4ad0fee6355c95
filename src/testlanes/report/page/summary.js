// The run as a whole: its totals and problems at the top, and what else it said at the bottom.

function tally(title, view, items) {
  const counts = occurring(countByStatus(items));
  const segments = counts.map(([status, count]) => {
    const segment = el(`span.${status}`, { title: `${number(count)} ${status}` });
    segment.style.flexGrow = count;
    return segment;
  });
  const links = counts.map(([status, count]) =>
    button(`.count.${status}`, () => showInTable({ view, statuses: [status] }),
      el("b", number(count)), " ", status));
  return el("div.card.tally",
    el("h3", title, el("span.aside", number(items.length))),
    el("div.meter", segments),
    el("div.counts", links));
}

function overview(run) {
  return el("div", { id: "overview" },
    run.problems.map((problem) => el("p.problem.failed", problem)),
    el("div.tallies", tally("Tests", "tests", run.tests), tally("Files", "files", run.files)),
    pairs(run.facts),
    inSteps(run.notes, 5, (note) => el("p.note", note)));
}

function entry(name, lane, text) {
  return el("div.entry", el("span", el("span.name", name), " ", laneTag(lane)), el("span.muted", text));
}

function leftOutSection(run) {
  if (!run.leftOut.length) return null;
  const steps = [...groupBy(run.leftOut, (file) => file.step).values()];
  steps.sort((one, other) => other[0].skipListed - one[0].skipListed);
  const folds = steps.map((files) => fold(
    [el("b", files[0].step), el("span.aside", counted(files.length, "file"))],
    () => inSteps(files, 50, (file) => entry(file.path, file.lane, file.reason)),
    files[0].skipListed));
  return section("left-out", "Left out", el("div.card", folds));
}

function warningsSection(run) {
  if (!run.warnings.length) return null;
  const draw = ({ message, location, nodeid, count }) => el("div.warning",
    el("span.tag", `${number(count)}×`),
    el("div", el("p.message", message), el("p.muted", location, nodeid && `, first in ${nodeid}`)));
  return section("warnings", "Warnings", el("div.card", inSteps(run.warnings, 10, draw)));
}

function coverageSection(run) {
  return run.coverage && section("coverage", "Coverage", codeBlock("Coverage report", run.coverage));
}
