"""Megatron distributed checkpoints that do not depend on the layout.

A checkpoint holds each weight's `<name>`, `exp_avg.<name>` and `exp_avg_sq.<name>`, unpadded and in float32. Each
rank writes and reads only its own boxes of them. Megatron's reshardable format for its optimizer would instead
gather the whole state on every data-parallel rank.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.strategies.base import SaveShardedStrategy
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor

from miles.trainer.rank.network import Network
from miles.trainer.rank.optimizer import Optimizer
from miles.trainer.rank.reading import Reader
from miles.trainer.rank.shards import Box, Shard

_PREFIXES = {"weight": "", "exp_avg": "exp_avg.", "exp_avg_sq": "exp_avg_sq."}
_Part = tuple[str, str, Box, Tensor]  # Key in the checkpoint, the weight's name, box and data.


class Checkpointer:
    """Writes one model. Every method is collective, except `finish`, and so is loading."""

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo")  # The writer's own: training goes on beside it.
        self._pending: Future[None] | None = None
        # One for all saves: glibc gives each new thread another heap, which stays as large as it has been.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")

    def save(
        self, folder: Path, network: Network, optimizer: Optimizer | None, counters: dict[str, int], copy: bool
    ) -> None:
        """Starts writing. Unless `copy`, the state must stay as it is until `finish` has returned True."""
        self.finish(block=True)
        if optimizer:
            random: list[Any] = [None] * dist.get_world_size()
            own = {"torch": torch.get_rng_state(), "megatron": get_cuda_rng_tracker().get_states()}
            dist.all_gather_object(random, own | {"backend": str(dist.get_backend())}, group=self._group)
            state = {"optimizer": optimizer.counters(), "counters": counters, "random": random}
            untrained = (
                shard for shard in network.of_first_replica(network.shards) if shard.parameter in network.untrained
            )
            boxes = [*_optimizer_boxes(network, optimizer, with_copies=False), *_weight_boxes(network, untrained)]
        else:  # The weights alone, in the model's type.
            state, boxes = {}, list(_weight_boxes(network, network.of_first_replica(network.shards)))
        # torch 2.13 clones each view that it saves and keeps the clones. DLPack gives a view a storage of its own.
        tensors = [
            _sharded(network, key, name, box, torch.from_dlpack(data.to("cpu", copy=copy)))
            for key, name, box, data in boxes
        ]
        writer = _ThreadWriter(self._group, self._thread)
        dist_checkpointing.save({"tensors": tensors} | state, str(folder), writer, validate_access_integrity=False)
        self._pending = writer.written

    def finish(self, block: bool) -> bool:
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()
        return self._pending is None


def load_weights(folder: Path, network: Network, shards: Iterable[Shard]) -> None:
    _load(Reader(folder), network, _weight_boxes(network, shards))


def load_training_state(folder: Path, network: Network, optimizer: Optimizer) -> dict[str, int]:
    """Returns the counters that were saved with it."""
    reader = Reader(folder)
    state = reader.read_common()
    _load(reader, network, _optimizer_boxes(network, optimizer, with_copies=True))
    optimizer.set_counters(**state["optimizer"])
    # Under another layout or on another kind of device, the generators keep the state that the seed gave them.
    if len(state["random"]) == dist.get_world_size() and state["random"][0]["backend"] == dist.get_backend():
        random = state["random"][dist.get_rank()]
        torch.set_rng_state(random["torch"])
        get_cuda_rng_tracker().set_states(random["megatron"])
    return state["counters"]


def _sharded(network: Network, key: str, name: str, box: Box, data: Tensor) -> dist_checkpointing.ShardedTensor:
    return dist_checkpointing.ShardedTensor(
        key, data, data.dtype, box.shape, network.shapes[name], box.offset, axis_fragmentations=None
    )


def _weight_boxes(network: Network, shards: Iterable[Shard]) -> Iterator[_Part]:
    return ((shard.name, shard.name, shard.box, shard.view(network.parameters[shard.parameter])) for shard in shards)


def _optimizer_boxes(network: Network, optimizer: Optimizer, with_copies: bool) -> Iterator[_Part]:
    """All that this rank updates."""
    owned = optimizer.owned()
    for shard in network.shards:
        parameter = network.parameters[shard.parameter]
        if parameter in owned and (with_copies or not shard.is_copy):
            start, state = owned[parameter]
            for field, prefix in _PREFIXES.items():
                for box, data in shard.within(getattr(state, field).view(-1), start):
                    yield prefix + shard.name, shard.name, box, data


def _load(reader: Reader, network: Network, boxes: Iterable[_Part]) -> None:
    reader.load(mcore_to_pyt_state_dict(_by_key(_sharded(network, *box) for box in boxes), is_loading=True))


def _by_key(tensors: Iterable[dist_checkpointing.ShardedTensor]) -> dict[str, list[dist_checkpointing.ShardedTensor]]:
    by_key: dict[str, list[dist_checkpointing.ShardedTensor]] = {}
    for tensor in tensors:
        by_key.setdefault(tensor.key, []).append(tensor)
    return by_key


class _ThreadWriter(SaveShardedStrategy):
    """Writes Megatron's `torch_dist` format from a thread.

    The writer of megatron-core 0.16.1 forks, and starts a `multiprocessing.Manager` that outlives a killed rank.
    """

    can_handle_sharded_objects = True
    written: Future[None]

    def __init__(self, group: dist.ProcessGroup, thread: ThreadPoolExecutor) -> None:
        super().__init__("torch_dist", 1)
        self._group, self._thread = group, thread

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: str) -> None:
        by_key = _by_key(nested_values(sharded_state_dict))
        self.written = self._thread.submit(self._write, mcore_to_pyt_state_dict(by_key), checkpoint_dir)

    def _write(self, state: dict[str, Any], folder: str) -> None:
        planner = MCoreSavePlanner(flatten_state_dict=False, can_run_decentralized_global_plan=False)
        # The tensors are on the host already. Copying ahead would use this thread's default GPU.
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        try:
            dcp.save(state, storage_writer=writer, planner=planner, process_group=self._group)
        except dcp.CheckpointException as error:
            raise RuntimeError(f"Cannot write the checkpoint {folder}: {error}") from None
