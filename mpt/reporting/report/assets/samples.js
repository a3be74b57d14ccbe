// The sample browser. Filters choose samples, and a group is listed if any of its samples is chosen.

const GROUPS_PER_PAGE = 100;
const TYPING_PAUSE_MS = 150;
const EQUAL_WITHIN = 1e-6;

const browser = { batches: [], groups: [], sorts: new Map(), matches: [], chosen: null, prompt: null };

const rewardsOf = (samples) => known(samples.map((sample) => sample.reward));
const spreadOf = (rewards) => (rewards.length ? highest(rewards) - lowest(rewards) : null);
const promptKey = (group) => (group.promptKey ??= JSON.stringify(group.prompt));

function startSamples() {
  readData("samples").forEach((batches, index) => {
    // Within a step, training comes before evaluation.
    for (const batch of batches.sort((a, b) => b.kind.localeCompare(a.kind))) {
      const place = { run: summary.runs[index], kind: batch.kind, step: batch.step };
      browser.batches.push({ ...batch, ...place });
      for (const group of batch.groups) {
        const name = batch.set || group.dataSource;
        browser.groups.push(Object.assign(group, place, { source: name ? `${batch.kind}: ${name}` : batch.kind }));
      }
    }
  });
  const samples = browser.groups.flatMap((group) => group.samples);
  browser.sorts = sortsFor(samples);
  const steps = distinct(browser.groups.map((group) => group.step)).sort((a, b) => a - b);
  fillSelect("source", ["", ...distinct(browser.groups.map((group) => group.source)).sort()]);
  fillSelect("step", ["", ...steps]);
  fillSelect("ending", ["", ...distinct(samples.map((sample) => sample.end))], endingName);
  fillSelect("sort", [...browser.sorts.keys()]);

  let timer;
  byId("sample-controls").oninput = ({ target }) => {
    clearTimeout(timer);
    if (target.tagName === "SELECT") showSamples();
    else timer = setTimeout(showSamples, TYPING_PAUSE_MS);
  };
  byId("any-prompt").onclick = () => limitToPrompt(null);
  byId("group-list").onkeydown = (event) => {
    const neighbours = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling };
    const next = entry(neighbours, event.key);
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.click();
  };
}

function fillSelect(id, values, nameOf = String) {
  byId(id).append(...values.map((value) => element("option", { value }, value === "" ? "all" : nameOf(value))));
}

/** Each sort has a number for a sample, and a way to combine those of a group. */
function sortsFor(samples) {
  const reward = (sample) => sample.reward;
  const extreme = (values) => (byId("order").value < 0 ? highest(values) : lowest(values));
  const sorts = new Map([
    ["step", { ofSample: reward, ofGroup: (_, group) => group.step }],
    ["a sample's reward", { ofSample: reward, ofGroup: extreme }],
    ["mean reward", { ofSample: reward, ofGroup: mean }],
    ["spread of rewards", { ofSample: reward, ofGroup: spreadOf }],
    ["advantage", { ofSample: (sample) => sample.advantage, ofGroup: extreme }],
    ["length", { ofSample: (sample) => sample.length, ofGroup: extreme }],
  ]);
  for (const [field, noun] of [["terms", "term"], ["metrics", "metric"]]) {
    for (const name of distinct(samples.flatMap((sample) => Object.keys(sample[field])))) {
      sorts.set(`${noun}: ${name}`, { ofSample: (sample) => entry(sample[field], name), ofGroup: extreme });
    }
  }
  return sorts;
}

/** Items without a number come last in either order. */
function sortedBy(items, numberOf) {
  const direction = Number(byId("order").value);
  const pairs = items.map((item) => [numberOf(item), item]);
  pairs.sort(([a], [b]) => (a == null) - (b == null) || direction * ((a ?? 0) - (b ?? 0)));
  return pairs.map(([, item]) => item);
}

function searchPatterns() {
  const input = byId("search");
  const expression = input.value.match(/^\/(.+)\/$/)?.[1] ?? input.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  let pattern = null;
  input.setCustomValidity("");
  try {
    pattern = expression ? new RegExp(expression, "gis") : null;
  } catch (error) {
    input.setCustomValidity(error.message);
  }
  const where = byId("search-in").value;
  return { prompts: where === "answers" ? null : pattern, answers: where === "prompts" ? null : pattern };
}

function isWantedGroup() {
  const [source, step, signal] = ["source", "step", "signal"].map((id) => byId(id).value);
  const hasWantedSignal = (group) => {
    const hasSignal = spreadOf(rewardsOf(group.samples)) > EQUAL_WITHIN;
    return group.samples.length > 1 && hasSignal === (signal === "differ");
  };
  return (group) =>
    group.run.isShown &&
    (!source || group.source === source) &&
    (!step || group.step === Number(step)) &&
    (!signal || hasWantedSignal(group)) &&
    (!browser.prompt || promptKey(group) === browser.prompt);
}

function wantedSamples(patterns) {
  const ending = byId("ending").value;
  const [least, most] = ["least-reward", "most-reward"].map((id) => byId(id).valueAsNumber);
  const isInRange = ({ reward }) =>
    (Number.isNaN(least) || (reward != null && reward >= least)) &&
    (Number.isNaN(most) || (reward != null && reward <= most));
  const finds = (pattern, texts) => pattern != null && texts.some((text) => text.search(pattern) >= 0);
  return (group) => {
    const shared = [...group.prompt.flatMap(messageTexts), ...Object.values(group.columns)];
    const areAllFound = !(patterns.prompts || patterns.answers) || finds(patterns.prompts, shared);
    const isFound = (sample) =>
      areAllFound ||
      finds(patterns.answers, sample.messages.flatMap(messageTexts)) ||
      finds(patterns.prompts, Object.values(sample.columns));
    return group.samples.filter((sample) => (!ending || sample.end === ending) && isInRange(sample) && isFound(sample));
  };
}

function showSamples() {
  const choose = wantedSamples(searchPatterns());
  const sort = browser.sorts.get(byId("sort").value);
  const candidates = browser.groups.filter(isWantedGroup()).map((group) => ({ group, samples: choose(group) }));
  const matches = candidates.filter(({ samples }) => samples.length);
  browser.matches = sortedBy(matches, ({ group, samples }) => sort.ofGroup(known(samples.map(sort.ofSample)), group));

  const samples = matches.flatMap((match) => match.samples);
  const found = `${count(samples.length, "sample")} in ${count(matches.length, "group")}`;
  const reward = samples.length ? `, with a mean reward of ${formatNumber(mean(rewardsOf(samples)))}` : "";
  byId("match-count").textContent = byId("search").validationMessage || found + reward;
  byId("any-prompt").hidden = !browser.prompt;
  byId("coverage").replaceChildren(...coverageView());
  byId("group-list").replaceChildren();
  byId("group-list").scrollTop = 0;
  listMoreGroups();
  const nothing = browser.groups.length ? "No sample matches." : "This page holds no samples.";
  if (matches.length) byId("group-list").firstChild.click();
  else byId("group").replaceChildren(element("p", {}, nothing));
}

function listMoreGroups() {
  const list = byId("group-list");
  const start = list.childElementCount;
  list.append(...browser.matches.slice(start, start + GROUPS_PER_PAGE).map(listItem));
  const left = browser.matches.length - list.childElementCount;
  if (!left) return;
  const more = element("button", {}, `Show more (${left.toLocaleString("en")} left)`);
  more.onclick = () => {
    const last = more.previousElementSibling;
    more.remove();
    listMoreGroups();
    last.nextElementSibling.focus();
  };
  list.append(more);
}

function listItem({ group, samples }) {
  const rewards = rewardsOf(group.samples);
  const range = distinct([lowest(rewards), highest(rewards)].map(formatNumber)).join(" to ");
  const swatch = summary.runs.length > 1 && runName(group.run)[0];
  const place = element("span", {}, swatch, `${group.kind === "evaluation" ? "eval at step" : "step"} ${group.step}`);
  const item = element(
    "button",
    {},
    element("div", { className: "spread quiet" }, place, element("span", {}, `reward ${range}`)),
    element("div", { className: "one-line" }, group.prompt.at(-1)?.text.slice(0, 200) || "(no shared prompt)"),
  );
  item.onclick = () => {
    browser.chosen?.removeAttribute("aria-current");
    browser.chosen = item;
    item.setAttribute("aria-current", "true");
    const ordered = sortedBy(group.samples, browser.sorts.get(byId("sort").value).ofSample);
    // A stable sort puts the matching samples first and keeps their order.
    ordered.sort((a, b) => samples.includes(b) - samples.includes(a));
    const view = groupView(group, samples, ordered, searchPatterns(), () => limitToPrompt(promptKey(group)));
    byId("group").replaceChildren(...view);
  };
  return item;
}

function clearFilters() {
  for (const id of ["search", "source", "step", "ending", "signal", "least-reward", "most-reward"]) byId(id).value = "";
  browser.prompt = null;
}

function limitToPrompt(prompt) {
  clearFilters();
  browser.prompt = prompt;
  showSamples();
}

function openSamplesNear(runs, kind, step) {
  startTab("samples");
  const groups = browser.groups.filter((group) => runs.includes(group.run) && group.kind === kind);
  if (!groups.length) return;
  const nearest = groups.reduce((a, b) => (Math.abs(b.step - step) < Math.abs(a.step - step) ? b : a));
  clearFilters();
  byId("step").value = nearest.step;
  if (distinct(groups.map((group) => group.source)).length === 1) byId("source").value = nearest.source;
  location.hash = "samples";
}

/** Says what the page holds of each run's samples, and what it leaves out. */
function coverageView() {
  const lines = [];
  const coverages = [];
  for (const run of shownRuns()) {
    for (const [kind, savedSteps] of Object.entries(run.savedSteps)) {
      const batches = browser.batches.filter((batch) => batch.run === run && batch.kind === kind);
      const steps = distinct(batches.filter((batch) => batch.groups.length).map((batch) => batch.step)).length;
      const groups = sum(batches.map((batch) => batch.groups.length));
      const savedGroups = sum(batches.map((batch) => batch.total));
      const own = { kind, steps, savedSteps, groups, savedGroups };
      if (savedSteps) coverages.push(own);
      lines.push(element("li", {}, runName(run), `, ${kind}: ${savedSteps ? coverageText([own]) : "the run has no samples"}.`));
    }
  }
  const advice =
    "Choose other steps with mpt report --steps 100,200-210, and allow more groups with --megabytes. A step that " +
    "does not fit keeps the groups with its highest and its lowest reward, and then random ones. Counts and means on " +
    "this tab cover only what the page holds. The curves cover all samples.";
  const title = coverages.length ? `This page holds ${coverageText(coverages)}.` : "No run that is shown has saved samples.";
  return [element("summary", {}, title), element("ul", {}, lines), element("p", {}, advice)];
}

function coverageText(coverages) {
  const total = (some, name) => sum(some.map((each) => each[name]));
  const part = (some, held, saved, noun) => `${total(some, held).toLocaleString("en")} of ${count(total(some, saved), noun)}`;
  const kinds = Object.entries({ training: "saved step", evaluation: "saved evaluation" }).flatMap(([kind, noun]) => {
    const own = coverages.filter((each) => each.kind === kind);
    return own.length ? [part(own, "steps", "savedSteps", noun)] : [];
  });
  return `${kinds.join(" and ")}, with ${part(coverages, "groups", "savedGroups", "group")} in those chosen`;
}
