"""Calls many workers through a few. A call costs the driver half a millisecond, and a sync makes dozens a rank."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from miles.cluster.handle import W, WorkerHandle, gather

FAN_OUT = 32

T = TypeVar("T")


def in_shares(items: Sequence[T]) -> list[Sequence[T]]:
    """One for each relay."""
    return [items[first : first + FAN_OUT] for first in range(0, len(items), FAN_OUT)]


class Relay(Generic[W]):
    """A worker that holds other workers' handles."""

    def __init__(self, handles: Sequence[WorkerHandle[W]]) -> None:
        self._handles = handles

    def call_all(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The first failure rises at once and as it is, without waiting for workers that it has left stuck."""
        return asyncio.run(gather(handle.call(method, *args, **kwargs) for handle in self._handles))

    def call_each(self, method: Callable[..., Any], stored: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """With an argument for each worker. Those are from `stored`, so their contents do not pass through here."""
        pairs = zip(self._handles, stored, strict=True)
        return asyncio.run(gather(handle.call(method, argument, **kwargs) for handle, argument in pairs))
