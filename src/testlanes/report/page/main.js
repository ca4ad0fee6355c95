// Puts the page together.

function followTheme() {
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

function drawReport(run) {
  const sections = [
    failuresSection,
    changesSection,
    notRunSection,
    flakySection,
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
  const { view, q, status } = currentState();
  // The sections did not exist when the browser looked for the one in the address.
  document.getElementById(view || q || status ? "results" : location.hash.slice(1))?.scrollIntoView();
  followDialog(run);
}

followTheme();
drawReport(loadRun());
