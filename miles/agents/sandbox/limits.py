"""Holds a sandbox to the limits in its spec.

They are measured, since no limit of the kernel's holds everywhere: cgroups are seldom writable, RLIMIT_AS breaks
runtimes that reserve address space, and RLIMIT_NPROC does not bind root. The kernel's limits are set a little higher,
where they exist, to stop what grows faster than it is measured.
"""

import abc
import os
import shutil
import threading
import time

import psutil

from miles.agents.sandbox.base import Outage, Sandbox, SandboxFailure
from miles.agents.sandbox.cgroup import MemoryGroup
from miles.agents.sandbox.disk import filled_bytes
from miles.agents.sandbox.processes import Census, tmpfs_mounts

MEMORY, PROCESSES, DISK = "memory_limit", "process_limit", "disk_limit"
OPTIONS = {MEMORY: "agent.max_memory_gib", PROCESSES: "agent.max_processes", DISK: "agent.max_disk_gib"}
FIRST_TO_BE_KILLED = 1000  # As an oom_score_adj: a host that is out of memory keeps the trainer.
_COUNT_S, _CENSUS_S, _SLOWEST_CENSUS_S, _WALK_S = 0.05, 0.25, 1.0, 2.0
_REST = 400  # A measurement that is not urgent waits this many times as long as the last one took.
_MAX_FAILURES = 5
_OVERSHOOT_BYTES = 2**30
_RESERVE_SHARE, _RESERVE_BYTES = 0.05, 4 * 2**30  # The smaller is what a host keeps free of its memory and its disk.
_SMALL_SHARE = 32  # An attempt that takes less than this part of its limit is not what fills a host.


def hard_bytes(limit: int) -> int:
    return limit + max(limit // 4, 2**26)


def hard_processes(limit: int) -> int:
    return limit + max(limit // 4, 64)


def _is_nearly_full(total: int, free: int) -> bool:
    return free < min(_RESERVE_SHARE * total, _RESERVE_BYTES)


def _crowded_out(what: str) -> SandboxFailure:
    """Attempts that each keep their limits can fill a host together. That is no fault of one, so it is not scored."""
    return Outage(f"The node is nearly out of {what}, so this attempt was ended. Lower agent.max_concurrent.")


class Measured(Sandbox):
    """A sandbox whose processes and files can be seen from the runner's host."""

    memory_group: MemoryGroup | None = None

    @abc.abstractmethod
    def process_folders(self) -> list[str]:
        """The folder of each of its processes in a /proc."""

    @abc.abstractmethod
    def stored_bytes(self) -> int:
        """The size of the files that it has written. It may be slow, and is called from another thread."""

    def disks(self) -> list[str]:
        """A path on each file system that holds those files."""
        return [self.spec.scratch]


class Watch:
    """A watch that says which limit a sandbox has passed. This one is for a plug-in, which keeps its limits itself."""

    def poll(self) -> str | None:
        """To be called often. It measures only what is due."""
        return None

    def settle(self) -> str | None:
        """Measures everything now."""
        return None

    def make_room_for_tests(self) -> None:
        """Lets the tests write as much as the agent could, since its files stay."""

    def close(self) -> None:
        """Returns once nothing reads the sandbox."""


class MeasuringWatch(Watch):
    """The watch over a built-in sandbox."""

    def __init__(self, sandbox: Measured) -> None:
        self._sandbox, self._spec = sandbox, sandbox.spec
        self._foreign = frozenset(tmpfs_mounts("/proc/self"))
        self._disk = _DiskGauge(sandbox, self._foreign)
        self._count_at = self._census_at = time.monotonic() + _COUNT_S
        self._times_full = 0

    def poll(self) -> str | None:
        if (now := time.monotonic()) < self._count_at:
            return None
        self._count_at = now + _COUNT_S
        if self._has_too_many_processes():
            return PROCESSES
        if now < self._census_at:
            return None
        started = time.thread_time()
        passed = self._take_census() or self._disk.poll()
        self._census_at = now + min(max(_CENSUS_S, _REST * (time.thread_time() - started)), _SLOWEST_CENSUS_S)
        return passed

    def settle(self) -> str | None:
        passed, passed_on_disk = self._take_census(), self._disk.settle()
        return passed or passed_on_disk

    def make_room_for_tests(self) -> None:
        limit = self._spec.max_disk_bytes
        self._disk.limit = limit + min(self._disk.used, limit + _OVERSHOOT_BYTES)

    def close(self) -> None:
        self._disk.wait()

    def _has_too_many_processes(self) -> bool:
        """Forks multiply too fast to wait for a census. /proc has a link for each process of the host."""
        limit = self._spec.max_processes
        return os.stat("/proc").st_nlink > limit and len(self._sandbox.process_folders()) > limit

    def _take_census(self) -> str | None:
        census, limit = Census(self._sandbox.process_folders(), self._foreign), self._spec.max_memory_bytes
        if group := self._sandbox.memory_group:
            before, self._times_full = self._times_full, group.times_full()
            if self._times_full > before or group.used_bytes() > limit:
                return MEMORY
        elif census.memory_exceeds(limit):
            return MEMORY
        host = psutil.virtual_memory()
        if _is_nearly_full(host.total, host.available) and census.memory_exceeds(limit // _SMALL_SHARE):
            raise _crowded_out("memory")
        return PROCESSES if census.threads() > self._spec.max_processes else None


class _DiskGauge:
    """A sandbox's files, added up on a thread: at leisure, and at once if the disk grows by all that it had left."""

    def __init__(self, sandbox: Measured, foreign: frozenset[int]) -> None:
        self.limit, self.used = sandbox.spec.max_disk_bytes, 0
        self._sandbox, self._foreign = sandbox, foreign
        self._filled, self._growth = filled_bytes(sandbox.disks()), 0
        self._walk_at = time.monotonic() + _WALK_S
        self._walker: threading.Thread | None = None
        self._failures: list[Exception] = []

    def poll(self) -> str | None:
        self._note_growth()
        if self._walker and self._walker.is_alive():
            return None
        is_due = self.used + self._growth > self.limit or time.monotonic() > self._walk_at or bool(self._failures)
        passed, disk = self._passed(), shutil.disk_usage(self._sandbox.spec.scratch)
        if not passed and _is_nearly_full(disk.total, disk.free):
            if self.used > self.limit // _SMALL_SHARE:
                raise _crowded_out("disk")
            is_due = is_due or self._growth > self.limit // _SMALL_SHARE
        if not passed and is_due:
            self._growth, self._walker = 0, threading.Thread(target=self._walk, name="disk", daemon=True)
            self._walker.start()
        return passed

    def settle(self) -> str | None:
        self.wait()
        self._note_growth()
        self._growth = 0
        self._walk()
        return self._passed()

    def wait(self) -> None:
        if self._walker:
            self._walker.join()

    def _note_growth(self) -> None:
        before, self._filled = self._filled, filled_bytes(self._sandbox.disks())
        self._growth += abs(self._filled - before)  # What others delete can hide what it writes.

    def _passed(self) -> str | None:
        if len(self._failures) >= _MAX_FAILURES:
            raise SandboxFailure(f"The sandbox's files cannot be measured: {self._failures[0]}")
        return DISK if self.used > self.limit else None

    def _walk(self) -> None:
        started = time.monotonic()
        try:
            stored = self._sandbox.stored_bytes()
            self.used = stored + Census(self._sandbox.process_folders(), self._foreign).deleted_bytes()
            self._failures = []
        except Exception as failure:  # A container runtime may give up when a file goes as it counts.
            self._failures.append(failure)
        self._walk_at = started + max(_WALK_S, _REST * (time.monotonic() - started))


def watch_over(sandbox: Sandbox) -> Watch:
    return MeasuringWatch(sandbox) if isinstance(sandbox, Measured) else Watch()
