function callView(call) {
  const origin = call.parent === null ? "starts afresh" : `follows ${call.shared} tokens of call ${call.parent + 1}`;
  return el(
    "div.call",
    el("small", `Call ${call.number + 1} · ${call.api} · ${origin} · ${call.tokens} sampled · ${call.finish}`),
    el("pre.faint", call.input),
    el("pre.output", call.output),
  );
}

function traceView(agent) {
  const exit = agent.exit_status && `, exit status ${agent.exit_status}`;
  const details = el("details.agent", el("summary", `Agent trace: ${agent.calls} calls, ${agent.ending}${exit}`));
  if (!agent.shown) {
    details.append(el("p.faint", `${agent.trace} is not in the run's folder, or is damaged.`));
    return details;
  }
  const { calls, outputs } = agent.shown;
  calls.forEach((call, place) => {
    const skipped = place && call.number - calls[place - 1].number - 1;
    if (skipped) details.append(el("div.call.faint", `${skipped} more calls are in ${agent.trace}.`));
    details.append(callView(call));
  });
  details.append(...Object.entries(outputs).map(([name, text]) => el("div.call", el("small", name), el("pre", text))));
  return details;
}

function pieceView(piece) {
  const notes = [
    piece.advantage !== null && `advantage ${figure(piece.advantage)}`,
    ...Object.entries(piece.parts).map(([name, value]) => `${name} ${figure(value)}`),
    `${figure(piece.tokens)} token${piece.tokens === 1 ? "" : "s"}`,
    piece.status !== "completed" && piece.status,
  ];
  const standing = piece.advantage > 0 ? "above" : piece.advantage < 0 ? "below" : "";
  return el(
    "div.piece",
    el(`b.${standing}`, figure(piece.reward)),
    el("div", el("pre.response", piece.response), piece.error && el("pre.error", piece.error)),
    el("small", notes.filter(Boolean).join(" · ")),
  );
}

function groupView(group, attempts) {
  const prompt = el(
    "div",
    el("small", `Row ${group.row}`),
    el("pre.prompt", group.prompt),
    group.label && [el("small", "Label"), el("pre.label", group.label)],
  );
  const attemptView = ({ pieces, agent }) => el("div.attempt", pieces.map(pieceView), agent && traceView(agent));
  return el("div.group", prompt, el("div", attempts.map(attemptView)));
}

function matchingGroups(file, query) {
  const holds = (...texts) => texts.some((text) => text?.toLowerCase().includes(query.toLowerCase()));
  const matches = ({ pieces, agent }) =>
    pieces.some((piece) => holds(piece.response, piece.error, piece.status)) ||
    holds(agent?.ending, ...(agent?.shown?.calls ?? []).flatMap((call) => [call.input, call.output]));
  return file.groups.flatMap((group) => {
    const attempts = Object.values(group.attempts).filter((each) => holds(group.prompt, group.label) || matches(each));
    return attempts.length ? [groupView(group, attempts)] : [];
  });
}

function showSamples(section, allRuns) {
  const runs = allRuns.filter((run) => run.samples.length);
  if (!runs.length) {
    section.append(el("div.card.faint", "No samples have been saved. See run.save_samples_every."));
    return;
  }
  const [runChoice, setChoice, stepChoice] = [el("select"), el("select"), el("select")];
  const search = Object.assign(el("input"), { type: "search", placeholder: "text or status" });
  const [list, note] = [el("div.groups"), el("p.faint")];

  function update() {
    const run = runs.find((each) => each.name === runChoice.value);
    setOptions(setChoice, union(run.samples.map((each) => each.set)));
    const files = run.samples.filter((each) => each.set === setChoice.value);
    const steps = files.map((each) => String(each.step));
    const file = files[setOptions(stepChoice, steps, steps.at(-1)).selectedIndex];
    const groups = matchingGroups(file, search.value);
    list.replaceChildren(...(groups.length ? groups : [el("p.faint", "No sample matches.")]));
    note.textContent =
      `${file.is_whole ? "All" : "The first"} samples of ${file.file}. The number before a reply is its reward. ` +
      "For another step, or more of one: miles report RUN --step N";
  }

  setOptions(runChoice, runs.map((run) => run.name));
  const controls = el(
    "div.controls",
    runs.length > 1 && el("label", "Run ", runChoice),
    el("label", "Set ", setChoice),
    el("label", "Step ", stepChoice),
    el("label", "Find ", search),
  );
  controls.oninput = update;
  section.append(el("div.card", controls, list, note));
  update();
}
