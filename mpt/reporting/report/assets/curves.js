// A chart for every metric. Each is drawn only when it scrolls into view, which keeps the page quick to open.

const MAX_MARKED_POINTS = 30;
const MIN_SMOOTHED_POINTS = 50;
const DOUBLE_CLICK_MS = 400;
const SECTION_TITLES = new Map([
  ["eval", "Evaluation"], ["reward", "More on rewards"], ["rollout", "Rollouts"], ["kl", "KL divergences"], ["actor", "Actor"],
  ["critic", "Critic"], ["train", "Training"], ["moe", "Experts"], ["perf", "Performance"], ["time", "Seconds"],
]);

const curveOf = (run, name) => entry(run.curves, name);
const metricOfPlot = new Map();
const plotsInView = new Set();
const currentPlots = new Set();

function startCurves() {
  const observer = new IntersectionObserver((changes) => {
    for (const { target, isIntersecting } of changes) {
      if (isIntersecting) plotsInView.add(target);
      else plotsInView.delete(target);
    }
    drawNextCurve();
  });
  for (const [title, names] of curveSections()) {
    const figures = names.map((name) => {
      const { plot, figure } = chart([name, notFiniteWarning(name)]);
      figure.dataset.metric = name;
      metricOfPlot.set(plot, name);
      observer.observe(plot);
      return figure;
    });
    const charts = element("div", { className: "charts" }, figures);
    byId("curve-sections").append(element("section", {}, element("h2", {}, title), charts));
  }
  const curves = summary.runs.flatMap((run) => Object.values(run.curves));
  byId("smoothing").value = curves.some((curve) => curve.count > 200) ? 0.9 : 0.6;
  if (curves.some((curve) => curve.x.length < curve.count)) {
    byId("curve-notes").append("Long curves are thinned: each stretch of steps keeps its lowest and its highest value.");
  }
  byId("curve-filter").oninput = filterCurves;
  byId("smoothing").oninput = byId("log-scale").onchange = showCurves;
}

function showCurves() {
  byId("overview").replaceChildren(overview());
  currentPlots.clear();
  drawNextCurve();
}

/** Each metric is in one section. Those that never changed come last. */
function curveSections() {
  const sections = new Map([["Results", [...summary.results, ...summary.terms]], ["Health", summary.health]]);
  const placed = new Set([...sections.values()].flat());
  for (const title of SECTION_TITLES.values()) sections.set(title, []);
  const unchanged = [];
  for (const name of summary.names.filter((name) => !placed.has(name))) {
    const prefix = name.includes("/") ? name.split("/")[0] : "Other";
    const title = SECTION_TITLES.get(prefix) ?? prefix;
    if (isUnchanged(name)) unchanged.push(name);
    else sections.set(title, [...(sections.get(title) ?? []), name]);
  }
  return [...sections, ["Unchanged", unchanged]].filter(([, names]) => names.length);
}

function isUnchanged(name) {
  const curves = known(summary.runs.map((run) => curveOf(run, name)));
  return curves.some((curve) => curve.count > 1) && distinct(curves.flatMap((curve) => curve.y)).length === 1;
}

function notFiniteWarning(name) {
  const steps = sum(summary.runs.map((run) => curveOf(run, name)?.notFinite ?? 0));
  return steps > 0 && element("span", { className: "bad" }, ` (not finite in ${count(steps, "step")})`);
}

function overview() {
  const names = [...summary.results, ...summary.health].slice(0, 8);
  const rows = shownRuns().map((run) => {
    const step = highest(Object.values(run.curves).map((curve) => curve.x.at(-1)));
    return [runName(run), formatNumber(step), ...names.map((name) => formatNumber(curveOf(run, name)?.y.at(-1)))];
  });
  return table("numbers", ["Newest values", "step", ...names], rows);
}

function filterCurves() {
  const part = byId("curve-filter").value.trim().toLowerCase();
  for (const section of byId("curve-sections").children) {
    const figures = [...section.querySelectorAll("figure")];
    for (const figure of figures) figure.hidden = !figure.dataset.metric.toLowerCase().includes(part);
    section.hidden = figures.every((figure) => figure.hidden);
  }
}

/** Draws one chart at a time, so that the page answers in between. */
function drawNextCurve() {
  const plot = [...plotsInView].find((each) => !currentPlots.has(each));
  if (!plot) return;
  currentPlots.add(plot);
  drawCurve(plot, metricOfPlot.get(plot));
  setTimeout(drawNextCurve);
}

function drawCurve(plot, name) {
  const runs = shownRuns().filter((run) => curveOf(run, name));
  const traces = runs.flatMap((run) => curveTraces(run, curveOf(run, name)));
  const isLog = byId("log-scale").checked && traces.every((trace) => known(trace.y).every((value) => value > 0));
  const isNew = !plot.data;
  draw(plot, traces, {
    hovermode: "x unified",
    uirevision: String(isLog),
    xaxis: stepAxis(traces.flatMap((trace) => trace.x)),
    yaxis: isLog ? { type: "log" } : { type: "linear", ...constantRange(traces) },
  });
  if (isNew) openSamplesOnClick(plot, name.startsWith("eval/") ? "evaluation" : "training");
}

/** Plotly would show a constant learning rate on an axis from -1 to 1. */
function constantRange(traces) {
  const [value, ...others] = distinct(known(traces.flatMap((trace) => trace.y)));
  return value && !others.length ? { range: [Math.min(0, 2 * value), Math.max(0, 2 * value)] } : {};
}

/** Waits for a second click, since a double click is for zooming out. */
function openSamplesOnClick(plot, kind) {
  let timer;
  plot.on("plotly_doubleclick", () => clearTimeout(timer));
  plot.on("plotly_click", ({ points, event }) => {
    clearTimeout(timer);
    // Plotly also reports the second click of a double click, after the double click itself.
    if (event.detail > 1) return;
    const runs = points.map((point) => summary.runs[point.data.meta]);
    timer = setTimeout(() => openSamplesNear(runs, kind, points[0].x), DOUBLE_CLICK_MS);
  });
}

/** A smoothed curve is drawn over the faint real one, whose values the pointer shows. */
function curveTraces(run, { x, y }) {
  const weight = x.length >= MIN_SMOOTHED_POINTS ? Number(byId("smoothing").value) : 0;
  const real = {
    x,
    y,
    meta: run.index,
    name: plotlyText(run.label),
    mode: x.length <= MAX_MARKED_POINTS ? "lines+markers" : "lines",
    line: { color: run.color, width: weight ? 1 : 1.8 },
    marker: { size: 5 },
    opacity: weight ? 0.28 : 1,
    hovertemplate: "%{y:.4~g}",
  };
  if (!weight) return [real];
  return [real, { x, y: smoothed(y, weight), mode: "lines", line: { color: run.color, width: 1.8 }, hoverinfo: "skip" }];
}

/** An exponential moving average, divided by the weight so far so that it does not start at 0. */
function smoothed(values, weight) {
  let total = 0;
  let totalWeight = 0;
  return values.map((value) => {
    if (value == null) return null;
    total = weight * total + value;
    totalWeight = weight * totalWeight + 1;
    // Rounding errors would turn a constant into a noisy curve.
    return Number((total / totalWeight).toPrecision(6));
  });
}
