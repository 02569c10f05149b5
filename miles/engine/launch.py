"""An engine's command line and environment, as pure functions of its description."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from miles.devices.engine_options import engine_environment, engine_options
from miles.engine.folder import link_model
from miles.engine.sglang_hooks import ADAPTER_VARIABLE, MODEL_VARIABLE, PIXELS_VARIABLE, SLOTS_VARIABLE
from miles.models import ModelSpec

SERVER = [sys.executable, "-P", "-m", "miles.engine.server"]
# Unless the user sets them. Otherwise SGLang 0.5.23 outlives a dead scheduler by 5 s, or by 65 s if it has others.
QUICK_EXIT = {"SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0"}
_CHECK_S = 600
# With these, SGLang 0.5.23 may choose experts inside a kernel, and then reports zeros as its routing.
_HIDE_ROUTING = "auto", "triton_kernel", "flashinfer_trtllm"

# Options that the pool, the plan or the weight sync depend on, with the key that sets each where there is one.
_OURS = {
    "model_path": "model.path",
    "model": "model.path",
    "dtype": "model.dtype",
    "context_length": "data.max_prompt_tokens",
    "device": "run.device",
    "tp": "engine.tp",
    "tp_size": "engine.tp",
    "dp": "placement.rollout_devices",
    "tensor_parallel_size": "engine.tp",
    "enable_memory_saver": "placement.offload",
    "enable_return_routed_experts": "algorithm.replay_routing",
    "preferred_sampling_params": "rollout.temperature, rollout.top_p or rollout.top_k, which the trainer follows",
    "dp_size": "placement.rollout_devices",
    "data_parallel_size": "placement.rollout_devices",
} | dict.fromkeys(
    ["host", "port", "api_key", "admin_api_key", "weight_version", "nnodes", "node_rank", "dist_init_addr", "pp_size"]
)


@dataclass(frozen=True)
class EngineSpec:
    """What an engine is started with.

    `version` names the weights in the model's folder. Without one they are not read, because a sync will bring them.
    If the model has an adapter, they are read, and a sync brings that alone.
    """

    model: ModelSpec
    dtype: str
    device: str
    tp: int
    context: int
    cache_tokens: int
    max_running: int
    timeout_s: float
    releases_memory: bool = False
    returns_routing: bool = False
    version: int | None = None
    args: dict[str, Any] = field(default_factory=dict)
    state_slots: int = 0  # Each holds the recurrent states of one sequence.
    adapter_slots: int = 0  # If jobs share it, for how many adapters.

    @property
    def reads_weights(self) -> bool:
        return self.version is not None or self.model.adapter is not None


def server_options(spec: EngineSpec, folder: Path) -> dict[str, Any]:
    """`folder` is from `link_model`."""
    options = engine_options(spec.device, spec.cache_tokens) | {
        "model_path": str(folder),
        "dtype": spec.dtype,
        "tp_size": spec.tp,
        "context_length": spec.context,
        "max_running_requests": spec.max_running,
        "max_mamba_cache_size": spec.state_slots or None,
        "mamba_ssm_dtype": "float32",  # As the trainer and the plan have it.
        "disable_hybrid_swa_memory": True,  # The plan counts one cache for all layers.
        "disable_shared_experts_fusion": True,  # It would move their weights to where the proof does not look.
        "moe_runner_backend": "triton",  # The default for most models. See _HIDE_ROUTING.
        "enable_memory_saver": spec.releases_memory,
        "enable_return_routed_experts": spec.returns_routing,
        "load_format": "safetensors" if spec.reads_weights else "dummy",
        "weight_version": "unconfirmed" if spec.version is None else spec.version,
        "incremental_streaming_output": True,
        "enable_priority_scheduling": True,
        "default_priority_value": 0,
        "sampling_defaults": "openai",  # Never the model's generation_config.json.
        "skip_server_warmup": True,  # It would run in the background, and could meet released weights.
        # A first batch on a GPU compiles kernels, which can outlast SGLang's own 300 s. The pool's limit comes first.
        "watchdog_timeout": 2 * spec.timeout_s,
        "log_level_http": "warning",
    }
    return options | normalized(spec.args)


def server_environment(spec: EngineSpec) -> dict[str, str]:
    own = spec.model.adapter
    return engine_environment(spec.device, spec.releases_memory) | {
        ADAPTER_VARIABLE: json.dumps([own.rank, own.alpha, own.rslora, list(map(sorted, own.modules))]) if own else "",
        SLOTS_VARIABLE: str(spec.adapter_slots),
        PIXELS_VARIABLE: str(spec.model.max_image_pixels),
        MODEL_VARIABLE: str(spec.model.folder),
        "SGLANG_MAMBA_CONV_DTYPE": spec.dtype,  # Of a delta net's last inputs. It does not follow --dtype.
        # SGLang 0.5.23 does not count the length that YaRN adds. The context that it is given is the model's own.
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
        "HF_HUB_OFFLINE": "1",
        "NO_PROXY": "*",  # The server calls its own routes as it starts.
        "no_proxy": "*",
        "PYTHONUNBUFFERED": "1",
    }


def normalized(args: dict[str, Any]) -> dict[str, Any]:
    return {name.lstrip("-").replace("-", "_"): value for name, value in args.items()}


def as_flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif isinstance(value, list):
            flags += [flag, *map(str, value)]
        elif value is not False and value is not None:
            flags.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags


def reserved_argument_problems(args: dict[str, Any]) -> list[str]:
    return [
        f"engine.args.{name} is set by miles. " + (f"Use {_OURS[name]}." if _OURS[name] else "Remove it.")
        for name in normalized(args)
        if name in _OURS
    ]


def argument_problems(spec: EngineSpec) -> list[str]:
    """What is wrong with `engine.args`, by SGLang's own parser."""
    ours = reserved_argument_problems(spec.args)
    if spec.returns_routing and (runner := normalized(spec.args).get("moe_runner_backend")) in _HIDE_ROUTING:
        ours.append(f"engine.args.moe_runner_backend={runner} hides the experts that replay_routing needs. Remove it.")
    if spec.model.tower and normalized(spec.args).get("rl_on_policy_target"):
        ours.append("engine.args.rl_on_policy_target drops an image's positions. Remove it, or set model.vision=none.")
    if ours or not spec.args:
        return ours
    with tempfile.TemporaryDirectory(prefix="engine-") as scratch:
        folder = link_model(spec.model, spec.dtype, Path(scratch, "model"), with_weights=False)
        command = [*SERVER, "--check", *as_flags(server_options(spec, folder))]
        result = subprocess.run(
            command, env=os.environ | server_environment(spec), capture_output=True, text=True, timeout=_CHECK_S
        )
    refusals = [line.partition("error: ")[2] for line in result.stderr.splitlines() if "serve: error: " in line]
    if result.returncode and not refusals:
        refusals = result.stderr.strip().splitlines()[-1:]
    return [f"engine.args: SGLang says: {refusal}. See its server arguments." for refusal in refusals]
