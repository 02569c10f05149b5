"""What miles assumes of a real SGLang server."""

import asyncio
import math
import resource
import urllib.error
import urllib.request

import psutil
import pytest
import torch

from miles import RolloutContext, Sample
from miles.cluster.handle import gather
from miles.engine.request import RequestRefused
from miles.rollout.sampler import INPUT_MARGIN, OUTPUT_MARGIN
from tests.support.stack import PROMPT, gap, noting_cached_tokens

CONTROL_ROUTES = [
    "/abort_request",
    "/pause_generation",
    "/continue_generation",
    "/flush_cache",
    "/release_memory_occupation",
    "/resume_memory_occupation",
    "/begin_weight_update",
    "/end_weight_update",
    "/update_weights_from_tensor",
    "/update_weights_from_distributed",
    "/update_weights_from_disk",
    "/init_weights_update_group",
    "/weights_checker",
]


def status_of(stack, route, key=None):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(stack.engine.client.url + route, None if "info" in route else b"{}", headers)
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.parametrize("route", [*CONTROL_ROUTES, "/generate", "/server_info", "/model_info"])
def test_every_route_refuses_a_missing_key(stack, route):
    assert status_of(stack, route) == 401


@pytest.mark.parametrize("route", CONTROL_ROUTES)
def test_the_inference_key_reaches_no_control_route(stack, route):
    assert status_of(stack, route, stack.engine.client._keys.inference) == 401


def test_keys_are_in_no_log_and_on_no_command_line(stack):
    keys, log = stack.engine.client._keys, stack.engine.log.read_text()
    commands = str([child.as_dict(["cmdline"]) for child in psutil.Process().children(recursive=True)])
    assert "sglang" in commands
    assert "'admin_api_key': '<key>'" in log
    assert not any(key in text for key in (keys.admin, keys.inference) for text in (log, commands))


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.5])
@pytest.mark.parametrize("filters", [{}, {"top_p": 0.7}, {"top_k": 5}])
def test_logprobs_are_after_temperature_and_before_filters(stack, temperature, filters):
    model = stack.run(stack.trainer_model())
    assert gap(model, stack.run(stack.generate(20, temperature=temperature, **filters))) < 1e-4


@pytest.mark.parametrize("filters", [{"top_p": 0.7}, {"top_k": 5}, {"top_k": 40, "top_p": 0.1}, {"temperature": 0}])
def test_each_token_comes_with_the_support_that_it_was_drawn_from(stack, filters):
    async def beside_a_plain_request():
        request = stack.request(20, **{"temperature": 0.5} | filters)
        request.draws = []
        await gather([stack.job.workers.pool.router.generate(request), stack.generate(20)])
        return request

    model, request = stack.run(stack.trainer_model()), stack.run(beside_a_plain_request())
    logits = model(torch.tensor([request.all_ids()])).logits[0, len(PROMPT) - 1 : -1] / 0.5
    chances, ids = logits.softmax(-1).sort(descending=True)
    is_kept = (chances.cumsum(-1) - chances <= filters.get("top_p", 2)) & (
        torch.arange(ids.shape[1]) < (1 if "temperature" in filters else filters.get("top_k", math.inf))
    )
    assert [token for each in request.draws for token in each.supports] == ids[is_kept].tolist()
    assert [size for each in request.draws for size in each.sizes] == is_kept.sum(1).tolist()
    within = chances[ids == torch.tensor(request.ids)[:, None]] / (chances * is_kept).sum(1)
    assert [x for each in request.draws for x in each.support_logprobs] == pytest.approx(
        within.log().tolist(), abs=1e-4
    )


def test_a_seed_decides_a_reply_in_any_batch(stack):
    alone = stack.run(stack.generate(12, seed=7))
    together = stack.run(gather(stack.generate(12, seed=seed) for seed in (5, 6, 7, 8)))
    assert [request.ids == alone.ids for request in together] == [False, False, True, False]


def test_a_stop_token_is_kept_and_ends_the_reply(stack):
    whole = stack.run(stack.generate(6))
    stopped = stack.run(stack.generate(6, stop_token_ids=(whole.ids[2],)))
    assert (len(whole.ids), whole.stopped) == (6, False)
    assert (stopped.ids, stopped.stopped) == (whole.ids[: whole.ids.index(whole.ids[2]) + 1], True)


def test_a_groups_prompt_is_prefilled_once(stack, monkeypatch):
    cached = noting_cached_tokens(monkeypatch)
    prompt = list(range(100, 160))
    stack.run(gather(stack.generate(2, seed=seed, prompt=prompt) for seed in range(4)))
    assert cached == [len(prompt) - 1] * 4


def test_an_abort_keeps_the_tokens_and_the_reply_goes_on_unchanged(stack):
    async def interrupted():
        request, waiting = await stack.started(120, temperature=0.01)
        await stack.job.workers.pool.close([stack.engine])
        kept = list(request.ids)
        await asyncio.sleep(0.2)
        assert request.ids == kept and not waiting.done()
        await stack.job.workers.pool.open([stack.engine])
        await waiting
        return request, kept

    request, kept = stack.run(interrupted())
    assert 0 < len(kept) < len(request.ids)
    assert request.ids == stack.run(stack.generate(120, temperature=0.01)).ids


def test_requests_aborted_in_the_queue_lose_and_gain_nothing(stack):
    async def crowd():
        requests = [stack.request(20, seed=seed) for seed in range(200)]  # More than can run at once.
        waiting = asyncio.ensure_future(gather(map(stack.job.workers.pool.router.generate, requests)))
        while not requests[0].ids:
            await asyncio.sleep(0.005)
        await stack.job.workers.pool.close([stack.engine])
        assert any(not request.ids for request in requests)
        await stack.job.workers.pool.open([stack.engine])
        await waiting
        return requests

    model = stack.run(stack.trainer_model())
    requests = stack.run(crowd())
    assert all(len(request.ids) == 20 or request.ids[-1] == 2 for request in requests)
    assert max(gap(model, request) for request in requests[::20]) < 1e-4


def test_cancelling_aborts_that_request_alone(stack):
    async def cancel_one():
        (doomed, waiting), (other, going) = await gather(
            [stack.started(3000, temperature=0.01), stack.started(40, temperature=0.01)]
        )
        waiting.cancel()
        await going
        while stack.job.workers.pool.router.queues[0].streams:
            await asyncio.sleep(0.01)
        return doomed, other

    doomed, other = stack.run(cancel_one())
    assert len(doomed.ids) < 3000 and len(other.ids) == 40


def test_the_longest_prompt_and_reply_that_we_allow_fit(stack):
    length = stack.job.plan.memory.context - INPUT_MARGIN
    request = stack.run(stack.generate(INPUT_MARGIN - OUTPUT_MARGIN, prompt=[9] * length, temperature=0.01))
    assert len(request.ids) == INPUT_MARGIN - OUTPUT_MARGIN


def test_a_reply_beyond_the_context_is_refused_and_the_engine_lives(stack):
    with pytest.raises(RequestRefused, match="context length"):
        stack.run(stack.generate(10_000))
    assert stack.run(stack.generate(2)).ids


def test_a_refused_request_does_not_take_its_batch_with_it(stack):
    async def together():
        return await asyncio.gather(stack.generate(10_000), stack.generate(2), return_exceptions=True)

    refused, served = stack.run(together())
    assert isinstance(refused, RequestRefused) and served.ids


def test_an_id_outside_the_vocabulary_never_reaches_the_engine(stack):
    with pytest.raises(ValueError, match="0 to 255"):
        stack.run(RolloutContext(stack.sampler).generate(Sample("", prompt_ids=[*PROMPT, 256])))


def test_4096_requests_complete_with_1024_files(stack):
    async def straggling(seed):
        await asyncio.sleep(seed % 2048 / 1000)  # Apart in time, so that they do not all travel as one batch.
        return await stack.generate(1, seed=seed, prompt=[1, 4 + seed % 200])

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        requests = stack.run(gather(map(straggling, range(4096))))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(len(request.ids) == 1 for request in requests)
    assert stack.engine.starts == 1 + stack.job.workers.pool.restarts
