"""An SGLang platform in plain PyTorch, for any CPU.

SGLang imports this through its entry points in every process that it starts, so it stays inert unless selected.
"""

import os

PLATFORM = "miles_cpu"
ATTENTION_BACKEND = "triton"  # Ours takes this name, since SGLang 0.5.23 serves gpt-oss only under those on its list.
SPAWN = "MILES_ENGINE_SPAWNS"  # If set, an engine starts its processes as it does on CUDA.


def forks() -> bool:
    """Whether this engine's processes may be forks of one that has imported SGLang.

    Not on a GPU: SGLang 0.5.23 asks CUDA about the device as it is imported, and a fork could then not use CUDA.
    """
    return os.environ.get("SGLANG_PLATFORM") == PLATFORM and not os.environ.get(SPAWN)


def activate() -> str | None:
    if os.environ.get("SGLANG_PLATFORM") != PLATFORM:
        return None
    from miles.devices.sglang_cpu import placeholders

    placeholders.install()
    return f"{__name__}.platform:TorchCpuPlatform"


def register() -> None:
    if os.environ.get("SGLANG_PLATFORM") == PLATFORM:
        from miles.devices.sglang_cpu import hooks, hybrid, sampling, shortcuts  # noqa: F401
