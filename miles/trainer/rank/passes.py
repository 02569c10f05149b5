"""The verbs of a step, through Megatron's schedules. All ranks call them together, and get the same result."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from miles.trainer.micro_batch import RankBatch, Update
from miles.trainer.rank.inputs import Inputs, rank_inputs
from miles.trainer.rank.network import Network
from miles.trainer.rank.optimizer import Optimizer
from miles.trainer.spec import POLICY
from miles.trainer.verbs import Arrays, Loss

_Finish = Callable[[Inputs, Tensor, Any], tuple[Tensor, Any]]
Sums = dict[str, dict[str, float]]  # By model and name.


class Passes:
    """`Verbs` on one batch, or one part of it.

    `norms` has the gradient's norm at each of a model's updates, and `sums` its loss's sums, for a further part.
    """

    def __init__(
        self, networks: dict[str, Network], optimizers: dict[str, Optimizer], batch: RankBatch, sums: Sums | None = None
    ) -> None:
        self._networks, self._optimizers, self._batch = networks, optimizers, batch
        self.sums: Sums = dict(sums or {})
        self.norms: dict[str, list[float]] = {}
        self.models: Collection[str] = networks.keys()
        self._device = networks[POLICY].device
        self.lengths = self._device.upload(torch.tensor(batch.lengths))

    def array(self, name: str) -> Tensor:
        found = np.zeros(self._batch.lengths.sum(), np.float32)
        for batch in itertools.chain(*self._batch.updates):
            found[batch.scored["places"]] = batch.scored[name]
        whole = self._device.upload(torch.tensor(found))
        dist.all_reduce(whole, group=parallel_state.get_data_parallel_group())
        return whole

    def forward(self, model: str, updates: Sequence[Update]) -> Tensor:
        def finish(inputs: Inputs, outputs: Tensor, _: Any) -> tuple[Tensor, Any]:
            return outputs.sum(), (inputs.places, outputs)

        found = torch.zeros(int(self._batch.lengths.sum()), dtype=torch.float32, device=self._device.torch_device)
        for places, outputs in self._run(model, list(itertools.chain(*updates)), finish):
            found[places] = outputs
        dist.all_reduce(found)
        return found

    def forward_backward(self, model: str, update: Update, loss: Loss, known: Arrays) -> dict[str, float]:
        def finish(inputs: Inputs, outputs: Tensor, entropy: Tensor | None) -> tuple[Tensor, Any]:
            arrays = inputs.arrays | {name: whole[inputs.places] for name, whole in known.items()}
            sums = loss(outputs, arrays if entropy is None else arrays | {"entropy": entropy})
            return sums["loss"].sum(), torch.stack([sums[name].detach().sum(dtype=torch.float64) for name in loss.sums])

        optimizer, carried = self._optimizers[model], self._batch.carried
        if not carried:
            optimizer.zero_grad()
        elif carried != 1:
            optimizer.ddp.scale_gradients(carried)
        totals = torch.zeros(len(loss.sums), dtype=torch.float64, device=self._device.torch_device)
        with nullcontext() if self._batch.is_last else optimizer.unreduced():
            if sums := self._run(model, update, finish, self._batch.has_gradient, loss.needs_entropy):
                totals += torch.stack(sums).sum(0)
        if carried and self._batch.is_last and not update:
            optimizer.reduce()
        dist.all_reduce(totals)
        found = dict(zip(loss.sums, totals.tolist(), strict=True))
        for name, earlier in self.sums[model].items() if carried else ():
            found[name] += earlier * (carried if name in loss.weighted else 1)
        self.sums[model] = found
        return found

    def optim_step(self, model: str) -> None:
        if self._batch.is_last:
            norms = self.norms.setdefault(model, [])  # First, so that an update that raises is seen to have begun.
            norms.append(self._optimizers[model].step())

    def _run(self, name: str, batches: Update, finish: _Finish, backward: bool = False, entropy: bool = False) -> list:
        """The second result of `finish` for each micro-batch, on one rank of those that compute the same ones."""
        if not batches:
            return []
        network, cp_rank = self._networks[name], parallel_state.get_context_parallel_rank()
        module = self._optimizers[name].ddp if backward else network.module
        settings = network.spec, network.kernels, self._device.upload, cp_rank

        def forward(source: Iterator[Inputs], module: Any) -> tuple[Any, Callable[[Any], Any]]:
            inputs = next(source)

            def on_last_stage(outputs: tuple[Tensor, Any]) -> tuple[Tensor, int, Any]:
                loss, result = finish(inputs, *outputs)
                return loss, 0, result  # Megatron expects a token count, and does not use it.

            return module(inputs, entropy), on_last_stage

        # Only the last micro-batch reduces. Without a backward pass, a pipeline would enter this and never leave it.
        network.module.config.no_sync_func = module.no_sync if backward and self._batch.is_last else None
        with torch.set_grad_enabled(backward):
            results = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=(rank_inputs(each, *settings, with_experts=name == POLICY) for each in batches),
                model=[module],
                num_microbatches=len(batches),
                seq_length=1,  # Not used with `variable_seq_lengths`.
                micro_batch_size=1,
                forward_only=not backward,
            )
        parallel_state.get_global_memory_buffer().buffer.clear()  # Or it would stay on the device after an offload.
        return results if parallel_state.get_tensor_model_parallel_rank() == 0 else []
