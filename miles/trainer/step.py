"""One batch's forward and backward passes, through Megatron's schedules."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from miles.devices.runtime import Device
from miles.trainer.batch import RankBatch
from miles.trainer.inputs import Inputs, rank_inputs
from miles.trainer.loss import SUMS, micro_batch_loss, step_metrics
from miles.trainer.spec import TrainerSpec


def forward_backward(model: Any, batch: RankBatch, spec: TrainerSpec, device: Device) -> dict[str, float]:
    """Leaves the gradient, summed over all ranks, in the model's buffers. Every rank gets the metrics."""
    cp_rank = parallel_state.get_context_parallel_rank()

    def forward(batches: Iterator[Inputs], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        inputs = next(batches)
        return model(inputs), functools.partial(micro_batch_loss, inputs, spec.algorithm)

    with torch.set_grad_enabled(batch.has_gradient):
        sums = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=(rank_inputs(micro_batch, spec, device, cp_rank) for micro_batch in batch.micro_batches),
            model=[model],
            num_microbatches=len(batch.micro_batches),
            seq_length=1,  # Not used with `variable_seq_lengths`.
            micro_batch_size=1,
            forward_only=not batch.has_gradient,
        )
    totals = torch.zeros(len(SUMS), dtype=torch.float64, device=device.torch_device)
    if sums and parallel_state.get_tensor_model_parallel_rank() == 0:
        totals += torch.stack(sums).sum(0)
    dist.all_reduce(totals)
    return step_metrics(totals.tolist())
