"""Which values from the environment are hidden, and in which forms."""

import subprocess

import pytest

from miles import Group, Sample
from miles.cli import main
from miles.config.checks import common_problems
from miles.launch.request import read_request
from miles.rundir.sample_file import sample_lines
from miles.secrecy import masked


@pytest.fixture
def read(monkeypatch):
    def read(value, *overrides):
        monkeypatch.setenv("V", value)
        return read_request(None, overrides).config

    return read


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("http://grader/v1/score?code=abcdef123456", "Cannot POST /v1/score?code=abcdef123456"),
        ("abcdef\\12'3\"456", repr({"judge": "abcdef\\12'3\"456"})),
        ("abcdef/12+3456", "?code=abcdef%2F12%2B3456"),
    ],
)
def test_a_secret_is_hidden_in_the_forms_that_errors_give_it(read, value, text):
    read(value, "run.plugin_args.judge=${oc.env:V}")
    assert "abcdef" not in masked(text)


@pytest.mark.parametrize("value", ["3", "standard", "/usr/bin", "experiment-7"])
def test_a_number_a_word_a_path_and_the_runs_own_name_are_shown(read, value):
    read(value, "run.plugin_args.mode=${oc.env:V}", "run.dir=runs/experiment-7")
    assert masked(f"runs/{value}") == f"runs/{value}"


def test_any_metadata_can_be_written_and_none_shows_a_secret(read):
    read("abcdef123456", "run.plugin_args.judge=${oc.env:V}")
    [line] = sample_lines([Group(0, [Sample("", metadata={(0, 1): OSError("abcdef123456")})])])
    assert b'"metadata": {"(0, 1)": "${oc.env:V}"}' in line


@pytest.mark.parametrize(
    ("url", "refused"), [("me:typed@${oc.env:V}", True), ("typed:@host", True), ("me:${oc.env:V}@host", False)]
)
def test_a_password_in_the_graders_url_must_come_from_the_environment(read, url, refused):
    assert any("password" in each for each in common_problems(read("a", f"reward.url=http://{url}/s"))) == refused


def test_a_batch_script_reads_a_secret_from_its_jobs_environment(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_abc $def")
    (recipe := tmp_path / "job.yaml").write_text("model: {path: /m}\nslurm: {setup: [\"echo '${oc.env:HF_TOKEN}'\"]}\n")
    assert main(["submit", str(recipe), "run.device=cpu", "--dry-run"]) == 0
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("eval ")]
    assert "hf_abc" not in line and subprocess.check_output(["bash", "-c", line], text=True) == "hf_abc $def\n"
    assert main(["submit", str(recipe), "slurm.args.export='ALL,T=${oc.env:HF_TOKEN}'", "--dry-run"]) == 2
    assert "would write a secret" in capsys.readouterr().err
