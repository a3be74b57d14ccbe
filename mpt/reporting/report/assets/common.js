// What all tabs share. Text from a run enters the page only through `element`, which makes text nodes of it.
"use strict";

const RUN_COLORS = [
  "#2f74d0", "#e8792b", "#2e9e6b", "#d1495b", "#8d6bd1", "#1fa8bd", "#b8960c", "#d96cb1", "#8a6642", "#7d8797",
];
// Control characters but tab and newline, the marks that reverse the direction of text, and lone surrogates.
const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu;

const byId = (id) => document.getElementById(id);
const readData = (name) => JSON.parse(byId(`data-${name}`).textContent);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const known = (values) => values.filter((value) => value != null);
const distinct = (values) => [...new Set(values)];
const mean = (values) => (values.length ? sum(values) / values.length : null);
const highest = (values) => (values.length ? values.reduce((a, b) => Math.max(a, b)) : null);
const lowest = (values) => (values.length ? values.reduce((a, b) => Math.min(a, b)) : null);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// A name may be anything, such as "constructor", so it must not find what every object inherits.
const entry = (object, name) => (object && Object.hasOwn(object, name) ? object[name] : undefined);

const summary = readData("summary");
summary.runs.forEach((run, index) => {
  Object.assign(run, { index, color: RUN_COLORS[index % RUN_COLORS.length], isShown: true });
});
const shownRuns = () => summary.runs.filter((run) => run.isShown);

function printable(text) {
  return text.replace(UNPRINTABLE, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** Strings among the children become text. Children that are null, undefined or false are left out. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) node.append(child instanceof Node ? child : printable(String(child)));
  }
  return node;
}

function formatNumber(value) {
  if (value == null) return "–";
  if (Math.abs(value) >= 1000 && Math.abs(value) < 1e12) return Math.round(value).toLocaleString("en");
  const rounded = Number(value.toPrecision(3));
  return rounded && Math.abs(rounded) < 1e-3 ? rounded.toExponential() : String(rounded);
}

function runName(run) {
  return [element("span", { className: "swatch", style: `background: ${run.color}` }), run.label];
}

/** The first cell of each row is its heading. */
function table(className, headings, rows) {
  const row = ([first, ...cells]) =>
    element("tr", {}, element("th", {}, first), cells.map((cell) => element("td", {}, cell)));
  const head = element("thead", {}, element("tr", {}, headings.map((heading) => element("th", {}, heading))));
  const body = element("tbody", {}, rows.map(row));
  return element("div", { className: "scrolls" }, element("table", { className }, head, body));
}

function chart(caption) {
  const plot = element("div", { className: "plot" });
  return { plot, figure: element("figure", { className: "card" }, element("figcaption", {}, caption), plot) };
}

// Plotly reads some HTML tags in its labels.
const plotlyText = (text) => printable(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function draw(plot, traces, { xaxis, yaxis, ...layout }) {
  const style = (name) => getComputedStyle(document.body).getPropertyValue(name);
  const axis = { gridcolor: style("--shade"), zerolinecolor: style("--line"), automargin: true, ticklabelstandoff: 4 };
  const whole = {
    margin: { l: 48, r: 14, t: 8, b: 28 },
    paper_bgcolor: style("--card"),
    plot_bgcolor: style("--card"),
    font: { family: "system-ui, sans-serif", size: 11, color: style("--quiet") },
    hoverlabel: { namelength: -1 },
    showlegend: false,
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, exponentformat: "e", minexponent: 5, ...yaxis },
    ...layout,
  };
  return Plotly.react(plot, traces, whole, { displayModeBar: false, responsive: true, showTips: false });
}

/** Plotly would put ticks between the steps of a short run. */
function stepAxis(steps) {
  return { zeroline: false, tickformat: ",d", dtick: highest(steps) - lowest(steps) < 8 ? 1 : undefined };
}
