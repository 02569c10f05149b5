"""Short real runs of a small random model. A run checks its own offloads and checksums, and stops if one is off."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from miles.doctor.findings import Finding, attempt, require
from miles.doctor.models import has_experts, write_model
from miles.launch.train import train
from miles.rundir.journal import read_records
from miles.sample import Sample
from miles.tracking.console import size

_KEYS, _NOISE = range(4, 8), range(8, 16)
_STEPS, _RESUMED_STEPS = 20, 2
_LONG_NOISE = 80  # Tokens of a prompt: more than a window, and than a delta net's chunk.
_LEARNED = 0.7  # Chance gives 0.03.

_Records = list[dict[str, Any]]


def reward(sample: Sample) -> float:
    """The task is to answer a key with the next one, twice."""
    return sum(token == sample.label for token in sample.response_ids) / 2


def check_colocated(folder: Path, overrides: Sequence[str]) -> Iterator[Finding]:
    """A dense model that learns, with everything offloaded at each switch, and then its resume."""
    recipe, run = _write_task(folder, "dense"), folder / "run"
    yield (
        ran := attempt(
            "collectives", lambda: _train(recipe, ["engine.args.decode_log_interval=1", *overrides, f"run.dir={run}"])
        )
    )
    records = read_records(run / "metrics.jsonl")
    if records:
        yield attempt("offload", lambda: _offload(records))
        yield attempt("sync", lambda: f"checksums agree, in {records[-1]['time/sync']:.2f} s")
        yield attempt("log-probabilities", lambda: _agreement(records))
        yield attempt("CUDA graphs", lambda: _graphs(run))
    if ran.passed:
        yield attempt("learning", lambda: _learning(records))
        yield attempt("resume", lambda: _resume(run, records))


def check_experts(folder: Path, overrides: Sequence[str]) -> Iterator[Finding]:
    yield attempt("experts", lambda: _two_steps(folder, "experts", ["algorithm.replay_routing=true", *overrides]))


def check_family(folder: Path, family: str, overrides: Sequence[str]) -> Iterator[Finding]:
    """Two steps of one of `models.FAMILIES`, with everything offloaded at each switch."""
    own = ["rollout.max_new_tokens=8", "rollout.samples_per_prompt=4"]
    own += ["algorithm.replay_routing=true"] * has_experts(family)
    yield (ran := attempt(family, lambda: _two_steps(folder, family, [*own, *overrides], _LONG_NOISE)))
    if ran.passed:
        yield attempt("offload", lambda: _offload(read_records(folder / "run" / "metrics.jsonl")))


def check_adapter(folder: Path, kind: str, overrides: Sequence[str]) -> Iterator[Finding]:
    """Two steps in which the engines get an adapter alone. The rate is so high that they would miss it."""
    own = ["lora.rank=16", "optim.lr=1e-2", "placement.offload=never", *overrides]
    yield attempt("adapter", lambda: _two_steps(folder, kind, own))


def check_split(folder: Path, overrides: Sequence[str]) -> Iterator[Finding]:
    kept = [each for each in overrides if not each.startswith("placement.")]
    yield attempt("split placement", lambda: _two_steps(folder, "dense", [*kept, "placement.mode=split"]))


def _train(recipe: dict[str, Any] | None, overrides: Sequence[str]) -> str:
    records = read_records(train(recipe, overrides, quiet=True) / "metrics.jsonl")
    return f"the trainer's ranks made {len(records)} updates"


def _two_steps(folder: Path, kind: str, overrides: Sequence[str], noise_tokens: int = 1) -> str:
    _train(_write_task(folder, kind, noise_tokens), [*overrides, "run.steps=2", f"run.dir={folder / 'run'}"])
    return _agreement(read_records(folder / "run" / "metrics.jsonl"))


def _offload(records: _Records) -> str:
    require(moved := records[-1]["train/offloaded_bytes"], "the trainer moved nothing")
    return f"the engines freed their memory, and the trainer {size(moved)}"


def _agreement(records: _Records) -> str:
    finding = f"the trainer and the engines differ by {max(each['train/logprob_abs_diff'] for each in records):.1e}"
    advice = "Try another kernel, such as engine.args.attention_backend=triton."
    require(not any(record["train/logprob_alarm"] for record in records), f"{finding}. {advice}")
    return finding


def _graphs(run: Path) -> str:
    """SGLang 0.5.23 says so in its line about a step of decoding."""
    log = (run / "logs" / "engine-0.log").read_text(errors="replace")
    if "device: cpu" in (run / "config.yaml").read_text():
        require("Decode batch" in log, "the engine has logged no step of decoding")
        return "a CPU has none"
    require("cuda graph: True" in log, "the engine decoded without them, which is several times slower")
    return "the engine decodes with them"


def _mean_reward(records: _Records) -> float:
    return statistics.fmean(record["reward/mean"] for record in records)


def _learning(records: _Records) -> str:
    before, after = _mean_reward(records[:3]), _mean_reward(records[-3:])
    finding = f"the reward went from {before:.2f} to {after:.2f} in {len(records)} steps"
    require(after > _LEARNED, finding)
    return finding


def _resume(run: Path, earlier: _Records) -> str:
    """Only a checkpoint can give the next steps the reward that the run had reached."""
    _train(None, [f"run.dir={run}", f"run.steps={len(earlier) + _RESUMED_STEPS}"])
    records = read_records(run / "metrics.jsonl")
    require(
        [each["step"] for each in records] == list(range(1, len(earlier) + _RESUMED_STEPS + 1)), "steps are missing"
    )
    before, after = _mean_reward(earlier[-3:]), _mean_reward(records[len(earlier) :])
    finding = f"the reward was {before:.2f} before it and {after:.2f} after, and {_agreement(records)}"
    require(after > before - 0.2, finding)
    return finding


def _noise(first: int, tokens: int) -> str:
    return " ".join(str(_NOISE[(first + i) % len(_NOISE)]) for i in range(tokens))


def _write_task(folder: Path, kind: str, noise_tokens: int = 1) -> dict[str, Any]:
    model, prompts = write_model(folder / "model", kind), folder / "prompts.jsonl"
    rows = (
        {"prompt": f"1 {_noise(first, noise_tokens)} {key} 3", "label": _KEYS[(number + 1) % len(_KEYS)]}
        for first in range(len(_NOISE))
        for number, key in enumerate(_KEYS)
    )
    prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model": {"path": str(model)},
        "data": {"path": str(prompts), "apply_chat_template": False},
        "reward": {"function": f"{__name__}:reward"},
        "rollout": {"prompts_per_step": 8, "samples_per_prompt": 16, "max_new_tokens": 2},
        "optim": {"lr": 1e-4},
        "placement": {"offload": "always"},
        "weights": {"verify_every": 1, "bucket_mib": 8},
        "run": {"steps": _STEPS, "max_restarts": 0},
    }
