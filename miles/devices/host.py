"""What this machine has, found without importing torch."""

import gc
import glob
import os
import shutil
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from miles.devices import toolchain
from miles.errors import ConfigError

AMPLE_BYTES = 1 << 50  # Stands for memory whose size is not known.
_MIB = 1 << 20
# How long an OpenMP thread spins before it sleeps. At libgomp's 300,000 it spends its turns on a shared core waiting
# for a thread that has none.
_SPINS = "1500"
_NO_GPU = "Fix the NVIDIA driver, or set run.device=cpu."


@dataclass(frozen=True)
class Host:
    """A machine's cores, memory and GPUs.

    `device_bytes` is the free memory of the fullest GPU, and 0 on a CPU, where devices use `free_bytes`.
    """

    name: str
    cores: int
    free_bytes: int
    shared_bytes: int
    gpus: int = 0
    device_bytes: int = 0
    gpu_name: str = ""
    lacks_to_train: str = ""
    lacks_to_generate: str = ""
    has_unusable_rdma: bool = False
    uses_tcp: bool = False  # For collectives with other nodes.


def resolve_device(device: str) -> str:
    """`auto` is CUDA wherever there is a GPU, even a broken one: a silent fall to the CPU would waste hours."""
    if device != "auto":
        return device
    return "cuda" if glob.glob("/dev/nvidia[0-9]*") and os.environ.get("CUDA_VISIBLE_DEVICES") != "" else "cpu"


def default_dtype(device: str) -> str:
    return "bfloat16" if device == "cuda" else "float32"


def collective_backend(device: str) -> str:
    return "nccl" if device == "cuda" else "gloo"


def describe_host(device: str) -> Host:
    host = Host(
        socket.gethostname(), len(os.sched_getaffinity(0)), _free_host_bytes(), shutil.disk_usage("/dev/shm").free
    )
    if device != "cuda":
        return replace(host, uses_tcp=True)
    gpus = _visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    least, name = min(gpus)
    return replace(
        host,
        gpus=len(gpus),
        device_bytes=least,
        gpu_name=name,
        lacks_to_train=toolchain.lacks_to_train(),
        lacks_to_generate=toolchain.lacks_to_generate(),
        has_unusable_rdma=toolchain.has_unusable_rdma(),
        uses_tcp=not toolchain.has_usable_rdma(),
    )


def _free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")  # A container's limit does not show in /proc/meminfo.
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        stat = dict(line.split() for line in limit.with_name("memory.stat").read_text().splitlines())
        free = min(free, int(text) - int(stat["anon"]) - int(stat["shmem"]))
    return free


def _visible_gpus(visible: str | None) -> list[tuple[int, str]]:
    """Each one's free bytes and name."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.free,name", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
        gpus = [(index, uuid, int(free), kind) for index, uuid, free, kind in (line.split(", ", 3) for line in lines)]
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise ConfigError(f"run.device=cuda, but nvidia-smi finds no usable GPU ({error}). {_NO_GPU}") from None
    if visible is not None:
        names = [name for name in visible.split(",") if name]
        gpus = [gpu for gpu in gpus if any(name == gpu[0] or gpu[1].startswith(name) for name in names)]
    if not gpus:
        raise ConfigError(f"run.device=cuda, but no GPU is visible (CUDA_VISIBLE_DEVICES={visible}). {_NO_GPU}")
    return [(free * _MIB, kind) for _, _, free, kind in gpus]


def collect_garbage_rarely() -> None:
    """Importing torch makes millions of lasting objects, and Python would spend a third of that time scanning them.

    Young objects are still scanned often, which is cheap: each closed connection and each saved tensor leaves a cycle.
    """
    gc.set_threshold(2000, 100, 100)


def address_towards(peer: str) -> str:
    """This machine's address on the way to another. Connecting a datagram socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return str(probe.getsockname()[0])


def socket_environment(address: str) -> dict[str, str]:
    """Keeps collectives on the interface that holds the node's address, unless the user has chosen one."""
    interfaces = psutil.net_if_addrs().items()
    name = next((name for name, own in interfaces if any(each.address == address for each in own)), "lo")
    defaults = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}  # Without "=", NCCL takes a prefix.
    return {variable: os.environ.get(variable, value) for variable, value in defaults.items()}


def worker_environment(device: str, gpu_ids: list[str], threads: int) -> dict[str, str]:
    """Pins a worker process to its GPUs, or sizes its thread pool."""
    if device == "cpu":
        return {
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
            "GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", _SPINS),
            # torch would keep a stack trace of each of the last 2,000 collectives, which only NCCL reports on a hang.
            "TORCH_FR_BUFFER_SIZE": os.environ.get("TORCH_FR_BUFFER_SIZE", "0"),
        }
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # The order in which nvidia-smi and Ray count.
        "OMP_NUM_THREADS": str(threads),
        # Both ends of a weight broadcast must agree on these, and SGLang 0.5.23 defaults them to 0.
        "NCCL_CUMEM_ENABLE": "0",
        "NCCL_NVLS_ENABLE": "0",
    }


def huge_pages_environment() -> dict[str, str]:
    """Huge pages spare a process page faults. The user's own tunables come last, where glibc lets them win."""
    tunables = ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}


def allocator_environment(env: Mapping[str, str]) -> dict[str, str]:
    """The user's settings for torch's allocator, without expandable segments.

    SGLang's memory saver refuses them, and a trainer could share such memory only with a process that may trace it.
    """
    names = env.keys() & {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}
    return {
        name: ",".join(each for each in env[name].split(",") if "expandable_segments" not in each) for name in names
    }


def adopt_threads(env: Mapping[str, str]) -> None:
    """For a worker on a thread of the driver. How a product's sums are split, and so its bits, depends on the count."""
    if threads := env.get("OMP_NUM_THREADS"):
        import torch

        torch.get_num_threads()  # A thread's first use of torch sets its count to the process's.
        torch.set_num_threads(int(threads))


def trainer_environment(device: str, gpu_ids: list[str], own: int, threads: int) -> dict[str, str]:
    """A rank sees all of the trainer's GPUs on its node, which NCCL needs for peer-to-peer copies, and uses one."""
    pinned = {"MILES_CUDA_DEVICE": str(own), "CUDA_DEVICE_MAX_CONNECTIONS": "1"} if device == "cuda" else {}
    return worker_environment(device, gpu_ids, threads) | pinned


def resident_bytes(device: str, pids: list[int], gpus: str | None) -> int:
    """Falls by what an engine frees: its processes' own pages, or the free memory of its GPUs, negated."""
    if device == "cpu":
        return sum(info.rss - info.shared for info in (psutil.Process(pid).memory_info() for pid in pids))
    # Not by process: in a container, nvidia-smi reports the host's process ids.
    return -sum(free for free, _ in _visible_gpus(gpus))
