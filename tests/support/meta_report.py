"""Prints, as JSON, what the CUDA branch of whole steps does on meta tensors, and builds their kernels for sm_90."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.meta_step import run_step
from benchmarks.shapes import CONFIGS
from benchmarks.trainer_gpu import PROMPT, REPLY, make_batch, make_groups, make_spec
from miles.devices.kernels import programs
from miles.models.hf_config import parse_config
from miles.trainer import estimate_memory

EVERY_TERM = {"name": "ppo", "entropy_coef": 0.1, "kl_loss_coef": 0.1, "whiten": True}
WITH_BIASES = {"num_hidden_layers": 4, "model_type": "qwen2", "architectures": None}
# The model, what to change in it, the ranks, and the trainer's settings.
CASES = {
    "dense": ("Qwen3-4B", {}, 1, {}),
    "experts": ("Qwen3-30B-A3B", {}, 8, {"ep": 8, "recompute": True, "algorithm": {"replay_routing": True}}),
    "divided": ("Qwen3-30B-A3B", {"num_hidden_layers": 8}, 4, {"tp": 2, "cp": 2, "ep": 2}),
    "every term": ("Qwen3-4B", WITH_BIASES, 1, {"algorithm": EVERY_TERM}),
}
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}
OPTIONS = ("num_warps", "num_stages")


def build(launch):
    """As a launch specializes it: on each None, and on pointers that are aligned."""
    program = launch.program
    given = dict(zip(program.arg_names, launch.arguments, strict=False))
    constants = {name: None for name, value in given.items() if value is None}
    constants |= {name: value for name, value in launch.constants.items() if name not in OPTIONS}
    kinds = {name: TYPES.get(value, "fp32" if isinstance(value, float) else "i32") for name, value in given.items()}
    signature = {name: "constexpr" if name in constants else kinds[name] for name in program.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    options = {name: value for name, value in launch.constants.items() if name in OPTIONS}
    source = triton.compiler.ASTSource(program, signature, constants, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    return {"name": program.__name__, "shared": built.metadata.shared, "tensor_cores": "wgmma" in built.asm["ptx"]}


def report(name, changes, ranks, settings):
    model, tokens = parse_config(None, name, CONFIGS[name] | changes, {}), PROMPT + 2 * REPLY
    spec = make_spec(model, tokens, **settings)
    groups = make_groups(ranks // (spec.layout.tp * spec.layout.cp), model.vocab_size)
    step = run_step(spec, make_batch(groups, model, settings.get("algorithm")), ranks)
    plan = estimate_memory(model, spec.layout, spec.optim, spec.roles, "bfloat16", "cuda", ranks)
    return {
        "syncs": step.trace.syncs,
        "host_tensors": step.trace.host_tensors,
        "leftover": step.leftover_bytes,
        "state": [step.state_bytes, plan.state],
        "activations": [step.trace.peak - step.state_bytes, plan.activations(tokens)],
        "built": list(map(build, step.launches)),
    }


if __name__ == "__main__":
    public = [name for name, each in vars(programs).items() if isinstance(each, triton.JITFunction) and name[0] != "_"]
    print(json.dumps({"programs": public, "cases": {name: report(*case) for name, case in CASES.items()}}))
