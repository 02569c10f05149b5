"""An OpenEnv server: two rooms each hold a code, and the door takes the first. See docs/openenv.md.

It runs in an environment that has the `openenv` package, and takes a port: 8000 by default, or 0 for any.
"""

import random
import socket
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Move(Action):
    word: str


class Room(Observation):
    text: str


class LockedDoor(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **_):
        self.first, self.second = random.Random(seed).sample(range(100, 1000), 2)
        self.moves = 0
        return Room(text="Say left or right.")

    def step(self, action, **_):
        self.moves += 1
        if self.moves == 3:
            return Room(text="The end.", reward=float(action.word == str(self.first)), done=True)
        if action.word not in ("left", "right"):
            return Room(text="You are lost.", reward=0.0, done=True)
        if self.moves == 1:
            return Room(text=f"You find the code {self.first}. Say left or right.")
        return Room(text=f"You find the code {self.second}. What was the first code?")

    @property
    def state(self):
        return State(step_count=self.moves)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    app = create_fastapi_app(LockedDoor, Move, Room, max_concurrent_envs=128)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
