"""What an attempt may use, in real sandboxes with small limits. Each hog stops by itself at a harmless size."""

import asyncio
import ctypes
import json
import os
import subprocess
import tempfile
import traceback
from pathlib import Path

import pytest

from miles.agents.gateway.trace_folder import TraceFolder
from miles.agents.program import Program
from miles.agents.runner import Runner
from miles.agents.sandbox.base import GIB, SandboxSpec
from miles.agents.sandbox.disk import folder_bytes
from miles.agents.sandbox.markers import Markers
from miles.errors import ConfigError
from miles.sample import Status
from tests.support.chat import Script, agent_config, needs_bubblewrap, play_once, playing, trace_of, write_task

MIB = 2**20
AGENT = {"agent.command": f"python {Path(__file__).with_name('agent.py')}", "agent.timeout_s": 30}
SMALL = AGENT | {"agent.max_memory_gib": 1 / 16, "agent.max_processes": 20, "agent.max_disk_gib": 1 / 64}
START = "import mmap, subprocess, threading, time; MIB = 2**20; ask()\n"
WAIT = "\ntime.sleep(1000)"
FILL = "\nfor _ in range({}): os.write(file, bytes(MIB))"
EAT = "kept = b'x' * 100 * MIB"
WRITE = "for name in 'abc': open(name, 'wb').write(bytes(8 * MIB))"
HOGS = {
    "memory": (EAT, "memory_limit"),
    "memory of several": ("os.fork(); os.fork(); kept = b'x' * 25 * MIB", "memory_limit"),
    "shared memory": ("m = mmap.mmap(-1, 100 * MIB)\nfor _ in range(100): m.write(bytes(MIB))", "memory_limit"),
    "orphans": ("os.system('for i in $(seq 40); do setsid sleep 1000 & done')", "process_limit"),
    "threads": ("for _ in range(40): threading.Thread(target=time.sleep, args=[1000]).start()", "process_limit"),
    "files": (WRITE, "disk_limit"),
    "deleted file": ("file = os.open('a', os.O_CREAT | os.O_WRONLY); os.unlink('a')" + FILL.format(24), "disk_limit"),
}
IN_MEMORY = {
    f"files in {folder}": (f"for n in 'ab': open('{folder}/' + n, 'wb').write(bytes(1) * 30 * MIB)", "memory_limit")
    for folder in ("/dev", "/dev/shm")
} | {"memfd": ("import ctypes; file = ctypes.CDLL(None).memfd_create(b'a', 0)" + FILL.format(70), "memory_limit")}


def play_all(folder, settings, prompts, metadata=None):
    async def together():
        async with playing(folder, Script(), settings, metadata) as play:
            return await asyncio.gather(*(play(START + prompt) for prompt in prompts.values()))

    return {name: sample for name, [sample] in zip(prompts, asyncio.run(together()), strict=True)}


def ending(sample):
    return sample.error or sample.metadata["agent"]["ending"]


@pytest.mark.parametrize(
    ("sandbox", "hogs"), [pytest.param("bubblewrap", HOGS | IN_MEMORY, marks=needs_bubblewrap), ("none", HOGS)]
)
def test_an_agent_that_passes_a_limit_is_ended_and_scored(tmp_path, sandbox, hogs):
    samples = play_all(tmp_path, SMALL | {"agent.sandbox": sandbox}, {name: hogs[name][0] + WAIT for name in hogs})
    assert {name: ending(sample) for name, sample in samples.items()} == {name: hogs[name][1] for name in hogs}
    assert {sample.status for sample in samples.values()} == {Status.TRUNCATED}
    assert len(list(tmp_path.glob("traces/*/*"))) == len(hogs)


@pytest.mark.parametrize(("what", "hog"), [("memory", EAT), ("disk", WRITE)])
def test_attempts_within_their_limits_do_not_fill_the_node_together(tmp_path, what, hog, monkeypatch):
    monkeypatch.setattr("miles.agents.sandbox.limits._is_nearly_full", lambda total, free: True)
    limits = {"agent.max_memory_gib": 2, "agent.max_disk_gib": 1 / 4, "agent.sandbox": "none", "agent.retries": 0}
    samples = play_all(tmp_path, AGENT | limits, {"large": hog + WAIT, "small": "time.sleep(0.3)"})
    assert f"nearly out of {what}" in samples["large"].error and ending(samples["small"]) == "finished"


@needs_bubblewrap
def test_what_takes_no_room_counts_for_nothing(tmp_path):
    prompts = {
        "reserved": "kept = mmap.mmap(-1, 2**34, mmap.MAP_PRIVATE, 0)",
        "shared by forks": "kept = b'x' * 25 * MIB; os.fork(); os.fork()",
        "linked": "open('a', 'wb').write(bytes(8 * MIB)); os.symlink('/usr', 'b'); [os.link('a', n) for n in 'cde']",
        "sparse": "open('a', 'wb').truncate(60 * MIB)",
    }
    samples = play_all(tmp_path, SMALL, {name: f"{prompt}\ntime.sleep(0.6)" for name, prompt in prompts.items()})
    assert {name: (ending(s), s.metadata["agent"]["exit_status"]) for name, s in samples.items()} == dict.fromkeys(
        prompts, ("finished", 0)
    )


@needs_bubblewrap
def test_the_kernel_stops_one_large_file_and_would_kill_the_agent_before_the_trainer(tmp_path):
    script = "cat /proc/self/oom_score_adj; fallocate -l 200M a || { status=$?; wc -c < a; exit $status; }"
    [sample] = play_once(tmp_path, Script(), SMALL, prompt=f"{START}exit(subprocess.call({script!r}, shell=True))")
    assert (sample.response, ending(sample)) == ("1000\n0", "disk_limit")


@needs_bubblewrap
def test_tests_still_score_an_agent_that_passed_a_limit_and_run_under_the_limits_too(tmp_path):
    task = write_task(tmp_path / "task", "bash solution.sh; echo 1 > /logs/verifier/reward.txt")
    solutions = {
        "agent eats": ("true", EAT + WAIT),
        "agent writes and exits": ("head -c 8M /dev/zero > d", WRITE),
        "tests eat": ("for i in 1 2 3; do head -c 30M /dev/zero > /dev/shm/$i; done; sleep 30", ""),
        "tests fork": ("for i in $(seq 40); do sleep 30 & done; wait", ""),
        "tests write": ("head -c 24M /dev/zero > d", ""),
    }
    prompts = {name: f"with open('solution.sh', 'w') as f: f.write({a!r})\n{b}" for name, (a, b) in solutions.items()}
    samples = play_all(tmp_path, SMALL | {"reward.function": None}, prompts, task)
    assert [(ending(s), s.reward, trace_of(tmp_path, s)["tests"].strip()) for s in samples.values()] == [
        ("memory_limit", 1, ""),
        ("disk_limit", 1, ""),
        *(("finished", 0, f"[The tests were ended: {name}_limit]") for name in ("memory", "process", "disk")),
    ]


@needs_bubblewrap
def test_a_limit_that_is_passed_before_any_reply_is_named_and_not_scored(tmp_path):
    [sample] = play_once(
        tmp_path, Script(), SMALL | {"agent.retries": 0}, prompt=f"import time; MIB = 2**20; {EAT}{WAIT}"
    )
    assert sample.status is Status.FAILED and "Raise agent.max_memory_gib" in sample.error
    with pytest.raises(ConfigError, match=r"agent\.max_disk_gib is too low"):
        play_once(tmp_path, Script(), AGENT | {"agent.max_disk_gib": 1e-6})


def as_an_ordinary_user(function):
    """What it returns in a child process, as JSON carries it."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            if not os.getuid():
                os.setgid(65534)
                os.setuid(65534)
                ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, which setuid has cleared.
            os.write(writing, json.dumps(function()).encode())
        except BaseException:
            os.write(writing, json.dumps(traceback.format_exc()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as result:
        os.waitpid(child, 0)
        return json.load(result)


@needs_bubblewrap
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_the_limits_hold_for_an_ordinary_user():
    if as_an_ordinary_user(lambda: subprocess.call(["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"])):
        pytest.skip("only root may make user namespaces")
    scripts = {
        "mkdir a; exec 3> a/b; chmod 0 a; head -c 24M /dev/zero >&3; exec 3>&-; sleep 30": "disk_limit",
        "for i in 1 2 3; do head -c 30M /dev/zero > /dev/shm/$i; done; sleep 30": "memory_limit",
        "for i in $(seq 40); do sleep 30 & done; wait": "process_limit",
        "[ $(cat /proc/self/oom_score_adj) = 1000 ] && [ $(ulimit -f) != unlimited ]": 0,
    }

    def run(script):
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            limits = {"max_memory_bytes": 64 * MIB, "max_processes": 20, "max_disk_bytes": 16 * MIB}
            runner = Runner(
                "bubblewrap", SandboxSpec(name="a", scratch=f"{folder}/a", gateway="", network=True, **limits)
            )
            runner.create(None, {"PATH": "/usr/bin:/bin"})
            try:
                ended = runner.run(["sh", "-c", script], "", "")
                return ended.cut or ended.status
            finally:
                runner.remove()

    assert as_an_ordinary_user(lambda: list(map(run, scripts))) == list(scripts.values())


def test_files_are_found_below_the_longest_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(30):
        os.mkdir("a" * 200)
        os.chdir("a" * 200)
    Path("file").write_bytes(os.urandom(MIB))
    assert MIB < folder_bytes(str(tmp_path)) < 2 * MIB


def test_an_empty_file_takes_room(tmp_path):
    for name in "abc":
        (tmp_path / name).touch()
    assert folder_bytes(str(tmp_path)) == 3 * 4096


@pytest.mark.parametrize(
    ("declared", "gib"),
    [
        ("", (8, 16)),
        ("memory_mb = 2048\nstorage_mb = 10240", (8, 16)),
        ("memory_mb = 32768\nstorage_mb = 40960", (32, 40)),
        ("memory = '12.5g'\nstorage = '20480M'", (12.5, 20)),
    ],
)
def test_a_task_gets_the_default_limits_or_the_larger_ones_that_it_declares(tmp_path, declared, gib):
    task = write_task(tmp_path, "true", settings=f"[environment]\n{declared}")
    program = Program(agent_config(AGENT))
    spec = program.spec(program.setting(task), "", "", "")
    assert (spec.max_memory_bytes / GIB, spec.max_disk_bytes / GIB, spec.max_processes) == (*gib, 4096)


def test_a_record_from_before_the_limits_still_loads(tmp_path):
    spec = {"name": "miles-agent-a", "scratch": "/nowhere", "gateway": ""}
    (tmp_path / "sandboxes").mkdir()
    record = {"attempt": "a", "host": "h", "runner_pid": 1, "kind": "bubblewrap", "spec": spec, "cause": None}
    (tmp_path / "sandboxes" / "miles-agent-a.json").write_text(json.dumps(record))
    assert Markers(tmp_path).records()[0].spec == SandboxSpec(**spec)


def test_the_oldest_traces_go_first_also_those_of_an_earlier_start(tmp_path):
    def write(name, kib, age=0):
        (path := tmp_path / "traces" / name[:2] / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(kib * 1024))
        os.utime(path, (1000 - age, 1000 - age))
        return path

    def kept():
        return {path.stem for path in tmp_path.glob("traces/*/*")}

    for age, name in enumerate(["bb", "dd", "aa", "cc"]):
        write(name, 8, age)
    TraceFolder(tmp_path, 1)
    assert len(kept()) == 4  # They are from before there was a bound.
    os.utime(tmp_path / "traces" / ".bounded", (0, 0))
    traces = TraceFolder(tmp_path, 24 * 1024)
    assert kept() == {"aa", "dd", "bb"}
    (tmp_path / "traces" / "aa" / "aa.json").unlink()
    traces.add(write("ee", 16))
    assert kept() == {"bb", "ee"}
    traces.add(write("ff", 100))
    assert kept() == {"ff"}


def test_a_run_keeps_its_newest_traces(tmp_path):
    async def four():
        settings = AGENT | {"agent.sandbox": "none", "agent.max_traces_gib": 250_000 / GIB}
        async with playing(tmp_path, Script(), settings) as play:
            return [(await play("ask(); print('x' * 100_000)"))[0] for _ in range(4)]

    paths = [tmp_path / sample.metadata["agent"]["trace"] for sample in asyncio.run(four())]
    assert [path.exists() for path in paths] == [False, False, True, True]
