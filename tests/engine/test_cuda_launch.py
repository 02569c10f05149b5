"""The CUDA command line and our request bodies, read by SGLang's own parsers."""

import json
import os
import subprocess
import sys
from pathlib import Path

from miles.devices.sglang_cpu import PLATFORM
from miles.engine.launch import EngineSpec, as_flags, server_environment, server_options

READ = """
import argparse, asyncio, json, sys
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.environ import envs
from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs
from miles.devices.engine_options import cache_tags
from miles.engine.client import generate_body
from miles.engine.request import Attempt, Request, Sampling

flags, variables = json.loads(sys.argv[1])
ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
parsed = parser.parse_args(flags)
assert all(hasattr(envs, name) for name in variables if name.startswith("SGLANG_")), variables
assert {*cache_tags("cuda"), "weights"} == set(GPU_MEMORY_ALL_TYPES)

async def body():
    return generate_body([Attempt(Request([1, 2], Sampling(4, 0.7, 0.9, 5, (2,), ("x",)), 3, 99), "r", 0)], True)

request = GenerateReqInput(**asyncio.run(body()))
request.normalize_batch_and_arguments()
SamplingParams(**request[0].sampling_params).verify(16)
found = [parsed.device, parsed.tp_size, parsed.enable_memory_saver, parsed.nnodes, parsed.chunked_prefill_size]
assert parsed.watchdog_timeout > 900
print(json.dumps(found))
"""


def test_sglang_accepts_our_cuda_options_variables_and_requests():
    spec = EngineSpec(
        Path("/model"), "bfloat16", "cuda", 16, 4096, 100_000, 256, 900, True, args={"chunked-prefill-size": 512}
    )
    wide = {"nnodes": 2, "node_rank": 1, "dist_init_addr": "127.0.0.1:1", "host": "127.0.0.1", "port": 1}
    ours = json.dumps([as_flags(server_options(spec) | wide), server_environment(spec)])
    env = os.environ | {"SGLANG_PLATFORM": PLATFORM}  # Only so that SGLang imports without a GPU.
    result = subprocess.run([sys.executable, "-c", READ, ours], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == ["cuda", 16, True, 2, 512]
