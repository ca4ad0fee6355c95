// Puts the page together.

function setUpTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const { dataset } = document.documentElement;
  const announce = () => document.querySelector(".chart")?.dispatchEvent(new Event("themechange"));
  system.addEventListener("change", announce);
  document.getElementById("theme").onclick = () => {
    const isDark = dataset.theme ? dataset.theme === "dark" : system.matches;
    dataset.theme = isDark ? "light" : "dark";
    announce();
  };
}

function followSectionLink(event) {
  const id = event.target.closest("a")?.hash.slice(1);
  if (!id || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  // An #id would wipe a search or a filter from the address.
  if (!Object.values(stateWithoutDialog()).some(Boolean)) history.pushState(null, "", `#${id}`);
  document.getElementById("links").togglePopover(false);
  goToSection(id);
}

/** Marks a heading whose content does not follow the lane that is chosen. */
const allLanesTag = (part) => (part.lane ? el("small", " (all lanes)") : null);

/** Makes the sections for a run or one of its lanes. The table of results follows the lane itself. */
function sectionsOf(run, results) {
  const ofAllLanes = (title) => [title, allLanesTag(run)];
  return [
    failuresSection(run), changesSection(run), interruptedSection(run), notRunSection(run),
    flakySection(run), knownSection(run), leaksSection(run), overviewSection(run),
    timelineSection(run), results, leftOutSection(run), warningsSection(run, ofAllLanes("Warnings")),
    textSection("coverage", ofAllLanes("Coverage"), "Coverage report", run.coverage),
    textSection("plugins", ofAllLanes("Plugins"), "What they printed", run.pluginSummary),
  ].filter(Boolean);
}

/** Replaces the sections, and keeps the one that is being read in its place on the screen. */
function showSections(container, sections) {
  const barHeight = document.querySelector("nav").offsetHeight;
  const current = [...container.children].find((node) => node.getBoundingClientRect().bottom > barHeight);
  const top = Math.max(barHeight, current?.getBoundingClientRect().top ?? 0);
  const wasScrolled = scrollY > 0;
  fill(container, sections);
  fill(document.getElementById("links"),
    sections.map((node) => el("a", { href: `#${node.id}` }, node.querySelector("h2").firstChild.textContent)));
  const successor = sections.find((node) => node.id === current?.id);
  if (wasScrolled && successor) scrollBy(0, successor.getBoundingClientRect().top - top);
}

/** Draws the run, and draws it again whenever another lane is chosen. */
function followLane(run) {
  const menu = document.getElementById("lane");
  menu.append(...run.lanes.map(({ lane }) => el("option", { value: lane }, lane)));
  Object.assign(menu, { hidden: !run.lanes.length, onchange: () => chooseLane(menu.value) });
  const [verdict, totals] = document.querySelector("header").children;
  const whole = { verdict: verdict.textContent, totals: totals.textContent };
  const container = el("div");
  document.getElementById("no-script").replaceWith(container);
  const results = resultsSection(run);
  let shown = null;
  onAddressChange((state) => {
    const part = shownPart(run, state);
    if (part === shown) return;
    shown = part;
    menu.value = part.lane ?? "";
    fill(verdict, whole.verdict, allLanesTag(part));
    totals.textContent = part.lane ? `Lane ${part.lane}: ${part.totals}` : whole.totals;
    showSections(container, sectionsOf(part, results));
  });
}

function drawReport(run) {
  followLane(run);
  document.getElementById("menu").hidden = false;
  document.querySelector("nav").addEventListener("click", followSectionLink);
  const { view, q, status } = currentState();
  // The sections did not exist when the browser looked for the one in the address.
  document.getElementById(view || q || status ? "results" : location.hash.slice(1))?.scrollIntoView();
  setUpDialog(run);
}

setUpTheme();
drawReport(loadRun());
