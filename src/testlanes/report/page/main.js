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

/** The address holds the search and the filter, so a link leaves it alone while it has any. */
function scrollToSection(event) {
  const id = event.target.closest("a")?.hash.slice(1);
  if (!id || !Object.values(stateWithoutDialog()).some(Boolean) || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  (document.getElementById(id) ?? document.body).scrollIntoView();
}

function drawReport(run) {
  const sections = [
    failuresSection,
    changesSection,
    interruptedSection,
    notRunSection,
    flakySection,
    knownSection,
    leaksSection,
    overviewSection,
    timelineSection,
    resultsSection,
    leftOutSection,
    warningsSection,
    coverageSection,
    pluginsSection,
  ].map((build) => build(run)).filter(Boolean);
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
