"""What is found out about a GPU node, and what is done when something there fails, with stand-ins for its programs."""

import types

import pytest
import torch

from miles.devices import flash, toolchain
from miles.devices.attention import VarlenKernel
from miles.devices.cards import find_card
from miles.devices.host import allocator_environment, describe_host
from miles.devices.runtime import Cuda
from miles.errors import MilesError

USE = flash.AttentionUse(2, 1, 8)


@pytest.fixture
def program(tmp_path, monkeypatch):
    def write(name, printed):
        (path := tmp_path / "bin" / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\necho '{printed}'\n")
        path.chmod(0o755)

    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    return write


def test_a_host_names_its_gpu_and_all_that_kernels_lack_there(program, monkeypatch, tmp_path):
    program("nvidia-smi", "0, GPU-a, 81000, NVIDIA H100 80GB HBM3\n1, GPU-b, 80000, NVIDIA H100 80GB HBM3")
    program("nvcc", "Cuda compilation tools, release 12.4, V12.4.131")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setattr(toolchain, "_loads", lambda _: False)
    host = describe_host("cuda")
    assert (host.gpus, host.device_bytes >> 20, find_card(host.gpu_name).name) == (2, 80000, "H100")
    assert all(word in host.lacks_to_generate for word in ("nvcc 13 (it has 12", "Python.h", "libnuma"))
    assert "Python.h" in host.lacks_to_train and "nvcc" not in host.lacks_to_train

    for name in ("gcc", "c++"):
        program(name, "")
    program("nvcc", "Cuda compilation tools, release 13.0, V13.0.88")
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(toolchain, "_loads", lambda _: True)
    assert describe_host("cuda").lacks_to_generate == ""


@pytest.mark.parametrize(
    ("text", "name", "gib"),
    [
        ("NVIDIA H100 PCIe", "H100-PCIe", 80),
        ("NVIDIA H200", "H200", 140),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB", 40),
        ("nvidia_a100_80gb_pcie", "A100", 80),
        ("NVIDIA GeForce RTX 4090", "RTX-4090", 24),
        ("rtx4090", "RTX-4090", 24),
        ("gpu:l40s:8", "L40S", 45),
        ("gpu:nvidia_h100_80gb_hbm3_3g.40gb:1", "", 40),
        ("48 GiB", "", 48),
        ("V100-32GB", "", 32),
    ],
)
def test_a_card_is_found_however_it_is_written(text, name, gib):
    card = find_card(text)
    assert (card.name, round(card.memory_bytes / 2**30)) == (name, gib)


def test_expandable_segments_are_taken_out_of_the_users_allocator_settings():
    given = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True,max_split_size_mb:64", "OTHER": "expandable_segments"}
    assert allocator_environment(given) == {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}
    assert allocator_environment({"PYTORCH_ALLOC_CONF": "expandable_segments:True"}) == {"PYTORCH_ALLOC_CONF": ""}


class ZerosKernel(VarlenKernel):
    def forward(self, inputs, offsets, scale):
        return super().forward([inputs[0] * 0, *inputs[1:]], offsets, scale)


@pytest.mark.parametrize(
    ("generation", "wrong", "chosen"),
    [(9, [], "FA3"), (10, [], "FA4"), (8, [], "FA2"), (9, ["FA3"], "FA4"), (9, ["FA3", "FA4"], "FA2")],
)
def test_the_newest_flash_attention_that_proves_right_is_chosen(monkeypatch, generation, wrong, chosen):
    active = []
    registry = types.SimpleNamespace(
        activate_flash_attention_impl=active.append,
        current_flash_attention_impl=lambda: active,
        restore_flash_attention_impl=active.clear,
    )
    monkeypatch.setattr(flash, "registry", registry)
    monkeypatch.setattr(flash, "find_spec", lambda _: True)
    monkeypatch.setattr(flash, "FlashKernel", lambda: ZerosKernel() if set(active) & set(wrong) else VarlenKernel())
    assert flash.choose_flash(torch.device("cpu"), generation, [USE]) == chosen
    assert active == [chosen] * (chosen != "FA2")


def test_a_wrong_built_in_flash_attention_stops_the_run():
    with pytest.raises(MilesError, match=r"trainer\.attention=sdpa"):
        flash.check_flash(ZerosKernel(), torch.device("cpu"), USE)


def test_buffers_are_pinned_until_one_is_refused_and_unpinned_at_the_end(monkeypatch, capsys):
    buffers, pinned = [torch.empty(size) for size in (1, 2, 3)], set()
    runtime = types.SimpleNamespace(
        cudaHostRegister=lambda address, size, _: 2 if size > 4 else pinned.add(address) or 0,
        cudaHostUnregister=pinned.remove,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    with Cuda.pinned(types.SimpleNamespace(torch_device="cpu"), buffers):
        assert pinned == {buffers[0].data_ptr()}
    assert not pinned and "cannot be pinned" in capsys.readouterr().out
