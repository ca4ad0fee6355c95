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

/** Follows a link of the top bar by script, if its #id would wipe a search from the address. */
function scrollToSection(event) {
  const id = event.target.closest("a")?.hash.slice(1);
  if (!id || !Object.values(stateWithoutDialog()).some(Boolean) || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  (document.getElementById(id) ?? document.body).scrollIntoView();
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
  document.querySelector("nav").addEventListener("click", scrollToSection);
  const { view, q, status } = currentState();
  // The sections did not exist when the browser looked for the one in the address.
  document.getElementById(view || q || status ? "results" : location.hash.slice(1))?.scrollIntoView();
  setUpDialog(run);
}

setUpTheme();
drawReport(loadRun());
