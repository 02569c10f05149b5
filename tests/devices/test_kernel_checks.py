"""The checks that a rank makes of its GPU's kernels as it starts, with stand-ins for the kernels."""

import subprocess
import sys

import pytest
import torch

from benchmarks.fla_without_gpu import ASIDE
from miles.devices import attention, delta_check
from miles.devices.attention import FlashKernel
from miles.devices.delta_check import DeltaUse, choose_delta_kernel
from miles.devices.delta_rule import Bounds, DeltaKernel
from miles.devices.flash import AttentionUse, check_flash
from miles.errors import MilesError
from tests.support.fla_mark import needs_fla
from tests.support.plain_flash import PlainFlash
from tests.support.scripts import ROOT

CPU, NET = torch.device("cpu"), DeltaUse(1, 2, 16, 24, 4)
LIKE_GPT_OSS = AttentionUse(8, 1, 64, window=128, sinks=True)


@pytest.fixture(autouse=True)
def _plain_flash(monkeypatch):
    monkeypatch.setattr(attention, "_aten", PlainFlash)


@pytest.mark.parametrize(
    "use", [LIKE_GPT_OSS, AttentionUse(2, 2, 192, scale=0.135), AttentionUse(4, 1, 256, window=512)]
)
def test_flash_attention_equals_its_twin_with_sinks_a_scale_and_a_window(use):
    assert check_flash(FlashKernel(), CPU, use) < 0.01


@pytest.mark.parametrize("options", [{}, {"window_size_left": 125}])
def test_a_window_that_is_ignored_or_one_key_too_long_stops_the_run(monkeypatch, options):
    monkeypatch.setattr(attention, "_options", lambda *_: options)
    with pytest.raises(MilesError, match="Flash attention is off"):
        check_flash(FlashKernel(), CPU, LIKE_GPT_OSS)


def test_bounds_number_each_sequences_chunks():
    bounds = Bounds.of([65, 1, 64], lambda tensor: tensor)
    assert bounds.on_device.tolist() == [0, 65, 66, 130]
    assert bounds.chunks.tolist() == [[0, 0], [0, 1], [1, 0], [2, 0]]


def with_states(change):
    class Changed(DeltaKernel):
        def recur(self, *inputs):
            return super().recur(*inputs[:5], change(inputs[5]), inputs[6])

    return Changed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda states: states * 0, "are off by"),
        (lambda states: states.detach() + 0 * states, "are off by"),
        (lambda states: states.mT, "do not run on this GPU: RuntimeError"),
    ],
)
def test_a_delta_kernel_that_loses_its_first_state_or_that_gradient_stops_the_run(monkeypatch, change, message):
    monkeypatch.setattr(delta_check, "load_fla", with_states(change))
    with pytest.raises(MilesError, match=f"(?s){message}.*setup.sh"):
        choose_delta_kernel(CPU, [NET])


def test_a_delta_kernel_that_proves_right_is_used_and_only_for_delta_nets(monkeypatch):
    monkeypatch.setattr(delta_check, "load_fla", right := with_states(lambda states: states))
    assert type(choose_delta_kernel(CPU, [NET])) is right
    assert type(choose_delta_kernel(CPU, [])) is DeltaKernel


@needs_fla
@pytest.mark.slow
def test_neither_megatron_nor_the_doctors_reference_uses_an_installed_fla(tmp_path):
    script = f"""import sys, pathlib
sys.path.append({ASIDE!r})
from miles.doctor.trainer import check_update
check_update("qwen3_5", "cpu", "float32", pathlib.Path({str(tmp_path)!r}))
assert not sys.modules.get("fla")"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
