"""Megatron's gradient buffers, optimizer and schedule for one model."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from miles.trainer.rank.adam import Adam, AdamState
from miles.trainer.rank.model import TrieModel
from miles.trainer.spec import TrainerSpec


class Optimizer:
    """A model's gradients, AdamW and schedule. Build it once the model has weights: the master weights copy them."""

    def __init__(self, module: TrieModel, spec: TrainerSpec) -> None:
        optim, replicas = spec.optim, parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        # A lone float32 replica has nothing to share out, and the distributed optimizer would copy its buffers.
        self._distributed = replicas > 1 or spec.dtype != "float32" or optim.cpu_offload
        self._on_host, self._clip = optim.cpu_offload, optim.clip_grad
        ddp_config = DistributedDataParallelConfig(
            use_distributed_optimizer=self._distributed, grad_reduce_in_fp32=True, overlap_grad_reduce=replicas > 1
        )
        self.ddp = DistributedDataParallel(module.config, ddp_config, module)
        # The loss comes normalised, so Megatron gets no token count to divide by.
        module.config.finalize_model_grads_func = lambda model, _, **kwargs: finalize_model_grads(model, **kwargs)
        assert optim.lr is not None
        config = OptimizerConfig(
            lr=optim.lr,
            min_lr=min(optim.lr, optim.min_lr),
            bf16=module.config.bf16,
            params_dtype=module.config.params_dtype,
            use_distributed_optimizer=self._distributed,
        )
        # With this flag megatron-core 0.16.1 leaves master weights to the inner optimizer. The option that sets it
        # asks for Transformer Engine.
        config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = optim.cpu_offload
        self._megatron = get_megatron_optimizer(config, [self.ddp], use_gloo_process_groups=False)
        # An adapter on the experts alone leaves the dense parameters' part empty.
        self._parts = [part for part in self._megatron.chained_optimizers if part.optimizer]
        for part in self._parts:
            part.optimizer = Adam(part.optimizer.param_groups, optim)
        self._schedule = _schedule(self._megatron, spec)

    @property
    def lr(self) -> float:
        return self._megatron.param_groups[0]["lr"]

    def zero_grad(self) -> None:
        """Also makes the state. Made after the first pass, it would leave the peak in memory to the second step."""
        for part in self._parts:
            part.optimizer.allocate()
        self.ddp.zero_grad_buffer()
        self._megatron.zero_grad()

    @contextmanager
    def unreduced(self) -> Iterator[None]:
        """Passes inside only add to this rank's own gradients. A later one, or `reduce`, sums them over the ranks."""
        config = self.ddp.config
        finalize, config.finalize_model_grads_func = config.finalize_model_grads_func, None
        try:
            with self.ddp.no_sync():
                yield
        finally:
            config.finalize_model_grads_func = finalize

    def reduce(self) -> None:
        if self.ddp.ddp_config.overlap_grad_reduce:  # Then finishing only waits for what a pass has begun.
            self.ddp.start_grad_sync()
        finalize_model_grads([self.ddp])

    def step(self) -> float:
        """Returns the gradient's norm, the same on all ranks. If it is not finite, the update is skipped."""
        self._megatron.prepare_grads()
        norm = float(sum(map(self._squared_norm, self._parts))) ** 0.5
        if math.isfinite(norm):
            if 0 < self._clip < norm + 1e-6:
                self.ddp.scale_gradients(self._clip / (norm + 1e-6))
            self._megatron.step_with_ready_grads()
        return norm

    def _squared_norm(self, part: Any) -> Tensor:
        """Without Apex, Megatron's own makes the host wait for the device once for each parameter."""
        total = self.gradients()[0].new_zeros((), dtype=torch.float64)
        if grads := part.get_main_grads_for_grad_norm():
            total += torch.stack(torch._foreach_norm(grads)).double().square().sum()
        torch.distributed.all_reduce(total, group=part.get_grad_stats_parallel_group())
        return total

    def advance_schedule(self) -> None:
        """Once for each batch, however many updates it made."""
        self._schedule.step(1)

    def follow_schedule(self, other: "Optimizer") -> None:
        self._schedule.step(other._schedule.num_steps - self._schedule.num_steps)

    def owned(self) -> dict[Tensor, tuple[int, AdamState]]:
        """Of each parameter, the elements that this rank updates: where they start once flattened, and their state."""
        owned: dict[Tensor, tuple[int, AdamState]] = {}
        for part in self._parts:
            if not self._distributed:
                owned |= {parameter: (0, part.optimizer.state(parameter)) for parameter in part.get_parameters()}
                continue
            groups = zip(part.model_float16_groups, part.model_fp32_groups, part.param_groups, strict=True)
            for halves, singles, group in groups:  # Megatron lists a group's float32 parameters first.
                for parameter, updated in zip(singles + halves, group["params"], strict=True):
                    start = part._get_model_param_range_map(parameter)["param"].start
                    owned[parameter] = start, part.optimizer.state(updated)
        return owned

    def counters(self) -> dict[str, int]:
        return {"updates": self._parts[0].optimizer.updates, "schedule": self._schedule.num_steps}

    def set_counters(self, updates: int, schedule: int) -> None:
        for part in self._parts:
            part.optimizer.updates = updates
        self._schedule.step(schedule - self._schedule.num_steps)

    def gradients(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in self.ddp.buffers + self.ddp.expert_parallel_buffers]

    def device_state(self) -> Iterator[Tensor]:
        """What the optimizer keeps on the device, without the model's own parameters."""
        for part in [] if self._on_host else self._parts:
            yield from part.optimizer.moments()
            if self.ddp.config.bf16:  # A float32 parameter is its own master.
                yield from itertools.chain(*part.shard_fp32_from_float16_groups)


def _schedule(optimizer: Any, spec: TrainerSpec) -> OptimizerParamScheduler:
    """It also sets each group's weight decay, which is how norms and biases are spared."""
    lr, decay = spec.optim.lr, spec.optim.weight_decay
    assert lr is not None
    length = spec.optim.decay_steps or spec.total_steps
    warmup = max(spec.optim.warmup_steps, round(spec.optim.warmup_share * length))
    steps = max(warmup + 1, length)
    return OptimizerParamScheduler(
        optimizer,
        init_lr=lr / (warmup + 1),  # A rate of 0 would waste the first batch.
        max_lr=lr,
        min_lr=min(lr, spec.optim.min_lr),  # A role's own rate may be below it.
        lr_warmup_steps=warmup,
        lr_decay_steps=steps,
        lr_decay_style=spec.optim.schedule,
        start_wd=decay,
        end_wd=decay,
        wd_incr_steps=steps,
        wd_incr_style="constant",
    )
