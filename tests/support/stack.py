"""A job on the in-process backend, whose steps a test takes one at a time."""

import asyncio
from contextlib import AsyncExitStack, contextmanager, nullcontext
from unittest import mock

import torch

from miles import loop
from miles.cluster.connect import hold_devices
from miles.cluster.signals import Stop
from miles.engine.client import EngineClient, generate_body
from miles.engine.pieces import REPLY_STARTS
from miles.engine.request import Request, Sampling
from miles.job.parts import make_sampler
from miles.job.wiring import Job
from miles.job.workers import OwnWorkers
from miles.launch.planning import planned
from miles.launch.request import read_request
from miles.rollout.sampler import INPUT_MARGIN
from miles.rundir.directory import RunDirectory
from tests.support.models import write_model
from tests.support.reference import load_model, logprobs
from tests.support.runs import words
from tests.support.tasks import PLUGINS, write_prompts

TEMPERATURE = 0.7
PROMPT = [1, 20, 21, 22, 23, 24, 25, 3]


class Stack:
    def __init__(self, runner, job, folder):
        self.job, self.folder, self._runner = job, folder, runner
        [self.engine] = job.workers.pool.engines
        self.sampler = make_sampler(job.plan, job.workers.router)
        self._exports = 0

    def run(self, work):
        async def limited():
            return await asyncio.wait_for(work, 200)

        return self._runner.run(limited())

    def request(self, tokens=8, seed=1, prompt=PROMPT, **sampling):
        return Request(list(prompt), Sampling(tokens, **sampling), seed, self.job.plan.memory.context - INPUT_MARGIN)

    async def generate(self, *args, **kwargs):
        request = self.request(*args, **kwargs)
        await self.job.workers.pool.router.generate(request)
        return request

    async def started(self, tokens=200, **kwargs):
        """A request that has some of its tokens, and the task that waits for the rest."""
        request = self.request(tokens, **kwargs)
        waiting = asyncio.create_task(self.job.workers.pool.router.generate(request))
        while not request.ids:
            await asyncio.sleep(0.005)
        return request, waiting

    async def step(self, batch=None):
        with mock.patch.object(self.job, "next_batch", mock.AsyncMock(return_value=batch)) if batch else nullcontext():
            await loop.train_step(self.job, self.job.trained + 1)
        return self.job.journal.record

    async def trainer_model(self):
        """The trainer's weights, in transformers."""
        self._exports += 1
        (folder := self.folder / f"export-{self._exports}").mkdir()
        async with self.job.devices.training() as trainer:
            await trainer.export_hf(folder)
        return load_model(folder)


def noting_cached_tokens(monkeypatch):
    """A list of what each request finds cached. Pieces do not tell, so SGLang's own answer to the same batch does."""
    cached, stream = [], EngineClient.stream

    async def noting(client, attempts, urgent):
        body = generate_body(attempts, urgent) | {"stream": False, "rid": None}
        del body[REPLY_STARTS]
        replies = await client._call("/generate", client._keys.inference, body)
        cached.extend(reply["meta_info"]["cached_tokens"] for reply in replies)
        async for pieces in stream(client, attempts, urgent):
            yield pieces

    monkeypatch.setattr(EngineClient, "stream", noting)
    return cached


@torch.no_grad()
def gap(model, request):
    expected = logprobs(model, request.prompt_ids, request.ids, request.sampling.temperature)
    return (expected - torch.tensor(request.logprobs)).abs().max().item()


def write_usual_model(folder):
    """It is tied, has more ids than its tokenizer, and is large enough for an offload to be measured."""
    shape = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 4, "max_position_embeddings": 4096}
    return write_model(folder, vocab_size=256, tokenizer_size=250, tie_word_embeddings=True, noise=0.01, **shape)


@contextmanager
def running_stack(folder, model=None):
    settings = {
        "model.path": model or write_usual_model(folder / "model"),
        "data.path": write_prompts(folder / "prompts.jsonl"),
        "eval.path": folder / "prompts.jsonl",
        "reward.function": f"{PLUGINS}:varied",
        "rollout.prompts_per_step": 2,
        "rollout.samples_per_prompt": 4,
        "rollout.max_new_tokens": 4,
        "rollout.temperature": TEMPERATURE,
        "optim.lr": 1e-4,
        "placement.offload": "always",
        "checkpoint.every": 1000,
        "run.steps": 1000,
        "weights.bucket_mib": 8,
        "weights.verify_every": 1,
        "cluster.backend": "in_process",
        "run.device": "cpu",
        "run.dir": folder / "run",
    }
    request, exits = read_request(None, words(settings)), AsyncExitStack()

    async def start():
        plan = await exits.enter_async_context(planned(request.config, request.problems))
        directory = RunDirectory(folder / "run")
        exits.enter_context(directory.owned())
        directory.prepare(plan.config, {})
        await exits.enter_async_context(plan.grader)
        cluster = await exits.enter_async_context(
            hold_devices(plan.config.cluster, plan.placement, "cpu", directory.logs)
        )
        job = Job(plan, OwnWorkers(plan, directory, cluster), directory, Stop(0))
        await exits.enter_async_context(job.running())
        return job

    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    try:
        yield Stack(runner, runner.run(start()), folder)
    finally:
        runner.run(exits.aclose())
        runner.close()
