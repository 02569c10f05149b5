"""How an SGLang server's options and environment differ between a CPU and CUDA."""

import os
import sys
import sysconfig
from typing import Any

from miles.devices.host import huge_pages_environment
from miles.devices.sglang_cpu import ATTENTION_BACKEND, PLATFORM

_LARGEST_PAGE = 128
PREFILL_TOKENS = 4096  # At a time on a GPU, which keeps activations within what the plan leaves for them.


def engine_options(device: str, cache_tokens: int) -> dict[str, Any]:
    common = {
        "device": device,
        "mem_fraction_static": 0.95,  # The plan sizes the cache. This only keeps SGLang from shrinking it.
        # SGLang 0.5.23 refuses its default prefill graphs together with the memory saver.
        "cuda_graph_backend_prefill": "disabled",
    }
    if device == "cuda":
        return common | {
            "max_total_tokens": cache_tokens + 2 * _LARGEST_PAGE,  # Some kernels round it down to whole pages.
            "chunked_prefill_size": PREFILL_TOKENS,
            "stream_interval": 256,  # A few seconds of tokens: each piece costs the driver time.
        }
    return common | {
        "max_total_tokens": cache_tokens,
        "attention_backend": ATTENTION_BACKEND,
        "disable_overlap_schedule": True,
        "sleep_on_idle": True,
        "stream_interval": 16,
        "cuda_graph_backend_decode": "disabled",
    }


def engine_environment(device: str, releases_memory: bool) -> dict[str, str]:
    """Call it on the engine's own node."""
    if device == "cpu":
        return {
            "SGLANG_PLATFORM": PLATFORM,
            "TORCHDYNAMO_DISABLE": "1",  # No C++ compiler is needed at run time.
            # glibc would return each step's large blocks to the kernel, and fault them in again on the next.
            "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
            **huge_pages_environment(),  # Each step reads all weights.
        }
    return {
        "SGLANG_MEMORY_SAVER_CUDA_GRAPH": str(int(releases_memory)),
        "SGLANG_ENABLE_JIT_DEEPGEMM": "0",  # For FP8 only.
        "SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED": "0",  # It reorders the experts' rows, where a delta would miss them.
        "FLASHINFER_NO_DOWNLOAD": os.environ.get("FLASHINFER_NO_DOWNLOAD", "1"),
        # SGLang runs ninja by name, and preloads a memory saver that cannot find the CUDA runtime's wheel.
        "PATH": _extended("PATH", os.path.dirname(sys.executable)),
        "LD_LIBRARY_PATH": _extended("LD_LIBRARY_PATH", f"{sysconfig.get_path('purelib')}/nvidia/cu13/lib"),
    }


def cache_tags(device: str) -> list[str]:
    """What an engine releases along with its KV cache."""
    return ["kv_cache", "cuda_graph"] if device == "cuda" else ["kv_cache"]


def _extended(variable: str, first: str) -> str:
    return os.pathsep.join(filter(None, [first, os.environ.get(variable)]))
