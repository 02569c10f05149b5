"""All that the page shows of one run, as plain data."""

import bisect
import dataclasses
import json
import math
import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from miles.errors import ConfigError
from miles.files import stream_records
from miles.tracking.diagnosis import diagnose_run
from miles.tracking.masking import read_masked, without_typed_keys
from miles.tracking.report.bottleneck import PARTS, Evidence, find_bottleneck
from miles.tracking.report.curves import Series, curve, read_series, short
from miles.tracking.report.ledger import summarize_ledger
from miles.tracking.report.samples import read_samples, sample_files
from miles.tracking.scores import CHANGES
from miles.tracking.timeline import START, STOP, read_timeline


def summarize(folder: Path, name: str, sample_steps: Sequence[int], sample_bytes: int) -> dict[str, Any]:
    config, metrics = _read_config(folder / "config.yaml"), read_series(folder / "metrics.jsonl")
    ledger = summarize_ledger(folder / "ledger.jsonl")
    devices = device_use(folder / "timeline.json", config.get("run.steps"))
    step = int(metrics.pop("step").values[-1]) if metrics else 0
    changes = [{key: each[key] for key in ("step", "differences")} for each in stream_records(folder / CHANGES)]
    seconds, changed_at = _seconds(metrics), max((each["step"] for each in changes), default=-1)
    evidence = _evidence(config, metrics, ledger["outcomes"], devices)
    bottleneck = find_bottleneck(evidence)
    files, samples = sample_files(folder, sample_steps), []
    for title, number, path in files:
        about = {"set": title, "step": number, "file": str(path.relative_to(folder))}
        samples.append(about | read_samples(folder, path, sample_bytes // len(files)))
    return {
        "name": name,
        "step": step,
        "folder": shlex.quote(str(folder)),
        "config": {key: value if isinstance(value, str) else json.dumps(value) for key, value in config.items()},
        "curves": {key: curve(series, (each["step"] for each in changes)) for key, series in metrics.items()},
        "ends": {key: ends for key in metrics if (ends := _ends(metrics, key, changed_at))},
        "changes": changes,
        "seconds": seconds,
        "recurring_seconds": evidence.seconds,
        "bottleneck": bottleneck and dataclasses.asdict(bottleneck),
        "findings": [dataclasses.asdict(each) for each in diagnose_run(folder)],
        "devices": devices,
        "ledger": ledger,
        "samples": without_typed_keys(samples, folder / "config.yaml"),
    }


def device_use(path: Path, last_step: int | None = None) -> dict[str, dict[str, float]]:
    """For each kind of device, the share of each activity during the steps of the last job that made any.

    The save of `last_step` is left out, as it is from the bottleneck.
    """
    names, stretches = read_timeline(path)
    while stretches and stretches[-1].name in (START, STOP):
        stretches.pop()
    begin = max((place + 1 for place, each in enumerate(stretches) if each.name == START), default=0)
    micros: dict[str, Counter[str]] = defaultdict(Counter)
    for stretch in stretches[begin:]:
        for track in stretch.tracks.keys() & names.keys():
            workers = " and ".join(worker for worker in ("trainer", "engine") if worker in names[track])
            for each in stretch.tracks[track]:
                if (stretch.name, each.kind) != (f"step {last_step}", "save"):
                    micros[workers][each.kind] += each.micros
    return {
        workers: {kind: value / spent.total() for kind, value in spent.items()}
        for workers, spent in sorted(micros.items())
    }


def _ends(metrics: Mapping[str, Series], key: str, changed_at: int) -> list[dict[str, float | None]]:
    """A metric's first and last point since the last change, or its only one. An evaluation's first is its baseline."""
    series, start = metrics[key], bisect.bisect(metrics[key].steps, changed_at)
    baseline = metrics.get(key.replace("eval/", "baseline/", 1)) if key.startswith("eval/") else None
    points = [(changed_at, baseline.values[-1])] if baseline and baseline.steps[-1] == changed_at else []
    if start < len(series.steps):
        points += [(series.steps[place], series.values[place]) for place in (start, -1)]
    return [{"step": step, "value": short(value)} for step, value in dict(points[:1] + points[-1:]).items()]


def _read_config(path: Path) -> dict[str, Any]:
    """Not through the schema: a report also reads runs whose plug-ins, data or keys are gone."""

    def leaves(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in values.items():
            if isinstance(value, dict) and value:
                yield from leaves(value, f"{prefix}{name}.")
            else:
                yield f"{prefix}{name}", value

    try:
        return dict(leaves(read_masked(path), ""))
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot read {path} ({error}). Restore it, or leave this run out.") from None


def _seconds(metrics: Mapping[str, Series], last_step: int | None = None) -> dict[str, float]:
    """Step 0's evaluation is part of the start-up. No key spares the run its `last_step`'s saving and evaluation."""
    seconds = {}
    for part in PARTS:
        if series := metrics.get(f"time/{part}"):
            left_out = (0, last_step) if part in ("save", "eval") else ()
            pairs = zip(series.steps, series.values, strict=True)
            seconds[part] = sum(value for step, value in pairs if step not in left_out and math.isfinite(value))
    return seconds


def _evidence(
    config: Mapping[str, Any],
    metrics: Mapping[str, Series],
    outcomes: Counter[str],
    devices: Mapping[str, Mapping[str, float]],
) -> Evidence:
    generating = [shares.get("generate", 0.0) for workers, shares in devices.items() if "engine" in workers]
    truncated, prompts = metrics.get("rollout/truncated"), outcomes.total() or 1
    return Evidence(
        config,
        _seconds(metrics, config.get("run.steps")),
        generating=max(generating, default=None),
        filtered=outcomes["filtered"] / prompts,
        stale=outcomes["stale"] / prompts,
        truncated=statistics.fmean(truncated.values) if truncated else 0.0,
    )
