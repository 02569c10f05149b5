"""Several adapters in one engine. Each has a slot, which its tensors' names and its requests' cache keys name."""

import bisect
import secrets
from dataclasses import dataclass, field


def in_slot(name: str, slot: int | None) -> str:
    """A tensor's or a parameter's name. An engine's only adapter has no slot."""
    return name if slot is None else f"{name}@{slot}"


def split_slot(name: str) -> tuple[str, int | None]:
    own, _, slot = name.partition("@")
    return own, int(slot) if slot else None


def read_key(key: str | None) -> tuple[int, float]:
    """The slot and the scale in a request's cache key."""
    if not key:
        raise RuntimeError("A request names no adapter, and would sample from the base.")
    slot, scale, *_ = key.split()
    return int(slot), float(scale)


@dataclass(eq=False)
class Slot:
    """One job's adapter in shared engines, whose own version rises whenever any of their adapters changes."""

    index: int
    scale: float
    _salt: str = field(default_factory=lambda: secrets.token_hex(8))
    _since: list[int] = field(default_factory=list)  # The engines' version at each of `_versions`.
    _versions: list[int] = field(default_factory=list)

    def add_version(self, version: int, since: int) -> None:
        self._since.append(since)
        self._versions.append(version)

    def version_at(self, engine_version: int) -> int:
        count = bisect.bisect(self._since, engine_version)
        assert count, "a job asks for tokens only once it has published"
        return self._versions[count - 1]

    def key_at(self, engine_version: int) -> str:
        """SGLang's `extra_key`, which divides the prefix cache. It also chooses the adapter, so the two agree."""
        return f"{self.index} {self.scale!r} {self._salt} {self.version_at(engine_version)}"

    def forget_cache(self) -> None:
        self._salt = secrets.token_hex(8)
