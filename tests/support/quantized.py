"""Turns a tiny model into one that is stored in FP8 or MXFP4, and into the plain one that has the same values.

Both are made from random codes and scales, by the formats' definitions.
"""

import json
import shutil

import torch

from tests.support.models import save_tensors, saved_tensors

BLOCK = 24, 16  # It divides few of the tiny models' sizes, and is not square.
FORMATS = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK},
    "fp8 by row": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}},
    },
    "fp8 by tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "mxfp4": {"quant_method": "mxfp4"},
}


def quantize(folder, kind):
    """Changes `folder`, and returns the plain one beside it."""
    torch.manual_seed(0)
    plain, stored = saved_tensors(folder), {}
    for name, tensor in plain.items():
        if kind == "mxfp4" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            plain[name], parts = _mxfp4(name, *tensor.shape)
        elif kind != "mxfp4" and "proj" in name and ".layers." in name and "vis" not in name and tensor.ndim == 2:
            plain[name], parts = _fp8(name, kind, *tensor.shape)
        else:
            parts = {name: tensor}
        stored |= parts
    assert len(stored) > len(plain)
    twin = shutil.copytree(folder, folder.with_name(f"{folder.name}-plain"))
    save_tensors(twin, plain)
    save_tensors(folder, stored)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FORMATS[kind]}))
    return twin


def _fp8(name, kind, rows, columns):
    height, width = {"fp8": BLOCK, "fp8 by row": (1, columns), "fp8 by tensor": (rows, columns)}[kind]
    codes = (100 * torch.randn(rows, columns)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (1 + torch.rand(-(-rows // height), -(-columns // width))) / 3000
    values = codes.float() * torch.kron(scales, torch.ones(height, width))[:rows, :columns]
    if kind == "fp8 by tensor":
        return values, {
            name: codes,
            f"{name}_scale": scales[0, 0],
            name.replace(".weight", ".input_scale"): scales[0, 0],
        }
    return values, {name: codes, name + ("_scale_inv" if kind == "fp8" else "_scale"): scales}


def _mxfp4(name, experts, inputs, outputs):
    """E2M1: a sign, two bits of exponent and one of mantissa."""
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    scales = torch.randint(120, 123, codes.shape[:3])
    exponent, mantissa = codes >> 1 & 3, (codes & 1) / 2
    values = (1 - 2 * (codes >> 3)) * torch.where(exponent == 0, mantissa, (1 + mantissa) * 2.0 ** (exponent - 1))
    blocks = codes[..., 0::2] | codes[..., 1::2] << 4
    parts = {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}
    return (values * 2.0 ** (scales[..., None] - 127)).flatten(2).mT, parts
