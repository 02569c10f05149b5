"""Prints, as JSON, what the CUDA branch of whole steps does on meta tensors, and builds their kernels for sm_90.

Its arguments are the cases. With `--fla` it also builds fla-core's kernels.
"""

import contextlib
import json
import sys
from dataclasses import replace

import torch
import triton

from benchmarks.fla_without_gpu import HOPPER, load_for_hopper
from benchmarks.images import with_image
from benchmarks.meta_step import recorded_launches, run_step
from benchmarks.meta_trace import Trace
from benchmarks.shapes import CONFIGS, QWEN3_VL_PROCESSOR
from benchmarks.trainer_gpu import PROMPT, REPLY, make_batch, make_groups, make_spec
from miles.devices.delta_check import DeltaUse, check_delta_kernel
from miles.devices.kernels import programs
from miles.errors import MilesError
from miles.models.families import FAMILIES
from miles.models.hf_config import parse_config
from miles.trainer import estimate_memory
from tests.support.families import SHAPE, TINY

EVERY_TERM = {"name": "ppo", "entropy_coef": 0.1, "kl_loss_coef": 0.1, "whiten": True}
WITH_BIASES = {"num_hidden_layers": 4, "model_type": "qwen2", "architectures": None}
REPLAY = {"algorithm": {"replay_routing": True}}
DIVIDED = 4, {"tp": 2, "cp": 2}


def first_layers(name, count):
    text = CONFIGS[name]["text_config"]
    return CONFIGS[name] | {
        "text_config": text | {"num_hidden_layers": count, "layer_types": text["layer_types"][:count]}
    }


def widened(family, hidden, units, heads, kv_heads, head_dim):
    sizes = {"hidden_size": hidden, "intermediate_size": units, "vocab_size": 100352, "num_hidden_layers": 6}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    windows = {"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"] * 3}
    return {"model_type": family} | SHAPE | TINY[family] | sizes | attention | windows


# The model's config, the ranks, and the trainer's settings or the group's shape.
CASES = {
    "dense": (CONFIGS["Qwen3-4B"], 1, {}),
    "experts": (CONFIGS["Qwen3-30B-A3B"], 8, {"ep": 8, "recompute": True} | REPLAY),
    "divided": (CONFIGS["Qwen3-30B-A3B"] | {"num_hidden_layers": 8}, 4, {"tp": 2, "cp": 2, "ep": 2}),
    "every term": (CONFIGS["Qwen3-4B"] | WITH_BIASES, 1, {"algorithm": EVERY_TERM}),
    "Gemma 3": (widened("gemma3_text", 1152, 6912, 4, 1, 256), 1, {}),
    "OLMo 3": (widened("olmo3", 4096, 11008, 32, 8, 128), *DIVIDED),
    # As their recipes are planned on H100s.
    "Qwen3.5-4B": (CONFIGS["Qwen3.5-4B"], 8, {"tp": 2}),
    "Qwen3.5-35B-A3B": (CONFIGS["Qwen3.5-35B-A3B"], 16, {"ep": 8, "recompute": True} | REPLAY),
    "GLM-4.7-Flash": (CONFIGS["GLM-4.7-Flash"], 16, {"tp": 2, "ep": 4} | REPLAY),
    "gpt-oss-20b": (CONFIGS["gpt-oss-20b"], 8, {"ep": 8} | REPLAY),
    # What the plan has to allow for.
    "divided delta nets": (first_layers("Qwen3.5-35B-A3B", 8), *DIVIDED),
    "many chains": (first_layers("Qwen3.5-4B", 8), 1, {"replies": 128}),
    "frozen tower": (CONFIGS["Qwen3-VL-4B-Thinking"], 1, {"vision": False}),
    "trained tower": (CONFIGS["Qwen3-VL-4B-Thinking"], 2, {"vision": True, "tp": 2, "recompute": True}),
    "long prompt": (CONFIGS["GLM-4.7-Flash"] | {"num_hidden_layers": 8}, 1, {"prompt": 16384}),
}
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}


def build(launch):
    """As a launch specializes it: on each None, and on pointers that are aligned."""
    program, given = launch.program, launch.arguments
    constants = {each.name: each.default for each in program.params if each.is_constexpr and each.has_default}
    constants |= {name: None for name, value in given.items() if value is None}
    constants |= {name: value for name, value in launch.constants.items() if name in program.arg_names}
    kinds = {name: TYPES.get(value, "fp32" if isinstance(value, float) else "i32") for name, value in given.items()}
    signature = {name: "constexpr" if name in constants else kinds[name] for name in program.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    options = {name: value for name, value in launch.constants.items() if name not in program.arg_names}
    built = triton.compile(triton.compiler.ASTSource(program, signature, constants, aligned), HOPPER, options)
    return {"name": program.__name__, "shared": built.metadata.shared, "tensor_cores": "wgmma" in built.asm["ptx"]}


def launched_at_start(model, layout):
    """By the check of fla-core's kernels, which fails here since nothing is computed."""
    net, parts = model.layers[0].mixer, layout.tp * layout.cp
    use = DeltaUse(net.key_heads // parts, net.value_heads // parts, net.key_dim, net.value_dim, net.taps)
    with Trace(), recorded_launches() as launches, contextlib.suppress(MilesError):
        check_delta_kernel(load_for_hopper(), torch.device("meta"), use, [70, 1, 5])
    return launches


def report(config, ranks, settings, builds_fla):
    settings, model, tokens = dict(settings), parse_config(None, "a case", config, {}), PROMPT + 2 * REPLY
    replies, prompt = settings.pop("replies", 2), settings.pop("prompt", PROMPT)
    if "vision" in settings:
        tower = FAMILIES[model.family].tower(config, QWEN3_VL_PROCESSOR, 2**20)
        model = replace(model, tower=replace(tower, trained=settings.pop("vision")))
    spec = make_spec(model, tokens, **settings)
    replicas = ranks // (spec.layout.tp * spec.layout.cp)
    groups = make_groups(replicas, model.vocab_size, (tokens - prompt) // replies, replies, prompt)
    groups = [with_image(group, model) if model.tower else group for group in groups]
    step = run_step(spec, make_batch(groups, model, settings.get("algorithm")), ranks)
    plan = estimate_memory(model, spec.layout, spec.optim, spec.roles, "bfloat16", "cuda", ranks)
    flas = {key: each for key, each in step.launches.items() if each.program.__module__.startswith("fla.")}
    checked = launched_at_start(model, spec.layout) if flas else {}
    return {
        "syncs": step.trace.syncs,
        "host_tensors": step.trace.host_tensors,
        "leftover": step.leftover_bytes,
        "state": [step.state_bytes, plan.state],
        "activations": [step.trace.peak - step.state_bytes, plan.activations(tokens)],
        "built": [build(each) for key, each in step.launches.items() if key not in flas],
        "fla": [{"is_checked": key in checked} | (build(each) if builds_fla else {}) for key, each in flas.items()],
    }


if __name__ == "__main__":
    public = [name for name, each in vars(programs).items() if isinstance(each, triton.JITFunction) and name[0] != "_"]
    cases = {name: report(*CASES[name], "--fla" in sys.argv) for name in sys.argv[1:] if name != "--fla"}
    print(json.dumps({"programs": public, "cases": cases}))
