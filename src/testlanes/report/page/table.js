// Every file, test and left-out file, to search, sort and filter, a page at a time.

const PAGE_SIZE = 50;

/** Makes a column of numbers. The largest come first, since readers look for the slowest. */
function numeric(title, value, text = number, selector = "") {
  const cell = (item) => (value(item) ? text(value(item)) : "");
  return { title, value, cell, selector: `.number${selector}`, descending: true };
}

function tableViews(run) {
  const status = {
    title: "Status", selector: ".status",
    value: (item) => RANK[item.status], cell: (item) => badge(item.status),
  };
  const hasLanes = run.files.some((file) => file.lane);
  const lane = (value) => hasLanes && { title: "Lane", selector: ".minor", value, cell: value };
  const duration = {
    ...numeric("Duration", (item) => item.duration), cell: (item) => durationText(item.duration),
  };
  const count = (title, statuses) =>
    numeric(title, (file) => sum(statuses, (each) => file.counts[each] ?? 0), number, ".minor");
  const subject = (title, value, remarkOf) => ({ title, value, remarkOf, selector: ".subject" });
  const views = {
    files: {
      title: "Files",
      noun: "file",
      itemsOf: (part) => part.files,
      fileOf: (file) => file,
      textsOf: textsOfFile,
      stateOf: stateOfFile,
      columns: [
        status,
        subject("File", (file) => file.path, (file) => firstLine(file.fault?.message ?? file.message) || splitText(file)),
        lane((file) => file.lane),
        count("Passed", ["passed", "xpassed", "flaky"]),
        count("Failed", FAILURES),
        count("Skipped", ["skipped", "xfailed"]),
        run.tests.some((test) => KNOWN.includes(test.status)) && count("Known failures", KNOWN),
        numeric("Processes", (file) => file.attempts.length, number, ".minor"),
        numeric("Start-up", (file) => file.startup, durationText, ".minor"),
        duration,
        numeric("Memory", (file) => file.memory, sizeText, ".minor"),
      ].filter(Boolean),
    },
    tests: {
      title: "Tests",
      noun: "test",
      itemsOf: (part) => part.tests,
      fileOf: (test) => test.file,
      textsOf: textsOfTest,
      stateOf: stateOfTest,
      columns: [
        status,
        subject("Test", nodeidOf, (test) => firstLine(test.message)),
        lane((test) => test.file.lane),
        duration,
      ].filter(Boolean),
    },
  };
  if ([run, ...run.lanes].some((part) => part.leftOut.length)) {
    // A left-out file has neither a status nor a dialog.
    views["left-out"] = {
      title: "Left out",
      noun: "left-out file",
      itemsOf: (part) => part.leftOut,
      fileOf: (file) => file,
      textsOf: (file) => [file.path, file.step, file.reason],
      columns: [subject("File", (file) => file.path, (file) => `${file.step}: ${file.reason}`)],
    };
  }
  return views;
}

function sortedBy(items, { value }, descending) {
  const keys = items.map(value);
  const sign = descending ? -1 : 1;
  const compare = (a, b) => sign * (Number(keys[a] > keys[b]) - Number(keys[a] < keys[b]));
  return [...items.keys()].sort(compare).map((at) => items[at]);
}

class ResultsTable {
  constructor(run) {
    this.run = run;
    this.views = tableViews(run);
    this.state = {};
    this.tabs = Object.entries(this.views).map(([view, { title }]) =>
      button("", () => this.choose(view), `${title} `, el("b"), { value: view }));
    this.search = el("input", {
      type: "search", placeholder: "Search names, messages, stacks and output", ariaLabel: "Search",
      oninput: () => this.change({ q: this.search.value, view: this.viewFor(this.search.value) }),
    });
    this.chips = el("div.chips");
    this.head = el("tr");
    this.body = el("tbody");
    this.position = el("span.position.muted", { role: "status" });
    this.previous = button(".previous", () => this.turnToPage(this.page - 1), "Previous");
    this.next = button(".next", () => this.turnToPage(this.page + 1), "Next");
    this.node = el("div.card",
      el("div.toolbar", el("div.segmented", this.tabs), this.search),
      this.chips,
      el("div.scroll", el("table", el("thead", this.head), this.body)),
      el("div.toolbar", this.position, el("div.segmented", this.previous, this.next)));
    onAddressChange(() => this.follow(stateWithoutDialog()));
  }

  choose(view) {
    this.hasSearchSwitchedView = false;
    this.change({ view, status: "", "of-file": "", "of-lane": "" });
  }

  /** Changes the address. Only a search's first letter adds a step to the browser's history. */
  change(changes) {
    const replaces = "q" in changes && Boolean(this.state.q);
    go({ ...this.state, ...changes }, { replaces });
  }

  /** Returns the view for a search: this one if it has matches, and else the first that has. */
  viewFor(q) {
    const hasMatches = (view) => this.found(view, { ...this.state, q }).length > 0;
    // If a search has switched the view, the next one starts among the files again.
    if (!this.hasSearchSwitchedView && hasMatches(this.view)) return this.state.view;
    const name = Object.keys(this.views).find((each) => hasMatches(this.views[each]));
    if (name) this.hasSearchSwitchedView = name !== "files";
    return name ?? this.state.view;
  }

  follow(state) {
    if (this.view && addressOf(state) === addressOf(this.state)) return;
    this.state = state;
    this.search.value = state.q ?? "";
    const view = Object.hasOwn(this.views, state.view) ? state.view : "files";
    const statuses = view === "left-out" ? [] : (state.status ?? "").split(".");
    this.statuses = new Set(WORST_FIRST.filter((each) => statuses.includes(each)));
    const part = shownPart(this.run, state);
    const hasLaneChanged = part !== this.part;
    this.part = part;
    if (hasLaneChanged) {
      for (const each of Object.values(this.views)) Object.assign(each, { items: each.itemsOf(part), lastFound: null });
    }
    if (this.view !== this.views[view]) this.showView(view);
    else if (hasLaneChanged) this.sort(this.column, this.descending);
    else this.filter();
  }

  showView(view) {
    this.view = this.views[view];
    for (const tab of this.tabs) tab.ariaPressed = String(tab.value === view);
    fill(this.head, this.view.columns.map((column) => {
      const resort = () =>
        this.sort(column, column === this.column ? !this.descending : Boolean(column.descending));
      return el(`th${column.selector}`, { scope: "col" }, button(".link", resort, column.title));
    }));
    this.sort(this.view.columns[0], false);
  }

  sort(column, descending) {
    Object.assign(this, { column, descending });
    Object.assign(this.view, { items: sortedBy(this.view.itemsOf(this.part), column, descending), lastFound: null });
    const order = descending ? "descending" : "ascending";
    this.view.columns.forEach((each, at) => {
      this.head.children[at].ariaSort = each === column ? order : null;
    });
    this.filter();
  }

  /** Returns a view's matches, in its order. Each key asks several times, so the last answer is kept. */
  found(view, { q, "of-lane": lane, "of-file": path }) {
    const key = addressOf({ q, lane, path });
    if (view.lastFound?.key === key) return view.lastFound.items;
    const words = wordsOf(q);
    const items = view.items.filter((item) =>
      (!path || view.fileOf(item).path === path)
      && (!lane || view.fileOf(item).lane === lane)
      && hasWords(item, view.textsOf, words));
    view.lastFound = { key, items };
    return items;
  }

  filter() {
    for (const tab of this.tabs) tab.lastChild.textContent = number(this.found(this.views[tab.value], this.state).length);
    const found = this.found(this.view, this.state);
    this.drawChips(countByStatus(found));
    this.matches = this.statuses.size ? found.filter((item) => this.statuses.has(item.status)) : found;
    this.drawPage(0);
  }

  drawChips(counts) {
    const toggle = (status) => {
      if (!this.statuses.delete(status)) this.statuses.add(status);
      this.change({ status: [...this.statuses].join(".") });
      this.chips.querySelector(`.${status}`)?.focus();
    };
    const path = this.state["of-file"];
    const widen = () => this.change({ "of-file": "", "of-lane": "" });
    const shown = WORST_FIRST.filter((status) => counts[status] || this.statuses.has(status));
    fill(this.chips,
      path && button(".chip.only", widen, { ariaPressed: "true" }, `${path} ×`),
      shown.map((status) => button(`.chip.${status}`, () => toggle(status),
        { ariaPressed: String(this.statuses.has(status)) },
        el("span.dot"), `${statusText(status)} `, el("b", number(counts[status] ?? 0)))));
  }

  turnToPage(page) {
    this.drawPage(page);
    if (this.node.getBoundingClientRect().top < 0) this.node.scrollIntoView();
  }

  drawRow(item) {
    const { columns, stateOf } = this.view;
    const cells = columns.map((column) =>
      el(`td${column.selector}`, column.remarkOf ? this.subjectCell(item, column) : column.cell(item)));
    if (!stateOf) return el("tr", cells);
    const onclick = () => {
      // Selecting a name to copy it also ends in a click.
      if (getSelection().isCollapsed) openDetails(stateOf(item));
    };
    return el("tr.opens", { onclick }, cells);
  }

  /** Makes an item's name and remark. A match that is in neither takes the remark's place. */
  subjectCell(item, { value, remarkOf }) {
    const { stateOf, textsOf } = this.view;
    const [name, remark] = [value(item), remarkOf(item)];
    const match = matchingLine(textsOf(item), wordsOf(this.state.q), `${name}\n${remark}`);
    const title = stateOf ? link(".link", stateOf(item), breakableName(name)) : breakableName(name);
    return [title, el("div.remark", match || remark)];
  }

  drawPage(page) {
    const { noun } = this.view;
    const first = page * PAGE_SIZE;
    const items = this.matches.slice(first, first + PAGE_SIZE);
    const last = first + items.length;
    this.page = page;
    fill(this.body, items.map((item) => this.drawRow(item)));
    this.position.textContent = items.length
      ? `${number(first + 1)} to ${number(last)} of ${counted(this.matches.length, noun)}`
      : `No ${noun} matches`;
    this.previous.disabled = page === 0;
    this.next.disabled = last >= this.matches.length;
  }
}

function resultsSection(run) {
  const table = new ResultsTable(run);
  const node = section("results", "Results", table.node);
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === table.search || document.querySelector("dialog[open]")) return;
    event.preventDefault();
    table.search.focus();
  });
  return node;
}
