"""One batch's forward and backward passes, through Megatron's schedules."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from miles.algorithms.losses import policy_gradient, truncated_importance
from miles.config.training import AlgorithmConfig
from miles.devices.runtime import Device
from miles.trainer.batch import RankBatch
from miles.trainer.inputs import Inputs, rank_inputs
from miles.trainer.spec import TrainerSpec

_SUMS = ("loss", "gap", "tokens", "on_policy_gap", "on_policy_tokens")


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
    totals = torch.zeros(len(_SUMS), dtype=torch.float64, device=device.torch_device)
    if sums and parallel_state.get_tensor_model_parallel_rank() == 0:
        totals += torch.stack(sums).sum(0)
    dist.all_reduce(totals)
    return _metrics(dict(zip(_SUMS, totals.tolist(), strict=True)))


def micro_batch_loss(inputs: Inputs, algorithm: AlgorithmConfig, logprobs: Tensor) -> tuple[Tensor, int, Tensor]:
    """The loss, a token count that Megatron expects and does not use, and the sums named in `_SUMS`."""
    losses = policy_gradient(logprobs, inputs.advantages)
    if algorithm.off_policy_correction:
        losses = losses * truncated_importance(logprobs, inputs.engine_logprobs, inputs.off_policy)
    loss = (losses * inputs.weights).sum()
    gap, on_policy = (logprobs.detach() - inputs.engine_logprobs).abs(), ~inputs.off_policy
    sums = loss.detach(), gap, torch.ones_like(gap), torch.where(on_policy, gap, 0.0), on_policy
    return loss, 0, torch.stack([values.sum(dtype=torch.float64) for values in sums])


def _metrics(totals: dict[str, float]) -> dict[str, float]:
    metrics = {"train/loss": totals["loss"]}
    for kind in ("", "on_policy_"):
        if totals[f"{kind}tokens"]:
            metrics[f"train/{kind}logprob_abs_diff"] = totals[f"{kind}gap"] / totals[f"{kind}tokens"]
    return metrics
