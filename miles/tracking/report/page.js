const COLORS = {
  rollout: "#2f6fed", generate: "#2f6fed", train: "#1a9c5b", sync: "#c2389a", switch: "#e8710a",
  eval: "#7c5cd6", save: "#0ea5b7", wait: "#b58900", other: "#8793a6", idle: "#b9c1cd",
};
const DEVICES = { trainer: "Trainer's devices", engine: "Engines' devices", "trainer and engine": "Shared devices" };
const OUTCOMES = ["trained", "filtered", "stale", "failed"];

function runName(run) {
  return [dot(run.color), run.name];
}

function showRuns(section, runs) {
  const sets = evaluations(runs);
  const change = (run, metric) => run.ends[metric]?.map(figure).join(" → ") ?? "–";
  const rows = runs.map((run) => [
    runName(run),
    run.config["model.path"].split("/").filter(Boolean).at(-1),
    ["algorithm.name", "rollout.mode", "placement.mode", "run.device"].map((key) => run.config[key]).join(", "),
    `${figure(run.step)} of ${figure(Number(run.config["run.steps"]))}`,
    duration(sum(Object.values(run.seconds))),
    ...["reward/mean", ...sets].map((metric) => el("b", change(run, metric))),
  ]);
  const titles = ["Run", "Model", "Setup", "Step", "Time in steps", "Reward"];
  titles.push(...sets.map((metric) => `Evaluation: ${metric.split("/")[1]}`));
  section.append(el("div.card", table(titles, rows)));
  if (runs.some((run) => run.changes.length)) section.append(changesView(runs));
}

function changesView(runs) {
  const row = (run, step) => ([key, text]) => [runName(run), figure(step), el("code", key), text];
  const rows = runs.flatMap((run) => run.changes.flatMap((each) => Object.entries(each.differences).map(row(run, each.step))));
  const note = "Scores from before and after a change cannot be compared. Those above count from a run's last change.";
  return el("div.card", el("h3", "Changes"), table(["Run", "After step", "Key", "Change"], rows), el("p", el("small", note)));
}

function sharesView(title, amounts, describe) {
  const total = sum(Object.values(amounts));
  const parts = Object.keys(COLORS).filter((part) => amounts[part]);
  const labels = parts.map((part) => `${part} ${percent(amounts[part] / total)}`);
  const pieces = parts.map((part, place) => {
    const piece = Object.assign(el("span"), { title: labels[place] });
    Object.assign(piece.style, { width: `${(100 * amounts[part]) / total}%`, background: COLORS[part] });
    return piece;
  });
  const key = parts.map((part, place) => el("span", dot(COLORS[part]), labels[place], describe?.(amounts[part])));
  return el("div.shares", el("span", title), el("div.bar", pieces), el("div.key", key));
}

function timeView(run, isAlone) {
  const title = !isAlone && el("h3", runName(run));
  if (!run.bottleneck) return el("div.card", title, el("span.faint", "No step has ended yet."));
  const { part, cause, key, advice } = run.bottleneck;
  const share = percent(run.seconds[part] / sum(Object.values(run.seconds)));
  const startup = run.ends["time/startup"] && `The first step began ${duration(run.ends["time/startup"][0])} in. `;
  const devices = Object.entries(run.devices).map(([workers, shares]) => sharesView(DEVICES[workers], shares));
  return el(
    "div.card",
    title,
    el(
      "div.bottleneck",
      el("div", el("b", "Likeliest bottleneck. "), `${cause} took ${share} of the time.`),
      el("div", "Key to change: ", el("code", key), ` (now ${run.config[key] ?? "not set"}). ${advice}`),
    ),
    sharesView("The loop", run.seconds, (seconds) => el("span.faint", ` (${duration(seconds)})`)),
    devices,
    el("p", el("small", startup, "To see each device and step, open timeline.json in Perfetto.")),
  );
}

function showLedger(section, runs) {
  const rows = runs.map((run) => {
    const { outcomes, failed_samples } = run.ledger;
    const total = sum(Object.values(outcomes));
    const count = (number = 0) => [figure(number), number > 0 && el("span.faint", ` (${percent(number / total)})`)];
    return [runName(run), figure(total), ...OUTCOMES.map((key) => count(outcomes[key])), figure(failed_samples)];
  });
  const drops = ({ row, outcomes }) => [row, ...OUTCOMES.slice(1).map((key) => outcomes[key] ?? 0)];
  const dropped = runs.flatMap((run) => run.ledger.dropped_rows.map((each) => [runName(run), ...drops(each)]));
  const worst = table(["Run", "Row", "Filtered", "Stale", "Failed"], dropped);
  const details = dropped.length > 0 && el("details", el("summary", "Rows dropped most often"), worst);
  const titles = ["Run", "Prompts", "Trained", "Filtered", "Stale", "Failed", "Failed samples"];
  section.append(el("div.card", table(titles, rows), details));
}

function showConfig(section, runs) {
  const keys = union(runs.map((run) => Object.keys(run.config)));
  const differing = keys.filter((key) => new Set(runs.map((run) => run.config[key])).size > 1);
  const row = (key) => [el("code", key), ...runs.map((run) => run.config[key] ?? "–")];
  const view = (shown) => table(["Key", ...runs.map(runName)], shown.map(row));
  const differences = differing.length > 0 && [el("h3", "Where the runs differ"), view(differing)];
  section.append(el("div.card", differences, el("details", el("summary", "Every key"), view(keys))));
}

function showPage({ runs, written }) {
  runs.forEach((run, place) => (run.color = RUN_COLORS[place % RUN_COLORS.length]));
  const title = runs.length === 1 ? runs[0].name : `${runs.length} runs`;
  const section = (id) => document.getElementById(id);
  document.title = `${title} · miles`;
  document.querySelector("h1").textContent = title;
  document.querySelector("footer").textContent = `Written by miles on ${new Date(1000 * written).toLocaleString()}.`;
  showRuns(section("runs"), runs);
  showFindings(section("findings"), runs);
  section("time").append(...runs.map((run) => timeView(run, runs.length === 1)));
  showLedger(section("ledger"), runs);
  showSamples(section("samples"), runs);
  showConfig(section("config"), runs);
  showCurves(section("curves"), runs);
}

showPage(JSON.parse(document.getElementById("data").textContent));
