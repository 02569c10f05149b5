"""Real Podman, with a store of its own and an image made of this host's shell."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from miles.agents.sandbox import container
from miles.agents.sandbox.outages import is_outage
from miles.cli import main
from miles.errors import ConfigError
from tests.support.chat import ASK_IN_BASH, Script, play_once, playing, trace_of, until, write_task
from tests.support.images import IMAGE, needs_podman, own_podman, podman
from tests.support.runs import train, wait_until

pytestmark = needs_podman


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    with own_podman(tmp_path_factory.mktemp("podman")) as settings:
        yield settings


@pytest.fixture(autouse=True)
def _no_container_is_left(settings):
    yield
    assert not podman("ps", "--all", "--quiet")


def test_a_rows_image_needs_no_python_and_reaches_only_the_gateway(tmp_path, settings, monkeypatch):
    monkeypatch.setenv("http_proxy", "hidden")
    more = {"agent.image_key": "image", "agent.env": ["TEXT=two\nlines"]}
    prompt = 'echo "$TEXT$http_proxy" /sys/class/net/*; echo > "$0" || echo read-only'
    [sample] = play_once(tmp_path, Script(), settings | more, {"Image": IMAGE}, prompt)
    assert sample.response == "Hello.\ntwo\nlines /sys/class/net/lo\nread-only", sample.error


def test_a_task_is_built_and_tested_after_its_agent_has_run_out_of_time(tmp_path, settings):
    dockerfile = f"FROM {IMAGE}\nWORKDIR /app\nCOPY answer .\nENV SEEN=7\n"
    test = 'echo "0.$(cat answer)$SEEN" > /logs/verifier/reward.txt'
    task = write_task(tmp_path / "task", test, settings="agent.timeout_sec = 4", dockerfile=dockerfile, answer="4")
    prompt = "printf 2 >> answer; sleep 1000"
    [sample] = play_once(tmp_path, Script(), settings | {"reward.function": None}, task, prompt)
    assert (sample.reward, sample.metadata["agent"]["ending"]) == (0.427, "timeout"), sample.error


SMALL = {"agent.max_memory_gib": 1 / 16, "agent.max_processes": 20, "agent.max_disk_gib": 1 / 64, "agent.timeout_s": 60}
WRITE = "printf %8000000s"
HOGS = {  # Each stops by itself at a harmless size. The reward is what the tests can still give.
    "printf -v kept %150000000s": ("memory_limit", 1),
    f"for i in {{1..10}}; do {WRITE} > /logs/$i; done": ("memory_limit", 0),
    "for i in {1..150}; do sleep 1000 & done": ("process_limit", 1),
    f"{WRITE} > /a; {WRITE} > /data/b; {WRITE} > /proc/1/fd/1": ("disk_limit", 1),
}


@pytest.mark.parametrize("has_cgroups", [True, False])
def test_a_container_that_passes_a_limit_is_halted_and_tested(tmp_path, settings, monkeypatch, has_cgroups):
    monkeypatch.setattr(container, "_takes_limits", {})
    if not has_cgroups:
        refusal = 'case "$*" in *--memory=*) echo no cgroups >&2; exit 125;; esac'
        (tmp_path / "podman").write_text(f'#!/bin/sh\n{refusal}\nexec {shutil.which("podman")} "$@"')
        (tmp_path / "podman").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    dockerfile = f"FROM {IMAGE}\nVOLUME /data\n"
    task = write_task(tmp_path / "task", "echo 1 > /logs/verifier/reward.txt", dockerfile=dockerfile)
    hogs = HOGS if has_cgroups else dict(list(HOGS.items())[:2])

    async def together():
        async with playing(tmp_path, Script(), settings | SMALL | {"reward.function": None}, task) as play:
            return await asyncio.gather(*(play(f"{hog}; sleep 1000") for hog in hogs))

    endings = [(each.error or each.metadata["agent"]["ending"], each.reward) for [each] in asyncio.run(together())]
    assert endings == list(hogs.values())


def test_cancelling_while_containers_start_leaves_none(tmp_path, settings):
    async def cancelled():
        async with playing(tmp_path, Script(), settings | {"agent.image": IMAGE}) as play:
            for seconds in (0.02, 0.15, 0.4):
                attempt = asyncio.create_task(play("sleep 1000"))
                await until(lambda: list(tmp_path.glob("sandboxes/*.json")))
                await asyncio.sleep(seconds)
                attempt.cancel()
                await asyncio.wait([attempt])
                assert not list(tmp_path.glob("sandboxes/*.json"))

    asyncio.run(cancelled())


def test_a_container_ends_with_a_killed_runner(tmp_path, settings, capsys):
    code = f"""
import os, time
from pathlib import Path
from miles.agents.sandbox.markers import Markers, Record
from miles.agents.runner import Runner, SandboxSpec
spec = SandboxSpec(name="miles-agent-test", scratch="{tmp_path}/scratch", gateway="http://127.0.0.1:1", image="{IMAGE}")
Markers(Path("{tmp_path}")).enter(Record("test", os.uname().nodename, os.getpid(), "podman", spec))
Runner("podman", spec).create(None, {{}})
print("made", flush=True)
time.sleep(1000)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as runner:
        try:
            assert runner.stdout.readline() and podman("ps", "--quiet")
        finally:
            runner.send_signal(signal.SIGKILL)
    wait_until(lambda: not podman("ps", "--all", "--quiet"), "the container to go", 30)
    assert (main(["cleanup", str(tmp_path)]), (tmp_path / "scratch").exists()) == (0, False)
    assert "Removed." in capsys.readouterr().out


SERVICE = """
echo "$(id -u) $PORT" > /tmp/started
while :; do [ -e /tmp/question ] && echo yes > /tmp/answer; sleep 0.05; done &
exec "$@"
"""
SERVICE_TEST = """
[[ $(id -u) == 0 && $HOME == /root ]] || exit
: > /tmp/question; rm -f /tmp/alive; sleep 0.5
[[ -e /tmp/answer && ! -e /tmp/alive ]] && echo 1 > /logs/verifier/reward.txt
"""


@pytest.mark.slow
def test_a_task_has_its_service_its_users_and_sudo_and_the_service_outlives_a_timeout(tmp_path, settings):
    toml = """
        agent.timeout_sec = 4
        verifier.user = "root"
        environment = {env = {PORT = "80"}, healthcheck = {command = "[[ -e /tmp/started ]]"}}"""
    dockerfile = f'FROM {IMAGE}\nCOPY start /\nUSER worker\nENTRYPOINT ["bash", "/start"]\n'
    task = write_task(tmp_path / "task", "", settings=toml, dockerfile=dockerfile, start=SERVICE)
    (tmp_path / "task/tests/test.sh").write_text(SERVICE_TEST)  # It has no first line, and needs bash.
    as_root = "as-root bash -pc 'id -u; while :; do : > /tmp/alive; sleep 0.05; done'"
    prompt = f"cat /tmp/started; id -un; echo $HOME; {as_root}"
    [sample] = play_once(tmp_path, Script(), settings | {"reward.function": None}, task, prompt)
    assert sample.response == "Hello.\n1000 80\nworker\n/home/worker\n0", sample.error
    assert (sample.reward, sample.ending) == (1, "timeout")


def test_a_separate_verifier_has_its_own_image_and_only_the_artifacts(tmp_path, settings):
    toml = """
        artifacts = ["/tmp/out", "/tmp/state"]
        agent.user = "worker"
        [verifier]
        user = 1000
        environment = {env = {OWN = "7"}}
        collect = [{command = "id -u > /tmp/state"}]"""
    test = "echo $(id -u) $OWN $(cat /tmp/out/* /tmp/state) /tmp/*; echo 1 > /logs/verifier/reward.txt"
    task = write_task(tmp_path / "task", test, settings=toml, dockerfile=f"FROM {IMAGE}\n")
    (tmp_path / "task/tests/Dockerfile").write_text(f"FROM {IMAGE}\nCOPY . /tests/\nCOPY test.sh /tmp/out/old\n")
    prompt = "mkdir /tmp/out; id -un > /tmp/out/a; : > /tmp/private; echo $HOME"
    [sample] = play_once(tmp_path, Script(), settings | {"reward.function": None}, task, prompt)
    assert (sample.reward, sample.response) == (1, "Hello.\n/home/worker"), sample.error
    assert trace_of(tmp_path, sample)["tests"] == "1000 7 worker 0 /tmp/out /tmp/state\n"


BROKEN = {
    "build` failed": {"dockerfile": f"FROM {IMAGE}\nCOPY missing /\n"},
    "pull` failed": {"settings": "environment.docker_image = 'localhost/NOT A NAME'"},
    "ENTRYPOINT exited with status 3": {"dockerfile": f'FROM {IMAGE}\nENTRYPOINT ["sh", "-c", "exit 3"]\n'},
    "nobody-here": {"settings": "agent.user = 'nobody-here'"},
    "healthcheck": {"settings": "environment.healthcheck = {command = 'exit 1', retries = 2, interval_sec = 0}"},
}


@pytest.mark.parametrize(
    "cause", [pytest.param(each, marks=[pytest.mark.slow] * bool(i)) for i, each in enumerate(BROKEN)]
)
def test_a_run_whose_only_task_does_not_start_is_an_error(tmp_path, settings, cause):
    task = write_task(tmp_path / "task", "", **{"dockerfile": f"FROM {IMAGE}\n"} | BROKEN[cause])
    with pytest.raises(ConfigError, match=f"(?s)runs no task .*{tmp_path}/task: .*{cause}"):
        play_once(tmp_path, Script(), settings, task)


@pytest.fixture
def registry():
    """A registry on loopback that answers every request for an image with its `status` and `code`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/v2/" else server.status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"errors": [{"code": server.code}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "ending"), [(404, "MANIFEST_UNKNOWN", "unrunnable"), (507, "UNKNOWN", "failed")]
)
def test_only_a_registry_that_lacks_the_image_makes_a_task_unrunnable(
    tmp_path, settings, registry, monkeypatch, status, code, ending
):
    registry.status, registry.code, address = status, code, f"127.0.0.1:{registry.server_port}"
    (tmp_path / "registries.conf").write_text(f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "registries.conf"))
    podman("tag", IMAGE, image := f"{address}/task")
    task = write_task(tmp_path / "task", "", settings=f"environment.docker_image = '{image}'")

    async def after_the_image_has_gone():
        async with playing(tmp_path, Script(), settings | {"agent.retries": 2}, task) as play:
            podman("untag", IMAGE, image)
            return await play()

    [sample] = asyncio.run(after_the_image_has_gone())
    assert (sample.ending or sample.metadata["agent"]["ending"]) == ending and "pull` failed" in sample.error


@pytest.mark.parametrize(
    ("said", "is_ours"),
    [
        ("Error: creating build container: pinging container registry r.example: dial tcp: i/o timeout", True),
        ("failed to resolve source metadata: 429 Too Many Requests", True),
        ('building at STEP "RUN make": while running runtime: exit status 2', False),
        ("reading manifest 9 in r.example/base: manifest unknown", False),
    ],
)
def test_a_build_that_loses_its_registry_is_an_outage(said, is_ours):
    assert is_outage("build", said) == is_ours


@pytest.mark.slow
def test_a_run_goes_on_without_tasks_that_it_cannot_run_and_they_count_as_wrong(tmp_path, settings, task):
    for name, contents in {
        "a-unbuilt": BROKEN["build` failed"],
        "b-good": {},
        "c-unpulled": BROKEN["pull` failed"],
        "d-gpu": {"settings": "environment.gpus = 1"},
    }.items():
        contents = {"dockerfile": f"FROM {IMAGE}\n", "instruction": f"t5 {name}"} | contents
        write_task(tmp_path / "tasks" / name, "echo 1 > /logs/verifier/reward.txt", **contents)
    sizes = {"rollout.prompts_per_step": 1, "rollout.samples_per_prompt": 2, "run.steps": 2, "eval.every": 2}
    paths = {"data.path": tmp_path / "tasks", "eval.path": tmp_path / "tasks", "rollout.max_failure_rate": 0}
    (agent := tmp_path / "agent.sh").write_text(f'{ASK_IN_BASH}\nask "$(turn user t5)"')
    own = {"agent.command": f"bash {agent}", "cluster.backend": "in_process"}
    run = train(
        tmp_path / "run", {k: v for k, v in task.items() if k != "reward.function"} | settings | sizes | paths | own
    )
    records = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    scores = {(key.split("/")[-1], value) for each in records for key, value in each.items() if key.startswith("eval/")}
    assert {each for each in scores if each[0] in ("reward", "failed")} == {("reward", 0.25), ("failed", 3)}
    assert [step["reward/mean"] for step in run.steps] == [1, 1]
    log = (run.folder / "logs" / "driver.log").read_text()
    assert all(f"{name} cannot be run" in log for name in ("a-unbuilt", "c-unpulled", "d-gpu"))
