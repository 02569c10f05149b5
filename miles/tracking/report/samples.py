"""A selection of a run's samples and agent traces that fits in a page. Everything in it is text for display."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from miles.image import MARK
from miles.tracking.report.curves import mean, short
from miles.tracking.report.selection import by_interest, find_attempts
from miles.tracking.report.thumbnails import Thumbnails

T = TypeVar("T")

_TRAINING_STEPS, _EVALUATIONS = 12, 4
_BYTES_PER_SAMPLE = 2000  # What a sample is taken to cost at least, which bounds how many a browser has to show.
_TEXTS_PER_FILE, _SHORTEST_CLIP = 64, 1000
_SEARCHED_PER_SHOWN = 128  # Bytes of a file that are searched for its worst and best replies, for each byte shown.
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


def read_samples(folder: Path, path: Path, budget: int) -> dict[str, Any]:
    """About `budget` bytes of a file's attempts, by group. They are chosen among its first `searched`."""
    groups: dict[int, dict[str, Any]] = {}
    limit, spent = max(_SHORTEST_CLIP, budget // _TEXTS_PER_FILE), 0
    searched, is_all_searched, shown, thumbnails = 0, True, 0, Thumbnails(folder)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # A resume removes files.
        attempts, is_all_searched = find_attempts(file, budget * _SEARCHED_PER_SHOWN)
        searched = len(attempts)
        for each in by_interest(attempts):
            if spent + thumbnails.spent > budget:
                break
            samples = each.read(file)
            first, attempt = samples[0], _attempt(folder, samples, limit)
            added = [attempt]
            if (group := groups.get(first["group"])) is None:
                group = groups[first["group"]] = _group(first, limit)
                added.append(group)
            spent += max(_BYTES_PER_SAMPLE, len(json.dumps(added)))
            attempt["images"] = [name for name in attempt["images"] if name not in group["images"]]
            thumbnails.add(group["images"] + attempt["images"], budget - spent - thumbnails.spent)
            group["attempts"][first["index"]] = attempt
            shown += 1
    return {
        "groups": [groups[number] for number in sorted(groups)],
        "images": thumbnails.urls,
        "searched": searched,
        "is_all_searched": is_all_searched,
        "is_whole": is_all_searched and shown == searched,
    }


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
    texts = {
        "prompt": MARK.sub("[image]", prompt) if sample.get("images") else prompt,
        "label": sample["label"],
        "source": sample.get("source"),
    }
    images = [name for name in sample.get("images", ()) if Path(name).stem in str(sample["prompt"])]
    about = {"row": sample["row"], "images": images, "attempts": {}}
    return about | {name: clip(text, limit) for name, text in texts.items()}


def _attempt(folder: Path, samples: Sequence[Mapping[str, Any]], limit: int) -> dict[str, Any]:
    """What its samples share is given once. All of an agent's have the program's output as their reply."""
    pieces = dict.fromkeys((clip(each["response"], limit), clip(each["error"], limit)) for each in samples)
    notes = dict.fromkeys(
        (name, clip(text, limit)) for each in samples for name, text in (each.get("reward_notes") or {}).items()
    )
    parts = dict.fromkeys(name for each in samples for name in each["reward_parts"])
    return {
        "pieces": [{"response": response, "error": error} for response, error in pieces],
        "samples": len(samples),
        "statuses": list(dict.fromkeys(each["status"] for each in samples)),
        "tokens": sum(sum(each["loss_mask"]) for each in samples),
        "reward": _mean_of(each["reward"] for each in samples),
        "advantage": _mean_of(each["advantage"] for each in samples),
        "parts": {name: _mean_of(each["reward_parts"].get(name) for each in samples) for name in parts},
        "notes": list(notes),
        "images": list(dict.fromkeys(name for each in samples for name in each.get("images", ()))),
        "agent": _agent(folder, samples[0]["metadata"].get("agent"), limit),
    }


def _mean_of(values: Iterable[float | None]) -> float | None:
    return short(mean([value for value in values if value is not None]))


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
