"""A rollout with the real grader and a scripted engine."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from miles import RolloutContext, Sample
from miles.config.inputs import RewardConfig
from miles.config.schema import RolloutConfig
from miles.engine.request import Sampling
from miles.rewards import Grader
from miles.rollout.batches import BatchSource
from miles.rollout.hooks import AllHooks
from miles.rollout.plugins import RolloutPlugins
from miles.rollout.sampler import Sampler
from tests.support.fake_engine import FakeEngine, fake_pool

A, B, AB, END, THINK, THOUGHT = 1, 2, 3, 4, 5, 6


async def by_index(sample):
    """Row 1 gives every reply the same score, and row 7 gives none."""
    return None if sample.row == 7 else float(sample.index == 0 and sample.row != 1)


class Prompts:
    def __init__(self, ids=(B,), label=None):
        self.ids, self.label = ids, label

    def at(self, number):
        return Sample("b", self.label, row=number, prompt_ids=list(self.ids))

    sample = at

    def __len__(self):
        return 8


def letters():
    backend = Tokenizer(
        models.BPE(
            {"?": 0, "a": A, "b": B, "ab": AB, "<end>": END, "<think>": THINK, "</think>": THOUGHT}, [("a", "b")]
        )
    )
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


@asynccontextmanager
async def rollout(generate=None, hooks=(), script=(A, B, END), plugins=None, reward=None, prompts=None, **settings):
    config = replace(RolloutConfig(), **{"prompts_per_step": 2, "samples_per_prompt": 4} | settings)
    plugins = plugins or RolloutPlugins()
    episode = generate and (lambda sampler, own, sample: generate(sample, RolloutContext(sampler, own)))
    engine = FakeEngine(0)
    engine.script = dict(enumerate(script, 1))
    async with fake_pool(engine) as pool, Grader(RewardConfig(function=reward or f"{__file__}:by_index")) as grader:
        sampling = Sampling(6, stop_token_ids=(END,))
        sampler = Sampler(pool.router, letters(), grader, sampling, "seed", 24, 64, config.timeout_s, episode)
        source = BatchSource(config, 100, prompts or Prompts(), sampler, plugins, AllHooks(hooks))
        source.sampler, source.engine = sampler, engine
        try:
            yield source
        finally:
            await source.dispatcher.close()


def first_batch(*args, **kwargs):
    async def take():
        async with rollout(*args, **kwargs) as source:
            return await source.next_batch(1)

    return asyncio.run(take())
