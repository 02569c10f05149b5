"""The quantized formats that are read, as config.json declares them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Quantization:
    """Some of a folder's matrices are in FP8 with scales, or in MXFP4. Each tensor's name and type tell which."""

    block: tuple[int, int] | None = None  # The rows and columns that share a scale in FP8. Else all, or each row's.


def read_quantization(declared: dict[str, Any]) -> Quantization | None:
    """None for any other format, and for a declaration that makes no sense."""
    method, block = declared.get("quant_method"), declared.get("weight_block_size")
    if method == "compressed-tensors" and declared.get("format") == "float-quantized":
        groups = (group.get("weights") or {} for group in (declared.get("config_groups") or {}).values())
        method, block = "fp8", next(filter(None, (each.get("block_structure") for each in groups)), None)
    match method, block:
        case "fp8" | "mxfp4", None:
            return Quantization()
        case "fp8", [int(rows), int(columns)] if rows > 0 and columns > 0:
            return Quantization((rows, columns))
    return None
