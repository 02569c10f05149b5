"""A trainer rank broadcasts to an engine on other devices. The driver imports this, so torch is imported late."""

import contextlib
import functools
import os
import secrets
import socket
from collections.abc import Awaitable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from miles.cluster.handle import gather
from miles.cluster.placement import Placement
from miles.devices.host import collective_backend
from miles.engine.client import EngineLost
from miles.trainer.group import RankGroup
from miles.weights.buckets import Bucket
from miles.weights.delivery import Delivery
from miles.weights.sender import SendingWorker
from miles.weights.transports.base import Staged, Transport

if TYPE_CHECKING:
    from torch import Tensor

_CONNECT_S = 300.0


class Broadcast(Transport):
    """Sends through a gloo or NCCL group. Each engine has its own, so that one's death stalls no other."""

    name = "broadcast"
    _group = ""  # Its name, while there is one.
    _start = 0  # Which start of the engine joined it.

    @staticmethod
    def choose_senders(placement: Placement, engine: int) -> tuple[int, ...]:
        return (engine % len(placement.trainer),)

    async def connect(self) -> None:
        engine, ranks, [rank] = self.engine, self._ranks, self.senders
        if self._group and self._start == engine.starts:
            return
        await self.disconnect()
        name, size = f"weights-{secrets.token_hex(8)}", 1 + len(engine.devices)
        host = self._placement.nodes[self._placement.trainer[rank].node].address
        backend, timeout_s = collective_backend(engine.setup.spec.device), min(_CONNECT_S, engine.setup.timeout_s)
        create = functools.partial(_Group, name, host, size, backend, timeout_s)
        port = await ranks.one(rank, SendingWorker.open_channel, name, create)
        self._group, self._start = name, engine.starts
        joining = engine.client.control(
            "/init_weights_update_group",
            master_address=host,
            master_port=port,
            rank_offset=1,
            world_size=size,
            group_name=name,
            backend=backend,
        )
        failure, _ = await gather([ranks.one(rank, SendingWorker.connect_channel, name), joining])
        if failure:
            raise EngineLost(f"{engine.name} did not join its broadcast group: {failure}")

    def send(self, ranks: RankGroup[SendingWorker], index: int) -> Sequence[Awaitable[None]]:
        return [ranks.one(self.senders[0], SendingWorker.send, index, self._group)]

    async def receive(self, delivery: Delivery, bucket: Bucket, staged: Staged) -> None:
        names, shapes = list(bucket.shapes), list(bucket.shapes.values())
        layout = {"names": names, "shapes": shapes, "dtypes": list(bucket.dtypes.values())}
        await delivery.load_bucket("/update_weights_from_distributed", bucket, group_name=self._group, **layout)

    async def disconnect(self) -> None:
        if name := self._group:
            self._group = ""
            await self._ranks.one(self.senders[0], SendingWorker.close_channel, name)


class _Group:
    """The `Channel` on the trainer rank: its end of a process group with one engine, outside its own groups."""

    def __init__(self, name: str, host: str, size: int, backend: str, timeout_s: float) -> None:
        from torch.distributed import TCPStore

        self._name, self._size, self._backend, self._timeout = name, size, backend, timedelta(seconds=timeout_s)
        listener = socket.create_server((host, 0))  # torch's own would listen on every interface.
        self.port: int = listener.getsockname()[1]
        self._store = TCPStore(
            host, self.port, size, True, self._timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self._group: Any = None
        self._sending: list[Any] = []

    def connect(self) -> None:
        """As SGLang 0.5.23 does on its side: torch has no public way to make a group with outsiders."""
        from unittest import mock

        from torch.distributed import Backend, PrefixStore, distributed_c10d

        store, name = PrefixStore(self._name, self._store), distributed_c10d.GroupName(self._name)
        # When an engine dies, NCCL's watchdog is to end this group and not the trainer.
        with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
            group, _ = distributed_c10d._new_process_group_helper(
                self._size, 0, [], Backend(self._backend), store, group_name=name, timeout=self._timeout
            )
        distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(self._size)}
        self._group = group

    def send(self, flat: "Tensor") -> None:
        from torch.distributed import broadcast

        with contextlib.suppress(RuntimeError):  # The driver learns of a failed send from the engine.
            self._sending.append(broadcast(flat, group_src=0, group=self._group, async_op=True))

    def wait(self, keep: int = 0) -> None:
        while len(self._sending) > keep:
            with contextlib.suppress(RuntimeError):
                self._sending.pop(0).wait()

    def close(self) -> None:
        from torch.distributed import destroy_process_group

        if self._group is not None:
            self._group.abort()
            destroy_process_group(self._group)
