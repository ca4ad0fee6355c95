// The address holds what is open, so that a link opens the same thing, and Back undoes a step.

const DIALOG_KEYS = ["test", "file", "lane", "process"];

const currentState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function addressOf(state) {
  const present = Object.entries(state).filter(([, value]) => value);
  // "/" and ":" are harmless in a fragment, and keep a node id readable.
  return `#${new URLSearchParams(present)}`.replace(/%2F|%3A/g, decodeURIComponent);
}

function stateWithoutDialog() {
  const kept = Object.entries(currentState()).filter(([key]) => !DIALOG_KEYS.includes(key));
  return Object.fromEntries(kept);
}

/** Adds the lane that is chosen for the whole page, which a link must not drop. */
const inChosenLane = (state) => ({ "in-lane": currentState()["in-lane"], ...state });
const chooseLane = (lane) => go({ ...stateWithoutDialog(), "in-lane": lane, "of-file": "", "of-lane": "" });

const stateOfTest = (test) => ({ test: nodeidOf(test), lane: test.file.lane });

function stateOfFile(file, attempt = null) {
  return { file: file.path, lane: file.lane, process: attempt && String(attempt.index + 1) };
}

function go(state, { replaces = false } = {}) {
  history[replaces ? "replaceState" : "pushState"](null, "", addressOf(state));
  dispatchEvent(new Event("addresschange"));
}

const openDetails = (state) => go({ ...stateWithoutDialog(), ...state });

/** Makes a link to a dialog or to the table. Its href can be copied, or opened in another tab. */
function link(selector, state, ...parts) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    event.stopPropagation();
    if (state.test || state.file) openDetails(state);
    else showInTable(state);
  };
  return el(`a${selector}`, { href: addressOf(inChosenLane(state)), onclick }, parts);
}

function showInTable(state) {
  go(inChosenLane({ view: "tests", ...state }));
  goToSection("results");
}

/** Scrolls to a section, and moves the focus to its heading, so that Tab goes on from there. */
function goToSection(id) {
  const node = document.getElementById(id);
  node.firstElementChild.tabIndex = -1;
  node.firstElementChild.focus({ preventScroll: true });
  node.scrollIntoView();
}

/** Calls `act` with the address's state: now, and after each change. */
function onAddressChange(act) {
  for (const name of ["popstate", "addresschange"]) addEventListener(name, () => act(currentState()));
  act(currentState());
}
