// The dialog, which shows all that is known of a file, a test or a process.

const REASONS = { first: "first run", resume: "resume", isolate: "isolated test", retry: "retry", split: "split off" };
// The lines that start the account of a fault in a log, the most telling kind first.
const FAULT_PATTERNS = [
  /^run-tests: (?!killed .*left behind).*/m,
  /^(?:Fatal Python error|Windows fatal exception).*/m,
  /^=+ (?:ERRORS|FAILURES) =+$/m,
];

function codeBlock(title, text, content = text) {
  if (!text) return null;
  const pre = el("pre", { tabIndex: 0 }, content);
  const copy = button(".copy", async () => {
    try {
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
    } catch {
      // A page served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(pre);
      copy.textContent = "Selected";
    }
  }, "Copy");
  copy.onblur = () => (copy.textContent = "Copy");
  return el("figure", el("figcaption", title, copy), pre);
}

/** Shows a stack, and highlights the lines that pytest marks with E or >. */
function stackBlock(title, text) {
  const pieces = text.split(/((?:^(?:E|>)(?: .*)?(?:\n|$))+)/m);
  const marked = pieces.map((piece, at) => (at % 2 ? el("mark", piece) : piece));
  return codeBlock(title, text, marked);
}

/** Makes a block for each process's stack, which starts at a line such as `=== rank 1 ===`. */
function stacksByProcess(detail) {
  const [first, ...rest] = detail.split(/^=== (.+) ===\n/m);
  const others = rest.flatMap((title, at) => (at % 2 ? [] : [stackBlock(title, rest[at + 1].trimEnd())]));
  return [stackBlock("Stack", first.trimEnd()), others];
}

function artifactList({ artifacts }) {
  return expandingList(artifacts, 5, ({ title, path, wasDeleted }) =>
    (wasDeleted ? el("p.muted", `Artifact: ${title}`) : codeBlock(`Artifact: ${title}`, path)));
}

function messageAndStack({ message = "", detail = "" }) {
  const isInStack = detail && message.split("\n").every((line) => detail.includes(line.trim()));
  return [message && !isInStack && el("p.message", message), stacksByProcess(detail)];
}

function headline(status, name, aside) {
  return [badge(status), breakableName(name), el("span.aside", aside)];
}

function tryBody(test) {
  const facts = [
    test.phase && `in ${test.phase}`,
    test.line && `line ${test.line}`,
    test.attempt !== null && test.file.attempts.length > 1 && `process ${test.attempt + 1}`,
    durationText(test.duration),
    test.repeats,
    { new: "new since the baseline", known: "it failed in the baseline too" }[test.since],
  ];
  return [
    el("p.muted", facts.filter(Boolean).join(" · ")),
    messageAndStack(test),
    codeBlock("Captured output", test.output),
    isFailure(test) && test.attempt !== null && artifactList(test.file.attempts[test.attempt]),
    codeBlock("To reproduce this test with plain pytest", test.command),
    test.properties && factList(test.properties),
    expandingList(test.earlier ?? [], 10, (earlier, at) => {
      const summary = headline(earlier.status, `Try ${at + 1}`, firstLine(earlier.message));
      return fold(summary, () => [tryBody(earlier), processOfTry(earlier, at + 1)], test.status === "flaky");
    }),
  ];
}

/** Makes the fold of the process in which a try ran. A test's only try has no `tryNumber`. */
function processOfTry(test, tryNumber) {
  const attempt = test.file.attempts[test.attempt];
  return attempt ? attemptFold(attempt, false, test, tryNumber) : null;
}

function testRowInFile(test) {
  const message = test.message || test.earlier?.at(-1).message;
  return row(stateOfTest(test), test.status, test.name, null, firstLine(message));
}

function faultFold(fault, open) {
  const title = fault.status === "not-run" ? "Interrupted" : "Outside any test";
  const summary = headline(fault.status, title, firstLine(fault.message));
  return fold(summary, () => messageAndStack(fault), open);
}

function allowedExitFold(exit) {
  const summary = headline(exit.status, "Excused by allow-at-exit", firstLine(exit.message));
  return fold(summary, () => messageAndStack(exit), true);
}

function endingText(attempt) {
  const exit = attempt.exitCode === null ? "no exit code" : `exit ${attempt.exitCode}`;
  const ending = attempt.signal || exit;
  return attempt.allowedExit ? `${ending} (allowed)` : ending;
}

function attemptFacts(attempt) {
  return factList([
    ["Started at", durationText(attempt.started)],
    ["Start-up", `${durationText(attempt.startup)} (${attempt.launcher})`],
    ["Tests", durationText(attempt.inTests)],
    ["Shutdown and other", durationText(Math.max(0, attempt.duration - attempt.startup - attempt.inTests))],
    ["Ended with", endingText(attempt)],
    ["Peak memory", sizeText(attempt.memory)],
    ["Worker", attempt.worker],
    ["Slot", String(attempt.slot)],
    ["Ranks", attempt.ranks.length && String(attempt.ranks.length)],
    ["Devices", attempt.devices.join(", ")],
    ["Device memory declared", sizeText(attempt.declared)],
    ["Device memory taken", sizeText(attempt.taken)],
  ]);
}

/** Returns the other attempts that held one of this attempt's devices at the same time. */
function neighbours(attempt) {
  return attempt.run.attempts.filter((other) => other !== attempt && other.worker === attempt.worker
    && other.devices.some((device) => attempt.devices.includes(device))
    && Math.min(endOf(other), endOf(attempt)) - Math.max(other.started, attempt.started) > ROUNDING);
}

function neighbourList(attempt) {
  const others = neighbours(attempt);
  if (!others.length) return null;
  const draw = (it) => fileRow(it.file, it.status, it.declared && `declared ${sizeText(it.declared)}`, it);
  return el("div.neighbours", el("p.muted", "It shared a device with:"), expandingList(others, 5, draw));
}

/** Returns where the line starts that reports the test's failure, or else any fault; or -1. */
function faultOffset(log, test) {
  const headings = test ? [`run-tests: ${nodeidOf(test)} `, `_ ${test.name.replaceAll("::", ".")} _`] : [];
  const offsets = [...headings.map((text) => log.indexOf(text)), ...FAULT_PATTERNS.map((it) => log.search(it))];
  const at = offsets.find((offset) => offset >= 0);
  return at === undefined ? -1 : log.lastIndexOf("\n", at) + 1;
}

/** Shows a log, scrolled to the fault, or else to its end. */
function scrolledLog(title, log, test) {
  const from = faultOffset(log, test);
  const to = `${log}\n`.indexOf("\n", from);
  const fault = from >= 0 && el("mark.fault", log.slice(from, to));
  const block = codeBlock(title, log, fault ? [log.slice(0, from), fault, log.slice(to)] : log);
  block.classList.add("log");
  const pre = block.lastChild;
  requestAnimationFrame(() => pre.scrollTo(0, fault ? fault.offsetTop - 8 : pre.scrollHeight));
  return block;
}

function logBlock(title, { log, logPath }, file, test) {
  if (log) return scrolledLog(`${title}: ${logPath}`, log, test);
  if (!logPath) return null;
  let why = "Only the logs of red and flaky files are in this page";
  if (log === "") why = "The log was empty or gone when this page was written";
  else if (file.wantsLogs) why = "This page had no room left for the log";
  return el("p.muted", `${why}: `, el("code", logPath));
}

function attemptFold(attempt, open, test = null, tryNumber = null) {
  const facts = [REASONS[attempt.reason], endingText(attempt), durationText(attempt.duration)];
  if (attempt.ranks.length) facts.push(counted(attempt.ranks.length, "rank"));
  if (attempt.leaked.length) facts.push(`leaked ${counted(attempt.leaked.length, "process")}`);
  let name = `Process ${attempt.index + 1}${attempt.log ? " and its log" : ""}`;
  if (tryNumber) name += ` (try ${tryNumber})`;
  const summary = [el(`span.dot.${attempt.status}`), el("span", name), el("span.aside", facts.join(" · "))];
  const isOtherThanFilesFault = attempt.fault && attempt.fault.message !== attempt.file.fault?.message;
  return fold(summary, () => [
    attemptFacts(attempt),
    isOtherThanFilesFault && faultFold(attempt.fault, true),
    attempt.allowedExit && allowedExitFold(attempt.allowedExit),
    !test && artifactList(attempt),
    codeBlock("Left running", attempt.leaked.join("\n")),
    attempt.command !== attempt.file.attempts[0].command && codeBlock("Command", attempt.command),
    neighbourList(attempt),
    codeBlock("Files that this process had served, any of which may be to blame", attempt.served.join("\n")),
    logBlock(attempt.ranks.length ? "The wrapper's log" : "Log", attempt, attempt.file, test),
    attempt.ranks.map((rank, at) => logBlock(`Log of rank ${at}`, rank, attempt.file, test)),
  ], open);
}

function splitText(file) {
  const pieces = file.attempts.filter((attempt) => attempt.reason === "split").length;
  if (file.isDivided) return "divided among shards";
  return pieces ? `split in ${number(pieces + 1)}` : "";
}

function fileHeading(file) {
  const facts = presentCounts(file.counts).map(([status, count]) => countText(status, count));
  if (file.deselected) facts.push(`${number(file.deselected)} deselected`);
  if (file.masked) facts.push(`${number(file.masked)} masked`);
  if (splitText(file)) facts.push(splitText(file));
  facts.push(durationText(file.duration));
  return [badge(file.status), breakableName(file.path), laneTag(file.lane), el("span.aside", facts.join(" · "))];
}

function fileBody(file, openAttempt) {
  const tests = file.tests.filter(needsAttention).sort(byRank);
  // The process that was asked for comes first, since it may be one of thousands.
  const attempts = [openAttempt, ...file.attempts.filter((each) => each !== openAttempt)];
  return [
    file.message && el("p.message", file.message),
    file.fault && faultFold(file.fault, true),
    expandingList(tests, 10, testRowInFile),
    expandingList(attempts.filter(Boolean), 5, (attempt) => attemptFold(attempt, attempt === openAttempt)),
    codeBlock("To reproduce this file with plain pytest", file.attempts[0]?.command),
  ];
}

function fileView(file, process) {
  const openAttempt = file.attempts[process - 1] ?? (file.attempts.length === 1 ? file.attempts[0] : null);
  const listing = { view: "tests", "of-file": file.path, "of-lane": file.lane };
  // A file that shared a device may be of another lane than the one that the page shows.
  if (currentState()["in-lane"]) listing["in-lane"] = file.lane;
  return [
    fileHeading(file),
    fileBody(file, openAttempt),
    file.tests.length && link(".more", listing, `List its ${counted(file.tests.length, "test")}`),
  ];
}

function testView(test) {
  const { file } = test;
  return [
    [badge(test.status), breakableName(nodeidOf(test)), laneTag(file.lane)],
    tryBody(test),
    processOfTry(test, test.earlier ? test.earlier.length + 1 : null),
    link(".more", stateOfFile(file), "Show its file"),
  ];
}

/** Returns [heading, ...body] for the test or the file that the address names. */
function viewOf(run, state) {
  const files = run.files.filter((file) => file.lane === (state.lane ?? ""));
  if (state.test) {
    for (const file of files.filter(({ prefix }) => state.test.startsWith(prefix))) {
      const test = file.tests.find(({ name }) => file.prefix + name === state.test);
      if (test) return testView(test);
    }
  }
  const file = files.find(({ path }) => path === state.file);
  if (file) return fileView(file, state.process);
  return [breakableName(state.test ?? state.file), el("p", "This report does not have it.")];
}

function setUpDialog(run) {
  const dialog = document.getElementById("details");
  const close = () => go(stateWithoutDialog());
  // A selection that is dragged out of the card ends in a click on the backdrop too.
  let wasPressedOnBackdrop = false;
  dialog.addEventListener("pointerdown", (event) => (wasPressedOnBackdrop = event.target === dialog));
  dialog.addEventListener("click", (event) => {
    if (wasPressedOnBackdrop && event.target === dialog) close();
  });
  dialog.addEventListener("cancel", close);
  onAddressChange((state) => {
    if (!state.test && !state.file) {
      dialog.close();
      return;
    }
    const [heading, ...body] = viewOf(run, state);
    const closer = button(".close", close, "Close");
    fill(dialog, el("div.card", el("h3", heading, closer), body));
    if (!dialog.open) dialog.showModal();
    closer.focus();
    dialog.scrollTop = 0;
  });
}
