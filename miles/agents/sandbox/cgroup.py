"""The kernel's own account of a container's memory."""

import mmap
from dataclasses import dataclass

from miles.agents.sandbox.processes import read_text


@dataclass(frozen=True)
class MemoryGroup:
    """A memory cgroup of either version, which is only read."""

    folder: str
    is_v1: bool

    def used_bytes(self) -> int:
        """Without the cache of files on disk, which the kernel can take back."""
        counts = self._counts("memory.stat")
        return counts.get("total_rss", counts.get("anon", 0)) + counts.get("total_shmem", counts.get("shmem", 0))

    def times_full(self) -> int:
        """A kill because the host itself was out of memory is not the sandbox's doing, and is not counted."""
        if not self.is_v1:
            return self._counts("memory.events").get("oom", 0)
        peak, limit = (_number(f"{self.folder}/memory.{name}_in_bytes") for name in ("max_usage", "limit"))
        return self._counts("memory.oom_control").get("oom_kill", 0) if peak > 0.95 * limit else 0

    def _counts(self, name: str) -> dict[str, int]:
        return {key: int(value) for key, value in map(str.split, read_text(f"{self.folder}/{name}").splitlines())}


def memory_group(root: str, limit: int) -> MemoryGroup | None:
    """The cgroup that the container at `root` sees, if it has the limit that we asked for. Any other is not its own."""
    mounted = f"{root}/sys/fs/cgroup"
    for folder, name in ((mounted, "memory.max"), (f"{mounted}/memory", "memory.limit_in_bytes")):
        if _number(f"{folder}/{name}") == limit - limit % mmap.PAGESIZE:
            return MemoryGroup(folder, is_v1=folder != mounted)
    return None


def _number(path: str) -> int:
    return int(text) if (text := read_text(path).strip()).isdigit() else 0
