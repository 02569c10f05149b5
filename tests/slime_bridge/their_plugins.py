"""Plug-ins as slime's users write them. Only a bridged run can import this."""

import asyncio
import copy
import json
import queue
import threading
import urllib.request

from miles.rollout.base_types import GenerateFnInput, GenerateFnOutput, RolloutFnConstructorInput
from miles.utils.http_utils import post
from miles.utils.types import Sample
from slime.rollout.base_types import RolloutFnEvalOutput, RolloutFnTrainOutput
from slime.rollout.filter_hub.base_types import DynamicFilterOutput
from slime.rollout.rm_hub import async_rm
from slime.rollout.sglang_rollout import GenerateState, generate_and_rm_group, generate_rollout
from slime.rollout.sglang_rollout import generate as one_turn
from slime.utils.async_utils import run
from slime.utils.processing_utils import encode_image_for_rollout_engine

SEEN = []


def url(args):
    return f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"


def post_and_block(args, body):
    request = urllib.request.Request(url(args), json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


async def over_http(args, sample, sampling_params, evaluation=False):
    """Two turns, with a client of its own that blocks, and no record of the log-probabilities."""
    sample.tokens = GenerateState(args).tokenizer.encode(sample.prompt, add_special_tokens=False)
    for _ in range(2):
        output = post_and_block(args, {"input_ids": sample.tokens, "sampling_params": sampling_params})
        ids = [entry[1] for entry in output["meta_info"]["output_token_logprobs"]]
        sample.append_response_tokens(tokens=ids, text=output["text"], meta_info=output["meta_info"])
        sample.append_response_tokens(tokens=[3], trainable=False)
    sample.was_evaluated = evaluation
    return sample


async def with_aliases(args, sample, sampling_params):
    """A tool loop that holds the sample's lists under names of its own."""
    tokens, masks, log_probs = GenerateState(args).tokenizer.encode(sample.prompt), [], []
    sample.tokens, sample.loss_mask, sample.rollout_log_probs = tokens, masks, log_probs
    for _ in range(2):
        output = await post(url(args), {"input_ids": tokens, "sampling_params": sampling_params})
        _append(args, sample, output)
        sample.append_response_tokens(args, tokens=[3], trainable=False)
    sample.tokens, sample.loss_mask, sample.rollout_log_probs = tokens, masks, log_probs
    assert len(masks) == len(log_probs) == sample.response_length
    return sample


def _append(args, sample, output):
    entries = output["meta_info"]["output_token_logprobs"]
    ids, log_probs = [entry[1] for entry in entries], [entry[0] for entry in entries]
    sample.append_response_tokens(args, tokens=ids, log_probs=log_probs, meta_info=output["meta_info"])


async def takes_one_object(input: GenerateFnInput) -> GenerateFnOutput:
    input.sample.tokens, input.sample.call = input.state.tokenizer.encode(input.sample.prompt), input.evaluation
    return GenerateFnOutput(await one_turn(input.args, input.sample, input.sampling_params | {"max_new_tokens": 2}))


class Generator:
    def __init__(self):
        self.calls = iter(range(99))

    async def __call__(self, input):
        output = await takes_one_object(input)
        output.samples.call = next(self.calls)
        return output


async def names_its_reward(args, sample, sampling_params):
    await one_turn(args, sample, sampling_params)
    sample.label, sample.custom_rm_path = sample.response, None if sample.index % 2 else f"{__name__}.seven"
    return sample


async def seven(args, sample, **kwargs):
    return 7


async def looks_closer(args, sample, sampling_params):
    """Posts text first. A tool then shows a part of the image, and another after the last turn."""
    processor, sample.multimodal_inputs = GenerateState(args).processor, sample.multimodal_inputs or {"images": []}
    images = sample.multimodal_inputs["images"]
    sample.tokens = processor(text=sample.prompt, **sample.multimodal_inputs)["input_ids"][0]
    for turn in range(2):
        body = {"input_ids": sample.tokens} if turn else {"text": sample.prompt}
        body |= {"image_data": list(map(encode_image_for_rollout_engine, images)), "sampling_params": sampling_params}
        _append(args, sample, await asyncio.to_thread(post_and_block, args, body))
        if images:
            images.append(images[0].crop((turn, 0, turn + 8, 16)))
            shown = processor(text="t9 <|vision_start|><|image_pad|><|vision_end|> t9", images=images[-1:])
            sample.append_response_tokens(tokens=shown["input_ids"][0], trainable=False)
    return sample


async def keeps_no_log_probs(args, sample, sampling_params):
    (await looks_closer(args, sample, sampling_params)).rollout_log_probs = None
    return sample


async def posts_only_the_first_image(args, sample, sampling_params):
    sample.tokens = GenerateState(args).processor(text=sample.prompt, **sample.multimodal_inputs or {})["input_ids"][0]
    body = {"input_ids": sample.tokens, "image_data": (sample.multimodal_inputs or {}).get("images", [])[:1]}
    _append(args, sample, await post(url(args), body | {"sampling_params": sampling_params}))
    return sample


async def in_text(args, sample, sampling_params):
    tokenizer = GenerateState(args).tokenizer
    sample.tokens, sample.loss_mask = tokenizer.encode(sample.prompt), []
    for _ in range(2):
        params = {"max_new_tokens": 4, "temperature": 1}
        reply = await post(url(args), {"text": sample.prompt + sample.response, "sampling_params": params})
        for text, is_trained in ((reply["text"], 1), ("?", 0)):
            ids = tokenizer.encode(text)
            sample.tokens, sample.response = sample.tokens + ids, sample.response + text
            sample.loss_mask += [is_trained] * len(ids)
    sample.response_length = len(sample.loss_mask)
    return sample


async def invents(args, sample, sampling_params):
    sample.tokens, sample.response_length = [2, 2, 2], 2
    return sample


async def in_two_samples(args, sample, sampling_params):
    return [await one_turn(args, copy.deepcopy(sample), sampling_params) for _ in range(2)]


async def with_every_ending(args, sample, sampling_params):
    """By its place in the group: refused and given 0, aborted, given NaN, scored here, and removed."""
    place = sample.index % args.n_samples_per_prompt
    try:
        await one_turn(args, sample, sampling_params | {"top_k": 13 if place == 0 else -1})
    except Exception:
        sample.reward = 0.0
    sample.status = Sample.Status.ABORTED if place == 1 else sample.status
    sample.reward = {2: float("nan"), 3: 7.0}.get(place, sample.reward)
    sample.remove_sample = place == 4
    return sample


async def waits(args, sample, sampling_params):
    try:
        await asyncio.sleep(3600 * (sample.index == 0))
        return await one_turn(args, sample, sampling_params)
    finally:
        await asyncio.sleep(0.01)
        SEEN.append(sample.index)


async def reward(args, sample, **kwargs):
    SEEN.append(sample)
    if isinstance(sample, list):
        return [float(place) for place in range(len(sample))]
    score = float(sum(sample.tokens) % 5 + sample.index % 2)
    return {"score": score, "pred": "x", "acc": True} if args.reward_key else score


async def removes_or_raises(args, sample, **kwargs):
    sample.remove_sample = sample.index % 4 == 0
    sample.loss_mask[0] = int(sample.index % 4 != 1)
    return 1 / (sample.index % 4 - 2)


def asks_the_model(args, samples):
    asyncio.run(asyncio.sleep(0))
    return run(post(url(args), {"text": "b"}))


def odd_groups(args, samples):
    return DynamicFilterOutput(samples[0].group_index % 2 == 1 and samples[0].reward["pred"] == "x", "even")


def less_the_batch_mean(args, samples):
    raw = [sample.get_reward_value(args) for sample in samples]
    return [reward * 10 for reward in raw], [reward - sum(raw) / len(raw) for reward in raw]


async def _play(args, groups):
    async def one(sample):
        await one_turn(args, sample, GenerateState(args).sampling_params)
        sample.reward = await async_rm(args, sample)

    await asyncio.gather(*(one(sample) for group in groups for sample in group))


def rollout(args, rollout_id, data_source, evaluation=False, rlix_hooks=None):
    """Takes two groups too many, keeps one for later, and drops the other."""
    groups = data_source.get_samples(args.rollout_batch_size + 2)
    run(_play(args, [group for group in groups if group[0].reward is None]))
    if evaluation:
        samples = [sample for group in groups for sample in group]
        results = {"rewards": [sample.reward for sample in samples], "samples": samples}
        return RolloutFnEvalOutput({"held": results, "own": {"rewards": [rollout_id, rollout_id + 1]}})
    rlix_hooks.begin_progress_batch(rollout_id, args.rollout_batch_size, 1, mode="train")
    rlix_hooks.bump_completed(target_weight_version=rollout_id)
    data_source.add_samples(groups[-1:])
    if not getattr(args, "keeps_samples", False):
        SEEN.clear()
    return RolloutFnTrainOutput(groups[:-2], {"rollout/own": rollout_id, "rollout/text": "no"})


def own_samples(args, rollout_id, data_source, evaluation=False):
    groups = data_source.get_samples(args.rollout_batch_size)
    groups = [[Sample(prompt=sample.prompt, index=0) for sample in group] for group in groups]
    asyncio.run(_play(args, groups))
    return groups


def wraps_the_default(args, rollout_id, data_source, evaluation=False):
    output = generate_rollout(args, rollout_id, data_source, evaluation)
    output.metrics = {"wrapped": rollout_id, **(output.metrics or {})}
    return output


class Rollout:
    """Goes through the state's tasks, and counts its calls."""

    def __init__(self, input: RolloutFnConstructorInput):
        self.state, self.source, self.calls = GenerateState(input.args), input.data_source, 0

    async def __call__(self, input):
        self.calls += 1
        self.state.submit_generate_tasks(self.source.get_samples(self.state.args.rollout_batch_size))
        groups = sorted(await asyncio.gather(*self.state.pendings), key=lambda group: group[0].index)
        self.state.reset()
        metrics = {"calls": self.calls, "round": input.rollout_id, "version": input.weight_version}
        if input.evaluation:
            return RolloutFnEvalOutput({"held": {"rewards": [each.reward for each in groups[0]]}}, metrics)
        return RolloutFnTrainOutput(groups, metrics)


ORDERS, FINISHED = queue.Queue(), queue.Queue()


def with_a_worker(args, rollout_id, data_source, evaluation=False):
    """A thread with a loop of its own plays two groups on each order, also between the rounds."""

    async def work():
        while ORDERS.get():
            for group in data_source.get_samples(2):
                FINISHED.put(await generate_and_rm_group(args, group, GenerateState(args).sampling_params))

    if evaluation:
        ORDERS.put(True)
        for group in [FINISHED.get() for _ in range(2)]:
            FINISHED.put(group)
        return {"held": {"rewards": [1.0]}}
    if not rollout_id:
        threading.Thread(target=lambda: asyncio.run(work()), daemon=True).start()
    ORDERS.put(not rollout_id)
    return [FINISHED.get() for _ in range(2)]


def tis(args, *, pg_loss, train_log_probs, rollout_log_probs, loss_masks, **kwargs):
    import torch
    from slime.backends.megatron_utils.cp_utils import all_gather_with_cp, slice_log_prob_with_cp

    lengths = kwargs["total_lengths"], kwargs["response_lengths"]
    train_log_probs = list(map(slice_log_prob_with_cp, map(all_gather_with_cp, train_log_probs, *lengths), *lengths))
    ratio = (torch.cat(train_log_probs) - torch.cat(rollout_log_probs)).exp().clamp(max=args.tis_clip)
    masks = [mask * (len(mask) != args.rejected_length) for mask in loss_masks]
    return pg_loss * ratio, masks, {"tis": ratio}


def squares(*, pg_loss, loss_masks, **kwargs):
    return pg_loss**2, loss_masks, {}
