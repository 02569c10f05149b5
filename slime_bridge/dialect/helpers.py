"""slime's helpers for plug-ins: HTTP, the tokenizer, and one turn of generation."""

import asyncio
import contextlib
import json
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, ClassVar

import miles
from slime_bridge.dialect.types import Sample
from slime_bridge.run.loops import plugin_loop
from slime_bridge.run.route import ROUTE

_RETRY_AFTER_S = 1.0


class SingletonMeta(type):
    """slime's metaclass for a class that has one instance."""

    _instances: ClassVar[dict[type, Any]] = {}

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls not in cls._instances:
            cls._instances[cls] = super().__call__(*args, **kwargs)
        return cls._instances[cls]


class GenerateState(metaclass=SingletonMeta):
    """slime's shared state for generate functions.

    `aborted` stays False: a call that meets sleeping engines waits for them.
    """

    def __init__(self, args: Any) -> None:
        self.args, self.aborted = args, False
        self.tokenizer = load_tokenizer(args.hf_checkpoint)
        self.sampling_params = sampling_params(args, evaluation=False)
        self.semaphore = asyncio.Semaphore(concurrency(args))


def concurrency(args: Any) -> int:
    return int(
        args.sglang_server_concurrency * max(1, (args.rollout_num_gpus or 1) // args.rollout_num_gpus_per_engine)
    )


def sampling_params(args: Any, evaluation: bool) -> dict[str, Any]:
    def setting(name: str) -> Any:
        own = getattr(args, f"eval_{name}") if evaluation else None
        return getattr(args, f"rollout_{name}") if own is None else own

    return {name: setting(name) for name in ("temperature", "top_p", "top_k")} | {
        "max_new_tokens": setting("max_response_len"),
        "stop": args.rollout_stop,
        "stop_token_ids": args.rollout_stop_token_ids,
        "skip_special_tokens": args.rollout_skip_special_tokens,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
    }


def load_tokenizer(path: str, **kwargs: Any) -> Any:
    from transformers import AutoTokenizer

    source = Path(path).expanduser()
    with contextlib.suppress(miles.MilesError):  # A plug-in's own tests call this outside a run.
        if path == (model := miles.run_config()["model"])["path"]:
            source = miles.model_folder(path, model["revision"])
    if source.is_dir():
        return miles.load_tokenizer(source, **kwargs)
    return AutoTokenizer.from_pretrained(source, **{"trust_remote_code": False} | kwargs)


def run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Runs it on the plug-ins' event loop, and waits."""
    return plugin_loop().wait_for(coroutine)


async def generate(args: Any, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    """One turn, or the rest of one."""
    sample.tokens = sample.tokens or GenerateState(args).tokenizer.encode(sample.prompt, add_special_tokens=False)
    budget = max(0, sampling_params["max_new_tokens"] - sample.response_length)
    output = await ROUTE.generate(
        {"input_ids": sample.tokens, "sampling_params": sampling_params | {"max_new_tokens": budget}}
    )
    meta = output["meta_info"]
    logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
    sample.append_response_tokens(
        args, tokens=output["output_ids"], log_probs=logprobs, meta_info=meta, text=output["text"]
    )
    return sample


async def post(url: str, payload: Any, max_retries: int = 60, headers: dict[str, str] | None = None) -> Any:
    if ROUTE.serves(url):  # Without HTTP, the call keeps its episode's seed, and its place in the step's batch.
        return await ROUTE.generate(payload)
    return await _request("POST", url, max_retries, json=payload or {}, headers=headers)


async def get(url: str) -> Any:
    return await _request("GET", url, 1)


async def _request(method: str, url: str, attempts: int, **options: Any) -> Any:
    import aiohttp

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None), raise_for_status=True) as session:
        while True:
            try:
                async with session.request(method, url, **options) as response:
                    text = await response.text()
                break
            except aiohttp.ClientError as error:
                status, attempts = getattr(error, "status", 500), attempts - 1
                if attempts < 1 or (status < 500 and status not in (408, 429)):
                    raise
                await asyncio.sleep(_RETRY_AFTER_S)
    try:
        return json.loads(text)
    except ValueError:
        return text
