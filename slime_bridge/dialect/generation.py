"""slime's generation of one sample and of one group, and the forms that a generate function may have."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import miles
from slime_bridge.dialect.helpers import SingletonMeta, concurrency, load_tokenizer, sampling_params
from slime_bridge.dialect.imports import load_function
from slime_bridge.dialect.processor import Processor, load_processor
from slime_bridge.dialect.rewards import async_rm, batched_async_rm
from slime_bridge.dialect.types import GenerateFnInput, GenerateFnOutput, Sample
from slime_bridge.run.route import ROUTE, calls_for

Params = dict[str, Any]
Generate = Callable[[Any, Sample, Params, bool], Awaitable[Any]]

_UNFINISHED = (Sample.Status.PENDING, Sample.Status.ABORTED)
_NOT_SCORED = (Sample.Status.ABORTED, Sample.Status.FAILED)


class GenerateState(metaclass=SingletonMeta):
    """slime's shared state for generate and rollout functions.

    The bridge never sets `aborted`: a call that meets sleeping engines waits for them.
    """

    def __init__(self, args: Any) -> None:
        self.args = args
        self.tokenizer = load_tokenizer(args.hf_checkpoint)
        self.processor = load_processor(args.hf_checkpoint)
        self.sampling_params = sampling_params(args, evaluation=False)
        self.semaphore = asyncio.Semaphore(concurrency(args))
        self.reset()

    def reset(self) -> None:
        self.pendings: set[asyncio.Task[Any]] = set()
        self.remaining_batch_size, self.aborted = 0, False

    def submit_generate_tasks(self, samples: list[list[Sample]]) -> None:
        for group in samples:
            self.pendings.add(asyncio.create_task(generate_and_rm_group(self.args, group, self.sampling_params)))
        self.remaining_batch_size += len(samples)

    def dp_rank_context(self) -> contextlib.nullcontext[int]:
        """miles' router chooses the engine."""
        return contextlib.nullcontext(0)


async def generate(args: Any, sample: Sample, sampling_params: Params) -> Sample:
    """One turn, or the rest of one."""
    inputs = sample.multimodal_inputs or {}
    if not sample.tokens:
        state = GenerateState(args)
        sample.tokens += (state.processor or Processor(state.tokenizer))(text=sample.prompt, **inputs)["input_ids"][0]
    params = sampling_params | {"max_new_tokens": max(0, sampling_params["max_new_tokens"] - sample.response_length)}
    output = await ROUTE.generate(
        {"input_ids": sample.tokens, "image_data": inputs.get("images"), "sampling_params": params}
    )
    meta = output["meta_info"]
    logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
    sample.append_response_tokens(
        args, tokens=output["output_ids"], log_probs=logprobs, meta_info=meta, text=output["text"]
    )
    return sample


async def generate_and_rm(args: Any, sample: Sample, sampling_params: Params, evaluation: bool = False) -> Any:
    """Does what the sample still lacks, with the run's generate function and reward. Gives a sample or a list."""
    state, result = GenerateState(args), sample
    if sample.status in _UNFINISHED:
        async with state.semaphore:
            if state.aborted:
                sample.status = Sample.Status.ABORTED
                return sample
            path = sample.generate_function_path or args.custom_generate_function_path
            play = as_generate(load_function(path) if path else None)
            with calls_for(evaluation):
                result = await play(args, sample, sampling_params, evaluation)
    if not args.group_rm:
        await _score(args, result)
    return result


async def generate_and_rm_group(
    args: Any, group: list[Sample], sampling_params: Params, evaluation: bool = False
) -> list[Any]:
    async def finish(item: Any) -> Any:  # A list is what a generate function gave in an earlier round.
        return item if isinstance(item, list) else await generate_and_rm(args, item, dict(sampling_params), evaluation)

    results = await asyncio.gather(*map(finish, group))
    if args.group_rm:
        await _score(args, flat(results))
    return results


def flat(samples: Any) -> list[Any]:
    return [each for item in samples for each in flat(item)] if isinstance(samples, list | tuple) else [samples]


def takes_one_object(function: Callable[..., Any]) -> bool:
    """Whether it is a generate function in radixark's form."""
    parameters = list(inspect.signature(function).parameters.values())
    return len(parameters) == 1 and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL


@functools.cache  # A class has one instance.
def as_generate(plugin: Callable[..., Any] | None) -> Generate:
    """A generate function of any form, or the default one, as `f(args, sample, sampling_params, evaluation)`."""
    function: Any = plugin() if inspect.isclass(plugin) else plugin or generate
    is_told = "evaluation" in inspect.signature(function).parameters

    async def with_arguments(args: Any, sample: Sample, params: Params, evaluation: bool) -> Any:
        return await function(args, sample, params, **{"evaluation": evaluation} if is_told else {})

    async def with_one_object(args: Any, sample: Sample, params: Params, evaluation: bool) -> Any:
        output = await function(GenerateFnInput(GenerateState(args), sample, params, evaluation))
        if not isinstance(output, GenerateFnOutput):
            raise miles.MilesError(f"The generate function gave {output!r:.80}. Return GenerateFnOutput(samples).")
        return output.samples

    return with_one_object if inspect.isclass(plugin) or takes_one_object(function) else with_arguments


async def _score(args: Any, result: Sample | list[Sample]) -> None:
    if not (pending := [each for each in flat(result) if each.reward is None and each.status not in _NOT_SCORED]):
        return
    rewards = await batched_async_rm(args, pending) if isinstance(result, list) else [await async_rm(args, result)]
    for sample, reward in zip(pending, rewards, strict=True):
        sample.reward = reward
