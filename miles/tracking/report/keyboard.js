const KEYS_HINT = "← → values · Home, End · + − zoom · 0 all steps";

// The range of the values between two steps, with a margin. Null if there is none, or they are all equal.
function valueRange(lines, [from, to]) {
  const isInside = ({ step, value }) => value !== null && from <= step && step <= to;
  const inside = lines.flatMap(({ points }) => points.filter(isInside));
  const low = Math.min(...inside.map((point) => point.low - (point.error ?? 0)));
  const high = Math.max(...inside.map((point) => point.high + (point.error ?? 0)));
  return high > low ? [low - 0.06 * (high - low), high + 0.06 * (high - low)] : null;
}

// Asks Plotly to show `width` steps about `middle`, without going beyond the run.
function zoomTo({ lines, whole, flat }, middle, width) {
  const span = Math.min(Math.max(width, 2), whole[1] - whole[0]);
  const from = Math.max(whole[0], Math.min(middle - span / 2, whole[1] - span));
  const steps = [from, from + span];
  const values = flat ? [...flat] : span < whole[1] - whole[0] && valueRange(lines, steps);
  return { "xaxis.range": steps, ...(values ? { "yaxis.range": values } : { "yaxis.autorange": true }) };
}

function valuesView(lines, step) {
  const isAlone = new Set(lines.map(({ run }) => run)).size === 1;
  const values = lines.flatMap(({ run, points }) =>
    points
      .filter((point) => point.first <= step && step <= point.step)
      .map((point) => el("div", !isAlone && [runName(run), ": "], pointTexts(point).join(", "))),
  );
  return [el("b", `Step ${figure(step)}`), ...values];
}

// Gives a chart a cursor and a zoom that keys move. `drawn` is what `plot` returned, and `readout` gets the values.
function steerByKeys(target, readout, drawn) {
  const steps = union(drawn.lines.map(({ points }) => points.map((point) => point.step))).sort((a, b) => a - b);
  let place = steps.length - 1;

  function show(zoom = {}) {
    const cursor = upright(steps[place], { color: theme("--text"), width: 1 });
    Plotly.relayout(target, { ...zoom, shapes: [...drawn.marks(), cursor] });
    readout.replaceChildren(...valuesView(drawn.lines, steps[place]), el("small", KEYS_HINT));
  }

  target.onfocus = () => steps.length && target.matches(":focus-visible") && show();
  target.onblur = () => {
    if (readout.hasChildNodes()) Plotly.relayout(target, { shapes: drawn.marks() });
    readout.replaceChildren();
  };
  target.onkeydown = (event) => {
    const leap = Math.ceil(steps.length / 10);
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -leap, PageDown: leap, Home: -Infinity, End: Infinity };
    const move = moves[event.key];
    const scale = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity, Escape: Infinity }[event.key];
    if (!steps.length || !(move || scale) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    place = Math.max(0, Math.min(place + (move ?? 0), steps.length - 1));
    const [from, to] = target.layout.xaxis.range;
    const isInView = from <= steps[place] && steps[place] <= to;
    show(scale || !isInView ? zoomTo(drawn, steps[place], (to - from) * (scale ?? 1)) : {});
  };
}
