"""How much a folder holds, while a program that we do not trust is changing it."""

import contextlib
import os
import stat
from collections.abc import Generator, Iterable

BLOCK = 4096  # The least that a file counts for, so that a limit on bytes also spares the disk's inodes.
_MAX_DEPTH = 2048  # Each level holds two descriptors.
_MAX_STEPS = 256
_UNMEASURABLE = 2**62
_READABLE = stat.S_IRUSR | stat.S_IXUSR

_Level = Generator[tuple[int, str, os.stat_result], None, None]


def folder_bytes(path: str) -> int:
    """Follows no link, and counts a file once however many names it has."""
    total, linked, levels = 0, set(), [_entries(None, path)]
    try:
        while levels:
            if not (entry := next(levels[-1], None)):
                levels.pop()
                continue
            parent, name, facts = entry
            size = facts.st_blocks * 512
            if stat.S_ISDIR(facts.st_mode):
                if len(levels) >= _MAX_DEPTH:
                    return _UNMEASURABLE
                levels.append(_entries(parent, name))
            elif facts.st_nlink > 1:
                if facts.st_ino in linked:
                    continue
                linked.add(facts.st_ino)
            total += max(size, BLOCK)
        return total
    finally:
        for level in levels:
            level.close()


def filled_bytes(paths: Iterable[str]) -> int:
    """What everyone has stored on the file systems of these paths. Only a change in it means anything."""
    filled = {}
    for path in paths:
        with contextlib.suppress(OSError):
            disk = os.statvfs(path)
            blocks, inodes = disk.f_blocks - disk.f_bfree, disk.f_files - disk.f_ffree
            filled[disk.f_fsid, disk.f_blocks] = blocks * disk.f_frsize + inodes * BLOCK
    return sum(filled.values())


def open_inside(root: int, path: str) -> int:
    """A folder of a container, with links followed as they are there. Here, one could lead to the host's files."""
    inside, names = "/", path.split("/")
    for _ in range(_MAX_STEPS):
        if not names:
            return os.open(f".{inside}", os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=root)
        step = os.path.normpath(os.path.join(inside, names.pop(0)))
        if os.path.islink(link := f"/proc/self/fd/{root}/.{step}"):
            target = os.readlink(link)
            inside, names = "/" if target.startswith("/") else inside, [*target.split("/"), *names]
        else:
            inside = step
    raise OSError(f"{path} has too many links.")


def _entries(parent: int | None, name: str) -> _Level:
    """By descriptor, because a path can be too long, or be swapped for a link. A locked folder is opened meanwhile."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        folder = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        stack.callback(os.close, folder)
        path = f"/proc/self/fd/{folder}"
        if not os.access(path, os.R_OK | os.X_OK):
            mode = stat.S_IMODE(os.fstat(folder).st_mode)
            os.chmod(path, mode | _READABLE)
            stack.callback(os.chmod, path, mode)
        for entry in stack.enter_context(os.scandir(path)):
            with contextlib.suppress(OSError):
                yield folder, entry.name, os.lstat(entry.name, dir_fd=folder)
