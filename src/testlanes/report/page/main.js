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
    notRunSection,
    flakySection,
    timelineSection,
    resultsSection,
    leftOutSection,
    warningsSection,
    coverageSection,
  ].map((build) => build(run)).filter(Boolean);
  document.getElementById("no-script").replaceWith(overview(run), ...sections);
  fill(document.getElementById("links"),
    sections.map((node) => el("a", { href: `#${node.id}` }, node.firstChild.textContent)));
}

followTheme();
drawReport(loadRun());
