"""examples/verifiers, on the real package, whose install takes a minute."""

import asyncio
import json
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest

from miles import Sample, Status
from miles.agents.attempts import AttemptGrader
from miles.config.inputs import RewardConfig
from tests.support.chat import Script, needs_bubblewrap, playing, trace_of, write_chat_model
from tests.support.outside import environment
from tests.support.runs import Run

EXAMPLE = Path(__file__).parents[2] / "examples/verifiers"
FIRST_ROW = json.loads((EXAMPLE / "tasks.jsonl").read_text().partition("\n")[0])
# Its scorer prints the reply, and asks a judge that names no server if the reply says so.
LOUD = """
import verifiers.v1 as vf
import sums

__all__ = ["Loud"]

class Echo(sums.Sum):
    @vf.reward
    async def echo(self, trace):
        print(trace.last_reply, flush=True)
        if trace.last_reply == "judge":
            await vf.Judge().complete("Well?")
        return 0.0

class Loud(vf.Taskset[Echo, vf.TasksetConfig]):
    def load(self):
        return (Echo(task.data, task.config) for task in sums.Sums(self.config).load())
"""


def bridge(*arguments):
    return list(map(str, [environment("verifiers") / "bin/python", EXAMPLE / "bridge.py", *arguments]))


def listed(config, home):
    command = bridge(config, EXAMPLE / "sums.py", "--list", 100)
    return subprocess.run(command, capture_output=True, text=True, env={"HOME": str(home)})


@pytest.mark.parametrize(
    ("ending", "status", "output", "expected"),
    [
        ("finished", 0, '{"reward": 0.5}', 0.5),
        ("finished", 1, "", None),
        ("finished", 1, '{"reward": 1}', None),
        ("finished", 0, '{"reward": 1}\n{"reward": 0}', None),
        ("timeout", None, "", None),
        ("max_turns", 1, "", 0),
        ("context_overflow", 1, "", 0),
        ("context_overflow", 0, '{"reward": -1}', -1),
    ],
)
def test_only_a_whole_result_is_a_reward(ending, status, output, expected):
    attempt = {"ending": ending, "exit_status": status, "trace": "traces/1.json"}
    score = runpy.run_path(EXAMPLE / "reward.py")["reward"](Sample("", metadata={"agent": attempt}, response=output))
    assert (score["reward"] if isinstance(score, dict) else score) == expected


@pytest.mark.slow
def test_the_rows_are_what_the_taskset_lists(tmp_path):
    assert listed(EXAMPLE / "env.toml", tmp_path).stdout == (EXAMPLE / "tasks.jsonl").read_text()


@pytest.mark.slow
def test_cloud_defaults_and_what_would_spoil_training_are_refused_together(tmp_path):
    (config := tmp_path / "env.toml").write_text(
        '[env]\nid = "user-sim"\ntaskset = {id = "sums", task.judges = [{id = "reference"}]}\n'
        'user.runtime.type = "prime"\n'
    )
    result = listed(config, tmp_path)
    expected = ["judges.0 would call", "env.user.runtime is a hosted", "there must be one", "can forge"]
    assert result.returncode and not result.stdout and all(text in result.stderr for text in expected), result.stderr


@pytest.mark.slow
@needs_bubblewrap
def test_a_reply_cannot_forge_its_reward_and_a_failed_episode_has_none(tmp_path):
    (tmp_path / "loud.py").write_text(LOUD)
    (tmp_path / "env.toml").write_text((EXAMPLE / "env.toml").read_text().replace('"sums"', '"loud"'))
    command = shlex.join(bridge(tmp_path / "env.toml", tmp_path / "loud.py", EXAMPLE / "sums.py"))
    script = Script("It is 3", '{"reward": 9}', "judge")

    async def play_all():
        async with (
            AttemptGrader(RewardConfig(function=f"{EXAMPLE}/reward.py:reward")) as grader,
            playing(tmp_path, script, {"agent.command": command}, FIRST_ROW, grader=grader) as play,
        ):
            return [(await play(FIRST_ROW["prompt"]))[-1] for _ in range(3)]

    right, forged, failed = asyncio.run(play_all())
    assert (right.reward, right.reward_parts) == (1, {"correct": 1, "echo": 0, "truncated": 0}), right.error
    assert "What is 1 + 2?" in script.context(0) and forged.reward == 0
    assert failed.status is Status.FAILED and failed.reward is None
    assert "UnsupportedProtocol" in trace_of(tmp_path, failed)["stderr"]


@pytest.mark.slow
@needs_bubblewrap
def test_the_example_trains(tmp_path, monkeypatch):
    class Example(Run):
        arguments = ("train", EXAMPLE / "recipe.yaml")

    monkeypatch.chdir(tmp_path)
    (tmp_path / ".venv-verifiers").symlink_to(environment("verifiers"))
    settings = {"model.path": write_chat_model(tmp_path / "model"), "run.device": "cpu", "run.steps": 1}
    with Example(tmp_path / "run", settings | {"rollout.prompts_per_step": 1, "rollout.samples_per_prompt": 2}) as run:
        [step] = run.finish().steps
    assert step["rollout/failed"] == 0 and step["reward/part/correct"] == step["reward/mean"]
    assert all(any(sample["loss_mask"]) for sample in run.samples(1))
