const FEW_RUNS = 4; // So many fit in one hover label, or side by side in a table.
const MOST_MARKERS = 40;

// Plotly reads a few tags in its labels.
function plotlyText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function theme(name) {
  return getComputedStyle(document.body).getPropertyValue(name);
}

// A point stands for the steps from `first` to `step`, of which `nans` had no finite value.
function curvePoints(run, metric) {
  const { x = [], y, first, low, high, nans } = run.curves[metric] ?? {};
  const errors = first ? undefined : run.curves[`${metric}_stderr`];
  return x.map((step, i) => ({
    step,
    first: first?.[i] ?? step,
    value: y[i],
    low: (low ?? y)[i],
    high: (high ?? y)[i],
    nans: nans?.[i] ?? Number(y[i] === null),
    error: errors?.y[errors.x.indexOf(step)],
  }));
}

// No line crosses a change. After one, an evaluation's line starts from its new baseline.
function stretches(run, metric) {
  const points = curvePoints(run, metric);
  const baselines = metric.startsWith("eval/") ? curvePoints(run, metric.replace("eval/", "baseline/")) : [];
  const starts = [-1, ...new Set(run.changes.map((change) => change.step))];
  const stretch = (start, place) => [
    ...baselines.filter(({ step }) => step === start).map((point) => ({ ...point, isBaseline: true })),
    ...points.filter(({ step }) => step > start && step <= (starts[place + 1] ?? Infinity)),
  ];
  return starts.map(stretch).filter((each) => each.length);
}

// The value, and then what else must be known to read it.
function pointTexts(point) {
  const isMean = point.first < point.step;
  const steps = `steps ${figure(point.first)} to ${figure(point.step)}`;
  return [
    point.value === null ? "NaN or infinite" : measured(point, 4),
    isMean && (point.value === null ? `in ${steps}` : `mean of ${steps}`),
    point.nans > 0 && point.value !== null && `without ${figure(point.nans)} NaN or infinite`,
    point.isBaseline && "new baseline",
  ].filter(Boolean);
}

// The runs of points that are joined. A step with no finite value ends one.
function unbroken(points) {
  const parts = [[]];
  for (const point of points) {
    if (point.nans) parts.push([]);
    if (point.value !== null) parts.at(-1).push(point);
  }
  return parts.filter((part) => part.length);
}

// Plotly leaves a gap at a null.
function withGaps(parts, valuesOf) {
  return parts.flatMap((part, place) => [...(place ? [null] : []), ...valuesOf(part)]);
}

function traces(run, points, isNamedInHover) {
  const parts = unbroken(points);
  const column = (valueOf) => withGaps(parts, (part) => part.map(valueOf));
  const hoverText = (point) => {
    const where = isNamedInHover ? [run.name, point.first === point.step && `step ${figure(point.step)}`] : [];
    return [...where.filter(Boolean), ...pointTexts(point)].map(plotlyText).join("<br>");
  };
  const hover = { name: plotlyText(run.name), hovertemplate: isNamedInHover ? "%{text}<extra></extra>" : "%{text}" };
  const line = { x: column((point) => point.step), y: column((point) => point.value) };
  const hasMarkers = points.length <= MOST_MARKERS || parts.some((part) => part.length === 1);
  if (!run.isChosen) {
    const faint = { color: theme("--faint"), width: 1, size: 3 };
    const mode = points.length === 1 ? "markers" : "lines";
    return [{ ...line, mode, line: faint, marker: faint, opacity: 0.25, hoverinfo: "skip" }];
  }
  Object.assign(line, hover, {
    text: column(hoverText),
    mode: hasMarkers ? "lines+markers" : "lines",
    line: { color: run.color, width: 1.8, dash: run.dash },
    marker: { size: points.length <= MOST_MARKERS ? 5 : 3 },
  });
  if (points.some((point) => point.error)) {
    line.error_y = { array: column((point) => point.error ?? NaN), color: run.color, thickness: 1, width: 3 };
  }
  const broken = points.filter((point) => point.nans);
  const markText = ({ first, step, nans }) =>
    first < step
      ? `${figure(nans)} NaN or infinite<br>in steps ${figure(first)} to ${figure(step)}`
      : `NaN or infinite at step ${figure(step)}`;
  const marks = {
    ...hover,
    x: broken.map((point) => point.step),
    y: broken.map(() => 0.04),
    yaxis: "y2",
    text: broken.map(markText),
    mode: "markers",
    marker: { symbol: "x", size: 8, color: run.color },
  };
  const isThinned = points.some((point) => point.first < point.step);
  return [isThinned && band(run, parts), line, broken.length > 0 && marks].filter(Boolean);
}

function band(run, parts) {
  const around = (out, back) => withGaps(parts, (part) => [...part.map(out), ...part.map(back).reverse()]);
  return {
    x: around((point) => point.step, (point) => point.step),
    y: around((point) => point.low, (point) => point.high),
    mode: "lines",
    line: { width: 0 },
    fill: "toself",
    fillcolor: `${run.color}26`,
    hoverinfo: "skip",
  };
}

function upright(step, line) {
  return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line };
}

function changeMarks(run) {
  return run.changes.map(({ step }) => upright(step, { color: run.color, width: 1, dash: "dot" }));
}

// A whole number of steps. Plotly would put ticks between steps, whose labels then repeat.
function tickSpacing([from, to]) {
  const least = Math.max(1, (to - from) / 6);
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

// The range for a metric that never changes. Plotly's is 1 to either side, in which a learning rate reads as 0.
function flatRange(points) {
  const finite = points.filter((point) => point.value !== null);
  const value = finite[0]?.value ?? 0;
  if (finite.some(({ low, high, error }) => low !== value || high !== value || error)) return undefined;
  return value ? [Math.min(0, 2 * value), Math.max(0, 2 * value)] : [-0.1, 1];
}

// Draws a metric, and returns what the keyboard moves over.
function plot(target, runs, metric) {
  const having = runs.filter((run) => run.curves[metric]).sort(ordering((run) => Number(run.isChosen)));
  const lines = having.flatMap((run) => stretches(run, metric).map((points) => ({ run, points })));
  const chosen = having.filter((run) => run.isChosen);
  const isCrowded = having.length > FEW_RUNS;
  const points = lines.flatMap((line) => line.points);
  const axis = { gridcolor: theme("--line"), zeroline: false, automargin: true };
  const lastStep = Math.max(1, ...runs.map((run) => run.step));
  const whole = [-0.03 * lastStep, 1.03 * lastStep];
  const flat = flatRange(points);
  const layout = {
    margin: { l: 44, r: 8, t: 6, b: 34 },
    font: { size: 11, color: theme("--faint"), family: getComputedStyle(document.body).fontFamily },
    paper_bgcolor: theme("--card"),
    plot_bgcolor: theme("--card"),
    showlegend: false,
    shapes: chosen.flatMap(changeMarks),
    hovermode: isCrowded ? "closest" : "x unified",
    hoverlabel: runs.length > 1 ? { namelength: -1 } : {},
    xaxis: {
      ...axis,
      range: [...whole],
      tick0: 0,
      dtick: tickSpacing(whole),
      tickformat: ",d",
      unifiedhovertitle: { text: points.some(({ first, step }) => first < step) ? "up to step %{x}" : "step %{x}" },
      title: { text: "step", standoff: 0, font: { size: 11 } },
    },
    yaxis: { ...axis, exponentformat: "e", range: flat && [...flat] },
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
  };
  const data = lines.flatMap(({ run, points }) => traces(run, points, isCrowded));
  Plotly.newPlot(target, data, layout, { responsive: true, displayModeBar: false, doubleClick: "reset" });
  target.on("plotly_relayout", () => {
    const dtick = tickSpacing(target.layout.xaxis.range);
    if (dtick !== target.layout.xaxis.dtick) Plotly.relayout(target, { "xaxis.dtick": dtick });
  });
  return { lines: lines.filter(({ run }) => run.isChosen), whole, flat, marks: () => chosen.flatMap(changeMarks) };
}
