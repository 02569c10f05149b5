"""What a record becomes behind the bridge: its images, its metadata and, in SFT, its mask."""

import asyncio
import base64
import json
import sys

import pytest

import miles
from miles.data import load_prompts
from slime_bridge.dialect.imports import load_function
from slime_bridge.run.body import BadRequest, read_body
from slime_bridge.run.route import ROUTE
from tests.slime_bridge.plugins.names import REWARD, THEIRS, generate
from tests.slime_bridge.test_training import run as run_command
from tests.support.families import IMAGE_PAD
from tests.support.runs import Run
from tests.support.vision import file_bytes, image, image_task, noise

SFT = "--loss-type sft_loss --n-samples-per-prompt 1 --rollout-function-path slime.rollout.sft_rollout.generate_rollout"
PLACE = "<|vision_start|><|image_pad|><|vision_end|>"
SCRIPT = (7, 8)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """The first two prompts have equal ids and different images, the third has two images, and the last none."""
    folder = tmp_path_factory.mktemp("images")
    settings = image_task(folder, "qwen3_vl", {"label": "t7", "rm_type": "math", "metadata": {"id": 1}})
    flags = f"--hf-checkpoint {settings['model.path']} --prompt-data {settings['data.path']} --input-key prompt"
    flags += " --label-key label --rollout-batch-size 4 --n-samples-per-prompt 2 --set data.image_key=images"
    files = [miles.Image((folder / f"{number}.png").read_bytes()) for number in range(4)]
    return flags, [files[:1], files[1:2], files[2:], []]


@pytest.fixture
def play(first_batch, task):
    return lambda flags: first_batch(f"{task[0]} {flags}", script=SCRIPT, reads_files=True)


@pytest.mark.parametrize("function", ["", f"--rollout-function-path {THEIRS}.wraps_the_default"])
def test_the_default_rollout_shows_the_images_to_the_engine_the_reward_and_the_trainer(play, task, seen, function):
    run = play(f"--apply-chat-template {REWARD} {function}")
    assert [sample.images for sample in run.samples[::2]] == task[1]
    assert [sample.prompt_ids for sample in run.samples[::2]] == [run.prompts.at(i).prompt_ids for i in range(4)]
    assert sorted(len(request.images) for request in run.engine.served) == [0, 0, 1, 1, 1, 1, 2, 2]
    theirs = next(each for each in seen if each.group_index == 1)
    assert theirs.prompt == f"<bos> t5 {PLACE} t6 <sep> " and theirs.metadata == {"id": 1}
    assert [each.tobytes() for each in theirs.multimodal_inputs["images"]] == [noise(1).tobytes()]


def test_without_a_template_an_image_is_a_part_of_a_message(play, task, seen):
    play(REWARD)
    [message] = next(each for each in seen if each.group_index == 0).prompt
    assert [part.get("text") or part["image"] for part in message["content"]] == ["t5 ", task[1][0][0].url, " t6"]


@pytest.mark.parametrize("name", ["looks_closer", "keeps_no_log_probs"])
def test_a_generate_function_posts_images_and_each_sample_is_trained_on_those_that_it_saw(play, task, name):
    run = play(f"--apply-chat-template {generate(name)}")
    for group, files in zip(run.batch.groups, task[1], strict=True):
        for sample in group.samples:
            assert sample.prompt_ids == run.prompts.at(group.number).prompt_ids and sample.images[: len(files)] == files
            crops = [each.open().crop((0, 0, 8, 16)).tobytes() for each in files[:1]]
            assert [each.open().tobytes() for each in sample.images[len(files) :]] == crops
            assert sample.weight_versions.count(0) == sum(sample.loss_mask) == 12
            assert (IMAGE_PAD in sample.response_ids) == bool(files)


def test_an_image_that_the_model_was_not_shown_is_never_trained_without(play):
    with pytest.raises(miles.MilesError, match="was not shown"):
        play(f"--apply-chat-template {generate('with_aliases')}")
    with pytest.raises(miles.MilesError, match="but not the image"):
        play(f"--apply-chat-template {generate('posts_only_the_first_image')}")


def test_image_data_is_bytes_and_no_string_is_opened_or_fetched(tmp_path):
    (file := tmp_path / "a.png").write_bytes(data := file_bytes(noise(77)))
    text = base64.b64encode(data).decode()
    for value in (data, text, [f"data:image/png;base64,{text}"], noise(77)):
        assert [each.open().tobytes() for each in read_body({"text": "", "image_data": value}).images] == [
            noise(77).tobytes()
        ]
    for value in (str(file), file.as_uri(), f"http://127.0.0.1:{ROUTE.port}/a.png", {"url": str(file)}, [[text]]):
        with pytest.raises(BadRequest, match="no path is opened"):
            read_body({"text": "", "image_data": value})
    with pytest.raises(BadRequest, match="image 2 is damaged"):
        read_body({"text": "", "image_data": [data, data[:99]]})


def test_the_route_refuses_images_that_have_no_place_or_that_the_model_cannot_see(running, task):
    async def refusal(flags, body, **options):
        async with running(flags, **options) as run:
            await run.source.next_batch(1)
            with pytest.raises((BadRequest, miles.MilesError)) as error:
                await ROUTE.generate(body | {"image_data": image(0).url})
            return str(error.value)

    seeing = {"flags": f"{task[0]} {REWARD}", "script": SCRIPT, "reads_files": True}
    assert "0 times, for 1 images" in asyncio.run(refusal(body={"text": "t5"}, **seeing))
    assert "GenerateState.processor" in asyncio.run(refusal(body={"input_ids": [5, IMAGE_PAD]}, **seeing))
    assert "Images need a model" in asyncio.run(refusal(REWARD, {"text": "b"}))


def test_a_model_of_text_has_no_processor(model):
    assert load_function("slime.utils.processing_utils.load_processor")(str(model)) is None


def test_a_column_named_rm_type_does_not_override_the_flag(play):
    run = play("--apply-chat-template --rm-type f1")
    assert [sample.metadata for sample in run.samples] == [{"id": 1}] * 8
    assert [sample.reward for sample in run.samples] == pytest.approx([2 / 7] * 8)  # The F1 of one word in six.


def test_sft_reads_a_turn_with_a_step_loss_mask_of_0_and_does_not_learn_it(configure, task, tmp_path):
    said = [("user", "t5", 1), ("assistant", "t6", 0), ("user", "t7", 1), ("assistant", "t8", 1)]
    chat = [{"role": role, "content": text, "step_loss_mask": mask} for role, text, mask in said]
    (file := tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat, "system": "t9"}))
    config, _ = configure(f"{SFT} --prompt-data {file} --input-key messages")
    tokenizer = miles.load_tokenizer(task[0].split()[1])
    sample = load_prompts(config.data, tokenizer, max_prompt_tokens=99, vocab_size=64, supervised=True).sample(0)
    assert (sample.prompt_ids, sample.response_ids, sample.loss_mask) == ([1, 5, 3, 6, 3, 7, 3], [8, 3], [1, 1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["default", "tool", "sft"])
def test_images_train_through_the_real_engine_and_trainer(task, tmp_path, kind):
    own = {
        "default": f"{REWARD} --rollout-num-gpus 1 --rollout-function-path "
        "slime.rollout.fully_async_rollout.generate_rollout_fully_async",
        "tool": f"--colocate {generate('looks_closer')}",
        "sft": SFT,
    }
    flags = f"{task[0]} {own[kind]} --apply-chat-template --num-rollout 2 --rollout-max-response-len 3 --lr 1e-3"
    flags += f" --actor-num-gpus-per-node 1 --save {tmp_path} --set run.device=cpu cluster.backend=in_process"
    run_command([sys.executable, "-m", "slime_bridge", "train", *flags.split()])
    result = Run.of(tmp_path)
    assert len(result.steps) == 2 and all(record["train/grad_norm"] > 0 for record in result.steps)
    if kind != "sft":
        assert result.steps[0]["train/logprob_abs_diff"] < 1e-5 and not result.steps[0]["rollout/failed"]
        shown = {name for step in (1, 2) for row in result.samples(step) for name in row.get("images", ())}
        assert shown >= {each.file_name for files in task[1] for each in files}
        assert len(shown) == (7 if kind == "tool" else 4)
