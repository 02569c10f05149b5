"""Replies from SGLang's chunks, through frames, into the driver's requests."""

import asyncio
import base64

import numpy as np
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from miles.data.tokenizer import turn_text
from miles.engine.client import EngineClient
from miles.engine.pieces import HEADER, Unpacker, decode_frame, frames
from miles.engine.request import Attempt, Request, RequestRefused, Sampling
from miles.engine.worker import Keys
from miles.errors import MilesError
from tests.support.stack import PROMPT


def chunk(index, ids, total, reason=None, **meta):
    entries = [(-token / 8, token, None) for token in ids]
    meta = {"weight_version": "0", "completion_tokens": total, "output_token_logprobs": entries} | meta
    return {"index": index, "output_ids": ids, "meta_info": meta | {"finish_reason": reason and {"type": reason}}}


async def in_turn(chunks):
    for each in chunks:
        if isinstance(each, Exception):
            raise each
        yield each


def served(chunks, tokens=4, **options):
    """One request, through a real socket. Gives it, and what its stream raised."""

    async def generate(_):
        return web.Response(body=b"".join([each async for each in frames(in_turn(chunks), [Unpacker()])]))

    async def read():
        (application := web.Application()).router.add_post("/generate", generate)
        await (runner := web.AppRunner(application)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        client = EngineClient("engine", f"http://127.0.0.1:{runner.addresses[0][1]}", Keys("a", "b"), 60)
        attempt = Attempt(Request([1], Sampling(tokens), 0, 10**6, **options), "r", 0)
        try:
            async for pieces in client.stream([attempt], urgent=False):
                list(map(attempt.receive, pieces))
        except MilesError as error:
            return attempt.request, error
        finally:
            await client.close()
            await runner.cleanup()
        return attempt.request, None

    return asyncio.run(read())


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30))
def test_no_piece_waits_for_more_than_its_requests_next_turn_and_no_end_waits_at_all(turns):
    ends = {index: place for place, index in enumerate(turns)}
    chunks = [
        chunk(index, [place], turns[: place + 1].count(index), "length" if ends[index] == place else None)
        for place, index in enumerate(turns)
    ]

    async def sent():
        return [
            decode_frame(each[HEADER.size :]) async for each in frames(in_turn(chunks), [Unpacker() for _ in "1234"])
        ]

    found = asyncio.run(sent())
    assert [np.frombuffer(piece.ids, np.int32).item() for frame in found for piece in frame] == [*range(len(turns))]
    for frame in found:
        assert not any(piece.reason for piece in frame[:-1])
        assert len({piece.index for piece in frame[:-1]}) == len(frame) - 1


def test_the_tokens_before_a_refusal_are_kept():
    request, error = served([chunk(0, [8, 4], 2), ValueError("too long")])
    assert (request.ids, request.logprobs, request.versions) == ([8, 4], [-1, -0.5], [0, 0])
    assert isinstance(error, RequestRefused) and "too long" in str(error)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (chunk(0, [8], 2), "do not line up"),
        (chunk(0, [8], 1, output_token_logprobs=[(-1, 9, None)]), "do not line up"),
        (chunk(0, [8], 1, weight_versions=[{"version": "1"}]), "sampled from 0, 1"),
    ],
)
def test_a_token_that_is_lost_or_of_other_weights_is_an_error(fault, message):
    request, error = served([fault])
    assert not request.ids and message in str(error)


def test_a_token_that_an_abort_repeats_is_not_kept_twice():
    request, error = served([chunk(0, [8], 1), chunk(0, [8], 1, "abort")])
    assert (request.ids, error) == ([8], None)


def test_the_routing_of_a_reply_of_40k_tokens_arrives_whole():
    experts = np.random.default_rng(0).integers(128, size=(40_000, 48 * 8), dtype=np.int32)  # As Qwen3-30B-A3B's.
    last = chunk(0, [7] * 40_000, 40_000, "length", prompt_tokens=1, routed_experts=base64.b64encode(experts).decode())
    request, _ = served([last], 40_000, wants_routing=True)
    assert (request.routing.experts == experts).all()


def test_a_real_engine_decodes_a_long_reply_as_the_driver_would_with_the_tokens_of_an_earlier_stay(stack):
    async def generated(earlier, **sampling):
        request = stack.request(len(earlier) + 6, prompt=PROMPT, temperature=0, **sampling)
        request.ids, request.wants_text = list(earlier), True
        await stack.job.workers.router.generate(request)
        return request

    earlier, tokenizer = [20 + n % 200 for n in range(300)] + [1, 2], stack.job.plan.tokenizer
    whole = stack.run(generated(earlier))
    assert whole.text == turn_text(tokenizer, whole.ids, ()) and len(whole.text) > 600
    stopped = stack.run(generated(earlier, stop_token_ids=(whole.ids[302],)))
    assert stopped.stopped and stopped.text == turn_text(tokenizer, earlier, ())
    assert stack.run(generated([])).text is None
