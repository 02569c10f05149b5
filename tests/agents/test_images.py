"""Agents send images in each API, as bytes only."""

import json

import pytest

from miles.agents.attempts import as_input
from miles.config.schema import Config
from miles.data import load_tokenizer
from miles.errors import ConfigError
from miles.models import read_model_spec
from miles.models.vision.reading import with_tower
from miles.plan.defaults import resolved
from miles.plan.inputs import read_prompts
from miles.sample import Sample
from tests.agents.test_gateway import ask_anthropic, ask_openai, in_a_loop, served
from tests.support.vision import image, image_task

FIRST, TWIN, TALL = image(0, 16, 8), image(1, 16, 8), image(2, 8, 24)
TWO, THREE = (f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in (2, 3))
ASKED = f"<|s|>user\nWhat is{TWO}?<|e|><|s|>assistant\n"
REPLY = {"role": "assistant", "content": "Hello."}


def user(part, kind="text"):
    return {"role": "user", "content": [{"type": kind, "text": "What is"}, part, {"type": kind, "text": "?"}]}


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def by_source(shown):
    source = {"type": "base64", "media_type": "image/png", "data": shown.url.partition(",")[2]}
    return {"type": "image", "source": source}


def sent(s):
    return [[each.image for each in request.images] for request in s.script.requests]


@in_a_loop
async def test_each_api_gives_the_model_the_same_tokens_and_bytes():
    async with served(sees=True) as s:
        await ask_openai(s, messages=json.loads(as_input(f"What is{FIRST.mark}?", [FIRST])))
        await ask_anthropic(s, messages=[user(by_source(FIRST))])
        asked = user({"type": "input_image", "image_url": FIRST.url, "detail": "auto"}, "input_text")
        earlier = await s.first.responses.create(model="any", input=[asked])
        await s.first.responses.create(model="any", input="More.", previous_response_id=earlier.id)
    assert [s.script.context(number) for number in range(3)] == [ASKED] * 3
    assert sent(s) == [[FIRST]] * 4


@in_a_loop
async def test_a_later_image_joins_the_sample_and_another_under_the_same_ids_starts_one():
    result = {"type": "tool_result", "tool_use_id": "a", "content": [by_source(TALL)]}
    async with served(sees=True) as s:
        await ask_anthropic(s, messages=[user(by_source(FIRST))])
        for first in (TWIN, FIRST):
            await ask_anthropic(s, messages=[user(by_source(first)), REPLY, {"role": "user", "content": [result]}])
        samples = s.session.trace.samples(Sample(""))
    assert f"tool\n{THREE}" in s.script.context(1) and sent(s) == [[FIRST], [TWIN, TALL], [FIRST, TALL]]
    assert sorted(len(sample.prompt_ids) for sample in samples)[-1] == len(s.script.requests[1].prompt_ids)
    assert [TWIN, TALL] in [sample.images for sample in samples if sum(sample.loss_mask) == len("Hello.") + 1]
    assert [FIRST, TALL] in [sample.images for sample in samples]


@in_a_loop
async def test_no_text_of_an_agent_is_opened_or_becomes_an_image(tmp_path):
    (path := tmp_path / "secret.png").write_bytes(FIRST.data)
    refused = [
        *(("v1/chat/completions", by_url(each), "as a data URL") for each in (str(path), path.as_uri(), "http://x/")),
        ("v1/chat/completions", by_url(FIRST.url[:-200]), "cut short"),
        ("v1/messages", {"type": "image", "source": {"type": "url", "url": path.as_uri()}}, "source.type"),
        ("v1/messages", {"type": "image", "source": {"type": "base64", "data": str(path)}}, "The image at"),
        ("v1/responses", {"type": "input_image", "file_id": "file_1"}, "file_id"),
    ]
    async with served(sees=True) as s:
        for route, part, words in refused:
            reply = await s.plain.post(route, json={"input" if "resp" in route else "messages": [user(part)]})
            assert reply.status_code == 400 and words in reply.json()["error"]["message"], reply.text
        await ask_openai(s, messages=[{"role": "user", "content": f"{FIRST.mark} {TWO}"}])
    assert sent(s) == [[]] and FIRST.mark in s.script.context(0)


def test_a_harness_is_not_given_an_image_as_base64_text(tmp_path):
    task = image_task(tmp_path, "qwen3_vl")
    config = Config().updated({"data.path": str(task["data.path"]), "agent.harness": "codex"})
    config = resolved(config.updated({"rollout.max_new_tokens": 4}))
    model = with_tower(read_model_spec(task["model.path"]), "frozen", 2**20)
    with pytest.raises(ConfigError, match="takes its prompt only as text"):
        read_prompts(config, model, load_tokenizer(model.folder), None, None, model.context_length, True, None)
