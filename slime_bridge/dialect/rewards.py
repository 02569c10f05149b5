"""slime's built-in rewards."""

import asyncio
import string
from collections import Counter
from collections.abc import Callable
from typing import Any

from slime_bridge.dialect.gpqa import gpqa
from slime_bridge.dialect.imports import load_function
from slime_bridge.dialect.maths import compute_score, extract_answer, grade_answer_verl
from slime_bridge.dialect.types import Sample
from slime_bridge.dialect.web import remote_reward

_REMOTE = "remote_rm"
_VERDICTS = (["yes"], ["no"], ["noanswer"])


def _deepscaler(response: str, label: Any, _: Any) -> float:
    marker = next((marker for marker in ("</think>", "###Response") if marker in response), None)
    return float(marker is not None and grade_answer_verl(response.rpartition(marker)[2], label))


def _f1(response: str, label: Any, _: Any) -> float:
    """Unlike miles' own, it reads the whole reply, and drops a number's sign and point."""

    def words(text: str) -> list[str]:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return [word for word in bare.split() if word not in ("a", "an", "the")]

    if label is None:
        raise ValueError("There is no label to compare the answer with. Give --label-key.")
    said, wanted = words(response), words(str(label))
    if said in _VERDICTS or wanted in _VERDICTS:
        return float(said == wanted)
    return 2 * (Counter(said) & Counter(wanted)).total() / max(1, len(said) + len(wanted))


_BUILT_IN: dict[str, Callable[[str, Any, dict[str, Any]], Any]] = {
    "math": lambda response, label, _: float(grade_answer_verl(response, label)),
    "deepscaler": _deepscaler,
    "dapo": lambda response, label, _: compute_score(response, label),
    "f1": _f1,
    "gpqa": gpqa,
}


def type_problem(kind: str, url: str | None, reward_key: str | None) -> str | None:
    name = kind.removeprefix("boxed_")
    if name == _REMOTE:
        return None if url else f"--rm-type {kind} needs --rm-url. Add it."
    if name not in _BUILT_IN:
        return (
            f"--rm-type {kind} is not supported. Use one of: {', '.join([*_BUILT_IN, _REMOTE])}; or --custom-rm-path."
        )
    if name == "dapo" and reward_key not in ("score", "acc"):
        return f"--rm-type {kind} gives a dict. Add --reward-key score."
    return None


def built_in(args: Any, sample: Any) -> Any:
    """Reads only `response`, `label` and `metadata`, which both kinds of sample have."""
    kind, response = _type_of(args, sample), sample.response
    name = kind.removeprefix("boxed_")
    if name not in _BUILT_IN:
        raise ValueError(
            type_problem(kind, None, None) if kind else "No reward is set. Give --rm-type or --custom-rm-path."
        )
    if name != kind:
        answer = extract_answer(response) or ""
        response = f"\\boxed{{{answer}}}" if name in ("math", "dapo") else answer
    return _BUILT_IN[name](response, sample.label, sample.metadata or {})


async def async_rm(args: Any, sample: Sample, **kwargs: Any) -> Any:
    if path := sample.custom_rm_path or args.custom_rm_path:
        return await load_function(path)(args, sample, **kwargs)
    if _type_of(args, sample).removeprefix("boxed_") == _REMOTE and args.rm_url:
        body = {"prompt": sample.prompt, "response": sample.response, "label": sample.label}
        return await remote_reward(args.rm_url, body)
    return await asyncio.to_thread(built_in, args, sample)


async def batched_async_rm(args: Any, samples: list[Sample], **kwargs: Any) -> Any:
    if args.custom_rm_path:
        return await load_function(args.custom_rm_path)(args, samples, **kwargs)
    return await asyncio.gather(*(async_rm(args, sample, **kwargs) for sample in samples))


def _type_of(args: Any, sample: Any) -> str:
    return str((sample.metadata or {}).get("rm_type") or args.rm_type or "").strip()
