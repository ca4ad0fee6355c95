// Every file and every test, to search, sort and filter, a page at a time.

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
  const subject = (title, value, stateOf, remark) => ({
    title, value, selector: ".subject",
    cell: (item) => [link(".link", stateOf(item), breakableName(value(item))), el("div.remark", remark(item))],
  });
  const fileMessage = (file) => file.fault?.message ?? file.message;
  return {
    files: {
      noun: "file",
      itemsOf: (part) => part.files,
      fileOf: (file) => file,
      textOf: (file) =>
        [file.path, fileMessage(file), ...file.attempts.map(({ fault }) => fault?.message)].join("\n"),
      stateOf: stateOfFile,
      columns: [
        status,
        subject("File", (file) => file.path, stateOfFile,
          (file) => firstLine(fileMessage(file)) || splitText(file)),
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
      noun: "test",
      itemsOf: (part) => part.tests,
      fileOf: (test) => test.file,
      textOf: (test) =>
        [nodeidOf(test), test.file.path, test.message, ...(test.earlier ?? []).map((it) => it.message)].join("\n"),
      stateOf: stateOfTest,
      columns: [
        status,
        subject("Test", nodeidOf, stateOfTest, (test) => firstLine(test.message)),
        lane((test) => test.file.lane),
        duration,
      ].filter(Boolean),
    },
  };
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
    this.tabs = Object.entries({ files: "Files", tests: "Tests" }).map(([view, title]) =>
      button("", () => this.choose(view), `${title} `, el("b"), { value: view }));
    this.search = el("input", {
      type: "search", placeholder: "Search files, tests and messages", ariaLabel: "Search",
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
    this.hasSearchSwitchedToTests = false;
    this.change({ view, status: "", "of-file": "", "of-lane": "" });
  }

  /** Changes the address. Only a search's first letter adds a step to the browser's history. */
  change(changes) {
    const replaces = "q" in changes && Boolean(this.state.q);
    go({ ...this.state, ...changes }, { replaces });
  }

  /** Returns the view for a search: the other one, if only that has matches. */
  viewFor(q) {
    const finds = (view) => this.found(this.views[view], this.views[view].items, { ...this.state, q }).length;
    const [own, other] = this.view === this.views.files ? ["files", "tests"] : ["tests", "files"];
    // If a search has led to the tests, the next one starts among the files again.
    if (this.hasSearchSwitchedToTests && own === "tests" && finds("files")) return this.switchBySearch("files");
    return !finds(own) && finds(other) ? this.switchBySearch(other) : this.state.view;
  }

  switchBySearch(view) {
    this.hasSearchSwitchedToTests = view === "tests";
    return view;
  }

  follow(state) {
    if (this.view && addressOf(state) === addressOf(this.state)) return;
    this.state = state;
    this.statuses = new Set(WORST_FIRST.filter((each) => state.status?.split(".").includes(each)));
    this.search.value = state.q ?? "";
    const view = state.view === "tests" ? "tests" : "files";
    const part = shownPart(this.run, state);
    const hasLaneChanged = part !== this.part;
    this.part = part;
    if (hasLaneChanged) {
      for (const each of Object.values(this.views)) each.items = each.itemsOf(part);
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
    this.sorted = sortedBy(this.view.items, column, descending);
    const order = descending ? "descending" : "ascending";
    this.view.columns.forEach((each, at) => {
      this.head.children[at].ariaSort = each === column ? order : null;
    });
    this.filter();
  }

  found({ fileOf, textOf }, items, { q = "", "of-lane": lane, "of-file": path }) {
    const words = q.toLowerCase().split(/\s+/).filter(Boolean);
    const holds = (item, word) => (item.searchText ??= textOf(item).toLowerCase()).includes(word);
    return items.filter((item) =>
      (!path || fileOf(item).path === path)
      && (!lane || fileOf(item).lane === lane)
      && words.every((word) => holds(item, word)));
  }

  filter() {
    const found = this.found(this.view, this.sorted, this.state);
    for (const tab of this.tabs) {
      const view = this.views[tab.value];
      tab.lastChild.textContent = number(this.found(view, view.items, this.state).length);
    }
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

  drawPage(page) {
    const { columns, noun, stateOf } = this.view;
    const first = page * PAGE_SIZE;
    const items = this.matches.slice(first, first + PAGE_SIZE);
    const last = first + items.length;
    this.page = page;
    const onclick = (item) => () => {
      // Selecting a name to copy it also ends in a click.
      if (getSelection().isCollapsed) openDetails(stateOf(item));
    };
    fill(this.body, items.map((item) => el("tr", { onclick: onclick(item) },
      columns.map((column) => el(`td${column.selector}`, column.cell(item))))));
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
