// What needs a look, worst first: failures, then what did not run, then flaky tests.

const OPEN_AT_FIRST = 3;

function fileCards(files) {
  return inSteps(files, 15, (file, at) =>
    el("article.card", el("h3", fileHeading(file)), fileBody(file, { openFirst: at < OPEN_AT_FIRST })));
}

/** One cause often fails many tests, and is better seen once. */
function commonMessages(run) {
  const groups = groupBy(run.tests.filter(isFailure), (test) => firstLine(test.message));
  const common = [...groups].filter(([message, tests]) => message && tests.length >= 3);
  if (!common.length) return null;
  common.sort(([, some], [, others]) => others.length - some.length);
  const draw = ([message, tests]) => button(
    ".cause", () => showInTable({ only: { label: message, items: tests } }),
    el("span.tag", `${number(tests.length)}×`), el("span.name", message));
  return el("div.card", el("h3", "Most common messages"), inSteps(common, 5, draw));
}

const hasFailed = (file) => isFailure(file) || FAILURES.some((status) => file.counts[status]);

function failuresSection(run) {
  const files = run.files.filter(hasFailed);
  return files.length && section("failures", "Failures", commonMessages(run), fileCards(files));
}

function notRunSection(run) {
  const files = run.files.filter((file) => file.status === "not-run" || file.counts["not-run"]);
  if (!files.length) return null;
  const reasonOf = (file) => file.message || file.fault?.message
    || file.tests.find((test) => test.status === "not-run")?.message || "No reason was recorded";
  const draw = (file) => entry(
    button(".link", () => showFile(file), file.path),
    file.lane,
    file.counts["not-run"] ? counted(file.counts["not-run"], "test") : "the whole file");
  const folds = inSteps([...groupBy(files, reasonOf)], 10, ([reason, group]) => fold(
    headline("not-run", reason, counted(group.length, "file")),
    () => inSteps(group, 50, draw),
    group.length <= 5));
  return section("not-run", "Not run", el("div.card", folds));
}

function flakySection(run) {
  const isFlaky = (file) => file.status === "flaky" || file.counts.flaky;
  const files = run.files.filter((file) => isFlaky(file) && !hasFailed(file));
  return files.length && section("flaky", "Flaky", fileCards(files));
}
