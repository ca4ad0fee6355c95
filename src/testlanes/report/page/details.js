// All that is known of a file, a test or a process: in the list of failures, and in the dialog.

const REASONS = {
  first: "first run", resume: "resume", isolate: "isolated test", retry: "retry", split: "share",
};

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

/** A stack, with the lines that pytest marks with E or > picked out. */
function stackBlock(text = "") {
  const pieces = text.split(/((?:^(?:E|>)(?: .*)?(?:\n|$))+)/m);
  const marked = pieces.map((piece, at) => (at % 2 ? el("mark", piece) : piece));
  return codeBlock("Stack", text, marked);
}

function messageAndStack({ message = "", detail = "" }) {
  const isInStack = detail && message.split("\n").every((line) => detail.includes(line.trim()));
  return [message && !isInStack && el("p.message", message), stackBlock(detail)];
}

function headline(status, name, aside) {
  return [badge(status), el("span.name", name), el("span.aside", aside)];
}

function tryBody(test) {
  const facts = [
    test.phase && `in ${test.phase}`,
    test.line && `line ${test.line}`,
    test.attempt !== null && test.file.attempts.length > 1 && `process ${test.attempt + 1}`,
    durationText(test.duration),
  ];
  return [
    el("p.muted", facts.filter(Boolean).join(" · ")),
    messageAndStack(test),
    codeBlock("Captured output", test.output),
    test.properties && pairs(test.properties),
    inSteps(test.earlier ?? [], 10, (earlier, at) => {
      const summary = headline(earlier.status, `Try ${at + 1}`, firstLine(earlier.message));
      return fold(summary, () => tryBody(earlier), at === 0 && test.status === "flaky");
    }),
  ];
}

function testFold(test, open) {
  const message = test.message || test.earlier?.at(-1).message;
  return fold(headline(test.status, test.name, firstLine(message)), () => tryBody(test), open);
}

function faultFold(fault, open) {
  const summary = headline(fault.status, "Outside any test", firstLine(fault.message));
  return fold(summary, () => messageAndStack(fault), open);
}

function endingText(attempt) {
  return attempt.signal || (attempt.exitCode === null ? "no exit code" : `exit ${attempt.exitCode}`);
}

function attemptFacts(attempt) {
  return pairs([
    ["Started at", durationText(attempt.started)],
    ["Start-up", `${durationText(attempt.startup)} (${attempt.launcher})`],
    ["Tests", durationText(attempt.duration - attempt.startup)],
    ["Ended with", endingText(attempt)],
    ["Peak memory", sizeText(attempt.memory)],
    ["Worker", attempt.worker],
    ["Slot", String(attempt.slot)],
    ["Devices", attempt.devices.join(", ")],
  ]);
}

function logBlock({ log, logPath, file }) {
  if (log) {
    const block = codeBlock(`Log: ${logPath}`, log);
    // What went wrong is at the end.
    requestAnimationFrame(() => block.lastChild.scrollTo(0, block.lastChild.scrollHeight));
    return block;
  }
  if (!logPath) return null;
  let why = "Only the logs of red and flaky files are in this page";
  if (log === "") why = "The log was empty or gone when this page was written";
  else if (file.wantsLogs) why = "This page had no room left for the log";
  return el("p.muted", `${why}: `, el("code", logPath));
}

function attemptFold(attempt, open) {
  const facts = [REASONS[attempt.reason], endingText(attempt), durationText(attempt.duration)];
  if (attempt.leaked.length) facts.push(`leaked ${counted(attempt.leaked.length, "process")}`);
  const name = `Process ${attempt.index + 1}${attempt.log ? " and its log" : ""}`;
  const summary = [el(`span.dot.${attempt.status}`), el("span", name), el("span.aside", facts.join(" · "))];
  const isNews = attempt.fault && attempt.fault.message !== attempt.file.fault?.message;
  return fold(summary, () => [
    attemptFacts(attempt),
    isNews && faultFold(attempt.fault, true),
    codeBlock("Left running", attempt.leaked.join("\n")),
    attempt.command !== attempt.file.attempts[0].command && codeBlock("Command", attempt.command),
    logBlock(attempt),
  ], open);
}

function fileHeading(file) {
  const facts = occurring(file.counts).map(([status, count]) => `${number(count)} ${status}`);
  if (file.deselected) facts.push(`${number(file.deselected)} deselected`);
  if (file.masked) facts.push(`${number(file.masked)} masked`);
  facts.push(durationText(file.duration));
  return [
    badge(file.status),
    el("span.name", file.path),
    laneTag(file.lane),
    el("span.aside", facts.join(" · ")),
  ];
}

function fileBody(file, { openFirst = true, openAttempt = null } = {}) {
  const tests = file.tests.filter(needsAttention).sort(byRank);
  // The process that was asked for comes first, since it may be one of thousands.
  const attempts = [openAttempt, ...file.attempts.filter((each) => each !== openAttempt)];
  return [
    file.message && el("p.message", file.message),
    file.fault && faultFold(file.fault, openFirst),
    inSteps(tests, 10, (test, at) => testFold(test, openFirst && !file.fault && at === 0)),
    inSteps(attempts.filter(Boolean), 5, (attempt) => attemptFold(attempt, attempt === openAttempt)),
    codeBlock("Reproduce with plain pytest", file.attempts[0]?.command),
  ];
}

function showDialog(heading, ...body) {
  const dialog = document.getElementById("details");
  const close = button(".close", () => dialog.close(), "Close");
  fill(dialog, el("div.card", el("h3", heading, close), body));
  dialog.onclick = (event) => event.target === dialog && dialog.close();
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

function showFile(file, openAttempt = file.attempts.length === 1 ? file.attempts[0] : null) {
  const listTests = () => {
    document.getElementById("details").close();
    showInTable({ only: { label: file.path, items: file.tests } });
  };
  showDialog(
    fileHeading(file),
    fileBody(file, { openAttempt }),
    file.tests.length && button(".more", listTests, `List its ${counted(file.tests.length, "test")}`),
  );
}

function showTest(test) {
  const attempt = test.file.attempts[test.attempt];
  showDialog(
    [badge(test.status), el("span.name", test.file.prefix + test.name), laneTag(test.file.lane)],
    tryBody(test),
    attempt && attemptFold(attempt, false),
    button(".more", () => showFile(test.file), "Show its file"),
  );
}
