import os
import subprocess
import sys


def test_the_trainer_imports_beside_gpu_kernels_that_cannot_load(tmp_path):
    (tmp_path / "flash_mla.py").write_text("raise OSError('no driver')")
    script = "from miles.devices.runtime import open_device; open_device('cpu'); import miles.trainer.rank.state"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
