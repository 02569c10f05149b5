"""What OpenAI's two APIs have in common."""

from typing import Annotated, Any

import msgspec

from miles.agents.gateway.asking import Choice
from miles.agents.gateway.fields import SAMPLING, Only, Overruled, Table, inert
from miles.chat.codec import Answer, Refusal

Budget = Annotated[int, msgspec.Meta(ge=1)]
KEEP_ALIVE = ": waiting\n\n"
VERBOSITY = Overruled("The model has no such setting.")
CHOICES = {"auto": Choice(), "none": Choice(names=[]), "required": Choice(is_forced=True)}
REQUEST: Table = {
    "model": str,
    "stream": bool,
    "tools": list,
    "parallel_tool_calls": bool,
    "top_logprobs": Only(0),
    **dict.fromkeys(("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty"), SAMPLING),
    **dict.fromkeys(("top_k", "min_p", "repetition_penalty"), SAMPLING),  # SGLang's and vLLM's.
    **inert("user", "safety_identifier", "service_tier"),
    **inert("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}


def reasoning(effort: str | None) -> dict[str, Any]:
    """An effort, as fields of a question."""
    return {"thinking": None if effort is None else effort != "none", "effort": None if effort == "none" else effort}


def logprobs(answer: Answer) -> list[dict[str, Any]]:
    """A token that is a piece of a character has no bytes of its own here."""
    return [
        {"token": text, "logprob": value, "bytes": [] if "\ufffd" in text else list(text.encode()), "top_logprobs": []}
        for text, value in answer.logprobs
    ]


def too_long(tokens: int, limit: int) -> Refusal:
    words = (
        f"This model's maximum context length is {limit} tokens. However, your messages resulted in {tokens} tokens."
    )
    return Refusal(words, code="context_length_exceeded")


def error(refusal: Refusal) -> dict[str, Any]:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}
