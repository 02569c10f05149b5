import pytest

from tests.support.runs import miles


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_doctor_checks_this_machine_and_leaves_no_run(tmp_path, device):
    result = miles("doctor", f"run.device={device}", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    for check in ("versions", "collectives", "offload", "sync", "log-probabilities"):
        assert f"ok      {check}" in result.stdout
    assert not list((tmp_path / "runs").iterdir())
