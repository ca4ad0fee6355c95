// The sections that list problems: failures, changes, what did not run, flaky tests and leaks.

/** Makes the tag that says whether these failures are new since the baseline, if there is one. */
function sinceTag(culprits) {
  const fresh = culprits.filter((culprit) => culprit.since === "new").length;
  if (!culprits[0].since) return null;
  if (!fresh) return el("span.tag", "failed before");
  return el("span.tag.new", fresh < culprits.length ? `${number(fresh)} new` : "new");
}

function row(state, status, title, tags, why) {
  return link(".row", state, badge(status), el("span.who", breakableName(title), " ", tags), el("span.why", why));
}

function testRow(test, why, tag = null) {
  return row(stateOfTest(test), test.status, nodeidOf(test), [laneTag(test.file.lane), tag], why);
}

function fileRow(file, status, why, attempt = null) {
  return row(stateOfFile(file, attempt), status, file.path, laneTag(file.lane), why);
}

/** Makes the row of a failed test, or of a file's fault. */
function culpritRow(blamed) {
  const { file, status, message, repeats } = blamed;
  const why = [repeats, firstLine(message)].filter(Boolean).join(": ");
  if (isTest(blamed)) return testRow(blamed, why, sinceTag([blamed]));
  const tags = [el("span.tag", "whole file"), laneTag(file.lane), sinceTag([blamed])];
  return row(stateOfFile(file), status, file.path, tags, why);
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
  if (!run.causes.length) return null;
  return section("failures", "What broke",
    el("div.card.rows", expandingList(run.causes, 50, causeRow)),
    codeBlock(`To rerun ${run.lane ? "these" : "all"} failures, in the suite's root folder`, run.rerun),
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

/** Lists what was running when the run was stopped: a test, or else its process. */
function interruptedSection(run) {
  const attempts = run.attempts.filter((attempt) => attempt.fault?.status === "not-run");
  return listSection("interrupted", "Interrupted", attempts, 50, (attempt) => {
    const { file, fault, index } = attempt;
    const test = file.tests.find((it) => it.status === "not-run" && it.attempt === index);
    if (test) return testRow(test, firstLine(test.message));
    return fileRow(file, "not-run", firstLine(fault.message), attempt);
  });
}

function notRunSection(run) {
  const files = run.files.filter((file) => file.status === "not-run" || file.counts["not-run"]);
  const reasonOf = (file) => file.message || file.fault?.message
    || file.tests.find((test) => test.status === "not-run")?.message || "No reason was recorded";
  const drawFile = (file) =>
    fileRow(file, "not-run", file.counts["not-run"] ? counted(file.counts["not-run"], "test") : "the whole file");
  const drawGroup = ([reason, group]) => groupFold(el("span", reason), group, "file", drawFile, group.length <= 5);
  return listSection("not-run", "Not run", [...Map.groupBy(files, reasonOf)], 10, drawGroup);
}

function flakySection(run) {
  const listOfTries = (tries) => el("ol.tries",
    tries.map(({ status, message }) => el("li", `${status}: ${firstLine(message)}`)), el("li", "passed"));
  const faultsOf = (file) => file.attempts.map((attempt) => attempt.fault).filter(Boolean);
  const tests = run.tests.filter((test) => test.status === "flaky");
  // A retry has cleared these files' faults, though a test may still have failed.
  const files = run.files.filter((file) => !file.fault && faultsOf(file).length && needsAttention(file));
  const draw = (item) => (isTest(item)
    ? testRow(item, listOfTries(item.earlier ?? []))
    : fileRow(item, "flaky", listOfTries(faultsOf(item))));
  return listSection("flaky", "Flaky", [...tests, ...files], 50, draw);
}

function knownSection(run) {
  const groups = [...Map.groupBy(run.tests.filter((test) => test.known), (test) => test.known).values()];
  groups.sort((one, other) => other.length - one.length);
  const draw = (tests) => groupFold(el("b", tests[0].known), tests, "test", (test) => testRow(test, ""));
  return listSection("known", "Known failures", groups, 20, draw, "div.card");
}

function leaksOf({ leaked, notGivenBack, declared, taken }) {
  const leaks = leaked.map((process) => `left ${process} running`);
  if (notGivenBack) leaks.push(`did not give back ${sizeText(notGivenBack)} of device memory`);
  if (declared && taken > declared) {
    leaks.push(`took ${sizeText(taken)} of device memory, and declared ${sizeText(declared)}`);
  }
  return leaks;
}

function leaksSection(run) {
  const leaks = run.attempts.flatMap((attempt) => leaksOf(attempt).map((leak) => [attempt, leak]));
  const draw = ([attempt, leak]) => fileRow(attempt.file, attempt.file.status, leak, attempt);
  return listSection("leaks", "Leaks", leaks, 10, draw);
}
