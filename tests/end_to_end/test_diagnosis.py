"""Each cause of not learning, provoked in a real run. Each run names its own causes, and none of the others."""

import itertools
import json
import re
import signal
import statistics

import pytest

from miles.tracking.diagnosis import diagnose_run
from tests.support.runs import Run, read_lines, train
from tests.support.tasks import PLUGINS

AILMENTS = PLUGINS.with_name("ailments.py")


def settings(task, reward, steps, own=None):
    small = {"reward.function": f"{AILMENTS}:{reward}", "run.steps": steps, "rollout.samples_per_prompt": 8}
    return task | small | {"cluster.backend": "in_process"} | (own or {})


def assert_names(run, *titles):
    """In the terminal and in the report, with the evidence and the fix."""
    findings, page = diagnose_run(run.folder), (run.folder / "report.html").read_text()
    assert [each.title for each in findings] == list(titles), run.output
    for each in findings:
        assert f"Warning: {each.title}." in run.output and each.evidence in run.output and each.fix in run.output
        assert json.dumps(each.evidence) in page


def groups_of(run, step):
    return [list(rows) for _, rows in itertools.groupby(run.samples(step), lambda row: row["group"])]


@pytest.mark.slow
def test_a_length_term_that_trains_on_junk_is_shown_and_named(task, tmp_path):
    run = train(tmp_path / "run", settings(task, "wrong_less_its_length", 12, {"rollout.max_new_tokens": 24}))
    assert_names(run, "The reward varies only with length")
    assert "the shorter reply won" in run.output and 'The part "right" differed in 0%.' in run.output
    assert "Model: " in run.output.splitlines()[-1]
    first, groups = run.steps[0], groups_of(run, 1)
    variance = statistics.fmean(statistics.pvariance([len(row["response_ids"]) for row in rows]) for rows in groups)
    assert (first["reward/variance/tokens"], first["reward/variance/right"]) == (pytest.approx(variance), 0)
    assert (first["reward/varied_groups"], first["reward/varied_groups/right"]) == (1, 0)
    logprobs = [each for row in run.samples(1) for each in row["logprobs"]]
    assert first["rollout/entropy"] == pytest.approx(-statistics.fmean(logprobs))
    length, cut = first["rollout/response_length"], first["rollout/truncated"]
    assert f"[right 0, tokens {length:.3g}]  length {length:.1f} ({cut:.0%} cut)" in run.output


@pytest.mark.slow
def test_a_run_that_filters_on_a_part_trains_only_where_it_varies_and_learns(task, tmp_path):
    own = {"rollout.filter_part": "right", "rollout.max_new_tokens": 6}
    run = train(tmp_path / "run", settings(task, "right_less_its_length", 20, own))
    assert_names(run)
    for step in range(1, 21):
        assert all({row["reward_parts"]["right"] for row in rows} == {0, 1} for rows in groups_of(run, step))
    assert run.steps[0]["rollout/filtered_groups"] and run.steps[-1]["reward/part/right"] > 0.2
    run.assert_each_prompt_once()


@pytest.mark.slow
def test_hopeless_prompts_are_named_on_a_stop_and_easy_ones_after_a_change(task, tmp_path):
    with Run(tmp_path / "run", settings(task, "never", 10_000)) as run:
        run.until_step(12)
        run.process.send_signal(signal.SIGINT)
        run.finish(75)
    assert_names(run, "Most replies are cut short", "The prompts are never solved")
    steps = run.steps[-1]["step"] + 12
    changed = train(run.folder, settings(task, "always", steps, {"run.allow_changes": True, "rollout.mode": "async"}))
    assert_names(changed, "The prompts are always solved")


@pytest.mark.slow
def test_a_reward_that_pays_for_length_runs_away_from_the_held_out_set(task, tmp_path):
    rows = [row | {"held_out": True} for row in read_lines(task["data.path"])]
    (held_out := tmp_path / "held_out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    own = {"rollout.max_new_tokens": 48, "eval.path": held_out, "eval.temperature": 1, "rollout.prompts_per_step": 4}
    run = train(tmp_path / "run", settings(task, "pays_for_length", 20, own))
    falls = "The training reward rises while the held-out score falls"
    assert_names(run, "Length is running away", "The reward varies only with length", falls)


@pytest.mark.slow
def test_a_model_that_settles_on_one_reply_has_lost_its_entropy_and_its_variance(task, tmp_path):
    run = train(tmp_path / "run", settings(task, "half_for_one_word", 60, {"optim.lr": 3e-2}))
    assert_names(run, "The rewards have no variance", "Entropy has collapsed")
    assert re.search(r"rollout/entropy fell from \S+ in steps 1 to 3", run.output)
