"""A rollout behind the bridge, with the real dispatcher and grader and a scripted engine."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import miles
from miles.config.load import load_config
from miles.config.saving import plain_values
from miles.data import load_prompts
from miles.engine.request import RequestRefused, Sampling
from miles.errors import Problems
from miles.plugins import share_config
from miles.rewards import Grader
from miles.rollout.batches import BatchSource
from miles.rollout.hooks import AllHooks
from miles.rollout.plugins import load_rollout_plugins
from miles.rollout.sampler import Sampler
from slime_bridge.dialect.helpers import SingletonMeta
from slime_bridge.dialect.imports import load_function
from slime_bridge.run.hooks import REPORTED
from tests.slime_bridge.plugins.names import THEIRS
from tests.support.fake_engine import FakeEngine, fake_pool
from tests.support.scripted import END, A, B, Prompts, letters
from tests.support.vision import tower_of


class Engine(FakeEngine):
    """Refuses a request with a top_k of 13."""

    async def stream(self, attempts, urgent):
        if any(attempt.request.sampling.top_k == 13 for attempt in attempts):
            raise RequestRefused("The engine gave up.")
        self.batches.append(len(attempts))
        async for piece in super().stream(attempts, urgent):
            yield piece


class Listener(miles.RolloutHooks):
    def __init__(self):
        self.events = []

    def begin_progress_batch(self, *arguments):
        self.events.append(arguments)

    def bump_completed(self, *, target_weight_version):
        self.events.append("bump")

    def end_progress_batch(self):
        self.events.append("end")


def _from_files(config):
    tokenizer, tower = miles.load_tokenizer(config.model.path), tower_of(Path(config.model.path))
    prompts = load_prompts(config.data, tokenizer, max_prompt_tokens=99, vocab_size=64, tower=tower)
    return tokenizer, tower, SimpleNamespace(at=lambda number: prompts.sample(number % len(prompts)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    letters().save_pretrained(folder := tmp_path_factory.mktemp("letters"))
    return folder


@pytest.fixture
def configure(convert, model):
    def configure(flags):
        recipe, _ = convert(f"--hf-checkpoint {model} {flags}")
        problems = Problems()
        config = load_config(recipe, [], problems)
        share_config(plain_values(config))
        plugins = load_rollout_plugins(config.rollout, problems)
        problems.raise_any()
        return config, plugins

    load_function(f"{THEIRS}.SEEN").clear()
    SingletonMeta._instances.clear()
    REPORTED.clear()
    return configure


@pytest.fixture
def seen(configure):
    return load_function(f"{THEIRS}.SEEN")


@pytest.fixture
def running(configure):
    @asynccontextmanager
    async def running(flags, script=(A, B, END), reads_files=False):
        config, plugins = configure(flags)
        tokenizer, tower, prompts = _from_files(config) if reads_files else (letters(), None, Prompts())
        engine, listener = Engine(0), Listener()
        engine.script, engine.batches = {position: script[(position - 1) % len(script)] for position in range(99)}, []
        async with fake_pool(engine) as pool, Grader(config.reward) as grader:
            sampling, timeout_s = Sampling(6, stop_token_ids=(END,)), config.rollout.timeout_s
            sampler = Sampler(
                pool.router, tokenizer, grader, sampling, "seed", 128, 64, timeout_s, plugins.episode, tower=tower
            )
            hooks = AllHooks([*plugins.hooks, listener])
            config = config.updated({"rollout.max_failure_rate": 1.0})
            source = BatchSource(config.rollout, 100, prompts, sampler, plugins, hooks)
            try:
                yield SimpleNamespace(**locals())
            finally:
                await source.dispatcher.close()

    return running


@pytest.fixture
def first_batch(running):
    def first_batch(*args, **kwargs):
        async def take():
            async with running(*args, **kwargs) as run:
                run.batch = await run.source.next_batch(1)
                run.samples = [sample for group in run.batch.groups for sample in group.samples]
                return run

        return asyncio.run(take())

    return first_batch
