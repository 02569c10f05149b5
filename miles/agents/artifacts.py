"""The files that go from an agent's sandbox to a separate verifier's.

The agent may have replaced its sandbox's `tar`. So an archive is never unpacked on the host: it is copied entry by
entry, without whatever could reach beyond its artifact.
"""

import contextlib
import io
import posixpath
import tarfile
from pathlib import Path, PurePosixPath

from miles.agents.sandbox.disk import BLOCK
from miles.agents.task import Artifact

# A folder's first entry is ".". A file is one entry, "./NAME".
_PACK = (
    'path=$1; shift; if [ -d "$path" ]; then cd "$path" && tar -cf - "$@" .; '
    'elif [ -e "$path" ]; then cd "${path%/*}/" && tar -cf - "./${path##*/}"; fi'
)
# As in Harbor, a folder replaces what the verifier's image has there, and any user can write where an artifact goes.
_UNPACK = (
    'for path; do case $path in */) [ -d "$path" ] || rm -f "${path%/}"; '
    'rm -rf "$path"* "$path".[!.]* "$path"..?*;; esac; mkdir -p "${path%/*}/"; chmod a+rwx "${path%/*}/"; done; '
    "tar -xof - -C /"
)
_MAX_HEADER_BYTES = 2**20
_MAX_ENTRIES = 10**6


class TooLarge(Exception):
    """The artifacts are more than a sandbox may hold."""


def pack_command(artifact: Artifact) -> list[str]:
    return ["sh", "-c", _PACK, "-", artifact.path, *(f"--exclude={pattern}" for pattern in artifact.exclude)]


def unpack_command(paths: list[str]) -> list[str]:
    return ["sh", "-c", _UNPACK, "-", *paths]


class _SmallReads(io.FileIO):
    """tarfile reads an extended header whole, however long it claims to be."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= _MAX_HEADER_BYTES:
            raise tarfile.ReadError("a header is too long")
        return super().read(size)


class Bundle:
    """One archive of all the artifacts, by their whole paths. In `paths`, a folder ends in a slash."""

    def __init__(self, archive: tarfile.TarFile, max_bytes: int) -> None:
        self.paths: list[str] = []
        self._archive, self._room = archive, max_bytes
        self._types: dict[PurePosixPath, bytes] = {}

    def add(self, artifact: Artifact, packed: Path) -> None:
        """Takes what `pack_command` wrote, as far as it can be read. An artifact that is missing is no error."""
        root = PurePosixPath(artifact.path)
        with (
            contextlib.suppress(tarfile.TarError, ValueError, OverflowError, RecursionError),
            _SmallReads(packed) as file,
            tarfile.open(fileobj=file, mode="r:") as source,
        ):
            is_folder = (first := source.next()) is not None and first.isdir()
            for entry in source:
                if entry is first:
                    self.paths.append(artifact.path + "/" * is_folder)
                is_whole = 0 <= entry.size <= packed.stat().st_size - entry.offset_data
                if is_whole and (safe := self._safe(entry, root if is_folder else root.parent, root)):
                    self._room -= max(safe.size, BLOCK)
                    self._archive.addfile(safe, source.extractfile(entry) if safe.isreg() else None)
                if self._room < 0 or len(source.members) > _MAX_ENTRIES:  # type: ignore[attr-defined]
                    raise TooLarge
                if not is_folder:
                    break

    def _safe(self, entry: tarfile.TarInfo, base: PurePosixPath, root: PurePosixPath) -> tarfile.TarInfo | None:
        """Without owner and setuid. Only a folder that has come before can be a parent, so none is a link."""
        path = base / entry.name
        has_place = self._types.get(path.parent) == tarfile.DIRTYPE and path.is_relative_to(root)
        if path == root:  # It may lie in an earlier artifact.
            has_place = tarfile.SYMTYPE not in map(self._types.get, path.parents)
        if ".." in path.parts or path in self._types or not has_place:
            return None
        safe = tarfile.TarInfo(str(path).lstrip("/"))
        safe.mtime, safe.mode = entry.mtime, 0o755 if entry.isdir() or entry.mode & 0o100 else 0o644
        if entry.isdir():
            safe.type = tarfile.DIRTYPE
        elif entry.isreg() and not entry.issparse():
            safe.size = entry.size
        elif entry.islnk() and self._types.get(base / entry.linkname) == tarfile.REGTYPE:
            safe.type, safe.linkname = tarfile.LNKTYPE, str(base / entry.linkname).lstrip("/")
        elif entry.issym() and path != root and _stays_inside(path, entry.linkname, root):
            safe.type, safe.linkname = tarfile.SYMTYPE, entry.linkname
        else:
            return None
        self._types[path] = safe.type
        return None if safe.isdir() and path == root else safe  # `unpack_command` makes that one.


def _stays_inside(link: PurePosixPath, target: str, root: PurePosixPath) -> bool:
    """It may go up only at first: after a name, which may be another link, ".." could lead anywhere."""
    parts = PurePosixPath(target).parts
    ups = parts.count("..")
    is_plain = not posixpath.isabs(target) and ".." not in parts[ups:]
    return is_plain and ups <= len(link.parent.relative_to(root).parts)
