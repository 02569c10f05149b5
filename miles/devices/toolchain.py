"""What a GPU node needs besides its Python packages, and whether this one has it."""

import ctypes
import glob
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

_CUDA = 13  # That torch is built for.


def lacks_to_train() -> str:
    """Triton builds a small C module for its kernels."""
    found = {
        "a C compiler (Debian: g++)": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
        "Python.h (Debian: python3-dev)": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    return ", ".join(what for what, is_there in found.items() if not is_there)


def lacks_to_generate() -> str:
    """SGLang 0.5.23 compiles some kernels as it starts, and its compiled ones link to libnuma."""
    version = _nvcc_version()
    nvcc = f"nvcc {_CUDA} (it has {version or 'none'}: install the CUDA {_CUDA} toolkit, and set CUDA_HOME)"
    found = {
        nvcc: version == _CUDA,
        "a C++ compiler (Debian: g++)": shutil.which(os.environ.get("CXX", "c++")),
        "libnuma (Debian: libnuma1)": _loads("libnuma.so.1"),
    }
    return ", ".join(filter(None, [lacks_to_train(), *(what for what, is_there in found.items() if not is_there)]))


def has_unusable_rdma() -> bool:
    """Whether the node has InfiniBand or RoCE adapters that NCCL cannot open, in which case it takes TCP in silence."""
    return bool(glob.glob("/sys/class/infiniband/*")) and not has_usable_rdma()


def has_usable_rdma() -> bool:
    has_provider = glob.glob("/etc/libibverbs.d/*.driver")
    return bool(_loads("libibverbs.so.1") and has_provider and glob.glob("/dev/infiniband/uverbs*"))


def _nvcc_version() -> int:
    """It is looked for where SGLang looks."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    try:
        printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    return int(found[1]) if (found := re.search(r"release (\d+)", printed)) else 0


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
