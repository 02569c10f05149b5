const COLORS = {
  rollout: "#2f6fed", generate: "#2f6fed", train: "#1a9c5b", sync: "#c2389a", switch: "#e8710a",
  eval: "#7c5cd6", save: "#0ea5b7", wait: "#b58900", other: "#8793a6", idle: "#b9c1cd",
};
const DEVICES = { trainer: "Trainer's devices", engine: "Engines' devices", "trainer and engine": "Shared devices" };
const OUTCOMES = ["trained", "filtered", "stale", "failed"];

function changesView(runs) {
  const row = (run, step) => ([key, text]) => [runName(run), figure(step), el("code", key), text];
  const rows = runs.flatMap((run) => run.changes.flatMap((each) => Object.entries(each.differences).map(row(run, each.step))));
  const note = "Scores from before and after a change cannot be compared. Those above count from a run's last change.";
  const view = stackingTable(["Run", "After step", "Key", "Change"], rows);
  return el("div.card", el("h3", "Changes"), view, el("p", el("small", note)));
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
  const recurring = sum(Object.values(run.recurring_seconds));
  const share = percent(run.recurring_seconds[part] / recurring);
  const began = run.ends["time/startup"]?.[0].value;
  const once = loopSeconds(run) - recurring;
  const notes = [
    once > 0.005 &&
      `The loop's bar leaves out ${duration(once)} that no key spares: the first evaluation, and the last step's ` +
        "save and evaluation. The devices' bars leave out that save. ",
    began && `The first step began ${duration(began)} in. `,
    "To see each device and step, open timeline.json in Perfetto.",
  ];
  const devices = Object.entries(run.devices).map(([workers, shares]) => sharesView(DEVICES[workers], shares));
  return el(
    "div.card",
    title,
    el(
      "div.bottleneck",
      el("div", el("b", "Likeliest bottleneck. "), `${cause} (${part}) took ${share} of the time.`),
      el("div", "Key to change: ", el("code", key), ` (now ${run.config[key] ?? "not set"}). ${advice}`),
    ),
    sharesView("The loop", run.recurring_seconds, (seconds) => el("span.faint", ` (${duration(seconds)})`)),
    devices,
    el("p", el("small", notes.filter(Boolean))),
  );
}

// Of many runs, one at a time.
function timeViews(runs) {
  if (!areMany(runs)) return runs.map((run) => timeView(run, runs.length === 1));
  const select = setOptions(control("select", "timed run"), runs.map((run) => run.name));
  const place = el("div");
  select.onchange = () => place.replaceChildren(timeView(runs[select.selectedIndex], true));
  select.onchange();
  return [el("div.controls", el("label", "Run ", select)), place];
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
  section.append(el("div.card", (runs.length > FEW_RUNS ? table : stackingTable)(titles, rows), details));
}

function showConfig(section, runs) {
  const keys = union(runs.map((run) => Object.keys(run.config)));
  const differing = differingKeys(runs);
  const value = (run, key) => run.config[key] ?? "–";
  const byKey = (shown, among = runs, titles = among.map(runName)) =>
    table(["Key", ...titles], shown.map((key) => [el("code", key), ...among.map((run) => value(run, key))]));
  const values = (run, shown) => shown.map((key) => value(run, key));
  const byRun = (shown) =>
    table(["Run", ...shown], runs.map((run) => [el("span.setting", runName(run)), ...values(run, shown)]));
  const isWide = runs.length > FEW_RUNS;
  const differences = differing.length > 0 && [el("h3", "Where the runs differ"), (isWide ? byRun : byKey)(differing)];
  const shared = keys.filter((key) => !differing.includes(key));
  const rest = isWide
    ? [el("summary", "Keys that they share"), byKey(shared, [runs[0]], ["Value"])]
    : [el("summary", "Every key"), byKey(keys)];
  section.append(el("div.card", differences, el("details", rest)));
}

function showPage({ runs, steps, written }) {
  styleRuns(runs);
  const about = steps.length ? `, step${steps.length > 1 ? "s" : ""} ${steps.join(", ")}` : "";
  const title = (runs.length === 1 ? runs[0].name : `${runs.length} runs`) + about;
  const section = (id) => document.getElementById(id);
  if (steps.length) section("runs").after(section("samples"));
  document.title = `${title} · miles`;
  document.querySelector("h1").textContent = title;
  document.querySelector("footer").textContent = `Written by miles on ${new Date(1000 * written).toLocaleString()}.`;
  showRuns(section("runs"), runs);
  showFindings(section("findings"), runs);
  section("time").append(...timeViews(runs));
  showLedger(section("ledger"), runs);
  showSamples(section("samples"), runs);
  showConfig(section("config"), runs);
  showCurves(section("curves"), runs);
}

showPage(JSON.parse(document.getElementById("data").textContent));
