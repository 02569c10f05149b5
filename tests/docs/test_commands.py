"""Every command of the README and the guide is run here, or by the test that ELSEWHERE names.

Each page is followed from top to bottom in an empty folder, with a tiny model in place of the page's own.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from miles.cli import main
from tests.docs.pages import ROOT, Command, File, read_steps
from tests.support import runs

PAGES = ["README.md", "docs/guide.md"]

AGENT = 'miles train ... agent.command="python my_agent.py"'
SWEEP = "miles train --multirun ... optim.lr=1e-6,3e-6 pool.devices=8"
# These install things, need Docker, Slurm or GPUs, or are long runs that the suite has already.
ELSEWHERE = {
    "bash scripts/quickstart.sh": "test_the_quick_start_trains_its_pinned_model_and_prints_little",
    "bash scripts/setup.sh --gpu": "test_the_set_follows_the_hardware_unless_a_flag_forces_it",
    "bash scripts/test.sh": "test_ci_runs_the_readmes_test_command",
    "bash scripts/qwen3-4b.sh": "test_a_script_trains_its_recipe",
    "source .venv/bin/activate": "test_each_recipe_has_a_script_that_hands_over_its_process_and_arguments",
    "docker run IMAGE": "test_a_containers_arguments_go_to_miles_train_unless_they_are_a_command",
    "miles doctor": "test_doctor_checks_this_machine_and_leaves_no_run",
    "miles submit qwen3-4b slurm.nodes=1": "test_a_job_on_two_nodes_saves_on_a_signal_is_requeued_and_completes",
    "python -m slime_bridge train FLAGS": "test_the_example_trains_as_a_ray_job_and_its_recipe_gives_the_same_weights",
    "miles train ... lora.rank=16": "test_a_run_outlives_its_engine_resumes_and_is_merged_only_into_its_own_base",
    AGENT: "test_the_official_clients_are_trained",
    SWEEP: "test_a_sweep_shares_one_device_and_outlives_a_killed_job",
}


def steps_of(page):
    return read_steps((ROOT / page).read_text())


def commands_of(page):
    return [step for step in steps_of(page) if isinstance(step, Command)]


def kind_of(command):
    """How a command is run, or None if no test runs it."""
    match command.words:
        case _ if command.text in ELSEWHERE:
            return "elsewhere"
        case ["mkdir" | "cp" | "cd", *_]:
            return "shell"
        case ["miles", _] | ["miles", _, "--help"]:
            return "name"
        case ["miles", "plan" | "report", *_] | ["miles", "submit", *_, "--dry-run"]:
            return "no worker"
        case ["miles", "train" | "eval", *_] | ["python", _]:
            return "slow"
    return None


def assert_shows(command, output):
    """The page's output is the real one, less what `...` stands for."""
    pieces = [re.escape(piece.strip()) for piece in command.output.split("...")]
    assert re.search(".*".join(pieces), output, re.DOTALL), f"`{command.text}` now prints:\n{output}"


@pytest.fixture
def tiny(task):
    return [f"model.path={task['model.path']}", "run.device=cpu"]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Saves a page's files and runs its shell commands as they come, and yields its other commands."""
    (checkout := tmp_path / "checkout").mkdir()
    (checkout / "examples").symlink_to(ROOT / "examples")
    [record] = re.findall(r'`({"prompt".*?})`', (ROOT / "README.md").read_text())
    (checkout / "prompts.jsonl").write_text(f"{record}\n")
    shutil.copy(ROOT / "examples/agents/openai_agent.py", checkout / "my_agent.py")
    monkeypatch.chdir(checkout)

    def commands(page):
        for step in steps_of(page):
            if isinstance(step, File):
                Path(step.name).write_text(step.text)
            elif step.words[0] == "cd":
                os.chdir(step.words[1])
            elif kind_of(step) == "shell":
                subprocess.run(step.words, check=True)
            else:
                yield step

    return commands


@pytest.fixture
def miles(capsys, published_configs):
    """Runs the command line in this process, and returns what it printed."""

    def run(*words, status=0):
        try:
            got = main(words)
        except SystemExit as stop:  # How argparse ends, after --help too.
            got = stop.code
        output = "".join(capsys.readouterr())
        assert got == status, f"miles {' '.join(words)}\n{output}"
        return output

    return run


@pytest.mark.parametrize("page", PAGES)
def test_every_command_has_a_test(page):
    assert commands_of(page)
    assert [command.text for command in commands_of(page) if not kind_of(command)] == []


def test_a_new_command_is_found_wherever_it_stands():
    page = "| Go | `bash new.sh` |\n```bash\ncurl x \\\n  y  # Why.\nmiles status lab\n```\n`a.key` `docker\nps`"
    commands = read_steps(page)
    assert [command.text for command in commands] == ["bash new.sh", "curl x y", "miles status lab", "docker ps"]
    assert not any(map(kind_of, commands))
    with pytest.raises(ValueError, match="Mark this block"):
        read_steps("```\nmiles train\n```")


def test_the_tests_that_run_the_other_commands_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert set(ELSEWHERE.values()) - set(re.findall(r"def (test_\w+)\(", sources)) == set()
    assert set(ELSEWHERE) - {command.text for page in PAGES for command in commands_of(page)} == set()


def test_ci_runs_the_readmes_test_command():
    assert "scripts/test.sh" in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_that_start_no_worker_run_and_the_new_runs_plan(page, follow, miles, tiny, project):
    for command in follow(page):
        match command.words:
            case ["miles", name] | ["miles", name, "--help"]:
                assert "usage: miles" in miles(name, "--help")
            case ["miles", "plan", *words] if "--on" in words:
                assert_shows(command, miles("plan", *words, status=command.status))
            case ["miles", "plan", *words] if command.status:
                assert_shows(command, miles("plan", *words, *tiny, status=command.status))
            case ["miles", "plan" | "train", *words] if "..." not in words and not words[0].startswith("runs/"):
                right, wrong = re.findall(r"-> (\S+)$", miles("plan", *words, *tiny), re.MULTILINE)
                assert float(right) > float(wrong)
            case ["miles", "submit", *words]:
                words = [word for word in words if word != "--dry-run"]
                assert "#SBATCH --gres=gpu:8" in miles("submit", *words, "slurm.gpu=H100", "--dry-run")
            case ["miles", "report", *words]:
                for folder in [word for word in words if word.startswith("runs/")]:
                    shutil.copytree(project / "runs/first", folder, dirs_exist_ok=True)
                assert "<html" in Path(miles("report", *words).strip()).read_text()
                shutil.rmtree("runs")
            case _:
                assert kind_of(command) in ("slow", "elsewhere"), command.text


def test_the_keys_of_the_readmes_agent_and_sweep_are_accepted(follow, miles, tiny):
    commands = {command.text: command.words for command in follow("README.md")}
    own_run = next(words[2:] for words in commands.values() if words[1] == "train")
    assert "my_agent.py" in miles("plan", *own_run, commands[AGENT][-1], *tiny, "agent.sandbox=none")
    # A sweep has no plan. One more mistake stops it after its checks, which would name any other.
    sweep = [word for word in commands[SWEEP][1:] if word != "..."]
    refusal = miles(*sweep, *own_run, *tiny, "optim.typo=1", status=2)
    assert all("optim.typo" in line for line in refusal.splitlines() if not line.startswith("[")), refusal


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_commands_that_train_run_on_a_tiny_model(page, follow, tiny):
    def run(*words):
        result = runs.miles(*words)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    for command in follow(page):
        match command.words if kind_of(command) == "slow" else None:
            case ["miles", "train", folder, *words] if Path(folder).is_dir():
                assert "step 2/2" in run("train", folder, *words, "run.steps=2")
            case ["miles", "train", *words]:
                assert "step 1/1" in run("train", *words, *tiny, "run.steps=1")
            case ["miles", "eval", *words]:
                assert '"eval/eval/reward"' in run("eval", *words)
            case ["python", script]:
                assert subprocess.check_output([sys.executable, script], text=True).endswith("\n")
