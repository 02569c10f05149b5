"""The trainer's end of a process group with one engine, outside the trainer's own groups."""

import contextlib
import os
import socket
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


class BroadcastGroup:
    def __init__(self, name: str, host: str, size: int, timeout_s: float) -> None:
        self._name, self._size, self._timeout = name, size, timedelta(seconds=timeout_s)
        listener = socket.create_server((host, 0))  # torch's own would listen on every interface.
        self.port: int = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, self.port, size, True, self._timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self._group: Any = None
        self._sending: list[Any] = []

    def connect(self, backend: str) -> None:
        """As SGLang 0.5.23 does on its side: torch has no public way to make a group with outsiders."""
        store = dist.PrefixStore(self._name, self._store)
        name = distributed_c10d.GroupName(self._name)
        # When an engine dies, NCCL's watchdog is to end this group and not the trainer.
        with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
            group, _ = distributed_c10d._new_process_group_helper(
                self._size, 0, [], dist.Backend(backend), store, group_name=name, timeout=self._timeout
            )
        distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(self._size)}
        self._group = group

    def send(self, flat: torch.Tensor) -> None:
        with contextlib.suppress(RuntimeError):  # The driver learns of a failed send from the engine.
            self._sending.append(dist.broadcast(flat, group_src=0, group=self._group, async_op=True))

    def wait(self, keep: int = 0) -> None:
        """Waits for all but the last `keep` sends."""
        while len(self._sending) > keep:
            with contextlib.suppress(RuntimeError):
                self._sending.pop(0).wait()

    def close(self) -> None:
        if self._group is not None:
            self._group.abort()
            dist.destroy_process_group(self._group)
