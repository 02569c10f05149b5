"""Inside a server: answers the driver's /generate with pieces. Any other client gets SGLang's own answer."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

from miles.engine.pieces import REPLY_STARTS, Unpacker, frames


async def serve(original: Callable[..., Awaitable[Any]], batch: Any, request: Any, model: Path) -> Any:
    from fastapi.responses import StreamingResponse
    from sglang.srt.entrypoints.http_server import get_global_state

    body = await request.json()  # Parsed already.
    if REPLY_STARTS not in body:
        return await original(batch, request)
    unpackers = [
        Unpacker() if start is None else Unpacker(ids[start:], functools.partial(_text, model, own["stop_token_ids"]))
        for start, ids, own in zip(body[REPLY_STARTS], body["input_ids"], body["sampling_params"], strict=True)
    ]
    manager = get_global_state().tokenizer_manager

    async def stream() -> Any:
        async with aclosing(manager.generate_request(batch, request)) as chunks:
            async for frame in frames(chunks, unpackers):
                yield frame

    # As SGLang's own stream does, it aborts the requests of a client that has left.
    return StreamingResponse(stream(), background=manager.create_abort_task(batch))


def _text(model: Path, stops: Sequence[int] | None, ids: Sequence[int]) -> str:
    from miles.data.tokenizer import turn_text

    return turn_text(_tokenizer(model), ids, stops or ())


@functools.cache
def _tokenizer(model: Path) -> Any:
    """The driver's, since SGLang's may have other special tokens."""
    from miles.data.tokenizer import load_tokenizer

    return load_tokenizer(model)
