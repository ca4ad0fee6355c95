// The run, unpacked from the page's JSON. The files come worst first.

const FAILURES = ["timeout", "crashed", "error", "failed"];
const KNOWN = ["known-failure", "known-skip"];
const WORST_FIRST = [...FAILURES, "not-run", "flaky", "xpassed", "passed", ...KNOWN, "xfailed", "skipped", "empty"];
const RANK = Object.fromEntries(WORST_FIRST.map((status, rank) => [status, rank]));

const isFailure = (item) => RANK[item.status] < FAILURES.length;
const needsAttention = (item) => isFailure(item) || item.status === "flaky";
const byRank = (one, other) => RANK[one.status] - RANK[other.status];
const endOf = (attempt) => attempt.started + attempt.duration;
const isTest = (item) => "name" in item;
const nodeidOf = (test) => test.file.prefix + test.name;

/** Returns a status as it is written for `count` tests: "passed", or "known failures". */
function statusText(status, count = 1) {
  if (!KNOWN.includes(status)) return status;
  return status.replace("-", " ") + (count === 1 ? "" : "s");
}

const countText = (status, count) => `${number(count)} ${statusText(status, count)}`;

function unpackTry(file, name, status, duration, attempt, extras) {
  const test = { file, name, status, duration, attempt, ...extras };
  if (test.earlier) test.earlier = test.earlier.map((row) => unpackTry(file, name, ...row));
  return test;
}

function countByStatus(items) {
  const counts = {};
  for (const { status } of items) counts[status] = (counts[status] ?? 0) + 1;
  return counts;
}

/** Returns [status, count] for each status that occurs, worst first. */
function presentCounts(counts) {
  return WORST_FIRST.filter((status) => counts[status]).map((status) => [status, counts[status]]);
}

function unpackCulprit(run, { file: at, test, since }) {
  const file = run.files[at];
  return Object.assign(test === null ? file.fault : file.tests[test], { file, since });
}

function loadRun() {
  const run = JSON.parse(document.getElementById("data").textContent);
  for (const file of run.files) {
    file.tests = file.tests.map((row) => unpackTry(file, ...row));
    file.counts = countByStatus(file.tests);
    file.memory = highest(file.attempts, (attempt) => attempt.memory);
    file.startup = sum(file.attempts, (attempt) => attempt.startup);
    file.attempts.forEach((attempt, index) => Object.assign(attempt, { run, file, index }));
  }
  // A lane has the shape of a run, so that each section can draw either.
  run.lanes = run.lanes.map((lane) => ({ ...run, ...lane, files: run.files.filter((it) => it.lane === lane.lane) }));
  for (const part of [run, ...run.lanes]) {
    for (const cause of part.causes) cause.culprits = cause.culprits.map((it) => unpackCulprit(run, it));
    part.tests = part.files.flatMap((file) => file.tests);
    part.attempts = part.files.flatMap((file) => file.attempts);
  }
  return run;
}

/** Returns the part of the run that the page shows: the lane in the address, or else the whole. */
const shownPart = (run, state) => run.lanes.find(({ lane }) => lane === state["in-lane"]) ?? run;
