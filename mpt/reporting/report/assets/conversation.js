// Shows one group: its prompt and columns, and its samples side by side.

const ENDINGS = new Map([["stop", "ended by itself"], ["length", "cut at the limit"], ["error", "episode failed"]]);
const MAX_MARKS = 200;

const endingName = (end) => ENDINGS.get(end) ?? end;
const messageTexts = (message) => known([message.reasoning, message.text, ...(message.calls ?? [])]);

/** `patterns` has what to mark in the `prompts` and in the `answers`. Either may be null. */
function groupView(group, matching, samples, patterns, onSamePrompt) {
  const title = element("h2", {}, runName(group.run), `, ${group.source}, step ${group.step}, group ${group.group}`);
  const button = element("button", { id: "same-prompt", onclick: onSamePrompt }, "This prompt in other steps and runs");
  const prompt = [messagesView(group.prompt, patterns.prompts), columnsView(group.columns, patterns.prompts)];
  const answers = samples.map((sample) => sampleView(sample, matching.includes(sample), patterns));
  return [
    element("div", { className: "spread" }, title, button),
    element("div", { id: "prompt", className: "card" }, prompt),
    element("div", { className: "answers" }, answers),
  ];
}

function sampleView(sample, isMatch, patterns) {
  const chip = (text, className = "") => element("span", { className: `chip ${className}` }, text);
  const terms = [...Object.entries(sample.terms), ...Object.entries(sample.metrics)];
  const facts = element(
    "div",
    { className: "facts" },
    element("div", { className: "spread" }, element("b", {}, `reward ${formatNumber(sample.reward)}`), advantageView(sample)),
    element("div", { className: "chips" }, terms.map(([name, value]) => chip(`${name} ${formatNumber(value)}`))),
    element(
      "div",
      { className: "quiet" },
      sample.length != null && `${count(sample.length, "token")}, `,
      element("span", { className: sample.end === "stop" ? "" : "bad" }, endingName(sample.end)),
    ),
  );
  const content = [messagesView(sample.messages, patterns.answers), columnsView(sample.columns, patterns.prompts)];
  return element("article", { className: `card answer${isMatch ? "" : " unmatched"}` }, facts, content);
}

function advantageView({ advantage }) {
  if (advantage == null) return null;
  const className = advantage > 0 ? "good" : advantage < 0 ? "bad" : "quiet";
  return element("span", { className }, `advantage ${advantage > 0 ? "+" : ""}${formatNumber(advantage)}`);
}

function messagesView(messages, pattern) {
  const block = (text, className) => element("div", { className }, marked(text, pattern));
  const views = messages.map((message) =>
    element(
      "div",
      { className: message.role === "tool" ? "message from-tool" : "message" },
      element("div", { className: "role" }, message.role, message.name && `: ${message.name}`),
      message.reasoning && block(message.reasoning, "text reasoning"),
      message.text && block(message.text, "text"),
      (message.calls ?? []).map((call) => block(call, "text call")),
      !messageTexts(message).join("") && element("div", { className: "quiet" }, "(empty)"),
    ),
  );
  return element("div", { className: "messages" }, views);
}

function columnsView(columns, pattern) {
  const rows = Object.entries(columns).map(([name, text]) => [
    element("dt", {}, name),
    element("dd", { className: "text" }, marked(text, pattern)),
  ]);
  return rows.length > 0 && element("dl", {}, rows);
}

/** The text in pieces, with the pattern's matches marked. */
function marked(text, pattern) {
  const pieces = [];
  let position = 0;
  for (const match of pattern ? text.matchAll(pattern) : []) {
    if (pieces.length > 2 * MAX_MARKS) break;
    if (!match[0]) continue;
    pieces.push(text.slice(position, match.index), element("mark", {}, match[0]));
    position = match.index + match[0].length;
  }
  return [...pieces, text.slice(position)];
}
