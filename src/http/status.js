// Polls status.json and draws the last two minutes. Text from the server only ever becomes text nodes.
const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const WINDOW_S = 120;
const COLOURS = 8;
// Readings, oldest first. Rates are the differences between neighbours.
let readings = [];

function element(tag, attributes, ...children) {
  const drawn = ["svg", "path", "polyline", "circle", "line", "text"].includes(tag);
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  node.append(...children);
  return node;
}
const show = (id, ...children) => document.getElementById(id).replaceChildren(...children);
const swatch = (colour) => element("i", { style: `background: ${colour}` });
const badge = (mood, text) => element("span", { class: mood }, text);
const heading = (title, note) => element("h2", {}, `${title} `, element("small", {}, note));
const colourOf = (position) => `var(--c${position % COLOURS})`;

// A ratio of nothing is NaN: it shows as a dash, and as a gap in a chart.
const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const count = orDash(new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format);
const percent = orDash((ratio) => `${+(ratio * 100).toFixed(1)}%`);
const milliseconds = orDash((ms) => `${+ms.toPrecision(3)} ms`);
const bytes = orDash((size) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${+(size / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

// Each figure is read from two successive readings of a route, or of the whole cache.
const reads = (now, before) => now.hits + now.misses - before.hits - before.misses;
const hitRatio = (now, before) => (now.hits - before.hits) / reads(now, before);
const perSecond = (field) => (now, before, seconds) => (now[field] - before[field]) / seconds;
const readRate = (now, before, seconds) => reads(now, before) / seconds;
const latency = (now, before) => (now.origin_ms - before.origin_ms) / (now.origin_requests - before.origin_requests);

function decimalTop(peak) {
  const unit = 10 ** Math.floor(Math.log10(peak));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= peak);
}
const CHARTS = [
  { title: "Hit ratio", note: "reads answered from memory", figure: hitRatio, format: percent, top: () => 1 },
  { title: "Requests", note: "keys read per second", figure: readRate, format: count, top: decimalTop },
  { title: "Memory", note: "held by items", figure: (now) => now.bytes, format: bytes,
    top: (peak) => 2 ** Math.ceil(Math.log2(peak)) },
  { title: "Origin latency", note: "mean per request", figure: latency, format: milliseconds, top: decimalTop },
];

// The points of one line. A route that is new, or whose counters restarted, has a gap.
function series(figure, pick) {
  return readings.slice(1).map((reading, n) => {
    const [now, before] = [pick(reading), pick(readings[n])];
    const value = now && before ? figure(now, before, reading.uptime - readings[n].uptime) : NaN;
    return { age: readings.at(-1).uptime - reading.uptime, value: value >= 0 ? value : NaN };
  });
}
const wholeCache = (reading) => reading.cache;
const routeCalled = (name) => (reading) => reading.routes.find((route) => route.name === name);
const latest = (figure, pick) => series(figure, pick).at(-1)?.value;

// Draws the scale from 0 to `ceiling`. Returns the edges of the plot, and the height of a value in it.
function frame(svg, ceiling, format, top = 8) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, right, bottom] = [58, width - 6, height - 20];
  const y = (value) => bottom - ((bottom - top) * value) / ceiling;
  for (const level of [0, ceiling / 2, ceiling]) {
    svg.append(element("line", { x1: left, x2: right, y1: y(level), y2: y(level) }));
    svg.append(element("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, format(level)));
  }
  return { left, right, height, y };
}

function plot(svg, chart, lines) {
  const values = lines.flatMap((line) => line.points.map((point) => point.value)).filter(Number.isFinite);
  const { left, right, height, y } = frame(svg, chart.top(Math.max(2, ...values)), chart.format);
  const span = Math.min(WINDOW_S, 30 * Math.ceil((lines[0].points[0]?.age || 1) / 30));
  const x = (age) => right - ((right - left) * age) / span;
  for (const [age, anchor] of [[span, "start"], [span / 2, "middle"], [0, "end"]]) {
    svg.append(element("text", { x: x(age), y: height - 3, "text-anchor": anchor }, age ? `${age} s ago` : "now"));
  }
  for (const { colour, points } of lines) {
    // "h0" draws a dot, so that a point between two gaps can be seen.
    const steps = points.map(({ age, value }, n) =>
      Number.isFinite(value) ? `${Number.isFinite(points[n - 1]?.value) ? "L" : "M"}${x(age)} ${y(value)}h0` : "");
    svg.append(element("path", { d: steps.join(""), style: `stroke: ${colour}` }));
  }
}

function drawCharts({ routes }) {
  const subjects = [
    { name: "all keys", colour: "var(--soft)", pick: wholeCache },
    ...routes.map(({ name, backend }, n) => ({ name, backend, colour: colourOf(n), pick: routeCalled(name) })),
  ];
  const loading = subjects.filter(({ backend }) => backend);
  const cards = CHARTS.map((chart) => {
    const shown = chart.figure === latency && loading.length ? loading : subjects;
    const lines = shown.map((subject) => ({ ...subject, points: series(chart.figure, subject.pick) }));
    const svg = element("svg", { role: "img", "aria-label": chart.title });
    const legend = lines.map(({ name, colour, points }) =>
      element("span", {}, swatch(colour), name, element("b", {}, chart.format(points.at(-1)?.value))));
    const title = heading(chart.title, chart.note);
    const card = element("div", { class: "card" }, title, svg, element("div", { class: "legend" }, ...legend));
    return { card, draw: () => plot(svg, chart, lines) };
  });
  show("charts", ...cards.map(({ card }) => card));
  cards.forEach(({ draw }) => draw());
}

function drawSizing({ sizing, cache }) {
  const title = heading("Sizing", "the hit ratio that this traffic would have with less or more memory");
  if (!sizing.length) return show("sizing", title, element("p", {}, element("small", {}, "There have been too few reads to tell.")));
  const svg = element("svg", { role: "img", "aria-label": "Sizing" });
  show("sizing", title, svg);
  // The top is lower than a chart's, to leave room for the figure above a point at 100%.
  const { left, right, height, y } = frame(svg, 1, percent, 24);
  // Each size is twice the one before, so even steps make a logarithmic axis.
  const x = (n) => left + ((right - left) * (n + 0.5)) / sizing.length;
  svg.append(element("polyline", { points: sizing.map(({ hit_ratio }, n) => `${x(n)},${y(hit_ratio)}`).join(" ") }));
  sizing.forEach(({ multiple, hit_ratio }, n) => {
    const [centred, isNow] = [{ x: x(n), "text-anchor": "middle" }, multiple === 1];
    svg.append(
      element("circle", { cx: x(n), cy: y(hit_ratio), r: 4, class: isNow ? "now" : "" }),
      element("text", { ...centred, y: y(hit_ratio) - 10, class: "figure" }, percent(hit_ratio)),
      element("text", { ...centred, y: height - 3 }, bytes(multiple * cache.memory_limit), isNow ? " (now)" : ""),
    );
  });
}

function drawContents({ routes, cache }) {
  const named = routes.map((route, n) => ({ ...route, colour: colourOf(n) }));
  const rest = Math.max(0, routes.reduce((left, route) => left - route.bytes, cache.bytes));
  const families = [...named, { name: routes.length ? "other keys" : "all keys", colour: "var(--soft)", bytes: rest }];
  const cells = families.sort((a, b) => b.bytes - a.bytes).flatMap((family) => {
    const { saved_bytes: saved, savable_bytes: savable } = family;
    const savings = [saved && `saves ${bytes(saved)}`, savable && `would save ${bytes(savable)}${saved ? " more" : ""}`];
    const note = savings.filter(Boolean).join(", ");
    return [
      element("span", {}, family.name),
      element("i", { style: `width: ${(100 * family.bytes) / cache.bytes || 0}%; background: ${family.colour}` }),
      element("b", {}, bytes(family.bytes)),
      element("small", {}, note && `compression ${note}`),
    ];
  });
  show("contents", heading("Contents", "what each route holds"), element("div", { class: "bars" }, ...cells));
}

function drawTiles({ cache }) {
  const tiles = [
    ["Hit ratio", percent(latest(hitRatio, wholeCache)), `${percent(cache.hits / (cache.hits + cache.misses))} since start`],
    ["Reads per second", count(latest(readRate, wholeCache)), `${count(latest(perSecond("writes"), wholeCache))} writes`],
    ["Memory", bytes(cache.memory_used), `of ${bytes(cache.memory_limit)}`],
    ["Items", count(cache.items), `${count(cache.evictions)} evicted`],
    ["Connections", count(cache.connections), `${bytes(latest(perSecond("bytes_sent"), wholeCache))} sent per second`],
  ];
  show("tiles", ...tiles.map(([label, value, note]) =>
    element("div", { class: "card" }, element("small", {}, label), element("b", {}, value), element("small", {}, note))));
}

function health({ state, preload, feed }) {
  const moods = { ok: "good", done: "good", loading: "warn", connecting: "warn", full: "warn", evicted: "warn" };
  return [
    badge(moods[state] ?? "bad", state.replace("_", " ")),
    preload ? badge(moods[preload.state] ?? "bad", `preload ${preload.state}, ${count(preload.keys)} keys`) : "",
    feed?.state === "live" ? badge("good", `feed live, lag ${milliseconds(feed.lag_ms)}`) : "",
  ];
}

function drawRoutes({ routes }) {
  if (!routes.length) return show("routes", element("small", {}, "No routes are configured: this is plain memcached."));
  const columns = {
    Route: (route, n) => [swatch(colourOf(n)), route.name],
    Backend: (route) => route.backend ?? "–",
    "Hit ratio": (route) => percent(route.hits / (route.hits + route.misses)),
    Hits: (route) => count(route.hits),
    Loads: (route) => (route.backend ? count(route.loads) : "–"),
    Errors: (route) => (route.errors ? badge("bad", count(route.errors)) : route.backend ? "0" : "–"),
    "Origin p99": (route) => (route.origin_requests ? `≤ ${milliseconds(route.origin_p99_ms)}` : "–"),
    Items: (route) => count(route.items),
    Size: (route) => bytes(route.bytes),
    Evicted: (route) => count(route.evictions),
    State: health,
  };
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, ...[cell].flat())));
  const rows = routes.map((route, n) => row("td", Object.values(columns).map((cell) => cell(route, n))));
  show("routes", element("table", {}, row("th", Object.keys(columns)), ...rows));
}

function draw(reading) {
  const up = [[86400, "d"], [3600, "h"], [60, "min"]].find(([unit]) => reading.uptime >= 2 * unit) ?? [1, "s"];
  show("state", reading.ready ? badge("good", "ready") : badge("warn", "preloading"));
  show("about", `version ${reading.version}, up ${Math.floor(reading.uptime / up[0])} ${up[1]}`);
  [drawTiles, drawCharts, drawSizing, drawContents, drawRoutes].forEach((part) => part(reading));
}

async function poll() {
  const reading = await fetch("status.json", { signal: AbortSignal.timeout(PATIENCE_MS) })
    .then((reply) => reply.json())
    .catch(() => null);
  setTimeout(poll, POLL_MS);
  if (!reading) return show("state", badge("bad", "unreachable"));
  const restarted = reading.uptime < readings.at(-1)?.uptime;
  readings = [...(restarted ? [] : readings.filter((old) => reading.uptime - old.uptime <= WINDOW_S)), reading];
  draw(reading);
}
poll();
