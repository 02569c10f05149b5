const ORDERS = { "as saved": 0, "lowest reward first": 1, "highest reward first": -1 };
const ALL_SOURCES = "(all)";
const OUTPUTS = { error: "Error", tests: "The tests' output", stdout: "Standard output", stderr: "Standard error" };

// What to find, in either case. Null finds everything.
function patternOf(query) {
  return query ? new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i") : null;
}

function holds(texts, pattern) {
  return !pattern || texts.some((text) => text && pattern.test(text));
}

// A block of text, with the first match marked.
function textView(name, text, pattern) {
  const match = pattern?.exec(text);
  if (!match) return el(name, text);
  return el(name, text.slice(0, match.index), el("mark", match[0]), text.slice(match.index + match[0].length));
}

function replyTexts({ pieces, statuses, notes, agent }) {
  return [...pieces.flatMap(({ response, error }) => [response, error]), ...statuses, ...notes.flat(), agent?.ending];
}

function traceTexts({ agent }) {
  const { calls = [], outputs = {} } = agent?.shown ?? {};
  return [...calls.flatMap((call) => [call.input, call.output]), ...Object.values(outputs)];
}

function callView(call, pattern) {
  const origin = call.parent === null ? "starts afresh" : `follows ${call.shared} tokens of call ${call.parent + 1}`;
  return el(
    "div.call",
    el("small", `Call ${call.number + 1} · ${call.api} · ${origin} · ${call.tokens} sampled · ${call.finish}`),
    textView("pre.faint", call.input, pattern),
    textView("pre.output", call.output, pattern),
  );
}

function traceView(agent, pattern, isOpen) {
  const exit = agent.exit_status && `, exit status ${agent.exit_status}`;
  const title = `Agent trace: ${agent.calls} call${agent.calls === "1" ? "" : "s"}, ${agent.ending}${exit}`;
  const details = Object.assign(el("details.agent", el("summary", title)), { open: isOpen });
  if (!agent.shown) {
    details.append(el("p.faint", `${agent.trace} is not in the run's folder, or is damaged.`));
    return details;
  }
  const { calls, outputs } = agent.shown;
  calls.forEach((call, place) => {
    const skipped = place && call.number - calls[place - 1].number - 1;
    if (skipped) details.append(el("div.call.faint", `${skipped} more calls are in ${agent.trace}.`));
    details.append(callView(call, pattern));
  });
  for (const [name, text] of Object.entries(outputs)) {
    details.append(el("div.call", el("small", OUTPUTS[name]), textView("pre", text, pattern)));
  }
  return details;
}

// `standing` is from 0 for the lowest reward to 1 for the highest, or NaN if there is nothing to compare.
function rewardView(reward, standing) {
  if (Number.isNaN(standing)) return el("div.reward", el("b", figure(reward)));
  const [sign, title] = { 0: [" ▼", "The lowest"], 1: [" ▲", "The highest"] }[standing] ?? [];
  const filled = el("span");
  filled.style.width = `${100 * standing}%`;
  const mark = sign && Object.assign(el("small", sign), { title, role: "img", ariaLabel: title });
  return el(`div.reward.${standing < 0.5 ? "below" : "above"}`, el("b", figure(reward)), mark, el("div.meter", filled));
}

// `urls` has those that fitted in the page.
function imagesView(names, urls) {
  const shown = names.filter((name) => name in urls);
  const views = shown.map((name) => Object.assign(el("img"), { src: urls[name], alt: name, title: `images/${name}` }));
  const others = names.length - shown.length;
  return names.length > 0 && el("div.images", views, others > 0 && el("small", `${counted(others, "image")} not shown`));
}

function attemptView({ group, attempt, standing }, pattern, urls) {
  const facts = [
    attempt.advantage !== null && `advantage ${figure(attempt.advantage)}`,
    ...Object.entries(attempt.parts).map(([name, value]) => `${name} ${figure(value)}`),
    counted(attempt.tokens, "token") + (attempt.samples > 1 ? ` in ${attempt.samples} samples` : ""),
    ...attempt.statuses.filter((status) => status !== "completed"),
  ];
  const pieces = attempt.pieces.map(({ response, error }) =>
    el("div.piece", textView("pre.response", response, pattern), error && textView("pre.error", error, pattern)),
  );
  const notes = attempt.notes.map(([name, text]) => el("div.note", el("small", name), textView("pre", text, pattern)));
  const isOnlyInTrace = !holds([group.prompt, group.label, ...replyTexts(attempt)], pattern);
  return el(
    "div.attempt",
    rewardView(attempt.reward, standing),
    el(
      "div",
      el("div.reply", el("div", pieces), el("small", facts.filter(Boolean).join(" · "))),
      imagesView(attempt.images, urls),
      notes,
      attempt.agent && traceView(attempt.agent, pattern, isOnlyInTrace),
    ),
  );
}

// Neighbours that answer the same prompt stand beside it together.
function groupViews(entries, pattern, urls) {
  const views = [];
  entries.forEach((entry, place) => {
    const { group } = entry;
    if (group !== entries[place - 1]?.group) {
      const prompt = el(
        "div",
        el("small", `Row ${group.row}`, group.source && [" · ", el("span.source", group.source)]),
        imagesView(group.images, urls),
        textView("pre.prompt", group.prompt, pattern),
        group.label && [el("small", "Label"), textView("pre.label", group.label, pattern)],
      );
      views.push(el("div.group", prompt, el("div")));
    }
    views.at(-1).lastChild.append(attemptView(entry, pattern, urls));
  });
  return views;
}

// Each attempt of a file. Rewards are compared within a source, since sources may have scales of their own.
function entriesOf(file) {
  const entries = file.groups.flatMap((group) => Object.values(group.attempts).map((attempt) => ({ group, attempt })));
  const ranges = new Map();
  for (const { group, attempt } of entries.filter((entry) => entry.attempt.reward !== null)) {
    const [low, high] = ranges.get(group.source) ?? [Infinity, -Infinity];
    ranges.set(group.source, [Math.min(low, attempt.reward), Math.max(high, attempt.reward)]);
  }
  return entries.map(({ group, attempt }) => {
    const [low, high] = ranges.get(group.source) ?? [];
    return { group, attempt, standing: ((attempt.reward ?? NaN) - low) / (high - low) };
  });
}

function fileNote(run, file, entries, matches, isScored) {
  const replies = counted(file.searched, "reply", "replies");
  const among = file.is_all_searched ? `the ${replies}` : `the first ${replies}`;
  const which = isScored ? "the first, the worst and the best" : "the first";
  const scope = entries.some(({ group }) => group.source) ? " in that source" : "";
  return [
    matches < entries.length && `${counted(matches, "matches", "match")}. `,
    file.is_whole
      ? `The page has all of ${file.file}: ${replies}. `
      : `The page has ${figure(entries.length)} of ${among} in ${file.file}: ${which}. `,
    isScored && `Before a reply is its reward: ▼ is the step's lowest and ▲ its highest${scope}. `,
    "For another step, or more of one: ",
    el("code", `miles report ${run.folder} --step ${file.step}`),
  ].filter(Boolean);
}

function showSamples(section, allRuns) {
  const runs = allRuns.filter((run) => run.samples.length);
  if (!runs.length) {
    section.append(el("div.card.faint", "No samples have been saved. See run.save_samples_every."));
    return;
  }
  const menus = ["run", "set", "step", "source", "order"].map((name) => control("select", name));
  const [runMenu, setMenu, stepMenu, sourceMenu, orderMenu] = menus;
  const [least, most] = ["least", "most"].map((name) => control("input", name, { type: "number", step: "any" }));
  const search = control("input", "find", { type: "search", placeholder: "text or status" });
  const [list, note] = [el("div.groups"), el("p.faint")];
  const bySource = el("label", "Source ", sourceMenu);
  const byReward = [
    el("label", "Order ", orderMenu),
    el("span", el("label", "Reward from ", least), " ", el("label", "up to ", most)),
  ];

  function update() {
    const run = runs[runMenu.selectedIndex];
    setOptions(setMenu, union(run.samples.map((each) => each.set)));
    const files = run.samples.filter((each) => each.set === setMenu.value);
    const steps = files.map((each) => String(each.step));
    const file = files[setOptions(stepMenu, steps, steps.at(-1)).selectedIndex];
    const sources = union(files.map(({ groups }) => groups.map((group) => group.source))).filter(Boolean).sort();
    setOptions(sourceMenu, [ALL_SOURCES, ...sources]);
    const entries = entriesOf(file);
    const isScored = entries.some(({ attempt }) => attempt.reward !== null);
    bySource.hidden = !sources.length;
    for (const each of byReward) each.hidden = !isScored;

    const pattern = patternOf(search.value);
    const isInRange = (reward) =>
      !(isScored && (least.value || most.value)) ||
      (reward !== null && !(reward < least.valueAsNumber || reward > most.valueAsNumber));
    const matches = entries.filter(
      ({ group, attempt }) =>
        (!sourceMenu.selectedIndex || group.source === sourceMenu.value) &&
        isInRange(attempt.reward) &&
        holds([group.prompt, group.label, ...replyTexts(attempt), ...traceTexts(attempt)], pattern),
    );
    if (ORDERS[orderMenu.value]) matches.sort(ordering(({ attempt }) => attempt.reward, ORDERS[orderMenu.value]));
    const views = groupViews(matches, pattern, file.images);
    list.replaceChildren(...(matches.length ? views : [el("p.faint", "No sample matches.")]));
    list.scrollTop = 0;
    for (const mark of list.querySelectorAll("mark:not(details:not([open]) *)")) {
      mark.parentElement.scrollTop = mark.offsetTop - mark.parentElement.clientHeight / 2;
    }
    note.replaceChildren(...fileNote(run, file, entries, matches.length, isScored));
  }

  setOptions(runMenu, runs.map((run) => run.name));
  setOptions(orderMenu, Object.keys(ORDERS));
  const controls = el(
    "div.controls",
    allRuns.length > 1 && el("label", "Run ", runMenu),
    el("label", "Set ", setMenu),
    el("label", "Step ", stepMenu),
    bySource,
    byReward,
    el("label", "Find ", search),
  );
  controls.oninput = update;
  section.append(el("div.card", controls, list, note));
  update();
}
