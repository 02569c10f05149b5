"""Tools and episodes add images to a sample, which keeps them through a checkpoint."""

import asyncio
import copy
from dataclasses import replace

import pytest

import miles
from miles.chat.codec import Chat
from miles.config.schema import RolloutConfig
from miles.errors import MilesError, Problems
from miles.rollout.plugins import load_rollout_plugins
from miles.rollout.saving import restore_group, save_group
from miles.sample import Group, Sample
from tests.support.chat import Script, tool_call
from tests.support.vision import image

PICTURE = image(0, 16, 16)


def crop(width: int, sample: miles.Sample):
    """Shows a part."""
    return ["A part: ", sample.images[0].open().crop((0, 0, width, 8)), 7]


def screenshot(is_cut: bool):
    """Shows the screen."""
    return PICTURE.data[: 100 if is_cut else None]


def browse():
    """Shows a page."""
    return {"title": "Home", "shots": [PICTURE.open()]}


def play(script, images=(PICTURE,)):
    config = RolloutConfig(tools=[f"{__file__}:{name}" for name in ("crop", "screenshot", "browse")])
    plugins, chat = load_rollout_plugins(config, Problems()), Chat(script.tokenizer, {}, {}, tower=script.tower)
    sampler = replace(script.sampler(), chat=chat, tools=plugins.tools, plugin=plugins.episode)
    schemas = [tool.schema for tool in plugins.tools.values()]
    prompt = "".join(each.mark for each in images) + "Look."
    group = Group(0, [Sample(prompt, prompt_ids=[1], images=list(images), tool_schemas=schemas)])
    asyncio.run(sampler.play(group))
    return group


def test_a_tools_images_reach_the_model_and_a_bad_one_is_the_tools_error():
    calls = tool_call("crop", width=8), tool_call("screenshot", is_cut=True), tool_call("screenshot", is_cut=False)
    script = Script(*calls, "Done.", sees=True)
    [sample] = play(script).samples
    assert [each.size for each in sample.images] == [(16, 16), (8, 8), (16, 16)] and sample.images[2] == PICTURE
    assert [len(request.images) for request in script.requests] == [1, 2, 2, 3]
    assert "A part: <|vision_start|><|image_pad|><|vision_end|>7" in script.context(1)
    assert "cut short" in script.context(2) and sample.episode_counts["tool_errors"] == 1


def test_a_model_that_cannot_see_ends_the_run():
    with pytest.raises(MilesError, match="a tool gave an image"):
        play(Script(tool_call("screenshot", is_cut=False), "Done."), images=())


def test_a_checkpoint_has_a_groups_image_once():
    [sample] = play(Script(sees=True)).samples
    saved = save_group(Group(0, [sample, copy.deepcopy(sample)]))
    assert list(saved["images"]) == [PICTURE.file_name]
    first, second = restore_group(saved).samples
    assert first.images == [PICTURE] and first.images[0] is second.images[0]


def test_an_image_inside_a_tools_dict_reaches_the_model():
    script = Script(tool_call("browse"), "Done.", sees=True)
    [sample] = play(script, images=()).samples
    assert [each.size for each in sample.images] == [PICTURE.size]
    assert '{"title": "Home", "shots": ["<|vision_start|><|image_pad|>' in script.context(1)


def test_a_new_sample_with_a_prompts_ids_and_not_its_images_is_not_played_blind():
    script = Script("Done.", sees=True)
    ids = script.tokenizer.encode(script.tower.sizing.text(PICTURE.size))
    with pytest.raises(MilesError, match="but not the image"):
        asyncio.run(script.sampler().play(Group(0, [Sample("", prompt_ids=ids)])))
