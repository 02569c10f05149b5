"""Real Podman, with a store of its own and an image made of this host's shell."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile

import pytest

from miles.agents.sandbox import container
from miles.cli import main
from tests.support.chat import ASK_IN_BASH, Script, play_once, playing, until, write_task
from tests.support.runs import wait_until

pytestmark = pytest.mark.skipif(not (shutil.which("podman") and shutil.which("runc")), reason="needs Podman and runc")

IMAGE = "localhost/shell"
AGENT = f"""{ASK_IN_BASH}
ask "$(turn user Hi)"
eval "$(cat)"
"""


def podman(*arguments):
    return subprocess.run(["podman", *map(str, arguments)], capture_output=True, text=True, check=True).stdout.split()


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("podman")
    (folder / "storage.conf").write_text(f'[storage]\ndriver="vfs"\ngraphroot="{folder}/g"\nrunroot="{folder}/r"\n')
    # Podman 4.3 cannot set its own limits where the hard ones are low, and crun refuses hosts with both cgroup kinds.
    limits = '[containers]\ndefault_ulimits=["nofile=1024:1024", "nproc=1024:1024"]\n'
    (folder / "containers.conf").write_text(f'{limits}[engine]\nruntime="runc"\n')
    with tarfile.open(folder / "image.tar", "w", dereference=True) as tar:
        programs = {f"bin/{name}": shutil.which(name) for name in "sh bash cat chmod mkdir rm sleep tar".split()}  # noqa: SIM905
        libraries = subprocess.run(["ldd", *programs.values()], capture_output=True, text=True).stdout
        for name, path in (programs | {path: path for path in re.findall(r"(/\S+) \(", libraries)}).items():
            tar.add(path, name)
    (folder / "agent.sh").write_text(AGENT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
        patch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
        podman("import", folder / "image.tar", IMAGE)
        yield {"agent.command": f"bash {folder / 'agent.sh'}", "agent.sandbox": "podman"}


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
