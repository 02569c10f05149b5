"""A selection of a run's samples and agent traces that fits in a page. Everything in it is text for display."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from miles.files import stream_records

T = TypeVar("T")

_TRAINING_STEPS, _EVALUATIONS = 12, 4
_BYTES_PER_SAMPLE = 2000  # What a sample is taken to cost at least, which bounds how many a browser has to show.
_TEXTS_PER_FILE, _SHORTEST_CLIP = 64, 1000
_MAX_CALLS = 60
_OUTPUTS = ("error", "tests", "stdout", "stderr")


def sample_files(folder: Path, steps: Sequence[int] = ()) -> list[tuple[str, int, Path]]:
    """Each file's set, step and path: those of `steps`, or some from the first to the last."""
    sets = [("training", folder / "samples", _TRAINING_STEPS)]
    sets += [(f"evaluation: {path.name}", path, _EVALUATIONS) for path in sorted(folder.glob("eval/*/"))]
    files = []
    for name, path, count in sets:
        numbers = (file.stem.removeprefix("step_") for file in path.glob("step_*.jsonl"))
        found = sorted(int(number) for number in numbers if number.isdecimal())
        chosen = [step for step in found if step in steps] if steps else spread(found, count)
        files += [(name, step, path / f"step_{step}.jsonl") for step in chosen]
    return files


def spread(items: Sequence[T], count: int) -> list[T]:
    if len(items) <= count:
        return list(items)
    return [items[place * (len(items) - 1) // (count - 1)] for place in range(count)]


def read_groups(folder: Path, path: Path, budget: int) -> tuple[list[dict[str, Any]], bool]:
    """The file's first groups, up to about `budget` bytes, and whether that is all of it."""
    groups: dict[Any, dict[str, Any]] = {}
    limit, spent = max(_SHORTEST_CLIP, budget // _TEXTS_PER_FILE), 0
    for sample in stream_records(path):
        if spent > budget:
            return list(groups.values()), False
        added: list[Any] = []
        if (group := groups.get(sample["group"])) is None:
            group = groups[sample["group"]] = _group(sample, limit)
            added.append(dict(group, attempts=None))
        agent = sample["metadata"].get("agent")
        if (attempt := group["attempts"].get(sample["index"])) is None:
            attempt = group["attempts"][sample["index"]] = {"pieces": [], "agent": _agent(folder, agent, limit)}
            added.append(attempt["agent"])
        attempt["pieces"].append(_piece(sample, limit))
        spent += max(_BYTES_PER_SAMPLE, len(json.dumps([*added, attempt["pieces"][-1]])))
    return list(groups.values()), True


def clip(value: Any, limit: int) -> str:
    """Keeps both ends, as an answer is usually the last thing."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters left out ...]\n{text[-half:]}"


def _group(sample: Mapping[str, Any], limit: int) -> dict[str, Any]:
    prompt = sample["prompt"]
    if isinstance(prompt, list):
        prompt = "\n".join(f"{message.get('role')}: {clip(message.get('content'), limit)}" for message in prompt)
    return {"row": sample["row"], "prompt": clip(prompt, limit), "label": clip(sample["label"], limit), "attempts": {}}


def _piece(sample: Mapping[str, Any], limit: int) -> dict[str, Any]:
    return {
        "response": clip(sample["response"], limit),
        "error": clip(sample["error"], limit),
        "status": sample["status"],
        "tokens": sum(sample["loss_mask"]),
        "reward": _finite(sample["reward"]),
        "advantage": _finite(sample["advantage"]),
        "parts": {name: _finite(value) for name, value in sample["reward_parts"].items()},
    }


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _agent(folder: Path, note: Any, limit: int) -> dict[str, Any] | None:
    """Metadata also comes from the user's data, where a field named `agent` may hold anything."""
    if not (isinstance(note, dict) and isinstance(note.get("trace"), str)):
        return None
    summary: dict[str, Any] = {
        name: clip(note.get(name), limit) for name in ("trace", "ending", "exit_status", "calls")
    }
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        path = (folder / note["trace"]).resolve()
        if path.is_relative_to((folder / "traces").resolve()):
            summary["shown"] = _trace(json.loads(path.read_bytes()), limit)
    return summary


def _trace(trace: Mapping[str, Any], limit: int) -> dict[str, Any]:
    calls = list(enumerate(trace["calls"]))
    if len(calls) > _MAX_CALLS:
        calls = calls[: _MAX_CALLS // 2] + calls[-_MAX_CALLS // 2 :]
    each = max(_SHORTEST_CLIP, limit * 8 // max(len(calls), 8))
    return {
        "calls": [
            {"number": number, "tokens": len(call["response_ids"]), "input": clip(call["input"], each)}
            | {"output": clip(call["output"], each)}
            | {name: call[name] for name in ("api", "parent", "shared", "finish")}
            for number, call in calls
        ],
        "outputs": {name: clip(trace[name], limit) for name in _OUTPUTS if trace.get(name)},
    }
