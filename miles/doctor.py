"""A self-test on the user's own hardware: short real runs of a small random model."""

import asyncio
import json
import shutil
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from miles.api import read_request, train
from miles.cluster.connect import cluster_nodes
from miles.config.schema import Config
from miles.devices.host import resolve_device
from miles.errors import Interrupted, MilesError
from miles.files import new_folder
from miles.run.journal import read_records
from miles.run.versions import installed_versions, version_problems
from miles.sample import Sample
from miles.tracking.console import size, write

_VOCABULARY = 4096
# What a failure's text suggests. The first match wins.
_ADVICE = {
    "was to release": "Reinstall torch_memory_saver, or train with placement.offload=never.",
    "NCCL": "A collective failed. Export NCCL_DEBUG=INFO and NCCL_SOCKET_IFNAME, and name both in run.env.",
    "cudaIpc": "CUDA IPC failed. Give the container --ipc=host, or train with weights.transport=disk.",
    "broadcast": "Open the ports between the nodes, or train with weights.transport=disk.",
    "CUDA": "Check that the NVIDIA driver is new enough for torch's CUDA, or train with run.device=cpu.",
}


def reward(sample: Sample) -> float:
    return zlib.crc32(repr(sample.response_ids).encode()) / 2**32


def examine(overrides: Sequence[str]) -> None:
    request = read_request(None, overrides)
    config = request.config
    request.problems.add(*version_problems(config.cluster.backend == "ray"))
    request.problems.raise_any()
    config.run.device = resolve_device(config.run.device)
    _report("versions", ", ".join(f"{name} {version}" for name, version in installed_versions().items()))
    devices = asyncio.run(_count_devices(config))
    _report("devices", f"{devices} x {config.run.device}")
    folder = new_folder("doctor").absolute()  # Under the working folder, which a cluster's nodes share.
    recipe = _write_task(folder)
    failures = list(_try_run("colocate", [f"placement.trainer_devices={devices}", *overrides], recipe, folder))
    if devices > 1:
        failures += _try_run("split", overrides, recipe, folder)
    if config.run.device == "cuda":
        _check_flex_attention()
    if failures:
        raise MilesError("\n".join([*failures, f"The runs and their logs are in {folder}"]))
    shutil.rmtree(folder)
    write("Everything works.\n")


async def _count_devices(config: Config) -> int:
    if config.cluster.backend == "in_process":
        return 1
    async with cluster_nodes(config.cluster, config.run.device) as nodes:
        return config.placement.trainer_devices or sum(node.devices or 2 for node in nodes)


def _try_run(mode: str, overrides: Sequence[str], recipe: dict[str, object], folder: Path) -> Iterator[str]:
    """Yields what is wrong. A run checks its own offloads and checksums, and stops if one is off."""
    write(f"        training 2 steps with placement.mode={mode}\n")
    own = [f"placement.mode={mode}", f"run.dir={folder / mode}"]
    kept = [each for each in overrides if mode == "colocate" or not each.startswith("placement.")]
    try:
        records = read_records(train(recipe, [*kept, *own], quiet=True) / "metrics.jsonl")
    except Interrupted:
        raise
    except MilesError as error:
        advice = next((text for sign, text in _ADVICE.items() if sign in str(error)), "See the logs.")
        yield f"FAILED  {mode}: {error}\n        {advice}"
        return
    _report("collectives", f"the trainer's ranks made {len(records)} updates")
    if mode == "colocate":
        _report(
            "offload", f"the engines freed their memory, and the trainer {size(records[-1]['train/offloaded_bytes'])}"
        )
    _report("sync", f"checksums agree, in {records[-1]['time/sync']:.2f} s")
    gap = max(record["train/logprob_abs_diff"] for record in records)
    if any(record["train/logprob_alarm"] for record in records):
        yield (
            f"FAILED  {mode}: the trainer's log-probabilities differ from the engine's by {gap:.2g}.\n"
            "        Try another kernel, such as engine.args.attention_backend=triton."
        )
    else:
        _report("log-probabilities", f"the trainer and the engines differ by {gap:.1e}")


def _check_flex_attention() -> None:
    """Only trainer.attention=flex needs it, so a failure is advice."""
    import torch

    from miles.trainer.attention import check_flex_attention

    try:
        error = check_flex_attention(torch.device("cuda"))
    except Exception as failure:
        write(f"note    flex_attention fails here ({failure!r:.200}). Keep trainer.attention=sdpa.\n")
        return
    _report("flex_attention", f"its gradients are within {error:.1e} of SDPA's")


def _write_task(folder: Path) -> dict[str, object]:
    """A model of 20M parameters: small, but large enough for its offload to be measured."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 8}
    LlamaForCausalLM(LlamaConfig(vocab_size=_VOCABULARY, num_key_value_heads=4, **shape)).save_pretrained(
        folder / "model"
    )
    words = Tokenizer(models.WordLevel({str(i): i for i in range(_VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder / "model")
    prompts = (" ".join(str(10 + row * 7 + i) for i in range(16)) for row in range(16))
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return {
        "model": {"path": str(folder / "model")},
        "data": {"path": str(folder / "prompts.jsonl"), "apply_chat_template": False},
        "reward": {"function": f"{__name__}:reward"},
        "rollout": {"prompts_per_step": 8, "samples_per_prompt": 4, "max_new_tokens": 8},
        "optim": {"lr": 1e-4},
        "placement": {"offload": "always"},
        "weights": {"verify_every": 1, "bucket_mib": 8},
        "run": {"steps": 2, "max_restarts": 0},
    }


def _report(what: str, finding: str) -> None:
    write(f"ok      {what}: {finding}\n")
