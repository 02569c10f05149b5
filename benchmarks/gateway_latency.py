"""What the gateway adds to a call with a long history, over HTTP. The engine is scripted, and answers at once.

python -m benchmarks.gateway_latency
"""

import argparse
import asyncio
import json
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
from transformers import AutoTokenizer

import miles
from miles.agents.gateway.server import Gateway
from miles.agents.gateway.session import Session
from miles.chat.codec import Chat
from miles.rollout.sampler import Episode
from tests.support.chat import Script, tool_call
from tests.support.chat_formats import FORMATS

RESULT_CHARACTERS, TIMED_CALLS = 1200, 30
PATH = {"type": "object", "properties": {"path": {"type": "string", "description": "A file of the project."}}}
TOOLS = [{"name": f"read_{number}", "description": "Reads a part of a file. " * 10} for number in range(16)]
THINKING = {"thinking": {"type": "adaptive"}}
REPLY = "I need the next part, to see what it does.\n</think>\n\n" + tool_call("read_0", path="miles/loop.py")


def results() -> Iterator[str]:
    """Source code, as a coding agent's tools return it. No piece comes twice."""
    source = "".join(path.read_text() for path in sorted(Path(miles.__file__).parent.rglob("*.py")))
    return (source[at : at + RESULT_CHARACTERS] for at in range(0, len(source), RESULT_CHARACTERS))


def chat_turn(reply: dict[str, Any], result: str) -> list[dict[str, Any]]:
    message = reply["choices"][0]["message"]
    return [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}]


def messages_turn(reply: dict[str, Any], result: str) -> list[dict[str, Any]]:
    block = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": result}
    return [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [block]}]


def responses_turn(reply: dict[str, Any], result: str) -> list[dict[str, Any]]:
    call_id = reply["output"][-1]["call_id"]
    return [*reply["output"], {"type": "function_call_output", "call_id": call_id, "output": result}]


APIS = {
    "/v1/chat/completions": (
        "messages",
        chat_turn,
        [{"type": "function", "function": t | {"parameters": PATH}} for t in TOOLS],
    ),
    "/v1/messages": ("messages", messages_turn, [tool | {"input_schema": PATH} for tool in TOOLS]),
    "/v1/responses": ("input", responses_turn, [tool | {"type": "function", "parameters": PATH} for tool in TOOLS]),
}


async def measure(model: str, tokens: int) -> None:
    script = Script(REPLY)
    script.tokenizer = AutoTokenizer.from_pretrained(model)
    script.end_ids = (script.tokenizer.eos_token_id,)
    gateway = Gateway(Chat(script.tokenizer, {"chat_template": FORMATS["qwen3-next"].template}, {}))
    sampler = script.sampler(context=4 * tokens)

    async def post(route: str, key: str, body: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        data, began = json.dumps(body).encode(), time.perf_counter()
        async with client.post(gateway.url + route, data=data, headers={"x-api-key": key}) as reply:
            answer = await reply.json()
            assert reply.ok, answer
        return 1000 * (time.perf_counter() - began), answer

    print(
        "| API | Messages | Tokens | Median, ms | 90th percentile, ms | A history never seen, ms |\n|---|" + "--:|" * 5
    )
    async with gateway.serving("127.0.0.1"), aiohttp.ClientSession() as client:
        for route, (name, turn, tools) in APIS.items():
            history, pieces, times, length = [{"role": "user", "content": "Read the project."}], results(), [], 0
            session = Session(sampler, Episode((0, 0, 0)), math.inf)
            async with gateway.admitting(session) as key:
                while len(times) < TIMED_CALLS:
                    sent = {name: history, "tools": tools} | (THINKING if turn is messages_turn else {})
                    took, reply = await post(route, key, sent)
                    length = len(script.requests.pop().prompt_ids)
                    if length >= tokens:  # Then each call ends in another new result, at the same length.
                        times.append(took)
                        history = history[: len(history) - len(turn(reply, ""))]
                    history = history + turn(reply, next(pieces))
            async with gateway.admitting(Session(sampler, Episode((0, 0, 1)), 1)) as key:
                cold, _ = await post(route, key, sent)
            median, high = statistics.median(times), statistics.quantiles(times, n=10)[-1]
            print(f"| `{route}` | {len(session.messages) - 1} | {length:,} | {median:.1f} | {high:.1f} | {cold:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--tokens", type=int, default=32768)
    arguments = parser.parse_args()
    asyncio.run(measure(arguments.model, arguments.tokens))
