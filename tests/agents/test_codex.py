"""The pinned Codex, with its whole system prompt and tools, in bubblewrap."""

import json
import select
import socket

import pytest

from miles.agents.codex import HARNESS
from tests.agents.test_claude_code import task  # noqa: F401
from tests.support.chat import Script, needs_bubblewrap, needs_codex, play_once, tool_call, trace_of

pytestmark = [needs_codex, needs_bubblewrap]
SETTINGS = {"agent.harness": "codex", "reward.function": None, "agent.retries": 0}
PATCH = """apply_patch <<'EOF'
*** Begin Patch
*** Update File: sums.py
@@
-    return a - b
+    return a + b
*** End Patch
EOF"""


@pytest.fixture
def play(tmp_path, task):  # noqa: F811
    return lambda script, settings={}, **more: play_once(tmp_path, script, SETTINGS | settings, task, "Fix it.", **more)


def test_the_installed_version_is_the_pinned_one():
    assert json.loads((HARNESS.path.parents[1] / "codex-package.json").read_text())["version"] == HARNESS.version


def test_it_calls_tools_edits_a_file_and_passes_the_tasks_test_as_one_sample(tmp_path, play):
    script = Script(
        "<think>Read it first.</think>Looking." + tool_call("exec_command", cmd="rg return sums.py"),
        tool_call("exec_command", cmd=PATCH),
        tool_call("goals__get_goal"),
        "Fixed.",
    )
    # Its --strict-config fails for a setting of ours that it does not know.
    samples = play(script, {"agent.command": "codex exec --strict-config"}, context=200_000)
    trace = trace_of(tmp_path, samples[0])
    assert (samples[0].reward, samples[0].response, trace["exit_status"]) == (1, "Fixed.", 0), trace["stderr"]
    assert "return a - b" in script.context(1)
    assert "unsupported call" not in script.context(3)
    [sample] = samples
    scored = [i for i, is_scored in zip(sample.response_ids, sample.loss_mask, strict=True) if is_scored]
    assert scored == [i for request in script.requests for i in request.ids]


def test_it_compacts_its_history_and_runs_a_sub_agent(tmp_path, play):
    script = Script(
        tool_call("multi_agent_v1__spawn_agent", message="Say the word aardvark."),
        *[tool_call("exec_command", cmd="sleep 0.2")] * 3,
        "Done.",
    )
    settings = {"agent.command": "codex -c model_auto_compact_token_limit=20000"}
    trace = trace_of(tmp_path, play(script, settings, context=200_000)[0])
    assert trace["exit_status"] == 0 and "context compacted" in trace["stderr"], trace["stderr"]
    assert any("<|s|>user\nSay the word aardvark." in script.context(n) for n in range(len(script.requests)))


def test_with_a_network_it_calls_only_the_gateway(play):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        env = [f"{name}_PROXY=http://127.0.0.1:{proxy.getsockname()[1]}" for name in ("HTTP", "HTTPS")]
        [sample] = play(Script(), {"agent.network": True, "agent.env": env}, context=200_000)
        assert sample.response == "Hello."
        assert not select.select([proxy], [], [], 0)[0], proxy.accept()[0].recv(200)


def test_a_reply_that_is_cut_is_scored_and_not_sampled_again(play):
    [sample] = play(Script("It looks fine."), context=200_000, max_new_tokens=4)
    assert (sample.reward, sample.metadata["agent"]["calls"]) == (0, 1)


def test_a_context_too_small_for_its_prompt_is_named(play):
    [sample] = play(Script(), context=2000)
    assert sample.reward is None
    assert "maximum context length" in sample.error
