"""One trainer rank by itself: its update against transformers, and its memory against the plan."""

import contextlib
import functools
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from miles.algorithms.catalog import algorithm_of, roles_of
from miles.algorithms.datums import Batcher
from miles.algorithms.plugins import load_step
from miles.config.training import AlgorithmConfig, OptimConfig, TrainerConfig
from miles.doctor.findings import require
from miles.doctor.models import has_experts, without_fla, write_model
from miles.models import read_model_spec
from miles.models.weights import Weight
from miles.routing import Routing
from miles.sample import Group, Sample, Status
from miles.tracking.console import size
from miles.trainer import TrainerSpec, estimate_memory, pack
from miles.trainer.datum import UNROUTED
from miles.trainer.rank.published import weight_in
from miles.trainer.worker import TrainerWorker

_TEMPERATURE = 0.7
# With so large an epsilon the update is in line with the gradient, where Adam's first would be only its sign.
_OPTIM: dict[str, Any] = {"lr": 1.0, "eps": 1.0}
_TOLERANCE = {"bfloat16": 0.05, "float32": 1e-3}  # Of the norm of each tensor's update.
_UNPLANNED_BYTES = 128 << 20  # Libraries' workspaces, which the plan counts as a process's overhead.


def check_update(kind: str, device: str, dtype: str, folder: Path) -> str:
    """transformers computes in float32, one reply at a time. The trainer replays its routing, which rounding sways."""
    shape = {"vocab_size": 600, "hidden_size": 192, "intermediate_size": 320, "moe_intermediate_size": 80}
    model = write_model(folder / "model", kind, noise=0.2, num_hidden_layers=2, **shape)
    group = _group(shape["vocab_size"], 21, [1, 9, 40, 17])
    expected = _reference_update(model, group, folder / "expected")
    spec = _spec(model, device, dtype, 64, OptimConfig(clip_grad=0, **_OPTIM))
    before, errors = load_file(model / "model.safetensors"), {}
    with _loaded(spec) as worker:
        _train(worker, group, 0, AlgorithmConfig(replay_routing=has_experts(kind)))
        after = worker.master_weights()
    for weight in spec.model.all_weights():
        new, old, update = (_part(tensors, weight) for tensors in (after, before, expected))
        error = (new - old - update).norm()
        errors[weight.hf] = float(error / update.norm()) if error else 0.0  # No token may choose an expert.
    compared = sum(weight.size for weight in spec.model.all_weights())
    require(
        compared == sum(x.numel() for x in expected.values()), "the trainer and transformers hold different weights"
    )
    wrong = {name: round(error, 4) for name, error in errors.items() if not error <= _TOLERANCE[dtype]}
    require(not wrong, f"these updates differ from transformers': {wrong}")
    return f"each tensor's is within {max(errors.values()):.1e} of transformers'"


def check_memory(device: str, dtype: str, folder: Path) -> str:
    tokens, vocabulary = 16384 if device == "cuda" else 2048, 16384
    model = write_model(folder / "model", "dense", vocab_size=vocabulary)
    spec, group = (
        _spec(model, device, dtype, tokens, OptimConfig(lr=1e-6)),
        _group(vocabulary, 64, [(tokens - 64) // 8] * 8),
    )
    plan = estimate_memory(spec.model, spec.layout, spec.optim, spec.roles, dtype, device, 1)
    planned = plan.state + plan.activations(tokens)
    with _loaded(spec) as worker:
        for version in range(2):
            _train(worker, group, version, AlgorithmConfig())
        peak = worker.device.peak_bytes()
    finding = f"the trainer's peak is {size(peak)}, and the plan has {size(planned)}"
    require(planned / 2 <= peak <= planned + _UNPLANNED_BYTES, finding)
    return finding


def _part(tensors: dict[str, Tensor], weight: Weight) -> Tensor:
    """transformers saves some experts one by one that their families publish stacked."""
    return tensors[weight.hf] if weight.hf in tensors else weight_in(tensors[weight.tensor], weight)


def _spec(model: Path, device: str, dtype: str, tokens: int, optim: OptimConfig) -> TrainerSpec:
    return TrainerSpec(
        model=read_model_spec(model),
        dtype=dtype,
        device=device,
        trainer=TrainerConfig(max_tokens_per_microbatch=tokens),
        optim=optim,
        roles=roles_of(AlgorithmConfig()),
        load_step=functools.partial(load_step, AlgorithmConfig()),
        temperature=_TEMPERATURE,
        seed=0,
        total_steps=2,
        scratch=model.parent,
    )


@contextlib.contextmanager
def _loaded(spec: TrainerSpec) -> Iterator[TrainerWorker]:
    with contextlib.closing(TrainerWorker(spec, 0, 1)) as worker:
        worker.start(spec.scratch / "store")
        worker.device.restart_peak()
        worker.onload()
        worker.load(None)
        yield worker


def _train(worker: TrainerWorker, group: Group, version: int, config: AlgorithmConfig) -> None:
    batcher = Batcher(algorithm_of(config), worker.spec.model, _TEMPERATURE, worker.spec.model.context_length)
    worker.train(pack(batcher([group], version), worker.spec, 1)[0])


def _group(vocabulary: int, prompt_length: int, reply_lengths: list[int]) -> Group:
    rng, samples = random.Random(0), []
    prompt = rng.choices(range(vocabulary), k=prompt_length)
    for index, length in enumerate(reply_lengths):
        samples.append(Sample("", index=index, prompt_ids=prompt, reward=rng.random(), status=Status.COMPLETED))
        samples[-1].append_sampled(rng.choices(range(vocabulary), k=length), [0.0] * length, [0] * length)
    return Group(0, samples)


def _reference_update(folder: Path, group: Group, scratch: Path) -> dict[str, Tensor]:
    """GRPO and AdamW, by the checkpoint's names. Also gives each sample its routing."""
    from transformers import AutoModelForCausalLM

    with without_fla():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rewards = [sample.reward or 0.0 for sample in group.samples]
    chosen = _watch_experts(model)
    for sample, reward in zip(group.samples, rewards, strict=True):
        ids, scored = torch.tensor([*sample.prompt_ids, *sample.response_ids]), len(sample.response_ids)
        output = model(ids[None, :-1], use_cache=False)
        if chosen:
            unrouted = torch.full_like(next(iter(chosen.values())), UNROUTED)
            experts = torch.cat([chosen.get(layer, unrouted) for layer in model.model.layers], 1)
            sample.routing = Routing(ids[:-1].numpy(), experts.numpy().astype(np.int16))
        surprise = torch.nn.functional.cross_entropy(output.logits[0, -scored:] / _TEMPERATURE, ids[-scored:])
        advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
        (surprise * advantage / len(rewards)).backward()
    for tensor in model.state_dict().values():
        tensor.zero_()  # So that the step leaves the update.
    torch.optim.AdamW(model.parameters(), weight_decay=0, **_OPTIM).step()
    model.save_pretrained(scratch)
    return load_file(scratch / "model.safetensors")


def _watch_experts(model: Any) -> dict[torch.nn.Module, Tensor]:
    """After each forward pass, it holds the choices of each layer that has experts."""
    chosen = {}

    def note(layer: torch.nn.Module, _: object, arguments: tuple[Tensor, ...]) -> None:
        chosen[layer] = arguments[1]

    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts.register_forward_pre_hook(functools.partial(note, layer))
    return chosen
