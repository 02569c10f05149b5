// Charts that are folded away. Each pattern's metrics get a chart each, and `$1` in a title is what the pattern caught.
const FOLDED_CHARTS = {
  "Each source": [
    [/^rollout\/by\/(.+)\/response_length$/, "Length: $1"],
    [/^rollout\/by\/(.+)\/truncated$/, "Cut short: $1"],
    [/^rollout\/by\/(.+)\/samples$/, "Samples: $1"],
    [/^eval\/([^/]+)\/(?:.+\/)?by\/(.+)(?<!_stderr)$/, "Evaluation $1: $2"],
  ],
  "The reward's parts and variance": [
    [/^reward\/part\/(.+)$/, "Part: $1"],
    [/^reward\/variance\/(.+)$/, "Variance in groups: $1"],
    [/^reward\/varied_groups$/, "Groups whose rewards differ"],
  ],
  "Turns and endings": [
    [/^rollout\/turns$/, "Turns"],
    [/^rollout\/tool_calls$/, "Tool calls"],
    [/^rollout\/ended\/(.+)$/, "Ended: $1"],
    [/^rollout\/truncated$/, "Cut short"],
  ],
};

function metricsOf(runs) {
  return union(runs.map((run) => Object.keys(run.curves))).sort();
}

// Each chart as its title and its metric.
function chartsLike(metrics, patterns) {
  return patterns.flatMap(([pattern, title]) =>
    metrics.filter((metric) => pattern.test(metric)).map((metric) => [metric.replace(pattern, title), metric]),
  );
}

function evaluations(runs) {
  const patterns = [[/^eval\/([^/]+)\/reward$/, "Evaluation: $1"], [/^eval\/([^/]+)\/loss$/, "Validation loss: $1"]];
  return chartsLike(metricsOf(runs), patterns);
}

function isSupervised(run) {
  return run.config["algorithm.name"] === "sft";
}

function mainCharts(runs, metrics) {
  const sets = evaluations(runs);
  const loss = ["Loss", "train/loss"];
  if (runs.every(isSupervised)) {
    return [loss, ...sets, ["Gradient norm", "train/grad_norm"], ["Learning rate", "train/lr"]];
  }
  const isAsync = runs.some((run) => run.config["rollout.mode"] === "async");
  return [
    ["Reward", "reward/mean"],
    ...chartsLike(metrics, [[/^reward\/by\/(.+)$/, "Reward: $1"]]),
    ...(runs.some(isSupervised) ? [loss] : []),
    ...(sets.length ? sets : [["Evaluation", "eval/NAME/reward"]]),
    ["Length", "rollout/response_length"],
    ["Entropy", "train/entropy"],
    ["Staleness", "rollout/staleness_max"],
    ["Log-probability gap", "train/logprob_abs_diff"],
    ...(isAsync ? [["Gap on fresh tokens", "train/on_policy_logprob_abs_diff"]] : []),
  ];
}

function chartView(metric) {
  const target = Object.assign(el("div.chart"), { tabIndex: 0, role: "application" });
  target.dataset.metric = metric;
  return [target, Object.assign(el("div.readout"), { role: "status" })];
}

// Draws those that are not folded away.
function drawCharts(within, runs) {
  for (const target of within.querySelectorAll(".chart:not(details:not([open]) *)")) {
    target.ariaLabel = `Chart of ${target.dataset.metric}`;
    steerByKeys(target, target.nextElementSibling, plot(target, runs, target.dataset.metric));
  }
}

function showCurves(section, runs) {
  const metrics = metricsOf(runs);
  const card = ([title, metric]) => {
    const body = metrics.includes(metric) ? chartView(metric) : el("div.empty", "Not measured");
    return el("div.card", el("h3", title, " ", el("small", metric)), body);
  };
  const folded = (title, ...body) => {
    const details = el("details.card", el("summary", title), body);
    details.ontoggle = () => drawCharts(details, runs);
    return details;
  };
  const key = el("div.key");
  if (runs.length > FEW_RUNS) section.append(key);
  section.classList.toggle("crowded", runs.length > FEW_RUNS);
  section.append(el("div.grid", mainCharts(runs, metrics).map(card)));
  for (const [title, patterns] of Object.entries(FOLDED_CHARTS)) {
    const charts = chartsLike(metrics, patterns);
    if (charts.length) section.append(folded(title, el("div.grid", charts.map(card))));
  }
  if (metrics.length) section.append(folded("Any other metric", anyMetricView(runs, metrics)));

  function draw() {
    key.replaceChildren(...runs.filter((run) => run.isChosen).map((run) => el("span", runName(run))));
    drawCharts(section, runs);
  }
  addEventListener(RUNS_CHOSEN, draw);
  draw();
}

function anyMetricView(runs, metrics) {
  const select = setOptions(control("select", "metric"), metrics, metrics.find((metric) => metric === "time/step"));
  const [target, readout] = chartView(select.value);
  const view = el("div", el("p", el("label", "Metric ", select)), target, readout);
  select.onchange = () => {
    target.dataset.metric = select.value;
    drawCharts(view, runs);
  };
  return view;
}
