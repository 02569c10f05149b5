const RUN_COLORS = [
  "#2f6fed", "#e8710a", "#1a9c5b", "#c2389a", "#7c5cd6", "#0ea5b7", "#b58900", "#d93838", "#64748b", "#8a5a2b",
];
const RUN_DASHES = ["solid", "7px,3px", "2px,2px", "7px,2px,2px,2px", "12px,5px"];
const RUNS_CHOSEN = "runschosen";
const CHOSEN_OF_MANY = 5;
const MOST_KEY_COLUMNS = 6;

function areMany(runs) {
  return runs.length > RUN_COLORS.length;
}

function trainingScores(runs) {
  const reward = runs.every(isSupervised) ? [] : [["Reward", "reward/mean"]];
  return [...reward, ...(runs.some(isSupervised) ? [["Loss", "train/loss"]] : [])];
}

function lastValue(run, metric) {
  return run.ends[metric]?.at(-1).value;
}

// The best first, by the first evaluation set, or else by training's own score.
function ranked(runs) {
  const [, metric] = [...evaluations(runs), ...trainingScores(runs)][0];
  return [...runs].sort(ordering((run) => lastValue(run, metric), metric.endsWith("/loss") ? 1 : -1));
}

// Gives each run its line. Of many runs only the best are chosen at first, and the rest are drawn in grey.
function styleRuns(runs) {
  (areMany(runs) ? ranked(runs) : runs).forEach((run, place) => {
    run.color = RUN_COLORS[place % RUN_COLORS.length];
    run.dash = RUN_DASHES[Math.floor(place / RUN_COLORS.length) % RUN_DASHES.length];
    run.isChosen = !areMany(runs) || place < CHOSEN_OF_MANY;
    run.isOneOfMany = areMany(runs);
  });
}

function swatch(run) {
  if (!run.isOneOfMany) return dot(run.color);
  const [picture, line] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  line.setAttribute("d", "M0 5h26");
  Object.assign(line.style, { stroke: run.color, strokeDasharray: run.dash });
  picture.classList.add("swatch");
  picture.append(line);
  return picture;
}

function runName(run) {
  return [swatch(run), run.name];
}

function differingKeys(runs) {
  const keys = union(runs.map((run) => Object.keys(run.config)));
  return keys.filter((key) => new Set(runs.map((run) => run.config[key])).size > 1);
}

// A sweep names each folder for its keys. Other runs that are many are told apart by the keys in which they differ.
function sweptKeys(runs) {
  const differing = differingKeys(runs);
  const named = differing.filter((key) => runs.every((run) => run.name.includes(`${key}-`)));
  return named.length || !areMany(runs) ? named : differing.slice(0, MOST_KEY_COLUMNS);
}

// The first and the last, or the only one.
function scoreTexts(run, metric) {
  const errorAt = (step) => run.ends[`${metric}_stderr`]?.find((each) => each.step === step)?.value;
  return run.ends[metric]?.map(({ step, value }) => measured({ value, error: errorAt(step) })) ?? ["–"];
}

function progress(run) {
  const steps = run.config["run.steps"];
  return `${figure(run.step)} of ${Number.isNaN(Number(steps)) ? steps : figure(Number(steps))}`;
}

function loopSeconds(run) {
  return sum(Object.values(run.seconds));
}

function runsTable(runs, scores) {
  const modes = (run) => (isSupervised(run) ? [] : ["rollout.mode", "placement.mode"]);
  const rows = runs.map((run) => [
    runName(run),
    run.config["model.path"].split("/").filter(Boolean).at(-1),
    ["algorithm.name", ...modes(run), "run.device"].map((key) => run.config[key]).join(", "),
    progress(run),
    duration(loopSeconds(run)),
    ...scores.map(([, metric]) => el("b", scoreTexts(run, metric).join(" → "))),
  ]);
  return stackingTable(["Run", "Model", "Setup", "Step", "Time in steps", ...scores.map(([title]) => title)], rows);
}

function runChoice(run) {
  const box = control("input", `chosen ${run.name}`, { type: "checkbox", checked: run.isChosen, ariaLabel: run.name });
  run.isChosen = box.checked;
  box.onchange = () => {
    run.isChosen = box.checked;
    dispatchEvent(new Event(RUNS_CHOSEN));
  };
  return el("label", box, swatch(run));
}

function sweepTable(runs, keys, scores) {
  const column = (title, valueOf, cellOf = valueOf) => ({ title, valueOf, cellOf });
  const score = ([title, metric]) =>
    column(title, (run) => lastValue(run, metric), (run) => el("b", scoreTexts(run, metric).at(-1)));
  const columns = [
    column("Drawn", (run) => Number(run.isChosen), runChoice),
    ...keys.map((key) => column(key, (run) => run.config[key], (run) => el("span.setting", run.config[key] ?? "–"))),
    ...scores.map(score),
    column("Step", (run) => run.step, progress),
    column("Time in steps", loopSeconds, (run) => duration(loopSeconds(run))),
    column("Run", (run) => run.name),
  ];
  const buttons = columns.map(({ title }) => el("button", title));
  const view = table(buttons, runs.map((run) => columns.map(({ cellOf }) => cellOf(run))));
  const body = view.querySelector("tbody");
  const rows = new Map(runs.map((run, place) => [run, body.rows[place]]));
  buttons.forEach((button, place) => {
    button.onclick = () => {
      const isFalling = button.parentElement.ariaSort !== "descending";
      for (const each of buttons) each.parentElement.ariaSort = null;
      button.parentElement.ariaSort = isFalling ? "descending" : "ascending";
      body.append(...[...runs].sort(ordering(columns[place].valueOf, isFalling ? -1 : 1)).map((run) => rows.get(run)));
    };
  });
  view.classList.add("sweep");
  const note = "Each run's last scores. Click a title to sort. Tick a run to draw it in colour.";
  return [view, el("p", el("small", note))];
}

function showRuns(section, runs) {
  const [keys, training, sets] = [sweptKeys(runs), trainingScores(runs), evaluations(runs)];
  const isSweep = keys.length > 0 || areMany(runs);
  const view = isSweep
    ? sweepTable(ranked(runs), keys, [...sets, ...training])
    : runsTable(runs, [...training, ...sets]);
  const hasErrors = sets.some(([, metric]) => runs.some((run) => run.ends[`${metric}_stderr`]));
  section.append(el("div.card", view, hasErrors && el("p", el("small", "± is one standard error."))));
  if (runs.some((run) => run.changes.length)) section.append(changesView(runs));
}
