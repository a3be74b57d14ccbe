// The tabs, and the choice of runs. A tab reads its data when it is first opened.

const TABS = new Map([
  ["curves", { start: startCurves, show: showCurves }],
  ["samples", { start: startSamples, show: showSamples }],
  ["time", { show: showTime }],
  ["keys", { show: showKeys }],
]);

function startTab(name) {
  const tab = TABS.get(name);
  if (!tab.isStarted) tab.start?.();
  tab.isStarted = true;
}

function showTab() {
  const name = TABS.has(location.hash.slice(1)) ? location.hash.slice(1) : "curves";
  for (const other of TABS.keys()) byId(`${other}-tab`).hidden = other !== name;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  startTab(name);
  TABS.get(name).show();
}

for (const run of summary.runs) {
  const box = element("input", { type: "checkbox", checked: true, hidden: summary.runs.length === 1 });
  box.onchange = () => {
    run.isShown = box.checked;
    showTab();
  };
  byId("runs").append(element("label", {}, box, " ", runName(run)));
}
byId("written").textContent = `Written ${summary.written}`;
addEventListener("hashchange", showTab);
showTab();
