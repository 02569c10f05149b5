"""Reads a checkpoint's tensors. It verifies all that it reads, and runs no code of the checkpoint's.

torch's own reader unpickles `.metadata` freely, and ignores the CRC that `torch.save` writes with each tensor.
"""

import io
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from miles.errors import DamagedCheckpoint, MilesError

_METADATA, _COMMON = ".metadata", "common.pt"
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "TensorStorageMetadata",
        "TensorProperties",
        "ChunkStorageMetadata",
        "MetadataIndex",
        "StorageMeta",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32", "bfloat16"},
    "pathlib": {"PosixPath"},
}


class Reader(dcp.FileSystemReader):
    """The reader of one model's folder in a checkpoint."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder = folder
        with _reading(folder / _METADATA):
            self._metadata: Metadata = _Unpickler(io.BytesIO((folder / _METADATA).read_bytes())).load()
            entries = self._metadata.state_dict_metadata.items()
            self.shapes = {name: tuple(entry.size) for name, entry in entries if type(entry) is TensorStorageMetadata}
            self._stored = list(self._metadata.storage_data.values())
            if len(self.shapes) < len(entries) or any("/" in each.relative_path for each in self._stored):
                raise ValueError("it lists something other than this folder's tensors")

    def load(self, tensors: dict[str, Any], **options: Any) -> None:
        """Fills them in place. `options` are those of torch's `load`."""
        try:
            dcp.load(tensors, storage_reader=self, **options)
        except dcp.CheckpointException as error:  # It is not an Exception.
            if known := [cause for cause, _ in error.failures.values() if isinstance(cause, MilesError)]:
                raise known[0] from None
            raise RuntimeError(f"Cannot read the checkpoint {self._folder}: {error}") from None

    def read_common(self) -> dict[str, Any]:
        """What is saved beside the tensors."""
        with _reading(self._folder / _COMMON):
            return dict(_load(_verified((self._folder / _COMMON).read_bytes())))

    def verify(self) -> None:
        """Reads every tensor, and keeps none."""
        for stored in self._stored:
            self._read(stored)

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        for item in plan.items:
            stored = self._metadata.storage_data[item.storage_index]
            with _reading(self._folder / stored.relative_path):
                tensor: Tensor = _load(self._read(stored))
                part = tensor[tuple(slice(a, a + n) for a, n in zip(item.storage_offsets, item.lengths, strict=True))]
            target = planner.resolve_tensor(item).detach()
            target.copy_(part.view(target.shape))
            planner.commit_tensor(item, target)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _read(self, stored: Any) -> io.BytesIO:
        path = self._folder / stored.relative_path
        with _reading(path), path.open("rb") as file:
            file.seek(stored.offset)
            if len(data := file.read(stored.length)) < stored.length:
                raise DamagedCheckpoint.at(path, "is cut short")
            return _verified(data)


def verify_checkpoint(folder: Path) -> None:
    """The policy's folder, and those of the other models in it."""
    for each in [folder, *(path.parent for path in folder.glob(f"*/{_METADATA}"))]:
        reader = Reader(each)
        reader.read_common()
        reader.verify()


class _Unpickler(pickle.Unpickler):
    """Reads a checkpoint's index, and refuses any class that an index does not need."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which miles does not do")
        return super().find_class(module, name)


def _verified(data: bytes) -> io.BytesIO:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile("a checksum does not match")
    return io.BytesIO(data)


def _load(saved: io.BytesIO) -> Any:
    try:
        return torch.load(saved, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # torch's message says how to run it anyway.
        raise ValueError("it holds more than tensors and numbers") from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A disk that does not answer, or a lack of memory, says nothing about the checkpoint."""
    try:
        yield
    except (MilesError, MemoryError):
        raise
    except FileNotFoundError:
        raise DamagedCheckpoint.at(path, "is missing") from None
    except OSError as error:
        raise MilesError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:
        if "allocate memory" in str(error):  # torch has no type for it.
            raise
        raise DamagedCheckpoint.at(path, f"cannot be read ({error})") from None
