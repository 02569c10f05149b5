"""Creates and destroys the ranks' process groups."""

import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from miles.trainer.spec import TrainerSpec

# The driver ends a call at run.timeout_s. The backends' own, shorter limits must not end it first.
_BACKSTOP = timedelta(days=1)


def join(spec: TrainerSpec, backend: str, rank: int, world_size: int, store_file: Path) -> None:
    if world_size == 1:
        # Gloo listens even when it has no peer, by default at the address of the host's name.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(store_file), world_size)
    store.set_timeout(_BACKSTOP)  # torch gives its timeout only to a store that it makes itself.
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_BACKSTOP)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=spec.layout.tp,
        pipeline_model_parallel_size=spec.layout.pp,
        context_parallel_size=spec.layout.cp,
        expert_model_parallel_size=spec.layout.ep,
        create_gloo_process_groups=False,
        distributed_timeout_minutes=_BACKSTOP // timedelta(minutes=1),
    )
    torch.manual_seed(spec.seed)
    model_parallel_cuda_manual_seed(spec.seed)


def leave() -> None:
    parallel_state.destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()
