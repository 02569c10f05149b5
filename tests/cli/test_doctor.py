import pytest

from miles.cli import main
from miles.doctor import examine
from miles.doctor.findings import Finding, attempt
from miles.doctor.probe import run_probe
from tests.support.runs import miles


@pytest.mark.slow
def test_doctor_checks_this_machine_and_leaves_no_run(tmp_path):
    result = miles("doctor", "run.device=cpu", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    for check in ("versions", "collectives", "offload", "sync", "log-probabilities", "resume", "split placement"):
        assert f"ok      {check}" in result.stdout
    assert not list((tmp_path / "runs").iterdir())


def test_doctor_reports_every_failure_in_one_pass(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(examine, "run_probe", lambda name, *_: [Finding(name, name != "memory", "cudaIpc refused")])
    for name in ("check_colocated", "check_experts", "check_split"):
        monkeypatch.setattr(examine, name, lambda folder, _: [attempt(folder.name, lambda: 1 / 0)])
    assert main(["doctor", "run.device=cpu"]) == 1
    output, error = capsys.readouterr()
    assert "ok      dense update" in output and "ZeroDivisionError" in output and "--ipc=host" in output
    assert "failed: memory, colocate, experts, split." in error


def test_a_probe_that_dies_is_a_failure_with_its_output(tmp_path):
    [finding] = run_probe("memory", "cpu", "float32", tmp_path, "no_such_module")
    assert not finding.passed and "No module named" in finding.text
