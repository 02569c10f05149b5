"""Makes `sampling_seed` work. SGLang 0.5.23 itself ignores it without --enable-deterministic-inference."""

import random
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch import Tensor

from miles.devices.sglang_cpu.draw import draw

_SAMPLER = "sglang.srt.layers.sampler"


@plugin_hook("sglang.srt.sampling.sampling_batch_info.SamplingBatchInfo.from_schedule_batch", HookType.AROUND)
def keep_seeds(original: Callable[..., Any], cls: type, batch: Any, *args: Any, **kwargs: Any) -> Any:
    info = original(cls, batch, *args, **kwargs)
    seeds = (request.sampling_params.sampling_seed for request in batch.reqs)
    # SGLang seeds `random` alike on all ranks of an engine, which must all draw the same token.
    info.sampling_seed = torch.tensor([random.getrandbits(62) if seed is None else seed for seed in seeds])
    return info


@plugin_hook(f"{_SAMPLER}.sampling_from_probs_torch", HookType.REPLACE)
def sample_unfiltered(probs: Tensor, sampling_seed: Tensor, positions: Tensor) -> Tensor:
    return draw(probs, sampling_seed.tolist(), positions.tolist()).int()


@plugin_hook(f"{_SAMPLER}.multinomial_with_seed", HookType.REPLACE)
def sample_filtered(logprobs: Tensor, seed: Tensor, positions: Tensor) -> Tensor:
    return draw(logprobs.exp(), seed.tolist(), positions.tolist())[:, None]
