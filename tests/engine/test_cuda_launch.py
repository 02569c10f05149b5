"""The CUDA command line and our request bodies, read by SGLang's own parsers."""

import json
import os
import subprocess
import sys

from miles.devices.sglang_cpu import PLATFORM
from miles.engine.launch import EngineSpec, argument_problems, as_flags, server_environment, server_options
from miles.models import read_model_spec
from tests.support.models import write_model

READ = """
import argparse, asyncio, json, sys
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.environ import envs
from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.entrypoints.api_contract import generate_contract_error
from sglang.srt.server_args import ServerArgs
from miles.devices.engine_options import cache_tags
from miles.engine.client import generate_body
from miles.engine.pieces import REPLY_STARTS
from miles.engine.request import Attempt, Request, Sampling

ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
found = []
for flags, variables in json.loads(sys.argv[1]):
    found.append({name: getattr(parser.parse_args(flags), name) for name in sys.argv[2:]})
    assert all(hasattr(envs, name) for name in variables if name.startswith("SGLANG_")), variables
assert {*cache_tags("cuda"), "weights"} == set(GPU_MEMORY_ALL_TYPES)

async def body():
    return generate_body([Attempt(Request([1, 2], Sampling(4, 0.7, 0.9, 5, (2,), ("x",)), 3, 99), "r", 0)], True)

assert generate_contract_error(sent := asyncio.run(body())) is None
request = GenerateReqInput(**{name: value for name, value in sent.items() if name != REPLY_STARTS})
request.normalize_batch_and_arguments()
SamplingParams(**request[0].sampling_params).verify(16)
print(json.dumps(found))
"""
STATE_SLOTS = {"llama": None, "qwen3_5_moe": 1280, "deepseek_v3": None, "gpt_oss": None, "gemma3": None}
EXPECTED = {
    "device": "cuda",
    "tp_size": 16,
    "nnodes": 2,
    "enable_memory_saver": True,
    "chunked_prefill_size": 512,
    "watchdog_timeout": 1800,
    "moe_runner_backend": "triton",
    "disable_shared_experts_fusion": True,
    "disable_hybrid_swa_memory": True,
    "mamba_ssm_dtype": "float32",
}


def cuda_spec(folder, family, **settings):
    model = read_model_spec(write_model(folder / family, family))
    return EngineSpec(model, "bfloat16", "cuda", 16, 4096, 100_000, 256, 900, True, bool(model.experts), **settings)


def test_sglang_accepts_our_cuda_options_variables_and_requests(tmp_path):
    wide = {"nnodes": 2, "node_rank": 1, "dist_init_addr": "127.0.0.1:1", "host": "127.0.0.1", "port": 1}
    specs = [
        cuda_spec(tmp_path, family, args={"chunked-prefill-size": 512}, state_slots=slots or 0)
        for family, slots in STATE_SLOTS.items()
    ]
    ours = json.dumps([(as_flags(server_options(spec, tmp_path) | wide), server_environment(spec)) for spec in specs])
    env = os.environ | {"SGLANG_PLATFORM": PLATFORM}  # Only so that SGLang imports without a GPU.
    command = [sys.executable, "-c", READ, ours, *EXPECTED, "max_mamba_cache_size"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert found == [EXPECTED | {"max_mamba_cache_size": slots} for slots in STATE_SLOTS.values()]


def test_a_runner_that_does_not_report_its_experts_is_refused_with_replay(tmp_path):
    [problem] = argument_problems(cuda_spec(tmp_path, "gpt_oss", args={"moe-runner-backend": "triton_kernel"}))
    assert "hides the experts" in problem
