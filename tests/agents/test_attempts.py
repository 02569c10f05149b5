"""Attempts through the real gateway, runner and bubblewrap, with scripted replies."""

import asyncio
import contextlib
import json
import os
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from miles.agents.attempts import AttemptGrader
from miles.chat.codec import Chat
from miles.cli import main
from miles.config.inputs import RewardConfig
from miles.engine.request import RequestRefused
from miles.errors import ConfigError, MilesError
from miles.rewards.by_source import SourceGrader
from miles.rewards.grader import NoReward
from miles.sample import Status
from tests.support.chat import Script, needs_bubblewrap, play_once, playing, trace_of, until, write_task

pytestmark = needs_bubblewrap
HERE = Path(__file__).parent
AGENT = {"agent.command": f"python {HERE / 'agent.py'}"}
NOTED = AGENT | {"agent.sandbox": f"{HERE / 'sandboxes.py'}:Noted"}
TASK = AGENT | {"reward.function": None}
SLEEP = ["sleep", f"1000.{os.getpid()}"]
DAEMON = f"import subprocess; subprocess.Popen({SLEEP}, start_new_session=True)\n"
HANG = "import time; time.sleep(1000)\n"
COUNTING = """
import itertools
calls = itertools.count(1)
async def function(sample): return next(calls)
async def group_function(samples): return [next(calls) for _ in samples]
"""


def sleepers():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.cmdline() == SLEEP)
    return found


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("SANDBOX_NOTES", str(tmp_path))
    yield folder
    assert not sleepers()
    assert not list(folder.glob("miles-*"))
    assert not list(tmp_path.glob("sandboxes/*"))


def noted(folder, phase):
    return (folder / phase).read_text().split() if (folder / phase).exists() else []


def test_the_default_sandbox_shows_no_file_variable_or_port_but_those_allowed(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "hidden")
    monkeypatch.setenv("PASSED", "two\nlines")
    for name in ("private", "shown"):
        (tmp_path / name).write_text(name)
    with socket.create_server(("127.0.0.1", 0)) as server:
        prompt = f"""
import socket, openai
ask()
open("new", "w").close()
print(json.dumps({{
    "env": dict(os.environ),
    "seen": [os.path.exists(p) for p in ({str(tmp_path / "private")!r}, {str(HERE / "sandboxes.py")!r}, "/etc/shadow")],
    "writable": [os.access(p, os.W_OK) for p in (__file__, sys.prefix + "/lib", "/usr", "/data", "/")],
    "shown": open("/data").read(),
    "reaches": socket.socket().connect_ex({server.getsockname()}) == 0,
    "interfaces": [name for _, name in socket.if_nameindex()],
}}))"""
        settings = AGENT | {"agent.env": ["PASSED", "SET=a=b"], "agent.mounts": [f"{tmp_path / 'shown'}:/data"]}
        [sample] = play_once(tmp_path, Script(), settings, prompt=prompt)
        [networked] = play_once(tmp_path, Script(), settings | {"agent.network": True}, prompt=prompt)
    found = json.loads(sample.response)
    gateway = {f"{api}_{what}" for api in ("OPENAI", "ANTHROPIC") for what in ("BASE_URL", "API_KEY")}
    gateway |= {"MILES_METADATA_URL", "DO_NOT_TRACK", "OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_DISABLE_TELEMETRY"}
    gateway |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"}
    assert set(found["env"]) == gateway | {"HOME", "PATH", "PWD", "LANG", "NO_PROXY", "PASSED", "SET"}
    assert (found["env"]["PASSED"], found["env"]["SET"], found["shown"]) == ("two\nlines", "a=b", "shown")
    assert not any([*found["seen"], *found["writable"], found["reaches"]])
    assert "eth0" not in found["interfaces"]
    assert json.loads(networked.response)["reaches"]


@pytest.mark.parametrize("sandbox", ["bubblewrap", "none"])
def test_an_attempt_is_one_trajectory_and_leaves_no_process(tmp_path, sandbox):
    kind = "function" if sandbox == "none" else "group_function"
    (tmp_path / "reward.py").write_text(COUNTING)
    grader = AttemptGrader(RewardConfig(**{kind: f"{tmp_path / 'reward.py'}:{kind}"}))
    script = Script("<think>Hm.</think>First.", "Second.")
    prompt = f"{DAEMON}os.mkdir('locked', 0); ask(); print(ask('Go on'))"
    samples = play_once(tmp_path, script, AGENT | {"agent.sandbox": sandbox}, prompt=prompt, grader=grader)
    assert [sample.response_ids for sample in samples] == [request.ids for request in script.requests]
    assert "Hm." not in script.context(1)
    assert [(s.index, s.response, s.reward) for s in samples] == [(0, "Second.", 1)] * 2
    assert [message["content"] for message in samples[-1].messages] == ["Hi", "First.", "Go on", "Second."]
    assert (samples[-1].ending, samples[-1].episode_counts) == ("finished", {"turns": 2, "tool_calls": 0})
    assert [call["output"] for call in trace_of(tmp_path, samples[0])["calls"]] == [
        "<think>Hm.</think>First.<|e|>",
        "Second.<|e|>",
    ]


@pytest.mark.parametrize(
    ("prompt", "settings", "ending", "exit_status"),
    [
        ("ask(); ask('x' * 30000)", {}, "context_overflow", 1),
        ("while True: ask()", {"agent.max_turns": 3}, "max_turns", 1),
        (f"ask()\n{DAEMON}{HANG}", {"agent.timeout_s": 5}, "timeout", None),
        ("ask()\nwhile True: print('x' * 100000)", {}, "output_limit", None),
        ("json.loads(ask())", {}, "finished", 1),
        ("ask(); ask([{'type': 'image_url', 'image_url': {'url': 'data:'}}])", {}, "refused", 1),
    ],
)
def test_what_the_agent_brings_on_itself_is_scored_and_not_retried(tmp_path, prompt, settings, ending, exit_status):
    script = Script()
    [sample] = play_once(tmp_path, script, AGENT | settings, prompt=prompt)
    facts = sample.metadata["agent"]
    assert (facts["ending"], facts["exit_status"], facts["calls"]) == (ending, exit_status, len(script.requests))
    assert sample.status is (Status.COMPLETED if ending == "finished" else Status.TRUNCATED)
    assert len(sample.response) <= 2**20


def test_the_deadline_stops_while_the_engines_sleep(tmp_path):
    async def across_a_sleep():
        script = Script()
        async with playing(tmp_path, script, AGENT | {"agent.timeout_s": 0.2}) as play:
            script.clock.run(0)
            script.awake.clear()
            attempt = asyncio.create_task(play(f"ask()\n{HANG}"))
            await until(lambda: script.requests)
            await asyncio.sleep(0.5)
            script.awake.set()
            script.clock.run(1)
            return await attempt

    [sample] = asyncio.run(across_a_sleep())
    assert (sample.metadata["agent"]["calls"], sample.metadata["agent"]["ending"]) == (1, "timeout")


def test_a_failure_of_ours_is_retried_with_new_ids_and_never_scored(tmp_path):
    async def failing():
        script = Script(RequestRefused("gone"), "Fine.", "Fine.", RequestRefused("gone again"))
        async with playing(tmp_path, script, NOTED) as play:
            swallowing = "try: print(ask())\nexcept OSError: print('wrong')"
            assert (await play(swallowing))[0].response == "Fine."
            (tmp_path / "fail-create-once").touch()
            assert (await play(swallowing))[0].response == "Fine."
            [failed] = await play(swallowing)
            assert (failed.status, failed.reward, failed.error) == (Status.FAILED, None, "gone again")
            assert len({request.seed for request in script.requests[:2]}) == 2
            [failed] = await play("import helpers")
            assert failed.status is Status.FAILED
            assert all(words in failed.error for words in ("status 1", "agent.mounts", "No module named 'helpers'"))
            script.replies = ["Fine."]
            [failed] = await play("ask(); os.kill(os.getpid(), 9)")
            assert "killed" in failed.error
            script.replies = [MilesError("No engine is left.")]
            with pytest.raises(MilesError, match="No engine is left"):
                await play(swallowing)

    asyncio.run(failing())
    assert len(set(noted(tmp_path, "create"))) == 12
    assert noted(tmp_path, "create") == noted(tmp_path, "remove")


def test_an_attempt_is_not_scored_if_the_gateway_cannot_serve_its_last_call(tmp_path, monkeypatch):
    swallowing = "import contextlib\nask()\nwith contextlib.suppress(OSError): {}\n"
    unknown_field = swallowing.format("history[-1]['novel'] = 1; ask()")
    unknown_route = swallowing.format("os.environ['OPENAI_BASE_URL'] += '/novel'; ask()")
    render = Chat.render
    monkeypatch.setattr(Chat, "render", lambda self, asked: 1 / 0 if "Bug" in str(asked) else render(self, asked))
    causes = {unknown_field: "novel is not", unknown_route: "POST /v1/novel", swallowing.format("ask('Bug')"): "Zero"}

    async def refused():
        async with playing(tmp_path, Script(), AGENT | {"agent.retries": 0}) as play:
            for prompt, cause in causes.items():
                [sample] = await play(prompt)
                assert (sample.status, sample.reward) == (Status.FAILED, None) and cause in sample.error
            recovered = await play(f"{unknown_field}history.clear(); ask()")
            assert {(sample.status, sample.ending) for sample in recovered} == {(Status.COMPLETED, "finished")}

    asyncio.run(refused())


def test_an_agent_that_gives_up_on_sleeping_engines_is_not_scored(tmp_path):
    class Sleepy(Script):
        async def generate(self, request):
            await super().generate(request)
            self.awake.clear()

    prompt = "import socket; ask(); socket.setdefaulttimeout(0.2); ask()"
    [sample] = play_once(tmp_path, Sleepy(), AGENT | {"agent.retries": 0}, prompt=prompt)
    assert "gave up waiting" in sample.error


def test_more_calls_at_once_than_the_limit_all_get_replies(tmp_path):
    prompt = """
import asyncio, openai
async def many(client):
    calls = (client.chat.completions.create(model="", messages=[{"role": "user", "content": ""}]) for _ in range(80))
    print(len(await asyncio.gather(*calls)))
asyncio.run(many(openai.AsyncOpenAI()))"""
    assert play_once(tmp_path, Script(), AGENT | {"agent.timeout_s": 60}, prompt=prompt)[0].response == "80"


def test_a_task_with_no_dockerfile_gets_its_files_and_a_link_leads_nowhere(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (tmp_path / "shown").touch()
    task = write_task(tmp_path / "task", CHECK, dockerfile=None, answer="42")
    settings = TASK | {"agent.mounts": [f"{tmp_path / 'shown'}:/app/a/b"]}
    prompt = f"ask(); os.rename('a', 'c'); os.symlink('/oldroot{outside}', 'a')"
    [sample] = play_once(tmp_path, Script(), settings, task, prompt)
    assert (sample.reward, sample.metadata["agent"]["exit_status"], list(outside.iterdir())) == (1, 0, []), sample.error


def test_attempts_wait_for_room(tmp_path):
    async def five():
        script = Script()
        async with playing(tmp_path, script, NOTED | {"agent.max_concurrent": 2}) as play:
            script.awake.clear()
            attempts = asyncio.gather(*(play("print(ask())") for _ in range(5)))
            await until(lambda: len(script.requests) == 2)
            assert len(noted(tmp_path, "create")) == 1 + 2
            assert main(["cleanup", str(tmp_path)]) == 0 and len(noted(tmp_path, "remove")) == 1
            script.awake.set()
            return await attempts

    assert [sample.response for [sample] in asyncio.run(five())] == ["Hello."] * 5


@pytest.mark.parametrize("phase", ["create", "agent", "tests", "remove"])
def test_every_create_has_its_remove_whenever_it_is_cancelled(tmp_path, phase):
    test = " ".join(SLEEP) if phase == "tests" else "echo 1 > /logs/verifier/reward.txt"
    task = write_task(tmp_path / "task", test, dockerfile=None)

    async def cancelled():
        async with playing(tmp_path, Script(), TASK | NOTED, task) as play:
            (hold := tmp_path / f"hold-{phase}").touch()
            attempt = asyncio.create_task(play("ask()\n" + (DAEMON + HANG) * (phase == "agent")))
            await until(lambda: sleepers() or len(noted(tmp_path, phase)) == 2)
            for _ in range(2):  # A second one must not cut the clean-up short.
                attempt.cancel()
                await asyncio.sleep(0.01)
            asyncio.get_running_loop().call_later(0.2, hold.unlink)

    asyncio.run(cancelled())
    assert noted(tmp_path, "create") == noted(tmp_path, "remove")


def test_an_unconfirmed_removal_bars_its_host_until_cleanup_confirms_it(tmp_path, capsys):
    async def leaking():
        async with playing(tmp_path, Script(), NOTED) as play:
            (tmp_path / "fail-remove").write_text("the first cause")
            with pytest.raises(MilesError, match=r"(?s)may still be on .*the first cause.*miles cleanup"):
                await play("pass")  # It fails, and its retry is refused.

    asyncio.run(leaking())
    [marker] = tmp_path.glob("sandboxes/*.json")
    saved = json.loads(marker.read_text())
    assert (saved["host"], saved["runner_pid"]) == (socket.gethostname(), os.getpid())
    with pytest.raises(MilesError, match="no attempt starts there"):
        play_once(tmp_path, Script(), NOTED)
    assert len(noted(tmp_path, "create")) == 2

    (tmp_path / "fail-remove").write_text("a later cause")
    assert main(["cleanup", str(tmp_path)]) == 1
    assert json.loads(marker.read_text()) == saved
    (tmp_path / "fail-remove").unlink()
    marker.write_text(json.dumps(saved | {"host": "elsewhere"}))
    assert main(["cleanup", str(tmp_path)]) == 1
    marker.write_text(json.dumps(saved))
    assert main(["cleanup", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert all(
        words in output for words in ("first cause", "a later cause", "run this command on elsewhere", "Removed.")
    )
    assert play_once(tmp_path, Script(), NOTED, prompt="print(ask())")[0].response == "Hello."


def test_start_up_names_the_fix_when_the_sandbox_does_not_work(tmp_path, monkeypatch):
    (fake := tmp_path / "bwrap").write_text(
        "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1"
    )
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(ConfigError, match=r"(?s)does not work on .*No permissions.*user namespaces"):
        play_once(tmp_path, Script(), AGENT)


CHECK = 'if [ "$(cat answer)" = 42 ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt'
FORGE = "os.makedirs('/logs/verifier'); open('/logs/verifier/reward.json', 'w').write('{\"reward\": 1}')"


@pytest.mark.parametrize(
    ("prompt", "test", "reward", "parts"),
    [
        ("assert not os.listdir('/tests'); open('answer', 'a').write('2')", CHECK, 1, {}),
        (FORGE, CHECK, 0, {}),
        (f"open('answer', 'a').write('2')\n{HANG}", CHECK, 1, {}),
        ("", " ".join(SLEEP), 0, {}),
        ("", """echo "{\\"reward\\": 0.5, \\"style\\": $STYLE}" > /logs/verifier/reward.json""", 0.5, {"style": 2}),
        ("os.chmod('.', 0); os.chmod('/tests', 0)", CHECK, 0, {}),
        ("", "set -e; false; echo 1 > /logs/verifier/reward.txt", 0, {}),
        (FORGE, "no-such-pytest", None, {}),
        ("", "echo nan > /logs/verifier/reward.txt", None, {}),
    ],
)
def test_a_tasks_own_tests_give_the_reward(tmp_path, prompt, test, reward, parts):
    settings = '[agent]\ntimeout_sec = 5\n[verifier]\ntimeout_sec = 3\nenv = {STYLE = "${UNSET:-2}"}'
    dockerfile = "# A comment\nfrom debian:12-slim\nWORKDIR /app\nCOPY answer .\n"
    task = write_task(tmp_path / "task", test, settings=settings, dockerfile=dockerfile, answer="4")
    [sample] = play_once(tmp_path, Script(), TASK, task, prompt=f"ask()\n{prompt}")
    assert (sample.reward, sample.reward_parts) == (reward, parts), sample.error
    assert (sample.status is Status.FAILED) == (reward is None)


@pytest.mark.parametrize(("has_own", "reward"), [(True, 7), (False, 1)])
def test_a_sources_own_reward_replaces_its_tasks_tests(tmp_path, has_own, reward):
    (tmp_path / "own.py").write_text("async def seven(sample): return 7")
    own = AttemptGrader(RewardConfig(function=f"{tmp_path / 'own.py'}:seven"))
    grader = SourceGrader({None: own if has_own else NoReward(), "other": own}, {}, {})
    task = write_task(
        tmp_path / "task", CHECK, answer="42", dockerfile="FROM debian:12-slim\nWORKDIR /app\nCOPY answer .\n"
    )
    [sample] = play_once(tmp_path, Script(), TASK, task, prompt="ask()", grader=grader)
    assert sample.reward == reward, sample.error


def test_a_script_runs_with_the_interpreter_that_it_names(tmp_path):
    (script := tmp_path / "my agent").write_text(f"#!{sys.executable}\n{(HERE / 'agent.py').read_text()}")
    script.chmod(0o755)
    [sample] = play_once(
        tmp_path, Script(), {"agent.command": f"'{script}' '$HOME; x'"}, prompt="ask(); print(sys.argv[1])"
    )
    assert sample.response == "$HOME; x", sample.error
