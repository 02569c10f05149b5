"""Replies on their way from a server to the driver: as arrays, a round of them in each frame.

SGLang's own stream is JSON, with a list for each token. One driver cannot parse that for a large cluster, so each
server packs its own replies, and decodes the long ones.
"""

import asyncio
import base64
import itertools
import math
import struct
from array import array
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

REPLY_STARTS = "reply_starts"  # A key that SGLang ignores, and that asks for pieces. Null for no text.
HEADER = struct.Struct("!Q")
_WORTH_DECODING = 256  # Tokens. For fewer, a server need not load a second tokenizer.


class Receipt(msgspec.Struct, array_like=True):
    """What the driver gets in place of the tokens of a whole reply that a depot has kept."""

    length: int
    surprise: float
    opening: bytes
    last_id: int


class Piece(msgspec.Struct, array_like=True):
    """What the request at `index` of a batch has gained. Each `bytes` is an array."""

    index: int
    ids: bytes = b""
    logprobs: bytes = b""
    versions: list[str] = []  # Of the weights that the engine says it used.
    reason: dict[str, Any] | None = None  # Why its stay is over.
    is_misaligned: bool = False  # Its tokens and log-probabilities did not line up.
    supports: tuple[bytes, bytes, bytes] | None = None  # Their sizes, their ids, and log-probabilities within them.
    routing: tuple[int, bytes] | None = None  # Its rows, and the experts.
    text: tuple[int, str] | None = None  # Of a whole reply, after how many tokens that has.
    receipt: Receipt | None = None


Frame = list[Piece] | str  # Text is the reason for a refusal.
decode_frame = msgspec.msgpack.Decoder(Frame).decode


class Unpacker:
    """Turns the chunks that SGLang 0.5.23 streams for one request into pieces.

    `text_of` is for a reply whose text is wanted. It gets the ids of this stay after those of `earlier` ones.
    """

    def __init__(self, earlier: Sequence[int] = (), text_of: Callable[[Sequence[int]], str] | None = None) -> None:
        self._ids, self._earlier, self._text_of = array("i", earlier), len(earlier), text_of

    def piece(self, chunk: Mapping[str, Any]) -> Piece:
        meta, ids = chunk["meta_info"], chunk["output_ids"]
        served = {meta["weight_version"], *(span["version"] for span in meta.get("weight_versions", ()))}
        piece = Piece(chunk["index"], versions=sorted(served), reason=meta["finish_reason"])
        entries, ending = meta.get("output_token_logprobs", []), (piece.reason or {}).get("type")
        received = len(self._ids) - self._earlier
        if received + len(ids) != meta["completion_tokens"] or list(ids) != [entry[1] for entry in entries]:
            piece.is_misaligned = ending != "abort"  # It repeats the last token of a request aborted in its queue.
            return piece
        self._ids.extend(ids)
        piece.ids = array("i", ids).tobytes()
        piece.logprobs = _doubles([entry[0] for entry in entries])
        if supports := meta.get("output_token_sampling_mask"):
            sizes, members = array("i", map(len, supports)), array("i", itertools.chain(*supports))
            piece.supports = sizes.tobytes(), members.tobytes(), _doubles(meta.get("output_token_sampling_logprobs"))
        if encoded := meta.get("routed_experts"):  # With a stay's last chunk, and a row for every token but the last.
            experts = np.frombuffer(base64.b64decode(encoded), np.int32).astype(np.int16)
            piece.routing = meta["prompt_tokens"] + meta["completion_tokens"] - 1, experts.tobytes()
        if self._text_of and ending in ("stop", "length") and len(self._ids) >= _WORTH_DECODING:
            piece.text = len(self._ids), self._text_of(self._ids)
        return piece


async def frames(chunks: AsyncIterable[Mapping[str, Any]], unpackers: Sequence[Unpacker]) -> AsyncIterator[bytes]:
    """A frame goes when a stay ends, or when every request has had its turn. A refusal is a ValueError."""
    held: list[Piece] = []
    indices: set[int] = set()
    unfinished = len(unpackers)
    try:
        async for chunk in chunks:
            held.append(piece := unpackers[chunk["index"]].piece(chunk))
            unfinished -= bool(piece.reason)
            if piece.reason or piece.index in indices or len(held) >= unfinished:
                yield framed(held)
                held, indices = [], set()
            else:
                indices.add(piece.index)
    except ValueError as refusal:
        yield framed(held) + framed(str(refusal))


async def read_frames(read: Callable[[int], Awaitable[bytes]]) -> AsyncIterator[Frame]:
    """`read` is a stream's `readexactly`."""
    with suppress(asyncio.IncompleteReadError):
        while True:
            yield decode_frame(await read(*HEADER.unpack(await read(HEADER.size))))


def framed(frame: Frame) -> bytes:
    body = msgspec.msgpack.encode(frame)
    return HEADER.pack(len(body)) + body


def _doubles(values: Sequence[float | None] | None) -> bytes:
    return array("d", [math.nan if each is None else each for each in values or ()]).tobytes()
