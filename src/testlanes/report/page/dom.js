// Building blocks. The scripts of this folder are joined into one module, and share its scope.

/** Makes an element from "tag.class.class". Of the parts, nodes and strings (never parsed as
 * markup) become children, objects set properties, and falsy ones, as of `x && el()`, are skipped. */
function el(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const part of parts.flat(Infinity)) {
    if (part instanceof Node || (part && typeof part === "string")) node.append(part);
    else if (part) Object.assign(node, part);
  }
  return node;
}

function fill(node, ...parts) {
  node.replaceChildren(...parts.flat(Infinity).filter(Boolean));
}

function button(selector, onclick, ...parts) {
  return el(`button${selector}`, { type: "button", onclick }, parts);
}

function section(id, title, ...parts) {
  return el("section", { id }, el("h2", title), parts);
}

/** Makes a <details> whose content is built when it is first opened. */
function fold(summary, build, open = false) {
  const node = el("details", { open }, el("summary", summary));
  const expand = () => {
    if (node.open && node.children.length === 1) node.append(el("div.folded", build()));
  };
  node.addEventListener("toggle", expand);
  expand();
  return node;
}

/** Makes a list that shows `step` items, and has a button for the next `step`. */
function expandingList(items, step, draw) {
  if (!items.length) return null;
  let shown = 0;
  const more = button(".more", showMore);
  const list = el("div.steps", more);
  function showMore() {
    more.before(...items.slice(shown, shown + step).map((item, at) => draw(item, shown + at)));
    shown += step;
    const left = items.length - shown;
    if (left > 0) more.textContent = `Show ${Math.min(step, left)} more of ${number(left)}`;
    else more.remove();
  }
  showMore();
  return list;
}

/** Makes a section that is one list, or returns null if there are no items. */
function listSection(id, title, items, step, draw, card = "div.card.rows") {
  return items.length ? section(id, title, el(card, expandingList(items, step, draw))) : null;
}

function groupFold(title, items, noun, draw, open = false) {
  return fold([title, el("span.aside", counted(items.length, noun))], () => expandingList(items, 50, draw), open);
}

function factList(entries) {
  const rows = entries.filter(([, value]) => value);
  return el("dl", rows.map(([name, value]) => el("div", el("dt", name), el("dd", value))));
}

/** Shows a path or a node id so that it wraps after a separator, rather than inside a word. */
function breakableName(text) {
  const pieces = text.split(/(?<=[/_,[-]|::)(?=[^/_:])/);
  return el("span.name", pieces.map((piece, at) => [at > 0 && el("wbr"), piece]));
}

const badge = (status) => el(`span.badge.${status}`, statusText(status));
const laneTag = (lane) => lane && el("span.tag", lane);

const NUMBER_FORMAT = new Intl.NumberFormat("en-US");
const number = (value) => NUMBER_FORMAT.format(value);
const twoDigits = (value) => String(value).padStart(2, "0");
const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
const firstLine = (text = "") => text.trimStart().split("\n", 1)[0].slice(0, 300);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const highest = (items, value) => items.reduce((most, item) => Math.max(most, value(item)), 0);

function counted(count, noun) {
  const plural = noun + (noun.endsWith("s") ? "es" : "s");
  return `${number(count)} ${count === 1 ? noun : plural}`;
}

function durationText(seconds) {
  if (seconds < 60) return `${seconds.toFixed(2)}s`;
  const whole = Math.round(seconds);
  const minutes = Math.floor(whole / 60);
  if (minutes < 60) return `${minutes}m${twoDigits(whole % 60)}s`;
  return `${Math.floor(minutes / 60)}h${twoDigits(minutes % 60)}m`;
}

function sizeText(size) {
  if (!size) return "";
  return size >= 2 ** 30 ? `${(size / 2 ** 30).toFixed(1)}G` : `${Math.round(size / 2 ** 20)}M`;
}
