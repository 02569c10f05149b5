"""An engine's half of one update: every tensor arrives, and only then is its version confirmed."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from miles.engine.engine import Engine
from miles.errors import MilesError
from miles.models import ModelSpec
from miles.weights.buckets import Bucket
from miles.weights.proof import mismatches


class Update:
    def __init__(self, engine: Engine, model: ModelSpec, version: int) -> None:
        self._engine, self._model, self._version = engine, model, version
        self._missing = set(_names(model))
        self._in_session = False
        engine.version = None

    async def from_handles(self, bucket: Bucket, handles: Sequence[str | None]) -> None:
        await self._load("/update_weights_from_tensor", bucket, serialized_named_tensors=handles)

    async def from_broadcast(self, bucket: Bucket, group: str) -> None:
        layout = {"names": list(bucket.shapes), "shapes": list(bucket.shapes.values())}
        dtypes = [bucket.dtype] * len(bucket.shapes)
        await self._load("/update_weights_from_distributed", bucket, group_name=group, dtypes=dtypes, **layout)

    async def from_disk(self, folder: Path, buckets: Sequence[Bucket]) -> None:
        source = {"model_path": str(folder), "load_format": "safetensors"}
        await self._engine.client.control("/update_weights_from_disk", weight_version=str(self._version), **source)
        self._missing -= {name for bucket in buckets for name in bucket.shapes}

    async def confirm(self, checksums: Mapping[str, int] | None) -> None:
        engine = self._engine
        if self._missing:
            raise MilesError(f"Version {self._version} reached {engine.name} without {_some(sorted(self._missing))}.")
        if self._in_session:
            await engine.client.control("/end_weight_update")
        served = (await engine.client.info())["weight_version"]
        if served != str(self._version):
            raise MilesError(f"{engine.name} was sent version {self._version}, and reports {served}. See {engine.log}.")
        if checksums is not None:  # SGLang skips a tensor whose name it does not know, and reports success.
            ranks = (await engine.client.control("/weights_checker", action="checksum"))["ranks"]
            if wrong := mismatches(checksums, [rank["checksums"] for rank in ranks], self._model):
                raise MilesError(
                    f"{engine.name} does not hold the weights of version {self._version}: it differs in "
                    f"{_some(wrong)}. "
                    "If engine.args makes it quantize or replicate weights, set weights.verify_every=0."
                )
        engine.version = self._version

    async def _load(self, route: str, bucket: Bucket, **source: Any) -> None:
        client = self._engine.client
        if not self._in_session:
            await client.control("/begin_weight_update")
            self._in_session = True
        last = self._missing <= bucket.shapes.keys()
        version = str(self._version) if last else None
        await client.control(route, load_format="flattened_bucket", flush_cache=last, weight_version=version, **source)
        self._missing.difference_update(bucket.shapes)


@functools.cache
def _names(model: ModelSpec) -> frozenset[str]:
    return frozenset(model.tensors())


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
