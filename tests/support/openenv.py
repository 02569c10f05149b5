"""Plays episodes against OpenEnv servers, with a script in place of the engines."""

import asyncio
import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import replace

from miles import Group, Sample
from miles.chat.codec import Chat
from miles.config.load import load_config
from miles.data.seeds import seed_record
from miles.environments.openenv import OpenEnv
from miles.errors import Problems
from tests.support.outside import environment

FUNCTIONS = {"openenv.observe": f"{__file__}:observe", "openenv.act": f"{__file__}:act"}


def observe(observation):
    return observation["text"]


def act(reply):
    return json.loads(reply) if reply.startswith("{") else None if reply == "Hm" else {"word": reply}


@contextmanager
def serving(script, home, *arguments, urls=1):
    """Runs a server on the real package, and gives the URLs that it prints."""
    command = [environment("openenv") / "bin/python", script, *arguments]
    env = {"HOME": str(home), "PATH": os.defpath, "GRADIO_ANALYTICS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            found = [server.stdout.readline().strip() for _ in range(urls)]
            assert all(found), "The server did not start."
            yield found
        finally:
            server.kill()


class Episodes:
    """One run's episodes. `settings` are those under `openenv`."""

    def __init__(self, url, script, grader=None, context=20000, **settings):
        values = FUNCTIONS | {f"openenv.{name}": value for name, value in (settings | {"url": url}).items()}
        config = load_config(values, [], problems := Problems())
        problems.raise_any()
        self.script, self.openenv = script, OpenEnv(config)
        sampler = script.sampler(grader, context)
        self.sampler = replace(sampler, chat=Chat(script.tokenizer, {}, {}), plugin=self.openenv.play)

    async def play(self, count=1, prompt=None, metadata=None):
        self.script.clock.run(1)
        prompt, metadata = prompt or seed_record(7)["prompt"], {"seed": 7} if metadata is None else metadata
        group = Group(0, [Sample(prompt, metadata=metadata, prompt_ids=[1], index=index) for index in range(count)])
        await self.sampler.play(group)
        return group.samples

    def once(self, *args, **kwargs):
        return asyncio.run(self.play(*args, **kwargs))
