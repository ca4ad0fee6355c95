// The sections about the run as a whole: totals, left-out files, warnings, coverage and plugins.

function tally(title, view, items) {
  const counts = presentCounts(countByStatus(items));
  const segments = counts.map(([status, count]) => {
    const segment = el(`span.${status}`, { title: countText(status, count) });
    segment.style.flexGrow = count;
    return segment;
  });
  const links = counts.map(([status, count]) =>
    link(`.count.${status}`, { view, status }, el("b", number(count)), " ", statusText(status, count)));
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

function leftOutSection(run) {
  const steps = [...Map.groupBy(run.leftOut, (file) => file.step).values()];
  steps.sort((one, other) => other[0].skipListed - one[0].skipListed);
  const drawFile = (file) => el("div.entry", breakableName(file.path), el("span.muted", file.reason));
  const drawStep = (files) => groupFold(el("b", files[0].step), files, "file", drawFile, files[0].skipListed);
  return listSection("left-out", "Left out", steps, steps.length, drawStep, "div.card");
}

function warningsSection(run) {
  const draw = ({ message, location, nodeid, count }) => el("div.warning",
    el("span.tag", `${number(count)}×`),
    el("div", el("p.message", message), el("p.muted", location, nodeid && `, first in ${nodeid}`)));
  return listSection("warnings", "Warnings", run.warnings, 10, draw, "div.card");
}

function textSection(id, title, caption, text) {
  return text ? section(id, title, codeBlock(caption, text)) : null;
}
