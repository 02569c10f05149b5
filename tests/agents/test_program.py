"""Mistakes in an agent's settings and tasks, found before any worker starts."""

import shutil
from pathlib import Path

import pytest

from miles.agents.program import Program
from miles.cli import main
from miles.errors import ConfigError
from tests.support.chat import agent_config, needs_claude_code, needs_codex, write_task

EXAMPLES = Path(__file__).parents[2] / "examples" / "agents"


@pytest.fixture
def plan(task, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(*words, status=2):
        assert main(["plan", *map(str, words), f"model.path={task['model.path']}", "run.device=cpu"]) == status
        return "".join(capsys.readouterr())

    return plan


def test_all_mistakes_are_reported_together(plan):
    output = plan(
        "quickstart",
        "agent.command=python a.py | tee log",
        "agent.sandbox=bwrap",
        "agent.mounts=[missing,'.:relative']",
        "agent.env=[NOT_SET_ANYWHERE,OPENAI_API_KEY]",
        "data.system_prompt=Hi",
    )
    for words in (
        "no shell",
        "bwrap is not known",
        "missing",
        "relative",
        "NOT_SET_ANY",
        "sets OPENAI",
        "system prompt",
    ):
        assert words in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["agent.command=pyhton a.py"], "pyhton is not a program"),
        (["agent.command=python missing.py"], "there is no missing.py"),
        (["agent.command=python 'a.py"], "No closing quotation"),
        (["agent.network=true"], "there is no agent"),
        (["agent.command=cat", "agent.image=debian"], "runs no image"),
        (["agent.command=cat", "agent.sandbox=docker"], "has no image"),
        (["agent.command=cat", "reward.function=null"], "nothing scores this prompt"),
    ],
)
def test_a_mistake_is_named(plan, words, message):
    assert message in plan("quickstart", *words)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"dockerfile": "FROM ubuntu\nRUN apt-get install \\\n git"}, "`RUN apt-get install"),
        ({"dockerfile": "FROM swebench/django"}, "needs an image"),
        ({"dockerfile": "FROM ubuntu\nWORKDIR /app\nCOPY a /etc/a", "a": "x"}, "outside of /app"),
        ({"dockerfile": "FROM ubuntu\nCOPY ../tests /app"}, "outside environment/"),
        ({"settings": "[environment]\ndocker_image = 'x'"}, "needs the image x"),
        ({"settings": "[[steps]]\nname = 'a'\n[environment]\ngpus = 1"}, "steps, environment.gpus"),
        ({"settings": "[verifier.env]\nKEY = '${HOME}'"}, "name it in agent.env"),
        ({"settings": "[environment]\nmemory = 'lots'"}, "memory = 'lots'"),
        ({"settings": "timeout = x\n"}, "line 1"),
        ({"test": "true\r"}, "Windows line ends"),
    ],
)
def test_a_task_that_would_not_run_as_written_is_refused(plan, tmp_path, contents, message):
    write_task(tmp_path / "tasks" / "one", **{"test": "true", "settings": ""} | contents | {"instruction": "t5"})
    output = plan("data.path=tasks", "agent.command=cat")
    assert message in output and "tasks/one" in output


def test_a_task_saved_on_windows_reads_alike_and_its_canary_is_hidden(plan, tmp_path):
    write_task(tmp_path / "one", "true", "\ufeff<!-- harbor-canary GUID 1 -->\r\n\r\nFix\r\nit.", "\ufeff[agent]\r\n")
    assert r"first input: 'Fix\nit.'" in plan("data.path=one", "agent.command=cat", status=0)


def test_tests_that_download_get_a_warning(plan, tmp_path):
    write_task(tmp_path / "one", "apt-get update")
    assert "seem to download" in plan("data.path=one", "agent.command=cat", status=0)


def test_an_example_finds_its_script_from_any_folder_and_shows_nothing_beside_it(plan):
    output = plan(EXAMPLES / "anthropic.yaml", status=0)
    assert [line.split()[1] for line in output.splitlines() if f"reads {EXAMPLES}" in line] == [
        str(EXAMPLES / "anthropic_agent.py")
    ]


@pytest.mark.parametrize(
    "name", [pytest.param("claude_code", marks=needs_claude_code), pytest.param("codex", marks=needs_codex)]
)
def test_a_harness_example_plans(plan, name):
    assert "each task's own tests" in plan(EXAMPLES / f"{name}.yaml", status=0)


@pytest.mark.parametrize(
    ("name", "package"), [("claude-code", "@anthropic-ai/claude-code@"), ("codex", "@openai/codex@")]
)
def test_a_harness_that_is_not_installed_gives_the_command(tmp_path, monkeypatch, name, package):
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    with pytest.raises(ConfigError, match=f"npm install --global --prefix {tmp_path} {package}"):
        Program(agent_config({"agent.harness": name}))


def test_a_changed_script_changes_the_digest_that_a_resume_compares(tmp_path):
    script = Path(shutil.copy(EXAMPLES / "openai_agent.py", tmp_path))
    config = agent_config({"agent.command": f"python {script}"})
    before = Program(config).digest
    script.write_text("print()")
    assert Program(config).digest != before
