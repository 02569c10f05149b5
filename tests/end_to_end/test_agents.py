"""Agent programs, trained through real Megatron-Core, SGLang and Ray."""

import json
import signal
import statistics
from pathlib import Path

import psutil
import pytest

from tests.end_to_end.test_two_hosts import cluster  # noqa: F401
from tests.support.chat import ASK_IN_BASH, needs_bubblewrap, needs_claude_code, write_chat_model
from tests.support.hosts import HEAD, OTHER, needs_hosts
from tests.support.runs import Run, miles, shared_files, train
from tests.support.tasks import PLUGINS

pytestmark = needs_bubblewrap
EXAMPLES = Path(__file__).parents[2] / "examples" / "agents"
# It runs the example that its prompt names.
EITHER = f"""
import io, runpy, sys
name = sys.stdin.read()
sys.stdin = io.StringIO(name)
runpy.run_path(f"{EXAMPLES}/{{name}}_agent.py")
"""
TWO_TURNS = f"""{ASK_IN_BASH}
read -r question
first=$(ask "$(turn user "$question")")
echo "$first,$(ask "$(turn user "$question"),$(turn assistant "$first"),$(turn user "t8 $first")")"
"""


def write_prompts(path, *prompts):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


@pytest.fixture
def chat(tmp_path):
    return {
        "model.path": write_chat_model(tmp_path / "model"),
        "reward.function": f"{PLUGINS}:varied",
        "rollout.prompts_per_step": 2,
        "rollout.samples_per_prompt": 2,
        "rollout.max_new_tokens": 12,
        "rollout.temperature": 0.8,
        "optim.lr": 1e-3,
        "run.steps": 2,
        "run.device": "cpu",
    }


@pytest.fixture
def toy(task, tmp_path):
    """The learning task, twice over: the second turn asks for the key after the first turn's reply."""
    (tmp_path / "toy.sh").write_text(TWO_TURNS)
    return task | {
        "agent.command": f"bash {tmp_path / 'toy.sh'}",
        "reward.function": f"{Path(__file__)}:both_turns",
        "rollout.max_new_tokens": 1,
    }


async def both_turns(sample):
    wanted = [f"t{sample.label}", f"t{4 + (sample.label + 1) % 4}"]
    return statistics.fmean(a == b for a, b in zip(sample.response.split(","), wanted, strict=True))


def assert_trained_on_its_traces(run, calls=None):
    for record in run.steps:
        assert record["rollout/failed"] == 0 and record["train/grad_norm"] > 0, run.output
        assert record.get("train/on_policy_logprob_abs_diff", 0) < 1e-4
        attempts = {}
        for row in run.samples(record["step"]):
            scored = [i for i, is_scored in zip(row["response_ids"], row["loss_mask"], strict=True) if is_scored]
            attempts.setdefault(row["metadata"]["agent"]["trace"], []).extend(scored)
        for path, scored in attempts.items():
            trace = json.loads((run.folder / path).read_text())
            assert sorted(scored) == sorted(i for call in trace["calls"] for i in call["response_ids"])
            assert calls is None or (len(trace["calls"]), trace["exit_status"]) == (calls, 0), trace["stderr"]
    assert 0 < run.steps[0]["train/logprob_abs_diff"] < 1e-4
    assert not list(run.folder.glob("sandboxes/*"))


@pytest.mark.slow
def test_the_official_clients_are_trained(chat, tmp_path):
    (tmp_path / "either.py").write_text(EITHER)
    more = {
        "data.path": write_prompts(tmp_path / "prompts.jsonl", "openai", "anthropic"),
        "agent.command": f"python {tmp_path / 'either.py'}",
        "agent.mounts": f"[{EXAMPLES}]",
    }
    run = train(tmp_path / "run", chat | more)
    assert_trained_on_its_traces(run, calls=2)
    assert run.steps[1]["train/logprob_abs_diff"] < 1e-4
    traces = [json.loads(path.read_text()) for path in run.folder.glob("traces/*/*")]
    assert sorted(trace["calls"][0]["api"] for trace in traces) == ["anthropic"] * 4 + ["openai"] * 4


@needs_claude_code
def test_claude_code_is_trained_while_it_runs_ahead(chat, tmp_path):
    more = {
        "data.path": write_prompts(tmp_path / "prompts.jsonl", "Say hello.", "Say goodbye."),
        "agent.harness": "claude-code",
        "agent.command": "claude --bare --tools Read --system-prompt 'Be brief.'",
        "agent.max_turns": 2,
        "agent.env": "['DISABLE_AUTO_COMPACT=1']",
        "rollout.mode": "async",
        "placement.mode": "split",
    }
    assert_trained_on_its_traces(train(tmp_path / "run", chat | more))


@pytest.mark.slow
def test_a_two_turn_agent_learns(toy, tmp_path):
    run = train(tmp_path / "run", toy)
    assert_trained_on_its_traces(run, calls=2)
    assert run.steps[0]["reward/mean"] < 0.2
    assert statistics.fmean(record["reward/mean"] for record in run.steps[-5:]) > 0.7


@pytest.mark.slow
def test_a_killed_runner_a_signal_and_a_killed_driver_lose_no_prompt_and_leave_nothing(toy, tmp_path):
    (tmp_path / "toy.sh").write_text(f"{TWO_TURNS}\nsleep 0.5")
    settings = toy | {"run.steps": 12, "rollout.prompts_per_step": 2, "rollout.samples_per_prompt": 4}
    settings |= {"rollout.mode": "async", "placement.mode": "overlap"}
    before, folder = shared_files(), tmp_path / "run"

    def agents_at_work(run, step):
        run.until_step(step)
        run.until(
            lambda: {p for p in psutil.process_iter(["name"]) if p.info["name"] == "sleep"} & {*run.descendants()},
            "an agent",
        )

    with Run(folder, settings) as run:
        agents_at_work(run, 1)
        run.worker("runner-0").kill()
        agents_at_work(run, 4)
        run.signal_everything(signal.SIGTERM)
        run.finish(75).assert_nothing_left(before)
    assert "An attempt failed, and is made again" in run.output and not list(folder.glob("sandboxes/*"))
    with Run(folder, settings) as run:
        agents_at_work(run, 7)
        run.process.kill()
        run.assert_nothing_left(before)
    assert list(folder.glob("sandboxes/*.json"))
    run = train(folder, settings)
    run.assert_each_prompt_once()
    assert not any(record["rollout/failed"] for record in run.steps)
    assert miles("cleanup", folder).stdout == "No sandbox is left.\n"


@pytest.mark.slow
@needs_hosts
def test_attempts_run_on_both_hosts(cluster, toy, tmp_path):  # noqa: F811
    """With the network, an agent can tell which host it is on."""
    (tmp_path / "toy.sh").write_text(f"{TWO_TURNS}\ncat /proc/net/fib_trie >&2")
    more = {"placement.mode": "split", "agent.network": True, "run.steps": 2, "rollout.prompts_per_step": 4}
    with cluster(tmp_path / "run", toy | more) as run:
        assert_trained_on_its_traces(run.finish(), calls=2)
    seen = [json.loads(path.read_text())["stderr"] for path in run.folder.glob("traces/*/*")]
    assert {(f"{HEAD}\n" in text, f"{OTHER}\n" in text) for text in seen} == {(True, False), (False, True)}
