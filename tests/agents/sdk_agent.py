"""An agent of OpenAI's Agents SDK. It runs once with whole replies, and once streamed by previous_response_id."""

import asyncio
import json
import sys

from agents import Agent, Runner, function_tool, trace
from pydantic import BaseModel


class Sum(BaseModel):
    total: int


@function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


async def main(prompt):
    agent = Agent(name="Adder", model="policy", instructions="Use the tool.", tools=[add], output_type=Sum)
    whole = await Runner.run(agent, prompt)
    streamed = Runner.run_streamed(agent, f"{prompt} Again.", auto_previous_response_id=True)
    async for _ in streamed.stream_events():
        pass
    totals = [each.final_output.total for each in (whole, streamed)]
    print(json.dumps({"totals": totals, "trace": type(trace("probe")).__name__}))


asyncio.run(main(sys.stdin.read()))
