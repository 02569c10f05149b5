"""What a sandbox's processes hold. A process is named by its folder in a /proc, and may end at any moment."""

import contextlib
import functools
import mmap
import os
import re
import stat
from collections.abc import Iterator, Sequence

import psutil

_NUMBER = re.compile(r"(?m)^(\w+):[ \t]+(\d+)")
_MEMORY_FIELDS = ("VmSize", "VmHWM", "VmPTE", "RssAnon", "RssFile", "RssShmem")
_INODE_BYTES = 1024  # What the kernel itself charges a tmpfs for one.


class Census:
    """One look at a sandbox's processes. `foreign` are the devices of the tmpfs mounts that are not its own."""

    def __init__(self, processes: Sequence[str], foreign: frozenset[int]) -> None:
        self._statuses = {process: _read_numbers(f"{process}/status") for process in processes}
        self._foreign = foreign

    def threads(self) -> int:
        return sum(status.get("Threads", 0) for status in self._statuses.values())

    def memory_exceeds(self, limit: int) -> bool:
        """Resident sizes count a page once for each fork that shares it. Shares are right, and slow to read."""
        files = sum(self._tmpfs.values()) + sum(size for device, size in self._deleted() if device == _memfd_device())
        owners = {process: status for process, status in self._statuses.items() if not self._borrows(process)}
        resident = [_resident(status) for status in owners.values()]
        return _total(resident, files) > limit and _total([_share(process) for process in owners], files) > limit

    def deleted_bytes(self) -> int:
        """Of the files on disk that have no name left, and are still open."""
        in_memory = {_memfd_device(), *self._tmpfs}
        return sum(size for device, size in self._deleted() if device not in in_memory)

    def _borrows(self, process: str) -> bool:
        """Between vfork and exec, a child shows its parent's memory as its own."""
        status = self._statuses[process]
        parent = self._statuses.get(f"{os.path.dirname(process)}/{status.get('PPid')}", {})
        return all(status.get(name) == parent.get(name) for name in _MEMORY_FIELDS)

    def _deleted(self) -> list[tuple[int, int]]:
        found = {}
        for process in self._statuses:
            for number in _names(f"{process}/fd"):
                with contextlib.suppress(OSError):
                    facts = os.stat(f"{process}/fd/{number}")
                    if stat.S_ISREG(facts.st_mode) and not facts.st_nlink:
                        found[facts.st_dev, facts.st_ino] = facts.st_blocks * 512
        return [(device, size) for (device, _), size in found.items()]

    @functools.cached_property
    def _tmpfs(self) -> dict[int, int]:
        """Bytes by device. A process may have made a mount namespace of its own, and mounted more there."""
        namespaces, used = {}, {}
        for process in self._statuses:
            with contextlib.suppress(OSError):
                namespaces[os.readlink(f"{process}/ns/mnt")] = process
        for process in namespaces.values():
            for device, target in tmpfs_mounts(process).items():
                with contextlib.suppress(OSError):
                    if device not in self._foreign and os.stat(path := f"{process}/root{target}").st_dev == device:
                        used[device] = _tmpfs_bytes(os.statvfs(path))
        return used


def listed_in(proc: str) -> list[str]:
    """The processes of a sandbox that has a /proc of its own. Until it is set up, that path leads to the host's."""
    with contextlib.suppress(OSError):
        folder = os.open(proc, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if os.fstat(folder).st_dev != os.stat("/proc").st_dev:
                return [f"{proc}/{name}" for name in os.listdir(folder) if name.isdigit()]
        finally:
            os.close(folder)
    return []


def descendants(pid: int) -> list[str]:
    if not os.path.exists("/proc/thread-self/children"):  # A kernel option. psutil reads every process of the host.
        with contextlib.suppress(psutil.NoSuchProcess):
            return [f"/proc/{child.pid}" for child in psutil.Process(pid).children(recursive=True)]
    found = [f"/proc/{pid}"]
    for process in found:
        for thread in _names(f"{process}/task"):
            found += [f"/proc/{child}" for child in read_text(f"{process}/task/{thread}/children").split()]
    return found[1:]


def start_time(pid: int) -> str:
    """Empty if there is no such process."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[19] if fields else ""


def tmpfs_mounts(process: str) -> dict[int, str]:
    """Where each tmpfs is mounted, by device."""
    mounts: dict[int, str] = {}
    for line in read_text(f"{process}/mountinfo").split("\n"):
        if " - tmpfs " in line:
            _, _, device, _, target, _ = line.split(" ", 5)
            target = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), target)
            mounts.setdefault(os.makedev(*map(int, device.split(":"))), target)
    return mounts


def read_text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _read_numbers(path: str) -> dict[str, int]:
    return {name: int(value) for name, value in _NUMBER.findall(read_text(path))}


def _names(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        yield from os.listdir(folder)


def _resident(status: dict[str, int]) -> tuple[int, int]:
    """Private and shared KiB. The pages of files on disk are left out, because the kernel can take them back."""
    return status.get("RssAnon", 0) + status.get("VmSwap", 0), status.get("RssShmem", 0)


def _share(process: str) -> tuple[int, int]:
    if not (rollup := _read_numbers(f"{process}/smaps_rollup")):  # It has ended, or does not let us look.
        return _resident(_read_numbers(f"{process}/status"))
    return rollup.get("Pss_Anon", rollup["Pss"]) + rollup["SwapPss"], rollup.get("Pss_Shmem", 0)


def _total(sizes: Sequence[tuple[int, int]], file_bytes: int) -> int:
    """A file in memory that is also mapped shows in both of the shared figures."""
    private, mapped = sum(size for size, _ in sizes), sum(size for _, size in sizes)
    return private * 1024 + max(mapped * 1024, file_bytes)


def _tmpfs_bytes(tmpfs: os.statvfs_result) -> int:
    return (tmpfs.f_blocks - tmpfs.f_bfree) * tmpfs.f_frsize + (tmpfs.f_files - tmpfs.f_ffree) * _INODE_BYTES


@functools.cache
def _memfd_device() -> int:
    """Python may be built without `memfd_create`. A shared anonymous mapping lies on the same device."""
    with mmap.mmap(-1, 1):
        found = re.search(r"(?m) (\w+):(\w+) \d+ +/dev/zero \(deleted\)$", read_text("/proc/self/maps"))
    return os.makedev(int(found[1], 16), int(found[2], 16)) if found else -1
