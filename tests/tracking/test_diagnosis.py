"""Each rule on metrics that are made up or simulated, and on those recorded from real runs of a real model.

tests/end_to_end/test_diagnosis.py provokes each cause in a real run.
"""

import json
import math
import random
import re
from pathlib import Path

import pytest

from miles.algorithms.catalog import ALGORITHMS
from miles.config.option import walk
from miles.config.schema import Config
from miles.files import json_lines
from miles.tracking.diagnosis import diagnose, diagnose_run, warn_of_findings
from miles.tracking.diagnosis.causes import ACROSS_GROUPS, UNREWARDED

DEFAULTS = {key: value for key, _, value in walk(Config())}
RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "recorded_metrics.json").read_text())
CUT, LONG, ENTROPY = "Most replies are cut short", "Length is running away", "Entropy has collapsed"
FLAT, LENGTH = "The rewards have no variance", "The reward varies only with length"
NEVER, ALWAYS = "The prompts are never solved", "The prompts are always solved"
EITHER, OVERFIT = (
    "Each prompt is either always or never solved",
    "The training reward rises while the held-out score falls",
)
NEW_METRICS = re.compile(r"reward/(max|variance.*|.*_solved|.*_wins|varied_groups/.*)|rollout/entropy|.*_stderr")


def ramp(start, end, over=40):
    return lambda step: start + (end - start) * min(1, step / over)


def run(own, steps=40):
    """A run at a steady, middling reward, but for these metrics: numbers, or functions of the step."""
    plain = {"reward/mean": 0.4, "reward/std": 0.49, "reward/max": 1, "reward/varied_groups": 0.7}
    plain |= {"reward/always_solved": 0.1, "reward/never_solved": 0.2, "reward/shorter_wins": 0}
    plain |= {"rollout/response_length": 50, "rollout/truncated": 0.1, "rollout/entropy": 1, "train/entropy": 1}
    return [
        {"step": step}
        | {
            name: value(step) if callable(value) else value
            for name, value in (plain | own).items()
            if (step % 20 == 0 if name.startswith("eval/") else step)
        }
        for step in range(steps + 1)
    ]


def titles(records, settings=None, changed_at=0):
    findings = diagnose(records, DEFAULTS | (settings or {}), changed_at)
    for each in findings:
        keys = set(re.findall(r"\b[a-z]+\.[a-z_]+\b", each.fix))
        assert keys and keys <= DEFAULTS.keys(), each.fix
        assert re.search(r"\d", each.evidence) and not re.search(r"\b(nan|None)\b", each.evidence + each.fix)
    return [each.title for each in findings]


def flat(mean, always=0, never=0):
    shares = {"reward/varied_groups": 0, "reward/always_solved": always, "reward/never_solved": never}
    return shares | {"reward/mean": mean, "reward/std": math.sqrt(always * never)}


LEARNS = {"reward/mean": ramp(0.2, 0.7)}
JUNK = {"reward/mean": ramp(-0.05, -0.01), "reward/varied_groups": 1, "reward/shorter_wins": 0.95}
GROWS = {"rollout/response_length": ramp(50, 250)}
SINKS = {"rollout/entropy": ramp(1, 0.02, 10), "train/entropy": ramp(1, 0.02, 10)}
FALLS = {"eval/test/reward": ramp(0.6, 0.3), "eval/test/samples": 400}
SICK = {
    CUT: {"rollout/truncated": 0.8},
    FLAT: flat(0.5),
    LENGTH: JUNK,
    NEVER: flat(0, never=1),
    ALWAYS: flat(1, always=1),
    EITHER: flat(0.4, always=0.4, never=0.6),
    ENTROPY: SINKS,
    LONG: GROWS,
    OVERFIT: LEARNS | FALLS,
}


@pytest.mark.parametrize("title", SICK)
def test_a_cause_is_named_alone_with_figures_and_real_keys(title):
    assert titles(run(SICK[title])) == titles(run(SICK[title]), {"rollout.mode": "async"}) == [title]
    assert titles(run(SICK[title], steps=9)) == titles(run(SICK[title]), {"run.replay_from": "runs/a"}) == []


@pytest.mark.parametrize(
    "metrics",
    [
        pytest.param({}, id="steady"),
        pytest.param(SICK[CUT] | LEARNS, id="cut short, and learning"),
        pytest.param(SICK[CUT] | FALLS | {"eval/test/reward": ramp(0.3, 0.6)}, id="cut short, and better held out"),
        pytest.param({"rollout/truncated": ramp(1, 0.6)}, id="ever fewer are cut short"),
        pytest.param(LEARNS | {"reward/varied_groups": ramp(0, 0.08)}, id="few groups vary, and they are enough"),
        pytest.param({"reward/mean": ramp(0.2, 1, 30), "reward/varied_groups": ramp(1, 0, 30)}, id="just mastered"),
        pytest.param(JUNK | {"reward/shorter_wins": 0.4}, id="a length term beside a signal"),
        pytest.param(JUNK | {"reward/shorter_wins": 0.5, "reward/longer_wins": 0.5}, id="labels of two lengths"),
        pytest.param(JUNK | {"reward/mean": ramp(0, 0.98, 10), "reward/shorter_wins": ramp(0, 1, 10)}, id="polishing"),
        pytest.param(SINKS | {"reward/mean": ramp(0.2, 0.95, 10)}, id="sure of the right answer"),
        pytest.param(SINKS | LEARNS, id="low entropy, and still learning"),
        pytest.param({"rollout/entropy": 0.03}, id="low entropy from the start"),
        pytest.param({"train/entropy": ramp(1, 0.02, 10)}, id="only the trained replies have low entropy"),
        pytest.param(GROWS | LEARNS, id="longer and better"),
        pytest.param(FALLS, id="the training reward does not rise"),
        pytest.param(LEARNS | FALLS | {"eval/test/samples": 20}, id="too few prompts to tell"),
        pytest.param(LEARNS | FALLS | {"eval/test/reward_stderr": 0.2}, id="within the logged error"),
    ],
)
def test_what_only_looks_like_a_cause_is_not_named(metrics):
    assert titles(run(metrics)) == []


def test_early_learning_does_not_hide_a_later_cause():
    plateau = {"reward/mean": ramp(0.2, 0.6, 10)}
    assert titles(run(SINKS | plateau)) == [ENTROPY]
    assert titles(run(GROWS | LEARNS | {"rollout/truncated": ramp(0, 0.9)})) == [LONG]
    assert titles(run(SICK[CUT] | {"reward/mean": lambda step: min(step, 42 - step) / 40 + 0.1})) == [CUT]
    assert titles(run(LEARNS | FALLS | {"eval/test/reward": {0: 0.3, 20: 0.7, 40: 0.5}.get})) == [OVERFIT]


def test_a_length_term_is_named_long_after_it_has_left_nothing_to_vary():
    brief = dict.fromkeys(["reward/varied_groups", "reward/shorter_wins"], ramp(1, 0, 6))
    assert titles(run(flat(-0.01, never=1) | brief, steps=310)) == [LENGTH]


def test_the_rules_know_each_algorithm():
    assert {name for name, each in ALGORITHMS.items() if not each.advantages} == set(UNREWARDED)
    assert {name for name, each in ALGORITHMS.items() if not each.compares_within_groups} == {
        *UNREWARDED,
        *ACROSS_GROUPS,
    }


def test_flat_groups_are_no_fault_where_something_else_teaches():
    for settings in ({"algorithm.name": "ppo"}, {"algorithm.teacher": "big"}, {"algorithm.advantage": "a.py:b"}):
        assert titles(run(SICK[EITHER]), settings) == []
    assert titles(run(SICK[NEVER]), {"algorithm.name": "ppo"}) == [NEVER]


def test_greedy_sampling_is_blamed_before_the_prompts():
    [finding] = diagnose(run(SICK[EITHER]), DEFAULTS | {"rollout.top_k": 1})
    assert finding.title == FLAT and "rollout.top_k (now 1)" in finding.fix


def test_with_a_filter_on_a_part_that_part_is_judged():
    settings = {"rollout.filter_part": "right"}
    assert titles(run(JUNK | {"reward/varied_groups/right": 0.2}), settings) == []
    hopeless = {"reward/mean": -0.05, "reward/varied_groups/right": 0.02, "reward/never_solved": 0.98}
    assert titles(run(JUNK | hopeless), settings) == [NEVER]


@pytest.mark.parametrize(("algorithm", "metric"), [("sft", "train/loss"), ("distill", "train/teacher_kl")])
def test_without_rewards_only_the_held_out_score_is_judged(algorithm, metric):
    settings, fits = {"algorithm.name": algorithm}, {metric: ramp(2, 0.1)}
    assert titles(run(SICK[NEVER] | SICK[CUT] | SINKS | GROWS | fits), settings) == []
    assert titles(run(fits | {"eval/test/loss": ramp(2, 1)}), settings) == []
    for held_out in (FALLS, {"eval/test/loss": {0: 2, 20: 1, 40: 1.4}.get}):
        [title] = titles(run(fits | held_out), settings)
        assert title.endswith("falls while the held-out score gets worse")


def test_several_samples_of_a_prompt_count_as_one_prompt():
    settings = {"eval.path": {"test": {"path": "a.jsonl", "samples_per_prompt": 20}}}
    assert titles(run(SICK[OVERFIT]), settings) == titles(run(SICK[OVERFIT]), {"eval.samples_per_prompt": 20}) == []


@pytest.mark.parametrize("title", SICK)
def test_a_run_without_the_new_metrics_gets_what_its_own_show(title):
    records = run(SICK[title])
    older = [{name: value for name, value in each.items() if not NEW_METRICS.fullmatch(name)} for each in records]
    assert titles(older) == {LENGTH: [], NEVER: [FLAT], ALWAYS: [FLAT], EITHER: [FLAT]}.get(title, [title])
    assert titles(older[:21] + records[21:]) == [title]  # Resumed after an upgrade.


def test_values_that_are_missing_or_from_the_environment_are_borne():
    gaps = {"reward/mean": lambda step: 0.4 if step % 7 else None, "rollout/entropy": math.nan, "train/entropy": None}
    assert titles(run(SICK[CUT] | gaps), {"rollout.prompts_per_step": "${oc.env:PROMPTS}"}) == [CUT]
    assert titles([]) == titles([{"step": step} for step in range(99)]) == []


def test_only_what_follows_the_last_change_counts(make_run, miles_log):
    folder, mended = make_run().path, run(LEARNS | {"eval/test/reward": 0.3, "eval/test/samples": 400}, steps=60)
    records = run(SICK[CUT] | {"eval/test/reward": 0.9, "eval/test/samples": 400}, steps=20) + mended[21:]
    assert titles(records) == [OVERFIT] and titles(records[:21]) == [CUT]
    (folder / "changes.jsonl").write_text(json_lines([{"step": 20, "differences": {}}]))
    for baseline, expected in ((0.3, []), (0.6, [OVERFIT])):
        records[20] |= {"baseline/test/reward": baseline, "baseline/test/samples": 400, "baseline/change": 1}
        (folder / "metrics.jsonl").write_text(json_lines(records))
        assert [each.title for each in diagnose_run(folder)] == expected
    (folder / "config.yaml").unlink()
    warn_of_findings(folder)
    assert "could not be diagnosed" in miles_log.text


def test_the_releases_run_is_read(project):
    assert diagnose_run(project / "runs/first") == []


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_run_that_learns_is_quiet_wherever_it_stops(name):
    settings, records = RECORDED[name]["settings"], RECORDED[name]["records"]
    unevaluated = [{key: value for key, value in each.items() if not key.startswith("eval/")} for each in records]
    for steps in range(len(records) + 1):
        assert titles(records[:steps], settings) == titles(unevaluated[:steps], settings) == [], steps


def simulated(seed):
    """A sound run of any size: prompts of mixed difficulty, a skill that stays or rises, and noise in every metric."""
    draw = random.Random(seed)
    steps, prompts = draw.choice([10, 15, 30, 100]), draw.choice([1, 2, 4, 8])
    size, skill = draw.choice([2, 4, 8]), ramp(start := draw.uniform(0.25, 0.5), start + draw.choice([0, 0.3]), steps)
    cut, held_out, entropy = draw.uniform(0, 0.45), draw.choice([12, 100]), draw.choice([0.05, 0.3, 2])
    records = [{"step": step} for step in range(steps + 1)]
    for step, record in enumerate(records[1:], 1):
        chances = [draw.betavariate(3 * skill(step), 3 - 3 * skill(step)) for _ in range(prompts)]
        right = [sum(draw.random() < chance for _ in range(size)) for chance in chances]
        always, never = right.count(size) / prompts, right.count(0) / prompts
        record |= {"reward/mean": sum(right) / size / prompts, "reward/varied_groups": 1 - always - never}
        record |= {"reward/always_solved": always, "reward/never_solved": never}
        record["rollout/truncated"] = sum(draw.betavariate(2 * cut + 0.01, 2 - 2 * cut) for _ in right) / prompts
        record["rollout/response_length"] = sum(draw.lognormvariate(5, 0.6) for _ in right) / prompts
        record["rollout/entropy"] = entropy * sum(draw.lognormvariate(0, 0.5) for _ in right) / prompts
    for record in records[::5]:  # The held-out score never improves, which is the worst case.
        score = sum(draw.random() < start for _ in range(held_out)) / held_out
        record |= {"eval/test/reward": score, "eval/test/samples": held_out}
    return records, {"rollout.prompts_per_step": prompts, "rollout.samples_per_prompt": size}


def test_noise_seldom_raises_an_alarm():
    alarms = [found for seed in range(1000) if (found := titles(*simulated(seed)))]
    print(f"{len(alarms)} of 1000 runs: {alarms}")
    assert len(alarms) <= 10, alarms


def test_episodes_that_end_at_the_limit_on_turns_are_not_told_to_take_more_tokens():
    records = run({"rollout/truncated": 0.9, "rollout/ended/max_turns": 0.8, "rollout/ended/length": 0.1})
    [finding] = diagnose(records, DEFAULTS, 0)
    assert titles(records) == [CUT] and finding.fix.startswith("Raise rollout.max_turns")


def test_a_sources_held_out_score_is_compared_with_its_own_reward():
    falling = {"eval/a/reward": ramp(0.8, 0.2), "eval/a/reward_stderr": 0.02}
    assert titles(run(falling | {"reward/by/a": ramp(0.2, 0.9)})) == [OVERFIT]
    assert titles(run(falling | {"reward/by/a": 0.4, "reward/mean": ramp(0.2, 0.7)})) == []
