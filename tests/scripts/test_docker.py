"""What can be checked of the images without building one."""

import os
import shutil
import subprocess

import pytest

from tests.support.scripts import ROOT


def run(script, program, *arguments, folder):
    """The arguments that the script gives to the program."""
    (folder / program).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / program).chmod(0o755)
    env = {"PATH": f"{folder}:{os.defpath}"}
    return subprocess.check_output([ROOT / "docker" / script, *arguments], env=env, cwd=folder, text=True).splitlines()


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        (["qwen3-4b", "a=b  c"], ["train", "qwen3-4b", "a=b  c"]),
        (["miles", "doctor"], ["doctor"]),
        (["run.steps=3", "run.dir=new"], ["train", "quickstart", "run.steps=3", "run.dir=new"]),
        (["run.steps=3", "run.dir=."], ["train", "run.steps=3", "run.dir=."]),
        (["run.steps=3", "model.path=m"], ["train", "run.steps=3", "model.path=m"]),
    ],
)
def test_a_containers_arguments_go_to_miles_train_unless_they_are_a_command(given, passed, tmp_path):
    (tmp_path / "run.json").touch()
    assert run("entrypoint.sh", "miles", *given, folder=tmp_path) == passed


def test_the_users_base_image_wins(tmp_path):
    arguments = run("build.sh", "docker", "cpu", "--build-arg", "BASE=mine", folder=tmp_path)
    assert arguments[-3:] == ["--build-arg", "BASE=mine", str(ROOT)] and {"miles:cpu", "SET=cpu"} < set(arguments)
    assert "SET=cpu" not in run("build.sh", "docker", "cuda", folder=tmp_path)


def test_the_image_has_no_pins_of_its_own_and_copies_the_code_after_its_dependencies():
    text = (ROOT / "docker" / "Dockerfile").read_text()
    assert "==" not in text and text.index("bash scripts/setup.sh") < text.index("COPY . .")


@pytest.mark.skipif(not shutil.which("hadolint"), reason="needs hadolint")
def test_the_dockerfile_is_clean_under_hadolint():
    subprocess.run(["hadolint", ROOT / "docker" / "Dockerfile"], check=True)


def test_the_image_has_what_nccl_needs_for_rdma():
    assert {"libibverbs1", "ibverbs-providers"} < set((ROOT / "docker" / "Dockerfile").read_text().split())
