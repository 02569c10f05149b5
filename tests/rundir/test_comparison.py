"""The closing lines and the best checkpoint, from the files that a run's journal has written."""

import math
import shutil

import pytest

from miles import Group, Sample
from miles.config.schema import EvalConfig
from miles.files import json_lines
from miles.rollout.eval_figures import eval_figures, row_scores
from miles.rundir.comparison import comparisons
from miles.rundir.journal import Journal
from miles.sample import Status
from miles.tracking.scores import BASELINE, CHANGES, EVAL, Scores
from tests.support.runs import read_lines

BEFORE, AFTER = [0] * 9 + [1] * 3, [1] * 8 + [0] + [1] * 3
GAIN = "25% -> 92%, better by 66.7 +/- 14.2 points: beyond the noise"


def groups_of(rewards, order=1, samples=1):
    def sample(prompt, row, index):
        return Sample(f"q{prompt}", row=row, index=index, reward=rewards[prompt], status=Status.COMPLETED)

    prompts = range(len(rewards))[::order]
    return [Group(row, [sample(each, row, i) for i in range(samples)]) for row, each in enumerate(prompts)]


def record(folder, step, save_samples=1, **kinds):
    """Each step has a journal of its own, as after a resume."""
    journal = Journal(folder, save_samples)
    journal.record = {"step": step}
    for kind, groups in kinds.items():
        metrics = {f"eval/set/{key}": value for key, value in eval_figures("set", groups, EvalConfig()).items()}
        journal.add_evaluation("set", groups, metrics, row_scores(groups), kind)
    journal.end_step()


def lines(folder):
    return list(comparisons(folder, Scores.of(folder)))


def test_scores_and_pass_rates_have_errors_by_prompt():
    figures = eval_figures("set", groups_of([0, 1, 0, 1], samples=4), EvalConfig(samples_per_prompt=4))
    assert [figures[f"{key}_stderr"] for key in ("reward", "pass@1", "pass@4")] == pytest.approx([12**-0.5] * 3)


def test_problems_with_one_text_are_told_apart_by_their_other_fields():
    groups = groups_of([0, 1, 0, 1])
    for group in groups:
        group.samples[0].prompt, group.samples[0].metadata = "Play.", {"seed": group.number}
    assert eval_figures("set", groups, EvalConfig())["reward_stderr"] == pytest.approx(12**-0.5)


@pytest.mark.parametrize(
    ("before", "after", "ending"),
    [
        (BEFORE, AFTER, GAIN),
        (AFTER, BEFORE, "92% -> 25%, worse by 66.7 +/- 14.2 points: beyond the noise"),
        ([0] * 7 + [1] * 5, [1] * 7 + [0] * 5, "better by 16.7 +/- 29.7 points: within the noise"),
        ([0, 0, 0], [1, 1, 1], "within the noise, as only 3 of 3 prompts changed"),
        (BEFORE, BEFORE, "25% -> 25%, and no prompt's score changed"),
        (BEFORE, AFTER[1:], "no standard error: that takes several prompts, and the same ones both times"),
    ],
)
def test_prompts_are_paired_although_their_file_was_reordered(tmp_path, before, after, ending):
    record(tmp_path, 0, eval=groups_of(before))
    record(tmp_path, 5, eval=groups_of(after, order=-1))
    [line] = lines(tmp_path)
    assert line.startswith("Held-out accuracy (set), step 0 to 5: ") and line.endswith(ending)


def test_a_run_that_saves_no_samples_is_still_compared(tmp_path):
    record(tmp_path, 0, save_samples=0, eval=groups_of(BEFORE))
    record(tmp_path, 5, save_samples=0, eval=groups_of(AFTER))
    assert lines(tmp_path)[0].endswith("0.250 -> 0.917, better by 0.667 +/- 0.142: beyond the noise")


def test_a_reward_in_fractions_is_no_accuracy_and_its_small_gain_keeps_its_digits(tmp_path):
    record(tmp_path, 0, eval=groups_of([0.9999, 0.9997] * 4))
    record(tmp_path, 5, eval=groups_of([1] * 8))
    [line] = lines(tmp_path)
    assert line.startswith("Held-out reward") and "better by 0.00020 +/- 0.00004" in line


def test_after_a_change_the_baseline_is_compared(tmp_path):
    (tmp_path / CHANGES).write_text(json_lines([{"step": 5}]))
    record(tmp_path, 0, eval=groups_of(BEFORE))
    record(tmp_path, 5, **{EVAL: groups_of(AFTER), BASELINE: groups_of([1] * 9 + [0] * 3)})
    assert lines(tmp_path)[1] == "Held-out accuracy (set), step 5 (after a change: see changes.jsonl): 75% +/- 13%"
    record(tmp_path, 9, eval=groups_of([0] * 12))
    first, second = lines(tmp_path)
    assert first.endswith(GAIN) and second.endswith("75% -> 0%, worse by 75.0 +/- 13.1 points: beyond the noise")


def test_an_evaluation_with_only_its_samples_is_paired_with_a_later_one(tmp_path):
    record(tmp_path, 0, eval=groups_of(BEFORE))
    shutil.rmtree(tmp_path / "scores")
    record(tmp_path, 5, eval=groups_of(AFTER, order=-1))
    assert lines(tmp_path)[0].endswith(GAIN)
    samples = tmp_path / "eval/set/step_0.jsonl"
    for text in json_lines(read_lines(samples)[1:]), "damaged\n", "":
        samples.write_text(text)
        assert "with no standard error" in lines(tmp_path)[0]


def test_a_run_of_format_1_is_compared_from_its_samples(project):
    [line] = lines(project / "runs/first")
    assert "step 0 to 4: 1.143 -> 1.071, worse by 0.071 +/- " in line and "within the noise" in line


def test_a_resume_forgets_the_scores_of_later_steps(tmp_path):
    for step in 0, 2, 4:
        record(tmp_path, step, eval=groups_of(BEFORE))
    Journal(tmp_path, 1).rewind(2, {})
    assert sorted(path.name for path in tmp_path.glob("scores/set/*")) == ["step_0.jsonl", "step_2.jsonl"]


@pytest.mark.parametrize("broken", [math.nan, None])
def test_the_lowest_loss_is_best_unless_there_is_a_reward(broken):
    records = [{"step": step, "eval/a/loss": loss} for step, loss in enumerate([0.1, broken, 2, 1, 3])]
    scores = Scores([], records)
    assert scores.best_steps([1, 2, 3, 4]) == [3] and scores.beats(3, [0, 1, 2]) and not scores.beats(4, [3])
    assert Scores([], [each | {"eval/b/reward": each["step"]} for each in records]).best_steps([1, 2, 3, 4]) == [4]
