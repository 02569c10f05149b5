"""The quantized formats that are read, as config.json declares them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Quantization:
    """Some of a folder's matrices are in FP8 with scales, or in MXFP4. Each tensor's name and type tell which."""

    block: tuple[int, int] | None = None  # The rows and columns that share a scale in FP8. Else all, or each row's.


def read_quantization(declared: dict[str, Any]) -> Quantization | None:
    """None for any other format."""
    method, block = declared.get("quant_method"), declared.get("weight_block_size")
    if method == "compressed-tensors" and declared.get("format") == "float-quantized":
        groups = declared.get("config_groups", {}).values()
        method, block = "fp8", next(filter(None, (group["weights"].get("block_structure") for group in groups)), None)
    if method not in ("fp8", "mxfp4"):
        return None
    return Quantization((block[0], block[1]) if block else None)
