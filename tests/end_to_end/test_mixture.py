"""A mixture of sources with different fields and rewards, through a real trainer and engine."""

import statistics

import pytest
import yaml

from tests.support.runs import Run, miles, read_lines
from tests.support.sources import write_mixture

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mixture(tmp_path_factory, task):
    """Its episodes return new samples, and the set `maths` has another reward than the source of that name."""
    recipe = write_mixture(tmp_path_factory.mktemp("mixture"), task["model.path"])
    values = yaml.safe_load(recipe.read_text())
    both = [{"name": "maths", "path": "test.jsonl"}, {"name": "chat", "path": "chat.csv", "rows": [0, 2]}]
    values["eval"]["path"] = {"maths": {"path": "test.jsonl", "reward": "rewards.py:hundred"}, "both": both}
    recipe.write_text(yaml.safe_dump(values))
    (recipe.parent / "episode.py").write_text(EPISODE)
    words = ["run.dir=run", "cluster.backend=in_process", "rollout.generate=episode.py:play"]
    done = miles("train", "recipe.yaml", *words, cwd=recipe.parent)
    assert done.returncode == 0, done.stderr
    return Run.of(recipe.parent / "run")


EPISODE = """
import dataclasses


async def play(sample, context):
    await context.generate(sample)
    return dataclasses.replace(sample, source=None)
"""
SCALES = {"maths": {0, 1}, "chat": {10, 11, 12, 13, 14}}


def figures_of(samples):
    return {
        "reward": statistics.fmean(each["reward"] for each in samples),
        "samples": len(samples),
        "response_length": statistics.fmean(len(each["response_ids"]) for each in samples),
        "truncated": statistics.fmean(each["status"] == "truncated" for each in samples),
    }


def test_each_source_is_trained_with_its_reward_and_logged_apart(mixture):
    assert len(mixture.steps) == 2
    for record in mixture.steps:
        for name, count in (("maths", 12), ("chat", 4)):
            own = [each for each in mixture.samples(record["step"]) if each["source"] == name]
            assert len(own) == count and {each["reward"] for each in own} <= SCALES[name]
            for key, value in figures_of(own).items():
                assert record[f"reward/by/{name}" if key == "reward" else f"rollout/by/{name}/{key}"] == value
    assert sorted(entry["source"] for entry in mixture.ledger) == ["chat"] * 2 + ["maths"] * 6


@pytest.mark.parametrize(
    ("prefix", "source", "count", "scale"),
    [
        ("maths", "maths", 3, {100}),
        ("maths-holdout", "maths", 2, SCALES["maths"]),
        ("chat", "chat", 2, SCALES["chat"]),
        ("both/by/maths", "maths", 3, SCALES["maths"]),
        ("both/by/chat", "chat", 2, SCALES["chat"]),
    ],
)
def test_each_source_is_evaluated_apart(mixture, prefix, source, count, scale):
    samples = read_lines(mixture.folder / "eval" / prefix.partition("/")[0] / "step_2.jsonl")
    own = [each for each in samples if each["source"] == source]
    assert len(own) == count and {each["reward"] for each in own} <= scale
    assert {key: mixture.steps[-1][f"eval/{prefix}/{key}"] for key in figures_of(own)} == figures_of(own)


def test_a_renamed_mixture_is_evaluated_and_resumed(mixture, tmp_path):
    original = mixture.folder.parent
    project = original.rename(tmp_path / "renamed")
    try:
        assert "This run has finished" in "".join(command(project, "train", "run"))
        command(project, "eval", "run", "cluster.backend=in_process")
        for name in ("maths", "maths-holdout", "chat", "both"):
            [again] = project.glob(f"runs/eval-*/{name}.jsonl")
            found, saved = (
                [(each["prompt"], each["reward"]) for each in read_lines(file)]
                for file in (again, project / "run/eval" / name / "step_2.jsonl")
            )
            assert found == saved
        command(project, "train", "run", "run.steps=3")
        assert "reward/by/chat" in Run.of(project / "run").steps[2] and not (project / "run/changes.jsonl").exists()
    finally:
        project.rename(original)


def command(folder, *words):
    done = miles(*words, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr
