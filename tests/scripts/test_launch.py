"""The scripts for one machine, on a tiny model. The one for several runs in tests/end_to_end/test_two_hosts.py."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from miles.config.recipe import PACKAGED
from tests.support.models import write_model
from tests.support.runs import Run
from tests.support.scripts import ROOT, copy_scripts, scaled_down, through

SHELL_FILES = [ROOT / ".ci/run", *ROOT.glob("scripts/*"), *ROOT.glob("docker/*.sh")]
ODD_TEXT = """It's "two  words", $HOME `id` * \\n"""
MODES = {
    "qwen3-0.6b": ("colocate", "sync"),
    "qwen3-4b": ("colocate", "sync"),
    "qwen3-4b-async": ("split", "async"),
}


@pytest.fixture(scope="module")
def runs(task, tmp_path_factory):
    """All at once and without Ray, which is what makes them cheap."""
    folder = tmp_path_factory.mktemp("scripts")
    scripts = copy_scripts(folder)
    settings = scaled_down(task) | {"model.path": write_model(folder / "model", "qwen3")}
    settings |= {"cluster.backend": "in_process", "data.system_prompt": ODD_TEXT}
    with ExitStack() as exits:
        yield {
            name: exits.enter_context(Run(folder / name, settings, prefix=through(scripts / f"{name}.sh")))
            for name in MODES
        }
    assert (scripts / "setup-ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODES)
def test_a_script_trains_its_recipe(runs, name):
    run = runs[name].finish()
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert (config["placement"]["mode"], config["rollout"]["mode"]) == MODES[name]
    assert config["slurm"]["gpus_per_node"] == (1 if "0.6b" in name else 8)
    assert config["data"]["system_prompt"] == ODD_TEXT
    assert run.steps[0]["train/grad_norm"] > 0


@pytest.mark.parametrize("recipe", sorted(path.stem for path in PACKAGED.glob("*.yaml")))
def test_each_recipe_has_a_script_that_hands_over_its_process_and_arguments(recipe, tmp_path):
    scripts = copy_scripts(tmp_path)
    (scripts.parent / ".venv/bin/activate").write_text(f"PATH={tmp_path}:$PATH")
    (tmp_path / "miles").write_text('#!/bin/sh\nprintf "%s\\n" $$ "$@"\nexit 75\n')
    (tmp_path / "miles").chmod(0o755)
    command = [scripts / f"{recipe}.sh", f"a={ODD_TEXT}", ""]
    with subprocess.Popen(command, env={"PATH": os.defpath}, stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout.read().splitlines() == [str(script.pid), "train", recipe, *command[1:]]
    assert script.returncode == 75


def test_a_node_names_all_of_its_mistakes_before_it_starts():
    def refusal(*arguments, **env):
        command = [sys.executable, "-m", "miles.cluster.node", "--ip=127.0.0.1", *arguments]
        result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=60)
        assert result.returncode == 2
        return result.stderr

    message = refusal("--join=head", RAY_AUTH_TOKEN="")
    assert "RAY_AUTH_TOKEN" in message and "--join head must be HOST:PORT" in message
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(f"--port={taken.getsockname()[1]}", RAY_AUTH_TOKEN="secret")


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_scripts_are_clean_under_shellcheck():
    subprocess.run(["shellcheck", *SHELL_FILES], check=True)
