// Processes over time, a row for each slot and each device. A row is a canvas, so that the
// page's size does not grow with the number of processes.

const ROUNDING = 0.002; // Times come in whole milliseconds, so neighbours may seem to overlap.
const SHORTEST_VIEW = 0.05;
const DRAG_PIXELS = 5;
const TICK_STEPS = [
  0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30,
  60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400,
];

const isRerun = (attempt) => attempt.reason === "retry" || attempt.reason === "resume";

/** Spreads attempts over rows. Merged runs each have their own slot 0, and so need several. */
function rowsWithoutOverlap(attempts) {
  const rows = [];
  for (const attempt of attempts.sort((one, other) => one.started - other.started)) {
    const row = rows.find((each) => endOf(each.at(-1)) <= attempt.started + ROUNDING);
    if (row) row.push(attempt);
    else rows.push([attempt]);
  }
  return rows.length ? rows : [[]];
}

/** Returns the {label, attempts} rows of the places, which are slots or devices. */
function timelineRows(attempts, placesOf, idlePlaces = [], suffixIfSeveral = "") {
  const places = new Map(idlePlaces.map((place) => [place, []]));
  for (const attempt of attempts) {
    for (const place of placesOf(attempt)) {
      const label = attempt.worker ? `${attempt.worker} · ${place}` : place;
      if (!places.has(label)) places.set(label, []);
      places.get(label).push(attempt);
    }
  }
  const labels = [...places.keys()].sort(new Intl.Collator("en", { numeric: true }).compare);
  return labels.flatMap((label) => {
    const rows = rowsWithoutOverlap(places.get(label));
    return rows.map((attempts) => ({ label: rows.length > 1 ? label + suffixIfSeveral : label, attempts }));
  });
}

function tickText(seconds, step) {
  if (seconds < 60) return `${Number(seconds.toFixed(2))}s`;
  const minutes = Math.floor(seconds / 60);
  const rest = step < 60 ? `${twoDigits(Number((seconds % 60).toFixed(2)))}s` : "";
  if (minutes < 60) return `${minutes}m${rest}`;
  return `${Math.floor(minutes / 60)}h${twoDigits(minutes % 60)}m${rest}`;
}

function showTooltip(event, ...parts) {
  const tooltip = document.getElementById("tooltip");
  fill(tooltip, parts);
  tooltip.hidden = false;
  const room = document.documentElement.clientWidth - tooltip.offsetWidth - 8;
  const above = event.clientY - tooltip.offsetHeight - 14;
  tooltip.style.left = `${Math.max(8, Math.min(event.clientX + 12, room))}px`;
  tooltip.style.top = `${above > 0 ? above : event.clientY + 18}px`;
}

function hideTooltip() {
  document.getElementById("tooltip").hidden = true;
}

function showProcessTooltip(attempt, point) {
  const { file, status, reason } = attempt;
  const heading = el("h3", badge(status), breakableName(file.path), laneTag(file.lane));
  showTooltip(point, heading, el("p.muted", REASONS[reason]), attemptFacts(attempt));
}

class Timeline {
  constructor(run) {
    this.end = Math.max(run.duration, highest(run.attempts, endOf), SHORTEST_VIEW);
    this.from = 0;
    this.span = this.end;
    this.isOfOneLane = Boolean(run.lane);
    // Unused devices get rows too, except on a cluster, where an id does not say which worker has it.
    const pool = run.attempts.some((attempt) => attempt.worker) ? [] : run.devices;
    const asDevices = (ids) => ids.map((id) => `device ${id}`);
    const slots = timelineRows(run.attempts, (attempt) => [`slot ${attempt.slot}`]);
    const devices = timelineRows(run.attempts, (attempt) => asDevices(attempt.devices), asDevices(pool), ", shared");
    this.rows = [...slots, ...devices];
    this.axis = el("div.axis");
    this.range = el("span.range.muted");
    this.brush = el("div.brush", { hidden: true });
    this.chart = el("div.chart",
      el("span"), this.axis, el("span.busy", "busy"),
      slots.map((row) => this.buildRow(row)),
      devices.length && el("hr"),
      devices.map((row) => this.buildRow(row)),
      this.brush);
    this.node = el("div.card",
      el("div.toolbar", this.figures(run.attempts, slots.length), this.controls()),
      this.chart,
      this.legend(run.attempts));
    new ResizeObserver(() => this.paint()).observe(this.axis);
    this.chart.addEventListener("themechange", () => this.paint());
  }

  figures(attempts, slotCount) {
    const capacity = slotCount * this.end;
    const busy = sum(attempts, (attempt) => attempt.duration);
    const startup = sum(attempts, (attempt) => attempt.startup);
    const inTests = sum(attempts, (attempt) => attempt.inTests);
    const timeAndPercent = (seconds) => `${durationText(seconds)} (${percent(seconds, capacity)})`;
    return factList([
      ["Processes", number(attempts.length)],
      ["Start-up", timeAndPercent(startup)],
      ["Tests", timeAndPercent(inTests)],
      ["Shutdown and other", timeAndPercent(Math.max(0, busy - startup - inTests))],
      [this.isOfOneLane ? "Idle, or in other lanes" : "Idle", timeAndPercent(Math.max(0, capacity - busy))],
    ]);
  }

  controls() {
    const control = (text, title, act) => button("", act, text, { title, ariaLabel: title });
    const zoom = (factor) => this.show(this.from + (this.span * (1 - factor)) / 2, this.span * factor);
    return el("div.controls", this.range, el("div.segmented",
      control("←", "Earlier", () => this.show(this.from - this.span / 2, this.span)),
      control("→", "Later", () => this.show(this.from + this.span / 2, this.span)),
      control("+", "Zoom in", () => zoom(0.5)),
      control("−", "Zoom out", () => zoom(2)),
      control("All", "Show the whole run", () => this.show(0, this.end))));
  }

  /** Makes the legend. The canvases take their colours from its swatches, and so follow the theme. */
  legend(attempts) {
    const statuses = presentCounts(countByStatus(attempts)).map(([status]) => status);
    this.swatches = ["start-up", ...statuses, "idle"].map((name) => [name, el(`span.dot.${name}`)]);
    return el("div.legend",
      this.swatches.map(([name, swatch]) => el("span", swatch, name)),
      attempts.some(isRerun) && el("span", el("span.rerun"), "retry or resume"),
      el("span.aside", "Drag to zoom, and click a process for its details. With a keyboard: the arrows, and Enter."));
  }

  buildRow(row) {
    const busy = percent(sum(row.attempts, (attempt) => attempt.duration), this.end);
    row.canvas = el("canvas", {
      role: "application",
      tabIndex: row.attempts.length ? 0 : -1,
      onfocus: () => {
        if (row.canvas.matches(":focus-visible")) this.select(row, row.selected ?? 0);
      },
      onblur: () => this.select(null),
      onkeydown: (event) => this.onKey(row, event),
      ariaLabel: `${row.label}: ${counted(row.attempts.length, "process")}, busy ${busy}`,
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => (this.pressed ? this.drag(event) : this.hover(row, event)),
      onpointerup: (event) => this.release(event),
      onpointercancel: () => this.endDrag(),
      onpointerleave: hideTooltip,
      onclick: (event) => this.open(row, event),
    });
    return [el("span.place", { title: row.label }, row.label), row.canvas, el("span.busy", busy)];
  }

  show(from, span) {
    this.span = Math.min(this.end, Math.max(SHORTEST_VIEW, span));
    this.from = Math.max(0, Math.min(from, this.end - this.span));
    this.paint();
  }

  timeAt({ clientX }) {
    const { left, width } = this.axis.getBoundingClientRect();
    return this.from + this.span * Math.max(0, Math.min(1, (clientX - left) / width));
  }

  attemptAt(row, event) {
    const time = this.timeAt(event);
    const near = (slack) => row.attempts.find(
      (attempt) => attempt.started - slack <= time && time <= endOf(attempt) + slack);
    const slackPixels = event.pointerType === "touch" ? 22 : 2;
    return near(0) ?? near((slackPixels * this.span) / this.axis.clientWidth);
  }

  hover(row, event) {
    const attempt = this.attemptAt(row, event);
    row.canvas.classList.toggle("on-process", Boolean(attempt));
    if (attempt) {
      showProcessTooltip(attempt, event);
      return;
    }
    const time = this.timeAt(event);
    const from = highest(row.attempts.filter((each) => each.started < time), endOf);
    const to = row.attempts.find((each) => each.started >= time)?.started ?? this.end;
    const idle = this.isOfOneLane ? "Idle, or in other lanes," : "Idle";
    showTooltip(event, `${idle} for ${durationText(to - from)}, from ${durationText(from)}`);
  }

  /** Outlines a process for the keyboard, and brings it into view. */
  select(row, index) {
    this.selected = row?.attempts[index];
    if (!this.selected) {
      hideTooltip();
      this.paint();
      return;
    }
    row.selected = index;
    const { started } = this.selected;
    const isVisible = this.from < endOf(this.selected) && started < this.from + this.span;
    this.show(isVisible ? this.from : started - this.span / 4, this.span);
    row.canvas.scrollIntoView({ block: "nearest" });
    const { left, top, width } = row.canvas.getBoundingClientRect();
    const clientX = left + (width * Math.max(0, started - this.from)) / this.span;
    showProcessTooltip(this.selected, { clientX, clientY: top });
  }

  onKey(row, event) {
    const at = row.selected ?? 0;
    const last = row.attempts.length - 1;
    const target = { ArrowLeft: Math.max(0, at - 1), ArrowRight: Math.min(last, at + 1), Home: 0, End: last }[event.key];
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const busyRows = this.rows.filter((each) => each.attempts.length);
    if (last < 0) return;
    if (target !== undefined) this.select(row, target);
    else if (step) busyRows[busyRows.indexOf(row) + step]?.canvas.focus();
    else if (event.key === "Enter") openDetails(stateOfFile(row.attempts[at].file, row.attempts[at]));
    else return;
    event.preventDefault();
  }

  press(event) {
    if (event.button !== 0) return;
    this.pressed = event;
    event.target.setPointerCapture(event.pointerId);
    hideTooltip();
  }

  drag(event) {
    const { left, right } = this.axis.getBoundingClientRect();
    const x = Math.max(left, Math.min(right, event.clientX));
    const origin = this.chart.getBoundingClientRect().left;
    this.brush.hidden = false;
    this.brush.style.left = `${Math.min(x, this.pressed.clientX) - origin}px`;
    this.brush.style.width = `${Math.abs(x - this.pressed.clientX)}px`;
  }

  release(event) {
    this.wasDrag = this.pressed && Math.abs(event.clientX - this.pressed.clientX) > DRAG_PIXELS;
    if (this.wasDrag) {
      const [one, other] = [this.timeAt(this.pressed), this.timeAt(event)];
      this.show(Math.min(one, other), Math.abs(one - other));
    }
    this.endDrag();
  }

  endDrag() {
    this.pressed = null;
    this.brush.hidden = true;
  }

  open(row, event) {
    const attempt = this.attemptAt(row, event);
    if (!attempt || this.wasDrag) return;
    // Escape closes the dialog and gives the row the keyboard's focus, which selects this index.
    row.selected = row.attempts.indexOf(attempt);
    openDetails(stateOfFile(attempt.file, attempt));
  }

  paint() {
    const width = this.axis.clientWidth;
    if (!width) return;
    const style = getComputedStyle(this.node);
    const colours = Object.fromEntries(
      this.swatches.map(([name, swatch]) => [name, getComputedStyle(swatch).backgroundColor]));
    const frame = {
      width,
      height: this.rows[0].canvas.clientHeight,
      colours: { ...colours, ink: style.color, paper: style.backgroundColor },
      font: `11px ${style.fontFamily}`,
      xOf: (time) => Math.max(0, Math.min(width, ((time - this.from) / this.span) * width)),
    };
    this.range.textContent = `${durationText(this.from)} to ${durationText(this.from + this.span)}`;
    this.paintAxis(frame);
    for (const row of this.rows) this.paintRow(row, frame);
  }

  paintAxis({ width, xOf }) {
    const step = TICK_STEPS.find((each) => (each / this.span) * width >= 84) ?? this.span;
    const ticks = [];
    for (let at = Math.ceil(this.from / step); xOf(at * step) < width - 32; at++) {
      const tick = el("span", tickText(at * step, step));
      tick.style.left = `${xOf(at * step)}px`;
      ticks.push(tick);
    }
    fill(this.axis, ticks);
  }

  paintRow({ canvas, attempts }, frame) {
    canvas.width = Math.round(frame.width * devicePixelRatio);
    canvas.height = Math.round(frame.height * devicePixelRatio);
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = frame.font;
    context.textBaseline = "middle";
    const inView = attempts.filter(
      (attempt) => endOf(attempt) >= this.from && attempt.started <= this.from + this.span);
    // The worst are painted last, so that a thin red bar is not lost under its neighbours.
    for (const attempt of inView.sort(byRank).reverse()) paintBar(context, attempt, frame);
    if (!inView.includes(this.selected)) return;
    const left = frame.xOf(this.selected.started);
    Object.assign(context, { strokeStyle: frame.colours.ink, lineWidth: 3 });
    context.strokeRect(left, 0, Math.max(3, frame.xOf(endOf(this.selected)) - left), frame.height);
  }
}

function paintBar(context, attempt, { height, colours, xOf }) {
  const left = xOf(attempt.started);
  const full = xOf(endOf(attempt)) - left;
  const width = full > 4 ? full - 1 : Math.max(full, needsAttention(attempt) ? 2 : 0.5);
  // A process that died while starting still shows a sliver of its status.
  const startup = Math.min(xOf(attempt.started + attempt.startup) - left,
    needsAttention(attempt) ? Math.max(0, width - 3) : width);
  context.fillStyle = colours["start-up"];
  context.fillRect(left, 0, startup, height);
  context.fillStyle = colours[attempt.status];
  context.fillRect(left + startup, 0, width - startup, height);
  if (isRerun(attempt)) {
    const size = Math.min(9, Math.max(4, width));
    context.fillStyle = colours.ink;
    context.fill(new Path2D(`M${left} 0h${size}l${-size} ${size}z`));
  }
  const room = width - startup - 8;
  if (room > 36) {
    context.fillStyle = attempt.status === "passed" ? colours.ink : colours.paper;
    context.fillText(truncated(context, attempt.file.path.split("/").at(-1), room), left + startup + 4, height / 2 + 1);
  }
}

function truncated(context, text, room) {
  const needed = context.measureText(text).width;
  return needed <= room ? text : `${text.slice(0, Math.floor((text.length * room) / needed) - 2)}…`;
}

function timelineSection(run) {
  return run.attempts.length ? section("timeline", "Timeline", new Timeline(run).node) : null;
}
