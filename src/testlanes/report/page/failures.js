// What broke, a line for each cause; then what has changed, what did not run, and what is flaky.

function sinceTag(culprits) {
  const fresh = culprits.filter((culprit) => culprit.since === "new").length;
  if (!culprits[0].since) return null;
  if (!fresh) return el("span.tag", "failed before");
  return el("span.tag.new", fresh < culprits.length ? `${number(fresh)} new` : "new");
}

function row(state, status, title, tags, why) {
  return link(".row", state, badge(status), el("span.who", breakableName(title), " ", tags), el("span.why", why));
}

/** `blamed` is a test, or a file's fault. */
function culpritRow(blamed) {
  const { file, status, message, repeats } = blamed;
  const why = [repeats, firstLine(message)].filter(Boolean).join(": ");
  const tags = [laneTag(file.lane), sinceTag([blamed])];
  return isTest(blamed)
    ? row(stateOfTest(blamed), status, file.prefix + blamed.name, tags, why)
    : row(stateOfFile(file), status, file.path, [el("span.tag", "whole file"), tags], why);
}

function causeRow({ status, headline, culprits }) {
  if (culprits.length === 1) return culpritRow(culprits[0]);
  const files = new Set(culprits.map((culprit) => culprit.file.path));
  const where = files.size === 1 ? breakableName([...files][0]) : counted(files.size, "file");
  const devices = new Set(culprits.flatMap(({ file, attempt }) => file.attempts[attempt ?? 0]?.devices));
  const [device] = devices;
  const who = el("span.who", el("b", counted(culprits.length, "failure")), " in ", where, " ",
    devices.size === 1 && device && el("span.tag", `all on device ${device}`), sinceTag(culprits));
  const newFirst = culprits.toSorted((one, other) => (other.since === "new") - (one.since === "new"));
  const node = fold(el("span.row", badge(status), who, el("span.why", headline)),
    () => expandingList(newFirst, 50, culpritRow), culprits.length <= 3);
  node.classList.add("cause");
  return node;
}

function failuresSection(run) {
  return run.causes.length && section("failures", "What broke",
    el("div.card.rows", expandingList(run.causes, 50, causeRow)),
    codeBlock("To rerun all failures, in the suite's root folder", run.rerun),
    codeBlock("If an earlier test is the cause, this names it", run.bisect));
}

function changesSection({ comparison }) {
  if (!comparison) return null;
  const draw = (why) => (change) => {
    const { path, lane, nodeid } = change;
    const state = nodeid ? { test: nodeid, lane } : { file: path, lane };
    return row(state, "passed", nodeid || path, laneTag(lane), why(change));
  };
  const times = ({ before, now }) => `${durationText(before)} to ${durationText(now)}`;
  const list = (title, changes, why) => el("div.card.rows",
    el("h3", title, el("span.aside", number(changes.length))), expandingList(changes, 10, draw(why)));
  return section("changes", "Changes",
    el("p.muted", `Since ${comparison.baseline}`),
    list("Fixed", comparison.fixed, () => "it failed before"),
    list("Slower", comparison.slower, times));
}

/** What was running when the run was stopped: a test, or else its process. */
function interruptedSection(run) {
  const attempts = run.attempts.filter((attempt) => attempt.fault?.status === "not-run");
  const draw = (attempt) => {
    const { file, fault } = attempt;
    const test = file.tests.find((it) => it.status === "not-run" && file.attempts[it.attempt] === attempt);
    return test
      ? row(stateOfTest(test), "not-run", file.prefix + test.name, laneTag(file.lane), firstLine(test.message))
      : row(stateOfFile(file, attempt), "not-run", file.path, laneTag(file.lane), firstLine(fault.message));
  };
  return attempts.length && section("interrupted", "Interrupted", el("div.card.rows", expandingList(attempts, 50, draw)));
}

function notRunSection(run) {
  const files = run.files.filter((file) => file.status === "not-run" || file.counts["not-run"]);
  if (!files.length) return null;
  const reasonOf = (file) => file.message || file.fault?.message
    || file.tests.find((test) => test.status === "not-run")?.message || "No reason was recorded";
  const draw = (file) => row(stateOfFile(file), "not-run", file.path, laneTag(file.lane),
    file.counts["not-run"] ? counted(file.counts["not-run"], "test") : "the whole file");
  const folds = expandingList([...groupBy(files, reasonOf)], 10, ([reason, group]) => fold(
    [el("span", reason), el("span.aside", counted(group.length, "file"))],
    () => expandingList(group, 50, draw),
    group.length <= 5));
  return section("not-run", "Not run", el("div.card.rows", folds));
}

function flakySection(run) {
  const listOfTries = (tries) => el("ol.tries",
    tries.map(({ status, message }) => el("li", `${status}: ${firstLine(message)}`)), el("li", "passed"));
  const faultsOf = (file) => file.attempts.map((attempt) => attempt.fault).filter(Boolean);
  const tests = run.tests.filter((test) => test.status === "flaky");
  const files = run.files.filter((file) => !file.fault && faultsOf(file).length
    && (file.status === "flaky" || isFailure(file)));
  const draw = (item) => (isTest(item)
    ? row(stateOfTest(item), "flaky", item.file.prefix + item.name, laneTag(item.file.lane), listOfTries(item.earlier ?? []))
    : row(stateOfFile(item), "flaky", item.path, laneTag(item.lane), listOfTries(faultsOf(item))));
  const all = [...tests, ...files];
  return all.length && section("flaky", "Flaky", el("div.card.rows", expandingList(all, 50, draw)));
}

function knownSection(run) {
  const reasons = [...groupBy(run.tests.filter((test) => test.known), (test) => test.known).values()];
  reasons.sort((one, other) => other.length - one.length);
  const drawTest = (test) =>
    row(stateOfTest(test), test.status, test.file.prefix + test.name, laneTag(test.file.lane));
  const draw = (tests) => fold(
    [el("b", tests[0].known), el("span.aside", counted(tests.length, "test"))],
    () => el("div.rows", expandingList(tests, 50, drawTest)),
    false);
  return reasons.length && section("known", "Known failures", el("div.card", expandingList(reasons, 20, draw)));
}

function leaksSection(run) {
  const leaks = run.attempts.flatMap((attempt) => [
    ...attempt.leaked.map((process) => `left ${process} running`),
    attempt.notGivenBack && `did not give back ${sizeText(attempt.notGivenBack)} of device memory`,
    attempt.declared > 0 && attempt.taken > attempt.declared
      && `took ${sizeText(attempt.taken)} of device memory, and declared ${sizeText(attempt.declared)}`,
  ].filter(Boolean).map((what) => [attempt, what]));
  const draw = ([attempt, what]) => {
    const { file } = attempt;
    return row(stateOfFile(file, attempt), file.status, file.path, laneTag(file.lane), what);
  };
  return leaks.length && section("leaks", "Leaks", el("div.card.rows", expandingList(leaks, 10, draw)));
}
