"""An engine's half of one update: every tensor arrives, and only then is its version confirmed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from miles.engine.engine import Engine
from miles.engine.sglang_hooks import DELTA_GAPS
from miles.errors import MilesError
from miles.weights.buckets import Bucket
from miles.weights.proof import mismatches
from miles.weights.weight_set import WeightSet


class Delivery:
    """One version on its way into one engine, which has no version until `confirm`. Transports load through this."""

    def __init__(self, engine: Engine, weights: WeightSet, version: int) -> None:
        self.engine, self._weights, self._version = engine, weights, version
        self._missing = set(weights.names)
        self.sent_bytes = 0
        self.patched: set[str] = set()  # The names in the buckets that came as deltas.
        self._flushes = weights.slot is None  # A slot's cache keys name its version, and the others' still hold.
        engine.version = None

    async def load_bucket(self, route: str, bucket: Bucket, **source: Any) -> None:
        """`source` is what SGLang's route needs to find the bucket. The last one carries the version."""
        client = self.engine.client
        await self.engine.begin_update()
        last = self._missing <= bucket.shapes.keys()
        version = str(self._version) if last else None
        await client.control(
            route, load_format="flattened_bucket", flush_cache=last and self._flushes, weight_version=version, **source
        )
        self._missing.difference_update(bucket.shapes)
        self.sent_bytes += bucket.nbytes
        self.patched.update(bucket.shapes if DELTA_GAPS in bucket.shapes else ())

    async def load_at_once(self, route: str, names: Iterable[str], **source: Any) -> None:
        """Through a route that is a whole update by itself."""
        await self.engine.client.control(route, weight_version=str(self._version), flush_cache=self._flushes, **source)
        self._missing.difference_update(names)
        self.sent_bytes += self._weights.nbytes

    async def confirm(self, checksums: Mapping[str, int] | None) -> None:
        engine = self.engine
        if self._missing:
            raise MilesError(f"Version {self._version} reached {engine.name} without {_some(sorted(self._missing))}.")
        await engine.end_update()
        served = await engine.client.version()
        if served != str(self._version):
            raise MilesError(f"{engine.name} was sent version {self._version}, and reports {served}. See {engine.log}.")
        if checksums is not None:  # SGLang skips a tensor whose name it does not know, and reports success.
            ranks = (await engine.client.control("/weights_checker", action="checksum"))["ranks"]
            if wrong := mismatches(self._weights, checksums, [rank["checksums"] for rank in ranks]):
                raise MilesError(
                    f"{engine.name} does not hold the weights of version {self._version}: it differs in "
                    f"{_some(wrong)}. "
                    "If engine.args makes it quantize or replicate weights, set weights.verify_every=0."
                    + " Or, to send no deltas, set weights.transport=broadcast."
                    * bool(self.patched)
                )
        engine.version = self._version


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
