"""The request and the reply of SGLang's `/generate`."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import miles
from slime_bridge.run.images import read_images

# SGLang's defaults for what `RolloutContext.generate` takes.
_OPTIONS: dict[str, Any] = {"max_new_tokens": 128, "temperature": 1.0, "top_p": 1.0, "top_k": -1}
_FIELDS = ("text", "input_ids", "image_data", "sampling_params")
_READ = {*_OPTIONS, "stop", "stop_token_ids", "sampling_seed", "skip_special_tokens", "no_stop_trim"}
_HARMLESS = {"return_logprob", "rid", "return_text_in_logprobs", "spaces_between_special_tokens"}
_NEUTRAL = {"n": 1, "repetition_penalty": 1, "logprob_start_len": -1}  # For any other field, what is false.


class BadRequest(ValueError):
    """A body that the route does not take."""


@dataclass(frozen=True)
class Body:
    """A checked request to `/generate`."""

    text: str | None
    input_ids: list[int] | None
    images: tuple[miles.Image, ...]
    options: dict[str, Any]
    skips_special_tokens: bool
    trims_stop: bool


def read_body(payload: Any) -> Body:
    if not isinstance(payload, dict) or not isinstance(params := payload.get("sampling_params") or {}, dict):
        raise BadRequest("/generate takes one JSON object, whose sampling_params is an object too.")
    params = {name: value for name, value in params.items() if value is not None}
    others = {name: value for name, value in payload.items() if name not in _FIELDS}
    for name, value in (others | {name: value for name, value in params.items() if name not in _READ}).items():
        if name not in _HARMLESS and value is not None and (value != _NEUTRAL[name] if name in _NEUTRAL else value):
            raise BadRequest(f"/generate does not support {name}={value!r:.60}. Remove it.")
    text, ids = payload.get("text"), payload.get("input_ids")
    if (text is None) == (ids is None) or not isinstance(text, str | None):
        raise BadRequest("/generate takes one prompt, as either text or input_ids.")
    try:
        ids, options = None if ids is None else list(map(operator.index, ids)), _options(params)
    except TypeError as error:
        raise BadRequest(f"/generate got a value of the wrong type: {error}.") from None
    try:
        images = read_images(payload.get("image_data"))
    except ValueError as error:
        raise BadRequest(f"In /generate's image_data, {error}") from None
    return Body(text, ids, images, options, params.get("skip_special_tokens", True), not params.get("no_stop_trim"))


def _options(params: dict[str, Any]) -> dict[str, Any]:
    options, stop = {name: params.get(name, default) for name, default in _OPTIONS.items()}, params.get("stop", [])
    stop = [stop] if isinstance(stop, str) else list(stop)
    valid = {
        "max_new_tokens": operator.index(options["max_new_tokens"]) >= 0,
        "temperature": 0 <= options["temperature"] < math.inf,
        "top_p": 0 < options["top_p"] <= 1,
        "top_k": operator.index(options["top_k"]) == -1 or options["top_k"] >= 1,
        "stop": all(each and isinstance(each, str) for each in stop),
    }
    if wrong := next((name for name, is_valid in valid.items() if not is_valid), None):
        raise BadRequest(f"/generate got {wrong}={params[wrong]!r:.60}, which is out of range.")
    stop_ids = list(map(operator.index, params.get("stop_token_ids", [])))
    return options | {"stop": stop, "stop_token_ids": stop_ids, "seed": params.get("sampling_seed")}


def write_reply(body: Body, turn: miles.Sample, tokenizer: Any) -> dict[str, Any]:
    ids = turn.response_ids
    text = tokenizer.decode(ids, skip_special_tokens=body.skips_special_tokens)
    reason: dict[str, Any] = {"type": "length", "length": len(ids)}
    if turn.status is miles.Status.COMPLETED:
        stop = next((each for each in body.options["stop"] if each in tokenizer.decode(ids)), None)
        reason = {"type": "stop", "matched": stop or ids[-1]}
        if body.trims_stop and stop:
            text = text.partition(stop)[0]
        elif body.trims_stop:
            text = tokenizer.decode(ids[:-1], skip_special_tokens=body.skips_special_tokens)
    meta = {
        "finish_reason": reason,
        "output_token_logprobs": [[logprob, token, None] for logprob, token in zip(turn.logprobs, ids, strict=True)],
        "prompt_tokens": len(turn.prompt_ids),
        "completion_tokens": len(ids),
    }
    version = {"weight_version": str(turn.weight_versions[-1])} if ids else {}
    return {"text": text, "output_ids": list(ids), "meta_info": meta | version}
