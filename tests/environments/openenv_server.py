"""OpenEnv's own server around a counter that can be told to go wrong. It prints its two URLs."""

import asyncio
import itertools
import json
import socket
import threading

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import field_validator

resets, outages = itertools.count(), set()


class Add(Action):
    word: str

    @field_validator("word")
    @classmethod
    def is_polite(cls, word):
        if word == "rude":
            raise ValueError("is rude")
        return word


class Count(Observation):
    text: str


class Counter(Environment):
    """A number is its own reward, and `stop` ends the episode."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, name="", unseeded=False, over=False):
        self.total, self.name = 0, name
        return Count(text=f"Start {next(resets) if unseeded else seed}{name}", done=over)

    def step(self, action):
        if action.word in ("outage", "garble"):
            outages.add(self.name)
        if action.word == "garble":
            return Count(text=None)
        if self.name in outages:
            raise ConnectionError("the database is down")
        if action.word == "hang":
            threading.Event().wait(10)
        if action.word in ("stop", "drop"):
            return Count(text="Over", done=True)
        self.total += int(action.word)
        return Count(text=f"Total {self.total}<|e|>", reward=int(action.word))

    @property
    def state(self):
        return State()


def dropping(app):
    """Closes a socket in place of answering the action `drop`."""

    async def serve(scope, receive, send):
        async def watched():
            message = await receive()
            if json.loads(message.get("text") or "{}").get("data") == {"word": "drop"}:
                await send({"type": "websocket.close", "code": 1011})
                return {"type": "websocket.disconnect", "code": 1011}
            return message

        await app(scope, watched, send)

    return serve


async def main():
    servers = []
    for sessions, ping_s in ((64, 20), (1, 1)):
        listener = socket.create_server(("127.0.0.1", 0))
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        app = dropping(create_fastapi_app(Counter, Add, Count, max_concurrent_envs=sessions))
        config = uvicorn.Config(app, log_level="critical", ws_ping_interval=ping_s, ws_ping_timeout=2 * ping_s)
        servers.append(uvicorn.Server(config).serve([listener]))
    await asyncio.gather(*servers)


asyncio.run(main())
