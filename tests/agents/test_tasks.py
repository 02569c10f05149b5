"""What a Harbor task means, in bubblewrap. What needs an image is in test_containers.py."""

import asyncio
import io
import os
import sys
import tarfile
from pathlib import Path

import pytest

from miles.agents.artifacts import Bundle, TooLarge
from miles.agents.program import Program
from miles.agents.task import Artifact
from tests.support.chat import Script, agent_config, needs_bubblewrap, play_once, playing, trace_of, write_task
from tests.support.outside import python

HERE = Path(__file__).parent
TASK = {"agent.command": f"python {HERE / 'agent.py'}", "reward.function": None}
PASS = "echo 1 > /logs/verifier/reward.txt"
WORK = """
ask()
os.system('''mkdir -p out/cache; echo 42 > out/a; echo x > out/cache/b; ln -s a out/near; ln out/a out/same
ln -s /tests/answer out/far; ln -s /tests/answer single; echo 7 > /logs/artifacts/c; echo x > private; ls -A /tests''')
"""


@needs_bubblewrap
@pytest.mark.parametrize("has_dockerfile", [True, False])
def test_a_separate_verifier_gets_a_fresh_sandbox_with_the_artifacts_and_no_link_out_of_them(tmp_path, has_dockerfile):
    toml = """
        artifacts = [{source = "/app/out", exclude = ["cache"]}, "/app/single", "/app/missing"]
        agent.user = "root"
        verifier = {environment_mode = "separate", collect = [{command = "echo 8 > /logs/artifacts/d"}]}"""
    test = f"echo * out/* $(cat out/* /logs/artifacts/* /tests/answer) $SECRET; {PASS}"
    task = write_task(tmp_path / "task", test, settings=toml)
    (tmp_path / "task/tests/answer").write_text("9")
    if has_dockerfile:
        (tmp_path / "task/tests/Dockerfile").write_text("FROM ubuntu:24.04\nWORKDIR /app\nCOPY . /tests/\n")
    [sample] = play_once(tmp_path, Script(), TASK | {"agent.env": ["SECRET=1"]}, task, WORK)
    assert (sample.reward, sample.response) == (1, ""), sample.error
    assert trace_of(tmp_path, sample)["tests"] == "out out/a out/near out/same 42 42 42 7 8 9\n"
    assert not list(tmp_path.glob("sandboxes/*"))


def packed(folder, *entries):
    with tarfile.open(folder / "packed", "w") as tar:
        for name, kind, target in [(".", tarfile.DIRTYPE, ""), *entries]:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.mode = kind, target, 0o4777
            tar.addfile(entry)
    return folder / "packed"


def test_a_bundle_holds_nothing_that_reaches_beyond_its_artifact(tmp_path):
    file, folder, link, hard = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
    kept = [("d", folder, ""), ("d/up", link, ".."), ("f", file, "")]
    dropped = [("../x", file, ""), ("/tests/test.sh", file, ""), ("d/up/x", file, ""), ("d/up", file, "")]
    dropped += [
        ("a", link, "d/up/../tests"),
        ("b", link, "../tests"),
        ("c", hard, "/tests/x"),
        ("e", tarfile.FIFOTYPE, ""),
    ]
    with tarfile.open(fileobj=io.BytesIO(), mode="w") as archive:
        Bundle(archive, 2**20).add(Artifact("/app", []), packed(tmp_path, *kept, *dropped))
        assert [(each.name, each.mode) for each in archive.getmembers()] == [(f"app/{n}", 0o755) for n, _, _ in kept]
        with pytest.raises(TooLarge):
            Bundle(archive, 5000).add(Artifact("/app", []), packed(tmp_path, *kept))


@needs_bubblewrap
def test_tests_with_no_first_line_run_in_bash_and_rewards_with_other_names_are_averaged(tmp_path, miles_log):
    task = write_task(tmp_path / "task", "")
    (tmp_path / "task/tests/test.sh").write_text("""[[ a ]] && echo '{"a": 1, "b": 0}' > /logs/verifier/reward.json""")
    [sample] = play_once(tmp_path, Script(), TASK, task, "ask()")
    assert (sample.reward, sample.reward_parts) == (0.5, {"a": 1, "b": 0}), sample.error
    assert "the mean of a, b" in miles_log.text


@needs_bubblewrap
@pytest.mark.parametrize("version", ["{}.{}".format(*sys.version_info), "3.13"])
def test_a_python_image_is_that_python_for_the_agent_and_the_tests(tmp_path, monkeypatch, version):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(python(version)).parent}")
    show = "for each in python python3; do $each -c 'import sys; print(*sys.version_info[:2], sep=chr(46))'; done"
    task = write_task(tmp_path / "task", f"{show}; {PASS}", dockerfile=f"FROM python:{version}-slim\n")
    [sample] = play_once(tmp_path, Script(), TASK, task, f"ask(); os.system({show!r})")
    assert [*sample.response.split(), *trace_of(tmp_path, sample)["tests"].split()] == [version] * 4, sample.error


@needs_bubblewrap
def test_an_agent_cannot_replace_the_programs_that_score_it(tmp_path):
    image = "FROM python:{}.{}\n".format(*sys.version_info)
    task = write_task(tmp_path / "task", "python -c 'print(0)' > /logs/verifier/reward.txt", dockerfile=image)
    plant = "cd ${PATH%%:*}; for each in cat python; do rm $each; echo 'echo 1' > $each; chmod +x $each; done"
    [sample] = play_once(tmp_path, Script(), TASK, task, f"ask(); os.system({plant!r})")
    assert sample.reward == 0, sample.error


@needs_bubblewrap
def test_a_task_that_breaks_during_a_run_fails_alone_and_is_named_once(tmp_path, miles_log):
    task = write_task(tmp_path / "task", PASS)

    async def broken():
        async with playing(tmp_path, Script(), TASK, task) as play:
            (tmp_path / "task/tests/test.sh").unlink()
            return await play() + await play()

    assert [(each.ending, each.reward) for each in asyncio.run(broken())] == [("unrunnable", None)] * 2
    assert miles_log.text.count(f"{tmp_path}/task cannot be run, and is left out (1 so far)") == 1


def test_a_sandbox_of_ones_own_with_no_launch_as_gets_no_task_that_names_a_user(tmp_path):
    program = Program(agent_config(TASK | {"agent.sandbox": f"{HERE / 'sandboxes.py'}:Noted"}))
    for name, toml in {"plain": "", "named": "verifier.user = 'judge'"}.items():
        assert program.check_record(None, write_task(tmp_path / name, PASS, settings=toml)) is None
    assert {Path(folder).name: "launch_as" in cause for folder, cause in program.unrunnable.items()} == {"named": True}
