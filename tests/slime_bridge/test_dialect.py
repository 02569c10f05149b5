"""What plug-ins import: the sample, the built-in rewards, and HTTP."""

import asyncio
import copy

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from slime_bridge.dialect import helpers
from slime_bridge.dialect.maths import compute_score, extract_answer
from slime_bridge.dialect.rewards import async_rm, built_in, check_reward_nonzero_std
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
    assert compute_score("Answer: 3", "3", strict_box_verify=True)["score"] == -1


def test_maths_is_graded_off_the_main_thread_too():
    def grade(answer):
        return asyncio.run(
            async_rm(namespace({"rm_type": "math"}), Sample(response=rf"\boxed{{{answer}}}", label="1/4"))
        )

    assert (grade("0.25"), grade("0.3")) == (1, 0)


def test_a_remote_reward_is_tried_again_and_an_outage_raises(monkeypatch):
    monkeypatch.setattr(helpers, "_RETRY_AFTER_S", 0)
    bodies = []

    async def handle(request):
        bodies.append(await request.json())
        return web.json_response(0.5, status=200 if len(bodies) == 2 else 503)

    async def check():
        (application := web.Application()).router.add_post("/", handle)
        async with TestServer(application) as server:
            args = namespace({"rm_type": "remote_rm", "rm_url": str(server.make_url("/"))})
            assert await async_rm(args, Sample(prompt="p", response="r", label=1)) == 0.5
            with pytest.raises(aiohttp.ClientResponseError):
                await async_rm(args, Sample())

    asyncio.run(check())
    assert bodies[0] == {"prompt": "p", "response": "r", "label": 1}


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
