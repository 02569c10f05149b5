"""The packaged recipes through the real planner, with their models' published shapes, on simulated GPU nodes."""

import json
from types import SimpleNamespace

import datasets
import pytest

from benchmarks.shapes import CONFIGS, QWEN3_VL_PROCESSOR
from miles.cluster.placement import Node
from miles.config.recipe import PACKAGED
from miles.devices.host import Host
from miles.errors import ConfigError
from miles.launch.request import read_request
from miles.plan.cautions import fit_cautions
from miles.plan.plan import make_plan
from tests.support.models import write_tokenizer
from tests.support.vision import QWEN_TOKENS, image

GIB = 1 << 30
# The billions of parameters that each model's card gives.
SIZES = {"Qwen/Qwen3-0.6B": 0.6, "Qwen/Qwen3-4B": 4.0, "Qwen/Qwen3-30B-A3B": 30.5, "openai/gpt-oss-20b": 20.9}
# Without a vision tower or MTP layers.
SIZES |= {"Qwen/Qwen3.5-4B": 4.2, "Qwen/Qwen3.5-9B": 9.0, "Qwen/Qwen3.5-35B-A3B": 34.7, "zai-org/GLM-4.7-Flash": 29.9}
SIZES["Qwen/Qwen3-VL-4B-Thinking"] = 4.4  # With its tower.
DATA_SETS = {
    ("hiyouga/geometry3k", None): lambda i: {
        "images": [{"bytes": image(i % 4).data, "path": None}],
        "problem": f"<image>Find x + {i}.",
        "answer": f"{i}",
    },
    ("openai/gsm8k", "main"): lambda i: {"question": f"{i} + 1?", "answer": f"Add one.\n#### {i + 1}"},
    ("open-r1/DAPO-Math-17k-Processed", "en"): lambda i: {"prompt": f"{i} + 1?", "solution": f"{i + 1}"},
}
# The GiB that are free on each GPU and on each host, then the trainer's ranks, the engines, and those that sleep.
LAYOUTS = {
    "qwen3-0.6b": (22, 64, 1, 1, 1),
    "qwen3-4b": (78, 256, 8, 8, 8),
    "qwen3-4b-async": (78, 256, 4, 4, 0),
    "qwen3-30b-a3b": (78, 512, 16, 4, 4),
    "qwen3-vl-4b": (78, 256, 8, 8, 8),
    "qwen3.5-4b": (78, 256, 8, 8, 8),
    "qwen3.5-9b-lora": (78, 128, 1, 1, 1),
    "qwen3.5-35b-a3b": (78, 1024, 16, 2, 2),
    "glm-4.7-flash": (78, 512, 16, 4, 4),
    "gpt-oss-20b": (78, 1024, 8, 1, 1),
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    def download(name, *_, **__):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name.partition("/")[2]]))
        write_tokenizer(tmp_path, 64)
        if "-VL-" in name:
            (tmp_path / "preprocessor_config.json").write_text(json.dumps(QWEN3_VL_PROCESSOR))
            write_tokenizer(tmp_path, 151660, dict(enumerate(QWEN_TOKENS, 151655)))
        return tmp_path

    def builder(name, subset, revision=None):
        rows = datasets.Dataset.from_list([DATA_SETS[name, subset](i) for i in range(400)])
        return SimpleNamespace(hash="c" * 40, download_and_prepare=lambda: None, as_dataset=lambda split: rows)

    monkeypatch.setattr("miles.models.folder.download", download)
    monkeypatch.setattr(datasets, "load_dataset_builder", builder)


@pytest.mark.parametrize("recipe", sorted(path.stem for path in PACKAGED.glob("*.yaml") if path.stem != "quickstart"))
def test_a_recipe_fits_the_gpus_that_it_asks_for(recipe, hub, tmp_path):
    gpu_gib, host_gib, *layout = LAYOUTS[recipe]
    request = read_request(recipe, ["run.device=cuda", "cluster.address=head:6379"])
    config, gpus = request.config, request.config.slurm.gpus_per_node
    host = Host("box", 8 * gpus, host_gib * GIB, host_gib * GIB // 2, gpus, gpu_gib * GIB)
    plan = make_plan(config, [Node(f"{n}", f"{n}", host, gpus) for n in range(config.cluster.nodes)], request.problems)
    placement, memory, engines = plan.placement, plan.memory, range(len(plan.placement.engines))

    assert round(plan.model.num_parameters / 1e9, 1) == SIZES[config.model.path]
    assert [len(placement.trainer), len(engines), sum(map(placement.is_shared, engines))] == layout
    assert len(placement.devices) == gpus * config.cluster.nodes
    assert memory.trainer_bytes + memory.activation_bytes < gpu_gib * GIB
    assert memory.cache_tokens >= config.rollout.samples_per_prompt * config.rollout.max_new_tokens
    assert plan.prompts.evaluation
    assert plan.trainer_spec(tmp_path).layout == plan.fit.layout
    assert plan.config.trainer.tp is plan.config.engine.tp is None  # As saved, so that a resume chooses again.


def test_a_node_that_cannot_build_kernels_is_refused_and_one_without_rdma_is_named(hub):
    def plan(**faults):
        request = read_request("qwen3-4b", ["run.device=cuda", "cluster.address=head:6379"])
        hosts = [Host(name, 64, 512 * GIB, 256 * GIB, 8, 78 * GIB, **own) for name, own in [("a", {}), ("b", faults)]]
        return make_plan(request.config, [Node(host.name, host.name, host, 8) for host in hosts], request.problems)

    with pytest.raises(ConfigError, match="b lacks what GPU kernels need: libnuma"):
        plan(lacks_to_generate="libnuma")
    warnings = list(fit_cautions(plan(has_unusable_rdma=True).fit))
    assert len(warnings) == 1 and "RDMA adapters of b." in warnings[0]
