// Where a step's time goes: the runs' mean steps side by side, and each run's phases from its start to its end.

const PHASE_LEGEND = { showlegend: true, legend: { orientation: "h", traceorder: "normal", y: 1, yanchor: "bottom" } };

// These are paler than the runs' colors, so that a phase is not taken for a run.
const PHASE_COLORS = [
  "#7cc4b8", "#b9a7dc", "#f0cd7a", "#ec9f9a", "#93b8dc", "#b5d27f", "#e6b0d2", "#c7ab8e", "#aab2bd", "#5f9c94",
  "#8c7bb5", "#c4a14d", "#c47570", "#6a8fb3",
];

const phaseColor = (index) => PHASE_COLORS[index % PHASE_COLORS.length];
const phaseOf = (run, phase) => entry(run.time.phases, phase);
const meanStep = (run) => sum(Object.values(run.time.phases).map((phase) => phase.mean));

function showTime() {
  const tab = byId("time-tab");
  tab.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
  const runs = shownRuns().filter((run) => run.time);
  if (!runs.length) {
    tab.replaceChildren(element("p", {}, "No run that is shown has a training step."));
    return;
  }
  const share = (phase) => sum(runs.map((run) => (phaseOf(run, phase)?.mean ?? 0) / meanStep(run)));
  const phases = distinct(runs.flatMap((run) => Object.keys(run.time.phases))).sort((a, b) => share(b) - share(a));
  const bars = chart("Mean seconds per step, on the first rank and without evaluations and saves");
  bars.plot.style.height = `${110 + 36 * runs.length}px`;
  const histories = runs.map((run) => chart([runName(run), ": seconds per step"]));
  tab.replaceChildren(
    bars.figure,
    element("section", { className: "charts wide" }, histories.map((history) => history.figure)),
    element("section", {}, phaseTable(runs, phases)),
  );
  drawMeanSteps(bars.plot, runs, phases);
  runs.forEach((run, index) => drawPhaseHistory(histories[index].plot, run, phases));
}

function drawMeanSteps(plot, runs, phases) {
  const traces = phases.map((phase, index) => ({
    type: "bar",
    orientation: "h",
    name: plotlyText(phase),
    x: runs.map((run) => phaseOf(run, phase)?.mean ?? 0),
    y: runs.map((run) => plotlyText(run.label)),
    marker: { color: phaseColor(index) },
    hovertemplate: "%{x:.3~g} s",
  }));
  const yaxis = { type: "category", autorange: "reversed", ticklabelstandoff: 8 };
  draw(plot, traces, { ...PHASE_LEGEND, barmode: "stack", yaxis });
}

function drawPhaseHistory(plot, run, phases) {
  const traces = phases.filter((phase) => phaseOf(run, phase)).map((phase) => ({
    name: plotlyText(phase),
    x: run.time.x,
    y: phaseOf(run, phase).y,
    mode: "lines",
    stackgroup: "step",
    line: { width: 0, color: phaseColor(phases.indexOf(phase)) },
    fillcolor: phaseColor(phases.indexOf(phase)),
    hovertemplate: "%{y:.3~g} s",
  }));
  draw(plot, traces, { hovermode: "x unified", xaxis: stepAxis(run.time.x) });
}

function phaseTable(runs, phases) {
  const headings = runs.flatMap((run) => [[runName(run), ": mean seconds"], "median", "share"]);
  const cells = (run, phase) => {
    if (!phase) return ["–", "–", "–"];
    return [formatNumber(phase.mean), formatNumber(phase.median), `${((100 * phase.mean) / meanStep(run)).toFixed(1)}%`];
  };
  const rows = phases.map((phase) => [phase, ...runs.flatMap((run) => cells(run, phaseOf(run, phase)))]);
  return table("numbers", ["Phase", ...headings], rows);
}
