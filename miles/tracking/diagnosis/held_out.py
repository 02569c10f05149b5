"""How the held-out scores moved, and the finding that they fell while training improved."""

import math
import statistics
from collections.abc import Iterator, Mapping

from miles.tracking.diagnosis.finding import Finding
from miles.tracking.diagnosis.history import History, span

_FALSE_ALARMS = 0.005  # The chance that noise passes for a fall, over all of a run's evaluations.
_SURE = 3.0  # Standard errors.
_FEWEST_STEPS = 6
_LOSS_RISE = 1.05  # A validation loss is computed, not sampled, so it has no standard error.
# What training improves, and in which direction.
_OBJECTIVES = {"sft": ("train/loss", "loss", -1), "distill": ("train/teacher_kl", "KL from the teacher", -1)}


def held_out_rise(history: History, name: str, before: int, after: int) -> float:
    """Of a set's reward from one evaluation to another, in standard errors."""
    curve = history[f"eval/{name}/reward"]
    gain = (curve.at(after) or 0.0) - (curve.at(before) or 0.0)
    error = math.hypot(_standard_error(history, name, before), _standard_error(history, name, after))
    return gain / max(error, 1e-6)


def held_out_falls(history: History) -> Iterator[Finding]:
    algorithm = history.settings.get("algorithm.name", "")
    metric, objective, direction = _OBJECTIVES.get(algorithm, ("reward/mean", "reward", 1))
    evidence = []
    for name, figure, best in _fallen(history):
        scores, of_source = history[f"eval/{name}/{figure}"], history[f"reward/by/{name}"]
        curve = of_source if of_source.steps and algorithm not in _OBJECTIVES else history[metric]
        since = range(best + 1, scores.steps[-1] + 1)
        width = max(_FEWEST_STEPS // 2, len(since) // 4)
        early, late = since[:width], since[-width:]
        if len(since) >= _FEWEST_STEPS and direction * curve.rise(early, late) >= _SURE:
            evidence.append(
                f'The {figure} on "{name}" went from {scores.at(best):.3g} at step {best} to {scores.values[-1]:.3g} '
                f"at step {since[-1]}, and the training {objective} from {curve.mean(early):.3g} in {span(early)} "
                f"to {curve.mean(late):.3g} in {span(late)}."
            )
    if not evidence:
        return
    if algorithm in _OBJECTIVES:
        title = f"The training {objective} falls while the held-out score gets worse"
        fix = f"Add examples to data.path, or lower {history.named('run.steps')} or {history.named('optim.lr')}."
    else:
        title = "The training reward rises while the held-out score falls"
        fix = (
            "Read the best replies in samples/. If they game the reward, mend reward.function. "
            f"If they do not, add prompts to data.path, or raise {history.named('algorithm.kl_loss_coef')}."
        )
    yield Finding(title, " ".join(evidence), fix)


def _fallen(history: History) -> Iterator[tuple[str, str, int]]:
    """Each set and figure whose last value is worse than its best by more than noise, with the step of the best."""
    names = history.sets("reward")
    for name in names:
        curve = history[f"eval/{name}/reward"]
        best = curve.steps[curve.values.index(max(curve.values))]
        # The best of many noisy scores is high by luck, so the bar rises with their number.
        bar = statistics.NormalDist().inv_cdf(1 - _FALSE_ALARMS / (len(names) * max(1, len(curve.steps) - 1)))
        if -held_out_rise(history, name, best, curve.steps[-1]) >= bar:
            yield name, "reward", best
    for name in history.sets("loss"):
        curve = history[f"eval/{name}/loss"]
        if curve.values[-1] > _LOSS_RISE * (lowest := min(curve.values)):
            yield name, "loss", curve.steps[curve.values.index(lowest)]


def _standard_error(history: History, name: str, step: int) -> float:
    """Where none is logged, an estimate that errs on the high side."""
    if (logged := history[f"eval/{name}/reward_stderr"].at(step)) is not None:
        return logged
    if not (samples := history[f"eval/{name}/samples"].at(step)):
        return math.inf
    prompts, scores = samples / _samples_per_prompt(history, name), history[f"eval/{name}/reward"]
    deviation = max(history["reward/std"].values, default=0.0)
    if min(scores.values) >= 0 and max(scores.values) <= 1:
        share = ((scores.at(step) or 0.0) * prompts + 1) / (prompts + 2)  # A score of 0 or 1 is not certain either.
        deviation = max(math.sqrt(share * (1 - share)), deviation if deviation > 0.5 else 0.0)
    return deviation / math.sqrt(prompts) if deviation else math.inf


def _samples_per_prompt(history: History, name: str) -> float:
    sets = history.settings.get("eval.path")
    own = sets.get(name) if isinstance(sets, Mapping) else None
    count = own.get("samples_per_prompt") if isinstance(own, Mapping) else None
    return count if isinstance(count, int) else history.number("eval.samples_per_prompt", 1)
