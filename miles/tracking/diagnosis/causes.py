"""The causes that show in the training replies. docs/diagnosis.md states each rule."""

import math

from miles.tracking.diagnosis.finding import Finding
from miles.tracking.diagnosis.held_out import held_out_rise
from miles.tracking.diagnosis.history import Curve, History, span

UNREWARDED = ("sft", "distill")
ACROSS_GROUPS = ("ppo", "reinforce_plus_plus")  # Their baseline is not the group's mean.

# In standard errors. It takes less evidence to keep quiet than to speak.
_LIKELY, _SURE = 2.0, 3.0
_NEARLY_ALL, _MOST, _SOME = 0.9, 0.75, 0.25  # Shares of groups, or of replies.
_MASTERED = 0.8  # Of the highest reward.
_LOW_ENTROPY, _ENTROPY_LEFT = 0.1, 0.2  # In nats a token, and as a share of the start's.


def find_causes(history: History) -> list[Finding]:
    if history.settings.get("algorithm.name") in UNREWARDED or not history.is_long_enough:
        return []
    found = (
        _length_runs_away(history) or _cut_short(history),
        _only_length_varies(history) or _flat_groups(history),
        _entropy_collapsed(history),
    )
    return [each for each in found if each]


def _has_improved(history: History) -> bool:
    """Whether the reward is above where it began, in training or on a held-out set, and has kept half of its gain."""
    reward, recent = history["reward/mean"], history.recent
    for name in history.sets("reward"):
        steps = history[f"eval/{name}/reward"].steps
        if steps[-1] >= history.previous.start and held_out_rise(history, name, steps[0], steps[-1]) >= _LIKELY:
            return True
    best = max(history.windows, key=reward.mean)
    is_halved = reward.mean(recent) < (reward.mean(history.opening) + reward.mean(best)) / 2
    if is_halved and reward.rise(best, recent) <= -_SURE:
        return False
    return max(reward.rise(start, recent) for start in (history.opening, history.first)) >= _LIKELY


def _has_mastered(history: History) -> bool:
    part, threshold = history.settings.get("eval.pass_part"), history.number("eval.pass_threshold", math.nan)
    scores = history[f"reward/part/{part}"] if part else history["reward/mean"]
    highest = max([1.0, *scores.values, *([] if part else history["reward/max"].values)])
    goal = highest if math.isnan(threshold) else threshold
    return scores.mean(history.recent) >= goal - (1 - _MASTERED) * abs(goal)


def _stalled_windows(history: History) -> list[range]:
    """Where a cause must show. A run that has improved is given twice as long, and none while it still improves."""
    if not _has_improved(history):
        return [history.recent]
    is_rising = history["reward/mean"].rise(history.previous, history.recent) >= _SURE
    return [] if is_rising else [history.previous, history.recent]


def _reward_trend(history: History) -> str:
    reward, first, recent = history["reward/mean"], history.first, history.recent
    return f"The reward was {reward.mean(first):.3g} in {span(first)}, and {reward.mean(recent):.3g} in {span(recent)}."


def _cut_short(history: History) -> Finding | None:
    """A task may need only a reply's start, so this is no fault in a run that learns."""
    cut, recent = history["rollout/truncated"], history.recent
    is_most = cut.mean(recent) - _SURE * cut.noise / math.sqrt(len(recent)) > 0.5
    if not is_most or cut.rise(history.opening, recent) <= -_SURE or _has_improved(history) or _has_mastered(history):
        return None
    how, fix = _cut_and_fix(history)
    evidence = f"In {span(recent)}, {cut.mean(recent):.0%} of the replies {how}. {_reward_trend(history)}"
    return Finding("Most replies are cut short", evidence, fix)


def _cut_and_fix(history: History) -> tuple[str, str]:
    turns = history.named("agent.max_turns" if _has_agent(history) else "rollout.max_turns")
    match ending := history.commonest_cut(history.recent):
        case "length":
            longer = history.named("rollout.max_new_tokens")
            return "ran out of tokens", f"Raise {longer}, or ask for short replies in data.system_prompt."
        case "max_turns":
            return "were cut short, most often at the limit on turns", f"Raise {turns}, or give easier tasks."
        case "context_overflow":
            return "were cut short, most often by a full context", f"Shorten the tools' output, or lower {turns}."
        case "refused" | "template_refusal":
            return "were cut short, most often by messages that were refused", "Find the first in logs/driver.log."
    return (
        f"were cut short, most often by {ending}",
        "Raise that limit, such as agent.timeout_s or agent.max_memory_gib.",
    )


def _has_agent(history: History) -> bool:
    return any(history.settings.get(f"agent.{key}") for key in ("command", "harness"))


def _length_runs_away(history: History) -> Finding | None:
    """Longer replies are no fault while they score better and still end."""
    length, cut, recent = history["rollout/response_length"], history["rollout/truncated"], history.recent
    start = max((history.opening, history.first), key=lambda steps: length.rise(steps, recent))
    before, now = length.mean(start), length.mean(recent)
    more_are_cut = cut.mean(recent) - cut.mean(start) >= _SOME and cut.rise(start, recent) >= _SURE
    hits_limit = now >= 1.5 * before and more_are_cut
    gains_nothing = now >= 2 * before and not _has_improved(history)
    if length.rise(start, recent) < _SURE + 1 or not (hits_limit or gains_nothing):
        return None
    return Finding(
        "Length is running away",
        f"Replies grew from {before:.1f} tokens in {span(start)} to {now:.1f} in {span(recent)}. "
        f"The share that ran out of tokens went from {cut.mean(start):.0%} to {cut.mean(recent):.0%}. "
        + _reward_trend(history),
        f"Check that reward.function does not pay for length. Raise {history.named('algorithm.overlong_share')}, "
        f"a penalty near the limit. If replies need the room, raise {history.named('rollout.max_new_tokens')}.",
    )


def _only_length_varies(history: History) -> Finding | None:
    """Over all steps, because such a run soon gives only the shortest reply, and then nothing varies."""
    winner = max(("shorter", "longer"), key=lambda name: sum(history[f"reward/{name}_wins"].values))
    varied, by_length = history["reward/varied_groups"], history[f"reward/{winner}_wins"]
    if history.settings.get("rollout.filter_part") or not _learns_within_groups(history):
        return None
    windows = [each for each in history.windows if by_length.covers(each)]
    if not windows:
        return None
    steps = range(by_length.steps[0], history.steps.stop)
    by_other = [varied.mean(each) - by_length.mean(each) for each in windows]
    is_mostly_length = by_length.mean(steps) >= _MOST * varied.mean(steps) and by_other[0] <= _SOME
    has_learned_first = max(by_other) > _SOME and _has_mastered(history)
    is_common = any(by_length.mean(each) >= _SOME for each in (history.opening, *windows))
    if not (is_mostly_length and is_common) or has_learned_first:
        return None
    length = history["rollout/response_length"]
    shares = {name: history[f"reward/varied_groups/{name}"].mean(steps) for name in history.parts}
    steady = [f' The part "{name}" differed in {share:.0%}.' for name, share in shares.items() if share <= _SOME]
    return Finding(
        "The reward varies only with length",
        f"In {span(steps)}, the rewards differed in {varied.mean(steps):.0%} of the groups, and in "
        f"{by_length.mean(steps):.0%} by length alone: the {winner} reply won, right or wrong. Replies went "
        f"from {length.mean(history.opening):.1f} tokens to {length.mean(history.recent):.1f}.{''.join(steady[:3])}",
        "Set rollout.filter_part to the part that scores the answer, or give the length term in reward.function only "
        "to right answers. If hardly any reply is right, put easier prompts in data.path.",
    )


def _flat_groups(history: History) -> Finding | None:
    if _has_other_signal(history) or not (windows := _stalled_windows(history)):
        return None
    steps, part = range(windows[0].start, windows[-1].stop), history.settings.get("rollout.filter_part")
    if _learns_within_groups(history) or part:
        varied = history[f"reward/varied_groups/{part}" if part else "reward/varied_groups"]
        scope = f"of the groups had the same {f'score in {part}' if part else 'reward'} for every reply"
    else:
        deviation = history["reward/std"]
        varied = Curve(deviation.steps, [float(each > 0) for each in deviation.values])
        scope = "of the batches had the same reward for every reply"
    # Few groups can all be flat by chance.
    margin = 2.3 * math.sqrt(_MOST * (1 - _MOST) / (len(steps) * history.groups_per_step))
    if not all(1 - varied.mean(each) >= max(_NEARLY_ALL, _MOST + margin) for each in windows):
        return None
    if part and not history["reward/always_solved"].mean(steps) + history["reward/never_solved"].mean(steps) >= 0.5:
        return None  # Most groups have another reward, without that part.
    is_greedy = history.number("rollout.top_k", -1) == 1
    if not is_greedy and (finding := _by_difficulty(history, steps)):
        return finding
    sampling = "rollout.top_k" if is_greedy else "rollout.temperature"
    return Finding(
        "The rewards have no variance",
        f"In {span(steps)}, {1 - varied.mean(steps):.0%} {scope}, which teaches nothing. "
        f"The mean reward was {history['reward/mean'].mean(steps):.3g}.",
        f"Read samples/. If a prompt's replies are alike, raise {history.named(sampling)}. If they differ, make "
        "reward.function tell them apart. If all are right, or all wrong, put other prompts in data.path.",
    )


def _by_difficulty(history: History, steps: range) -> Finding | None:
    always, never = (history[f"reward/{name}_solved"].mean(steps) for name in ("always", "never"))
    if not always + never >= _MOST:
        return None
    evidence = (
        f"In {span(steps)}, all replies passed in {always:.0%} of the groups, and all failed in {never:.0%}. "
        "Such groups teach nothing."
    )
    more = f"raise {history.named('rollout.samples_per_prompt')}"
    if never >= _NEARLY_ALL * (always + never):
        fix = f"Check reward.function against the replies in samples/. Then put easier prompts in data.path, or {more}."
        return Finding("The prompts are never solved", evidence, fix)
    if always >= _NEARLY_ALL * (always + never):
        fix = "Put harder prompts in data.path, or check in samples/ that reward.function can fail a reply."
        return Finding("The prompts are always solved", evidence, fix)
    fix = f"Put prompts of middling difficulty in data.path, or {more} or {history.named('rollout.temperature')}."
    return Finding("Each prompt is either always or never solved", evidence, fix)


def _entropy_collapsed(history: History) -> Finding | None:
    """Entropy also falls as a task is mastered, which is no fault."""
    name = "rollout/entropy" if history["rollout/entropy"].covers(history.opening) else "train/entropy"
    entropy, windows = history[name], _stalled_windows(history)
    start = entropy.mean(history.opening)
    is_low = all(entropy.mean(each) <= _LOW_ENTROPY and entropy.mean(each) < _ENTROPY_LEFT * start for each in windows)
    if not (windows and is_low) or _has_mastered(history):
        return None
    steps = range(windows[0].start, windows[-1].stop)
    return Finding(
        "Entropy has collapsed",
        f"{name} fell from {start:.3g} in {span(history.opening)} to {entropy.mean(steps):.2g} in {span(steps)}, "
        f"where the reward stayed at {history['reward/mean'].mean(steps):.3g}. The model tries little that is new.",
        f"Lower {history.named('optim.lr')}, or raise {history.named('algorithm.entropy_coef')}.",
    )


def _has_other_signal(history: History) -> bool:
    return any(history.settings.get(f"algorithm.{name}") for name in ("teacher", "advantage", "loss"))


def _learns_within_groups(history: History) -> bool:
    is_grouped = history.settings.get("algorithm.name") not in ACROSS_GROUPS
    return is_grouped and not _has_other_signal(history)
