const RUN_COLORS = [
  "#2f6fed", "#e8710a", "#1a9c5b", "#c2389a", "#7c5cd6", "#0ea5b7", "#b58900", "#d93838", "#64748b", "#8a5a2b",
];

// Plotly reads a few tags in its labels.
function plotlyText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function traces(run, curve) {
  const line = {
    x: curve.x,
    y: curve.y,
    name: plotlyText(run.name),
    mode: curve.x.length > 40 ? "lines" : "lines+markers",
    line: { color: run.color, width: 1.8 },
    marker: { size: 5 },
    hovertemplate: "%{y:.4~g}",
  };
  if (!curve.low) return [line];
  const edge = { x: curve.x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return [{ ...edge, y: curve.low }, { ...edge, y: curve.high, fill: "tonexty", fillcolor: `${run.color}26` }, line];
}

// No line crosses a change. After one, an evaluation's line starts from its new baseline.
function stretches(run, metric) {
  const curve = run.curves[metric];
  const baseline = metric.startsWith("eval/") && run.curves[metric.replace("eval/", "baseline/")];
  const starts = [-1, ...new Set(run.changes.map((change) => change.step))];
  return starts.map((start, place) => {
    const inside = (_, i) => curve.x[i] > start && curve.x[i] <= (starts[place + 1] ?? Infinity);
    const at = baseline ? baseline.x.indexOf(start) : -1;
    const first = (name) => (at < 0 ? [] : [name === "x" ? start : baseline.y[at]]);
    const cut = ([name, values]) => [name, [...first(name), ...values.filter(inside)]];
    return Object.fromEntries(Object.entries(curve).map(cut));
  });
}

function changeMarks(run) {
  const line = { color: run.color, width: 1, dash: "dot" };
  return run.changes.map(({ step }) => ({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line }));
}

function plot(target, runs, metric) {
  const having = runs.filter((run) => run.curves[metric]);
  const theme = (name) => getComputedStyle(document.body).getPropertyValue(name);
  const axis = { gridcolor: theme("--line"), zeroline: false, automargin: true };
  const lastStep = Math.max(1, ...runs.map((run) => run.step));
  const isZero = having.every(({ curves }) => (curves[metric].high ?? curves[metric].y).every((y) => y === 0));
  const layout = {
    margin: { l: 44, r: 8, t: 6, b: 34 },
    font: { size: 11, color: theme("--faint"), family: getComputedStyle(document.body).fontFamily },
    paper_bgcolor: theme("--card"),
    plot_bgcolor: theme("--card"),
    showlegend: false,
    shapes: having.flatMap(changeMarks),
    hovermode: "x unified",
    xaxis: {
      ...axis,
      range: [-0.03 * lastStep, 1.03 * lastStep],
      dtick: lastStep < 6 ? 1 : undefined,
      tickformat: ",d",
      title: { text: "step", standoff: 0, font: { size: 11 } },
    },
    yaxis: { ...axis, exponentformat: "e", range: isZero ? [-0.1, 1] : undefined },
  };
  const data = having.flatMap((run) => stretches(run, metric).flatMap((curve) => traces(run, curve)));
  Plotly.react(target, data, layout, { responsive: true, displayModeBar: false, doubleClick: "reset" });
}

function evaluations(runs) {
  return union(runs.map((run) => Object.keys(run.curves))).filter((metric) => /^eval\/[^/]+\/reward$/.test(metric));
}

function showCurves(section, runs) {
  const metrics = union(runs.map((run) => Object.keys(run.curves))).sort();
  const sets = evaluations(runs);
  const charts = [
    ["Reward", "reward/mean"],
    ...(sets.length ? sets : ["eval/NAME/reward"]).map((metric) => ["Evaluation", metric]),
    ["Length", "rollout/response_length"],
    ["Entropy", "train/entropy"],
    ["Staleness", "rollout/staleness_max"],
    ["Log-probability gap", "train/logprob_abs_diff"],
  ].map(([title, metric]) => {
    const target = metrics.includes(metric) ? el("div.chart") : el("div.empty", "Not measured");
    return { metric, target, card: el("div.card", el("h3", title, " ", el("small", metric)), target) };
  });
  section.append(el("div.grid", charts.map(({ card }) => card)));
  for (const { metric, target } of charts) {
    if (metrics.includes(metric)) plot(target, runs, metric);
  }
  if (metrics.length) showAnyMetric(section, runs, metrics);
}

function showAnyMetric(section, runs, metrics) {
  const select = setOptions(el("select"), metrics, metrics.find((metric) => metric === "time/step"));
  const target = el("div.chart");
  const choice = el("p", el("label", "Metric ", select));
  const details = el("details.card", el("summary", "Any other metric"), choice, target);
  details.ontoggle = select.onchange = () => details.open && plot(target, runs, select.value);
  section.append(details);
}
