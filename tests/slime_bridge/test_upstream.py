"""The flags that depend on Megatron's, SGLang's and the model's own definitions."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.shapes import CONFIGS
from miles.cluster.placement import Node
from miles.devices.host import Host
from miles.devices.sglang_cpu import PLATFORM
from miles.launch.request import read_request
from miles.plan.plan import make_plan
from slime_bridge.flags.upstream import sglang_flags
from tests.config.test_recipes import GIB
from tests.slime_bridge.flag_sets import FLAG_SETS
from tests.support.models import write_tokenizer

LIST = """
import argparse, json
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser(add_help=False))
print(json.dumps({name: action.nargs for action in parser._actions for name in action.option_strings}))
"""


@pytest.mark.slow
def test_the_flags_read_from_sglangs_source_are_those_of_its_parser():
    output = subprocess.check_output([sys.executable, "-c", LIST], env=os.environ | {"SGLANG_PLATFORM": PLATFORM})
    theirs = {f"--sglang-{name[2:]}": nargs == 0 for name, nargs in json.loads(output.splitlines()[-1]).items()}
    older = {"--sglang-cuda-graph-bs": False, "--sglang-cuda-graph-max-bs": False}
    assert {flag.name: flag.kind is bool for flag in sglang_flags()} == theirs | older


@pytest.mark.parametrize(
    ("name", "engines", "steps"), [("Qwen3-4B", 4, 3000), ("Qwen3-30B-A3B", 1, 3000), ("SFT", 0, 6)]
)
def test_a_full_size_recipe_plans_on_a_simulated_node_of_8_gpus(convert, tmp_path, monkeypatch, name, engines, steps):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name.replace("SFT", "Qwen3-4B")]))
    write_tokenizer(tmp_path, 64)
    monkeypatch.setattr("miles.models.folder.download", lambda *_, **__: tmp_path)
    messages = [{"role": "user", "content": "t5"}, {"role": "assistant", "content": "t6"}]
    (data := tmp_path / "data.jsonl").write_text(
        f"{json.dumps({'prompt': 't5', 'label': 1, 'messages': messages})}\n" * 400
    )
    recipe, _ = convert(f"--prompt-data {data}@[100:] --eval-prompt-data aime {data}", base=FLAG_SETS[name])
    request = read_request(recipe, ["run.device=cuda", "~engine.args"])  # SGLang's parser takes seconds to import.
    node = Node("0", "0", Host("box", 64, 1500 * GIB, 750 * GIB, 8, 78 * GIB), 8)
    plan = make_plan(request.config, [node], request.problems)
    assert (len(plan.placement.trainer), len(plan.placement.engines), plan.config.run.steps) == (8, engines, steps)
