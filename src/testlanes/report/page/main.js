// Puts the page together.

function setUpTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const { dataset } = document.documentElement;
  const announce = () => document.dispatchEvent(new Event("themechange"));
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

function drawReport(run) {
  const sections = [
    failuresSection(run), changesSection(run), interruptedSection(run), notRunSection(run),
    flakySection(run), knownSection(run), leaksSection(run), overviewSection(run),
    timelineSection(run), resultsSection(run), leftOutSection(run), warningsSection(run),
    textSection("coverage", "Coverage", "Coverage report", run.coverage),
    textSection("plugins", "Plugins", "What they printed", run.pluginSummary),
  ].filter(Boolean);
  document.getElementById("no-script").replaceWith(...sections);
  fill(document.getElementById("links"),
    sections.map((node) => el("a", { href: `#${node.id}` }, node.firstChild.textContent)));
  document.getElementById("menu").hidden = false;
  document.querySelector("nav").addEventListener("click", followSectionLink);
  const { view, q, status } = currentState();
  // The sections did not exist when the browser looked for the one in the address.
  document.getElementById(view || q || status ? "results" : location.hash.slice(1))?.scrollIntoView();
  setUpDialog(run);
}

setUpTheme();
drawReport(loadRun());
