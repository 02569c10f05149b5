"""Forward and backward passes, through Megatron's schedules. All ranks call them together, and get the same result."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from miles.trainer.micro_batch import MicroBatch
from miles.trainer.rank.inputs import Inputs, rank_inputs
from miles.trainer.rank.loss import CriticLoss, Known, PolicyLoss
from miles.trainer.rank.network import Network

_Finish = Callable[[Inputs, Tensor, Any], tuple[Tensor, Any]]


def predict(network: Network, micro_batches: Sequence[MicroBatch], tokens: int) -> Tensor:
    """A log-probability or a value for each of the step's scored tokens, and 0 for those outside the micro-batches."""
    found = torch.zeros(tokens, dtype=torch.float32, device=network.device.torch_device)

    def finish(inputs: Inputs, outputs: Tensor, _: Any) -> tuple[Tensor, Any]:
        return outputs.sum(), (inputs.places, outputs)

    for places, outputs in _run(network, network.module, micro_batches, finish, backward=False):
        found[places] = outputs
    dist.all_reduce(found)
    return found


def whole_column(network: Network, micro_batches: Sequence[MicroBatch], name: str, tokens: int) -> Tensor:
    """A field of `Scored` for all of the step's tokens, of which each replica was sent only its own."""
    found = np.zeros(tokens, np.float32)
    for batch in micro_batches:
        found[batch.scored.places] = getattr(batch.scored, name)
    whole = network.device.upload(torch.tensor(found))
    dist.all_reduce(whole, group=parallel_state.get_data_parallel_group())
    return whole


def forward_backward(
    network: Network,
    model: Any,
    micro_batches: Sequence[MicroBatch],
    loss: PolicyLoss | CriticLoss,
    known: Known,
    backward: bool,
) -> dict[str, float]:
    """Gives the sums. Leaves the gradient, summed over all ranks, in the buffers of `model`: the network's wrapper."""

    def finish(inputs: Inputs, outputs: Tensor, entropy: Any) -> tuple[Tensor, Any]:
        value, sums = loss(known, inputs, outputs, entropy)
        return value, torch.stack([sums[name].detach().sum(dtype=torch.float64) for name in loss.sums])

    totals = torch.zeros(len(loss.sums), dtype=torch.float64, device=network.device.torch_device)
    if sums := _run(network, model, micro_batches, finish, backward):
        totals += torch.stack(sums).sum(0)
    dist.all_reduce(totals)
    return dict(zip(loss.sums, totals.tolist(), strict=True))


def _run(network: Network, model: Any, batches: Sequence[MicroBatch], finish: _Finish, backward: bool) -> list[Any]:
    """The second result of `finish` for each micro-batch, on one rank of those that compute the same ones."""
    if not batches:
        return []
    cp_rank, upload = parallel_state.get_context_parallel_rank(), network.device.upload

    def forward(source: Iterator[Inputs], model: Any) -> tuple[Any, Callable[[Any], Any]]:
        inputs = next(source)

        def on_last_stage(outputs: tuple[Tensor, Any]) -> tuple[Tensor, int, Any]:
            loss, result = finish(inputs, *outputs)
            return loss, 0, result  # Megatron expects a token count, and does not use it.

        return model(inputs), on_last_stage

    # Only the last micro-batch reduces. Without a backward pass, a pipeline would enter this and never leave it.
    network.module.config.no_sync_func = model.no_sync if backward else None
    with torch.set_grad_enabled(backward):
        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=(rank_inputs(each, network.spec, network.kernels, upload, cp_rank) for each in batches),
            model=[model],
            num_microbatches=len(batches),
            seq_length=1,  # Not used with `variable_seq_lengths`.
            micro_batch_size=1,
            forward_only=not backward,
        )
    parallel_state.get_global_memory_buffer().buffer.clear()  # Or it would stay on the device after an offload.
    return results if parallel_state.get_tensor_model_parallel_rank() == 0 else []
