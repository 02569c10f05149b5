"""What plug-ins import: the sample, the built-in rewards, and HTTP."""

import asyncio
import copy

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import miles
from slime_bridge.dialect import web as their_web
from slime_bridge.dialect.filters import check_reward_nonzero_std
from slime_bridge.dialect.gpqa import gpqa
from slime_bridge.dialect.maths import compute_score, extract_answer
from slime_bridge.dialect.rewards import async_rm, built_in
from slime_bridge.dialect.types import Sample
from slime_bridge.flags.parse import namespace


@pytest.mark.parametrize(
    ("kind", "response", "label", "expected"),
    [
        ("math", r"\boxed{3} no, \boxed{\frac{1}{2}}<|im_end|>", "0.5", 1),
        ("math", "42", 42, 0),
        ("math", r"\boxed{41}", r"\boxed{42}", 0),
        ("deepscaler", r"\boxed{1}</think>\boxed{2}", 2, 1),
        ("deepscaler", r"###Response \boxed{2}", "2", 1),
        ("deepscaler", r"\boxed{2}", "2", 0),
        ("f1", "The red, red car", "a red car.", 0.8),
        ("f1", "yes no", "yes", 0),
        ("f1", "No.", "no way", 0),
        ("f1", "Yes!", "yes", 1),
        ("math", r"\boxed{5 \text{ cm}}", "5", 1),
        ("math", r"\boxed{2^{-80}}", "2^{-90}", 0),
        ("boxed_f1", r"It is \boxed{Paris}", "paris", 1),
        ("boxed_math", r"It is \boxed{7}", "7", 1),
        ("gpqa", "A cat is out, so I say the answer is (C).", "C", 1),
        ("gpqa", "Answer: B", 1, 1),
        ("gpqa", "No idea", "A", 0),
        ("dapo", "So\nAnswer: 1,024.<|im_end|>", "1024", {"score": 1, "acc": True, "pred": "1,024"}),
        ("dapo", "Answer: 7\n" + "x" * 300, "7", {"score": -1, "acc": False, "pred": "[INVALID]"}),
    ],
)
def test_built_in_rewards(kind, response, label, expected):
    assert (
        built_in(namespace({"rm_type": "f1"}), Sample(response=response, label=label, metadata={"rm_type": kind}))
        == expected
    )


def test_boxes():
    assert [extract_answer(text) for text in (r"\boxed{\{1\}}", r"\boxed{1", "")] == [r"\{1\}", None, None]
    strict = [
        compute_score(text, "3", True) for text in ("Answer: 3", r"\boxed{3}" + "x" * 95, r"\boxed{3}", r"\boxed{3.0}")
    ]
    assert [(each["score"], each["pred"]) for each in strict] == [(-1, None), (-1, None), (1, "3"), (-1, "3.0")]


def test_miles_own_graders_are_public():
    assert (miles.grade("math", "So the answer is 1/2.", 0.5), miles.grade("exact", "a", ["b", "c"])) == (1, 0)
    with pytest.raises(miles.ConfigError, match="last_number"):
        miles.grade("judge", "a", "a")


COLOURS = {"choices": {"A": "red", "B": "dark blue", "C": "green"}}


@pytest.mark.parametrize(
    ("response", "label", "metadata", "expected"),
    [
        ("The answer is B. Option C is close.", "B", {}, 1),
        ("The answer is B. No, the answer is C.", "C", {}, 0),
        ("Answer: A</think>answer: c", "c", {}, 1),
        ("The answer depends on X, so B", "B", {}, 1),
        ("B is correct, unlike C", "B", {}, 1),
        ("Not A but B, I think", "B", {}, 1),
        ("So J", "J", {}, 1),
        ("It is C, as in vitamin D", "C", COLOURS, 1),
        ("Choice B", "Dark  Blue", COLOURS, 1),
        ("It must be dark blue.", "B", COLOURS, 1),
        ("It must be dark blue, so C.", "B", COLOURS, 0),
        ("I am bored.", 0, COLOURS, 0),
        ("Answer: C", None, {"correct_letter": "c"}, 1),
        ("It is Paris.", "paris", {}, 1),
    ],
)
def test_gpqa_takes_the_first_stated_letter_then_the_last_lone_one_then_the_text(response, label, metadata, expected):
    assert gpqa(response, label, metadata) == expected


def test_maths_is_graded_off_the_main_thread_too():
    def grade(answer):
        return asyncio.run(
            async_rm(namespace({"rm_type": "math"}), Sample(response=rf"\boxed{{{answer}}}", label="1/4"))
        )

    assert (grade("0.25"), grade("0.3")) == (1, 0)


@pytest.fixture
def ask(monkeypatch):
    """Runs `calls(url)` against a server with this handler, with no pause between tries."""
    monkeypatch.setattr(their_web, "_PAUSE_S", 0)

    async def serve(handle, calls):
        (application := web.Application()).router.add_post("/", handle)
        async with TestServer(application) as server:
            return await calls(str(server.make_url("/")))

    return lambda *args: asyncio.run(serve(*args))


def remote_reward(url):
    return async_rm(namespace({"rm_type": "remote_rm", "rm_url": url}), Sample(prompt="p", response="r", label=1))


@pytest.mark.parametrize(("call", "tries"), [(remote_reward, 10), (lambda url: their_web.post(url, {}), 60)])
def test_any_error_is_tried_again_and_the_last_one_raises(ask, call, tries):
    bodies = []

    async def handle(request):
        bodies.append(await request.json())
        status = 200 if len(bodies) == tries else (503, 404, 307)[len(bodies) % 3]
        return web.json_response(0.5, status=status, headers={"Location": "/"})

    assert ask(handle, call) == 0.5
    with pytest.raises(aiohttp.ClientResponseError):
        ask(handle, call)
    assert len(bodies) == 2 * tries and bodies[0] == (
        {"prompt": "p", "response": "r", "label": 1} if tries == 10 else {}
    )


def test_a_remote_reward_has_64_connections(ask):
    waiting, most, is_full = set(), [], asyncio.Event()

    async def handle(request):
        waiting.add(id(request))
        most.append(len(waiting))
        if len(waiting) == 64:
            asyncio.get_running_loop().call_later(0.05, is_full.set)
        await is_full.wait()
        waiting.remove(id(request))
        return web.json_response(1)

    assert sum(ask(handle, lambda url: asyncio.gather(*(remote_reward(url) for _ in range(70))))) == 70
    assert max(most) == 64


def test_a_remote_reward_that_hangs_is_tried_again(ask, monkeypatch):
    monkeypatch.setattr(their_web, "_REWARD_TIMEOUT_S", 0.3)
    calls = []

    async def handle(request):
        calls.append(request)
        await asyncio.sleep(60 * (len(calls) == 1))
        return web.json_response({"score": 1})

    assert ask(handle, remote_reward) == {"score": 1}


def test_a_sample_grows_in_step_and_keeps_attributes_of_its_own():
    sample = Sample(tokens=[9], reward={"score": 2})
    sample.append_response_tokens(tokens=[1], trainable=False, text="a")
    meta = {"finish_reason": {"type": "length"}, "weight_version": "3"}
    sample.append_response_tokens(tokens=[2, 3], log_probs=[-1, -2], meta_info=meta, text="b")
    assert (sample.tokens, sample.loss_mask, sample.rollout_log_probs) == ([9, 1, 2, 3], [0, 1, 1], [0, -1, -2])
    assert (sample.response, sample.effective_response_length, sample.weight_versions) == ("ab", 2, ["3"])
    sample.turns = 4
    assert sample.to_dict()["status"] == "truncated" and vars(Sample.from_dict(sample.to_dict())) == vars(sample)
    verdict = check_reward_nonzero_std(namespace({"reward_key": "score"}), [sample, copy.copy(sample)])
    assert (verdict.keep, verdict.reason) == (False, "zero_std_2")
