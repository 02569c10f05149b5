"""The pinned Claude Code, with its whole system prompt and tools, in bubblewrap."""

import json
import sys
from pathlib import Path

import pytest

from miles.agents.claude_code import HARNESS
from tests.support.chat import Script, needs_bubblewrap, needs_claude_code, play_once, tool_call, trace_of, write_task

pytestmark = [needs_claude_code, needs_bubblewrap]
SETTINGS = {"agent.harness": "claude-code", "reward.function": None}
TEST = 'python3 -c "from sums import add; assert add(2, 3) == 5"; echo $((! $?)) > /logs/verifier/reward.txt'


@pytest.fixture
def task(tmp_path):
    dockerfile = "FROM python:3.12\nWORKDIR /app\nCOPY sums.py /app/\n"
    return write_task(
        tmp_path / "task", TEST, dockerfile=dockerfile, **{"sums.py": "def add(a, b):\n    return a - b\n"}
    )


def test_the_installed_version_is_the_pinned_one():
    package = Path(sys.prefix, "lib/node_modules/@anthropic-ai/claude-code/package.json")
    assert json.loads(package.read_text())["version"] == HARNESS.version


def test_it_calls_tools_edits_a_file_and_passes_the_tasks_test(tmp_path, task):
    script = Script(
        "<think>Read it first.</think>" + tool_call("Read", file_path="/app/sums.py"),
        tool_call("Edit", file_path="/app/sums.py", old_string="a - b", new_string="a + b"),
        tool_call("Bash", command="echo $((6 * 7)); ls /tests"),
        "Fixed.",
    )
    samples = play_once(tmp_path, script, SETTINGS, task, "Fix add in sums.py.", context=200_000)
    trace = trace_of(tmp_path, samples[0])
    assert (samples[0].reward, samples[0].response, trace["exit_status"]) == (1, "Fixed.", 0), (
        trace["error"] or trace["stderr"]
    )
    assert "return a - b" in script.context(1)
    assert "<|s|>tool\n42" in script.context(3)
    scored = [i for s in samples for i, is_scored in zip(s.response_ids, s.loss_mask, strict=True) if is_scored]
    assert scored == [i for request in script.requests for i in request.ids]
    assert all(call["shared"] >= len(script.requests[0].prompt_ids) for call in trace["calls"][1:])


def test_nothing_that_its_sub_agent_sends_is_refused(tmp_path, task, caplog):
    handing = tool_call("Agent", description="Ask", prompt="Say aardvark.", run_in_background=False)
    script = Script(handing, tool_call("Read", file_path="/app/missing.py"), "Done.")
    play_once(tmp_path, script, SETTINGS, task, context=200_000)
    assert "Say aardvark." in script.context(1) and "<|s|>tool\nError" in script.context(2)
    assert "refused" not in caplog.text


def test_one_that_only_talks_fails_the_test_and_is_scored(tmp_path, task):
    [sample] = play_once(tmp_path, Script("It looks fine."), SETTINGS, task, context=200_000)
    assert (sample.reward, sample.metadata["agent"]["calls"]) == (0, 1)


def test_a_context_too_small_for_its_prompt_is_named(tmp_path, task):
    [sample] = play_once(tmp_path, Script(), SETTINGS | {"agent.retries": 0}, task, context=2000)
    assert sample.reward is None
    assert "too long" in sample.error
