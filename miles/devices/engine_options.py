"""How an SGLang server's options and environment differ between a CPU and CUDA."""

from typing import Any

from miles.devices.sglang_cpu import PLATFORM


def engine_options(device: str) -> dict[str, Any]:
    if device == "cuda":
        return {"device": "cuda"}
    return {
        "device": "cpu",
        "attention_backend": "torch_batched",
        "disable_overlap_schedule": True,
        "sleep_on_idle": True,
        "cuda_graph_backend_decode": "disabled",
        "cuda_graph_backend_prefill": "disabled",
        "mem_fraction_static": 0.95,  # The plan sizes the cache. This only keeps SGLang from shrinking it.
    }


def engine_environment(device: str, releases_memory: bool) -> dict[str, str]:
    if device == "cuda":
        return {"SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1"} if releases_memory else {}
    return {
        "SGLANG_PLATFORM": PLATFORM,
        "TORCHDYNAMO_DISABLE": "1",  # No C++ compiler is needed at run time.
        # glibc would return each step's large blocks to the kernel, and fault them in again on the next.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    }


def cache_tags(device: str) -> list[str]:
    """What an engine releases along with its KV cache."""
    return ["kv_cache", "cuda_graph"] if device == "cuda" else ["kv_cache"]
