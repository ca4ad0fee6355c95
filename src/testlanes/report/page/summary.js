// The sections about the run as a whole: totals, left-out files, warnings, coverage and plugins.

/** Makes a bar of the items' statuses, and for each status a link to the table in `state`. */
function statusCounts(items, state) {
  const counts = presentCounts(countByStatus(items));
  const segments = counts.map(([status, count]) => {
    const segment = el(`span.${status}`, { title: countText(status, count) });
    segment.style.flexGrow = count;
    return segment;
  });
  const links = counts.map(([status, count]) =>
    link(`.count.${status}`, { ...state, status }, el("b", number(count)), " ", statusText(status, count)));
  return [el("div.meter", segments), el("div.counts", links)];
}

function tally(title, view, items) {
  return el("div.card.tally", el("h3", title, el("span.aside", number(items.length))), statusCounts(items, { view }));
}

function laneTotals({ lane, files, tests, totals }) {
  const choose = () => {
    chooseLane(lane);
    // The button is gone once the page has been drawn again.
    document.getElementById("lane").focus({ preventScroll: true });
  };
  const worst = files.length ? badge(files[0].status) : null;
  return el("div.lane",
    el("div", el("h3", worst, button(".link", choose, lane, { title: "Show only this lane" })), el("p.muted", totals)),
    el("div", statusCounts(tests, { view: "tests", "in-lane": lane })));
}

function overviewSection(run) {
  return section("overview", "Totals",
    el("div.tallies", tally("Tests", "tests", run.tests), tally("Files", "files", run.files)),
    !run.lane && run.lanes.length && el("div.card", el("h3", "By lane"), run.lanes.map(laneTotals)),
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

function warningsSection(run, title) {
  const draw = ({ message, location, nodeid, count }) => el("div.warning",
    el("span.tag", `${number(count)}×`),
    el("div", el("p.message", message), el("p.muted", location, nodeid && `, first in ${nodeid}`)));
  return listSection("warnings", title, run.warnings, 10, draw, "div.card");
}

function textSection(id, title, caption, text) {
  return text ? section(id, title, codeBlock(caption, text)) : null;
}
