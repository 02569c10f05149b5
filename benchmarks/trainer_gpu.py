"""The trainer's forward and backward passes on 8k-token replies, in bfloat16.

    python -m benchmarks.trainer_gpu              # measured on a GPU if there is one, and otherwise an estimate
    python -m benchmarks.trainer_gpu --estimate   # for an H100, from the operations and bytes of a step on meta tensors

The models have Qwen3's shapes and random weights, and nothing is downloaded.
"""

import argparse
import contextlib
import functools
import gc
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch.nn import attention as registry

from benchmarks.meta_trace import PEAK_FLOPS
from benchmarks.shapes import CONFIGS
from miles.algorithms.catalog import algorithm_of, roles_of
from miles.algorithms.datums import Batcher
from miles.algorithms.losses import PolicyLoss, clipped
from miles.algorithms.plugins import load_step
from miles.config.training import AlgorithmConfig, OptimConfig, TrainerConfig
from miles.models.hf_config import parse_config
from miles.sample import Group, Sample, Status
from miles.trainer import TrainerSpec, pack
from miles.trainer.worker import TrainerWorker

PROMPT, REPLY = 256, 8192
# The ranks, the replies in a micro-batch, and the layout. Two replies of the dense model would not fit an H100.
CASES = {"Qwen3-4B": (1, 1, {}), "Qwen3-30B-A3B": (8, 2, {"ep": 8, "recompute": True})}
KINDS = ("products", "attention", "communication", "the rest")
REPEATS = 5


def make_spec(model, tokens, device="cuda", optim=None, algorithm=None, **layout):
    config = AlgorithmConfig(**algorithm or {})
    return TrainerSpec(
        model=model,
        dtype="bfloat16",
        device=device,
        trainer=TrainerConfig(max_tokens_per_microbatch=tokens, **layout),
        optim=OptimConfig(**{"lr": 1e-6} | (optim or {})),
        roles=roles_of(config),
        load_step=functools.partial(load_step, config),
        temperature=1.0,
        seed=0,
        total_steps=1,
        scratch=Path(tempfile.gettempdir()),
    )


def make_batch(groups, model, algorithm=None):
    return Batcher(algorithm_of(AlgorithmConfig(**algorithm or {})), model, 1.0, PROMPT + 2 * REPLY)(groups, 0)


def make_groups(count, vocab_size, reply=REPLY, replies=2, prompt_length=PROMPT):
    rng, groups = random.Random(0), []
    for number in range(count):
        prompt = rng.choices(range(vocab_size), k=prompt_length)
        samples = [
            Sample("", index=i, prompt_ids=prompt, reward=float(i % 2), status=Status.COMPLETED) for i in range(replies)
        ]
        for sample in samples:
            sample.append_sampled(rng.choices(range(vocab_size), k=reply), [0.0] * reply, [0] * reply)
        groups.append(Group(number, samples))
    return groups


def useful_flops(model, replies, reply=REPLY):
    """Of a micro-batch: three times its forward pass, with nothing counted that is computed again."""
    keys = PROMPT**2 / 2 + replies * reply * (PROMPT + reply / 2)
    unscored = 2 * PROMPT * model.hidden_size * model.vocab_size
    return 3 * ((PROMPT + replies * reply) * model.flops_per_token + keys * model.flops_per_key - unscored)


def estimate():
    from benchmarks.meta_step import run_step

    rows = []
    for name, (ranks, replies, layout) in CASES.items():
        model = parse_config(None, name, CONFIGS[name], {})
        for flash in ("FA4", "FA2"):
            spec = make_spec(model, PROMPT + replies * REPLY, **layout)
            step = run_step(spec, make_batch(make_groups(ranks, model.vocab_size), model), ranks, flash)
            parts = [step.trace.seconds[kind] / step.micro_batches for kind in KINDS]
            cells = " | ".join(f"{1000 * each:,.0f}" for each in [sum(parts), *parts])
            rows.append(
                f"| {name} | {flash} | {cells} | {useful_flops(model, replies) / sum(parts) / PEAK_FLOPS:.0%} |"
            )
    print("An ESTIMATE for one micro-batch on an H100, in ms. Nothing was timed.\n")
    print(
        f"| Shape | Attention | In all | {' | '.join(map(str.capitalize, KINDS))} | MFU |",
        *["|---|---|" + "--:|" * 6, *rows],
        sep="\n",
    )


def median_seconds(work, device):
    seconds = []
    for _ in range(1 + REPEATS):
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def time_miles(model, groups, tokens, device):
    """Adam's state is never made, so the activations have room."""
    spec = make_spec(model, tokens, device, optim={"cpu_offload": True})
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(TrainerWorker(spec, 0, 1)) as worker:
        worker.start(Path(folder, "store"))
        worker.onload()
        worker.load(None)
        from miles.trainer.rank.passes import Passes

        [batch], state = pack(make_batch(groups, model), spec, 1), worker._state
        passes, loss = Passes(state.networks, state.optimizers, batch), PolicyLoss(clipped, AlgorithmConfig(), True)
        state.optimizers["policy"].zero_grad = lambda: None  # It would make Adam's state, and is no part of a pass.
        return median_seconds(lambda: passes.forward_backward("policy", batch.updates[0], loss, {}), device)


def time_transformers(folder, groups, device):
    from transformers import AutoModelForCausalLM

    if registry.current_flash_attention_impl():  # As torch comes, without what the trainer has changed in it.
        registry.restore_flash_attention_impl()
    torch.backends.cuda.enable_cudnn_sdp(True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="sdpa").to(device)

    def passes():
        for sample in groups[0].samples:
            ids, scored = torch.tensor([sample.prompt_ids + sample.response_ids], device=device), len(sample.logprobs)
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=scored).logits[0]
            (torch.nn.functional.cross_entropy(logits.float(), ids[0, -scored:]) * sample.advantage).backward()

    return median_seconds(passes, device)


def measure(config, device, reply=REPLY, peak_flops=PEAK_FLOPS):
    """transformers' activations do not fit 80 GB with all of the layers, so both sides are compared on half."""
    from transformers import AutoConfig, AutoModelForCausalLM

    groups, tokens = make_groups(1, config["vocab_size"], reply), 2 * (PROMPT + reply)
    print("| Layers | Trainer | A micro-batch, ms | Tokens a second | MFU | Speed-up |\n|--:|---|" + "--:|" * 4)
    for layers in config["num_hidden_layers"], config["num_hidden_layers"] // 2:
        own = config | {"num_hidden_layers": layers}
        with tempfile.TemporaryDirectory() as folder:
            with torch.device(device):
                AutoModelForCausalLM.from_config(AutoConfig.for_model(**own), dtype=torch.bfloat16).save_pretrained(
                    folder
                )
            model = parse_config(Path(folder), "the benchmark's", own, {})
            seconds = {"miles": time_miles(model, groups, PROMPT + reply, device)}
            gc.collect()
            if layers < config["num_hidden_layers"]:
                seconds["transformers"] = time_transformers(folder, groups, device)
        for name, own in seconds.items():
            gain = f"{seconds['transformers'] / own:.2f}x" if len(seconds) > 1 else ""
            share = 2 * useful_flops(model, 1, reply) / own / peak_flops
            print(f"| {layers} | {name} | {500 * own:,.0f} | {tokens / own:,.0f} | {share:.0%} | {gain} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--estimate", action="store_true")
    parser.add_argument("--peak-tflops", type=float, default=PEAK_FLOPS / 1e12, help="the GPU's, for MFU: an H100's")
    arguments = parser.parse_args()
    if arguments.estimate or not torch.cuda.is_available():
        estimate()
    else:
        print(f"Qwen3-4B's shape on {torch.cuda.get_device_name()}: medians of {REPEATS}, after a warm-up.\n")
        measure(CONFIGS["Qwen3-4B"], "cuda", peak_flops=arguments.peak_tflops * 1e12)


if __name__ == "__main__":
    main()
