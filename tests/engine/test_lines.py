import asyncio

from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from miles.engine.client import EngineClient, read_lines
from miles.engine.request import Attempt, Request, Sampling
from miles.engine.worker import Keys


@given(st.lists(st.text("ab\n", max_size=5)))
def test_lines_are_the_same_however_they_arrive(pieces):
    async def arriving():
        for piece in pieces:
            yield piece.encode()

    async def read():
        return [line.decode() async for line in read_lines(arriving())]

    assert asyncio.run(read()) == "".join(pieces).split("\n")[:-1]


def test_the_routing_of_a_reply_of_40k_tokens_arrives_whole():
    size = 40_000 * 48 * 8 * 4 * 4 // 3  # Qwen3-30B-A3B's layers and choices, as int32 in base64.

    async def generate(_):
        return web.Response(body=b'data: {"index": 0, "routed": "' + b"A" * size + b'"}\n\ndata: [DONE]\n\n')

    async def read():
        (application := web.Application()).router.add_post("/generate", generate)
        await (runner := web.AppRunner(application)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        client = EngineClient("engine", f"http://127.0.0.1:{runner.addresses[0][1]}", Keys("a", "b"), 60)
        try:
            attempt = Attempt(Request([1], Sampling(4), 0, 99), "r", 0)
            return [len(chunk["routed"]) async for _, chunk in client.stream([attempt], urgent=False)]
        finally:
            await client.close()
            await runner.cleanup()

    assert asyncio.run(read()) == [size]
