// The runs' keys, with those that differ first.

function showKeys() {
  const runs = shownRuns().filter((run) => run.keys);
  const unread = shownRuns().filter((run) => !run.keys);
  const valuesOf = (key) => runs.map((run) => entry(run.keys, key));
  const keys = distinct(runs.flatMap((run) => Object.keys(run.keys))).sort();
  const differing = keys.filter((key) => distinct(known(valuesOf(key))).length > 1);
  const agreeing = keys.filter((key) => !differing.includes(key));
  const partial = agreeing.filter((key) => valuesOf(key).includes(undefined));
  const shared = agreeing.filter((key) => !partial.includes(key));

  const byRun = (some) => {
    const rows = some.map((key) => [key, ...valuesOf(key).map((value) => value ?? "–")]);
    return table("values", ["Key", ...runs.map(runName)], rows);
  };
  const section = (id, title, content) => element("section", { id }, element("h2", {}, title), content);
  const sharedTable = table("values", ["Key", "Value"], shared.map((key) => [key, valuesOf(key)[0]]));
  const isComparison = runs.length > 1;
  const content = element(
    "div",
    {},
    element("p", { className: "quiet" }, "The keys are those in each run's config.yaml. Credentials are shown as ***."),
    unread.map((run) => element("p", {}, runName(run), " has no config.yaml that can be read.")),
    isComparison && section("differing-keys", "Keys that differ", differing.length ? byRun(differing) : "None."),
    partial.length > 0 && section("partial-keys", "Keys that only some runs have", byRun(partial)),
    shared.length > 0 && section("shared-keys", isComparison ? "Keys that are the same" : "Keys", sharedTable),
  );
  byId("keys-tab").replaceChildren(content);
}
