"""Tasks that Harbor's own command line writes, with only an instruction, an artifact and a test filled in.

The images that their Dockerfiles name are made here, from this host's files.
"""

import asyncio
import re
import subprocess
from pathlib import Path

import pytest

from miles.cli import main
from tests.support.chat import Script, needs_bubblewrap, playing
from tests.support.images import AGENT, make_image, needs_podman, own_podman
from tests.support.outside import environment

pytestmark = pytest.mark.slow
CHECK = "[[ $(cat answer) == 42 ]]; echo $((! $?)) > /logs/verifier/reward.txt\n"
PYTEST = 'def test_answer():\n    assert open("answer").read() == "42\\n"\n'
UNNEEDED = ("test", "site-packages", "idlelib", "ensurepip", "tkinter")


def init(folder, name, *options):
    command = [environment("harbor") / "bin" / "harbor", "init", "--task", f"org/{name}", "-o", folder, *options]
    subprocess.run(command, env={"HOME": str(folder), "HARBOR_TELEMETRY": "0"}, check=True, capture_output=True)
    return folder / name


def filled_in(task):
    (task / "instruction.md").write_text("t5")
    settings, count = re.subn(r"(?m)^artifacts = \[\]", 'artifacts = ["/app/answer"]', (task / "task.toml").read_text())
    assert count == 1
    (task / "task.toml").write_text(settings)
    if (task / "tests/test_outputs.py").exists():
        (task / "tests/test_outputs.py").write_text(PYTEST)
    else:
        with (task / "tests/test.sh").open("a") as script:
            script.write(CHECK)
    return task


def rewards(folder, settings, task):
    """Of a right answer, a wrong one, and a forged reward."""

    async def three():
        async with playing(folder, Script(), settings | {"reward.function": None}, {"harbor_task": str(task)}) as play:
            forge = "mkdir /logs/verifier; echo 1 > /logs/verifier/reward.txt"
            return await asyncio.gather(*map(play, ["echo 42 > answer", "echo 41 > answer", forge]))

    return [each.error or each.reward for [each] in asyncio.run(three())]


def make_base_images(folder, task):
    """The Python has pytest already, so the real uv finds nothing to download."""
    harbor = environment("harbor")
    [ubuntu], (python, uv) = (
        re.findall(r"(?:FROM |--from=)(\S+)", (task / name / "Dockerfile").read_text())
        for name in ("environment", "tests")
    )
    real = (harbor / "bin/python").resolve()
    library, packages = real.parents[1] / "lib/python3.12", harbor / "lib/python3.12/site-packages"
    modules = [each for each in library.iterdir() if each.name not in UNNEEDED and "config-" not in each.name]
    files = {f"usr/local/lib/python3.12/{each.name}": each for each in modules}
    for pattern in ("*pytest*", "ctrf", "py.py", "pluggy*", "iniconfig*", "packaging*", "pygments*"):
        files |= {f"usr/local/lib/python3.12/site-packages/{each.name}": each for each in packages.glob(pattern)}
    (script := folder / "pytest").write_text('#!/bin/sh\nexec python -m pytest "$@"\n')
    script.chmod(0o755)
    files |= {"usr/local/bin/python": real, "usr/local/bin/pytest": script}
    make_image(folder, ubuntu)
    make_image(folder, python, files, [real, harbor / "bin/uv", *Path(library, "lib-dynload").glob("*.so")])
    make_image(folder, uv, {"uv": harbor / "bin/uv"})


@needs_podman
def test_the_default_task_is_scored_by_pytest_in_a_container_of_its_own(tmp_path, tmp_path_factory):
    task = filled_in(init(tmp_path, "default"))
    with own_podman(store := tmp_path_factory.mktemp("podman")) as settings:
        make_base_images(store, task)
        assert rewards(tmp_path, settings, task) == [1, 0, 0]


@needs_bubblewrap
@pytest.mark.parametrize("mode", ["separate", "shared"])
def test_a_task_that_installs_nothing_needs_no_container(tmp_path, mode):
    task = filled_in(init(tmp_path, mode, "--no-pytest", "--include-canary-strings", "--verifier-mode", mode))
    (tmp_path / "agent.sh").write_text(AGENT)
    assert rewards(tmp_path, {"agent.command": f"bash {tmp_path / 'agent.sh'}"}, task) == [1, 0, 0]


def test_a_plan_names_those_that_cannot_be_run(tmp_path, task, capsys):
    filled_in(init(tmp_path, "default"))
    init(tmp_path, "untouched")
    init(tmp_path, "steps", "--steps", "2")
    words = ["plan", f"data.path={tmp_path}", "agent.command=cat", f"model.path={task['model.path']}", "run.device=cpu"]
    assert main([*words, "agent.sandbox=podman"]) == 0
    output = "".join(capsys.readouterr())
    assert all(
        text in output for text in ("2 of 3 tasks", "untouched: instruction.md is empty", "steps: it has several")
    )
    assert main(words) == 2
    assert re.search("default: .*Use agent.sandbox=docker", "".join(capsys.readouterr()))
