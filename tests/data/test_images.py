"""Images in the forms that data sets have them in give the same prompts, and bad ones are refused with their row."""

import asyncio
import base64
import copy
import csv
import functools
import http.server
import json
import threading

import datasets
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from miles.config.inputs import DataConfig
from miles.config.schema import EvalConfig
from miles.data import load_prompts, load_tokenizer
from miles.data.messages import read_messages
from miles.errors import ConfigError
from miles.image import Image
from miles.job.validation import _measure
from miles.objects.rows import named_rows
from miles.rollout.evaluation import EvalSet
from miles.sample import Status
from tests.support.families import IMAGE_PAD
from tests.support.vision import file_bytes, image, noise, tower_of, write_seeing_model

WIDE, TALL = image(0, 24, 16), image(1, 16, 32)
IDS = [1, 5, 49, *[IMAGE_PAD] * 6, 50, 6, 49, *[IMAGE_PAD] * 8, 50, 3]
TAGGED = "t5 <image> t6 <image>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_seeing_model(tmp_path_factory.mktemp("seeing") / "model", "qwen3_vl")
    return load_tokenizer(folder), tower_of(folder)


@pytest.fixture
def load(model, tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/wide one.png").write_bytes(WIDE.data)
    (tmp_path / "pictures/tall.png").write_bytes(TALL.data)

    def load(rows, tower=model[1], supervised=False, limit=100, **options):
        path = rows
        if isinstance(rows, list):
            (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = DataConfig(path=str(path), **options)
        return load_prompts(
            config, model[0], max_prompt_tokens=limit, vocab_size=64, tower=tower, supervised=supervised
        )

    return load


def assert_both(prompts):
    sample = prompts.sample(0)
    assert (sample.prompt_ids, sample.images, sample.metadata) == (IDS, [WIDE, TALL], {})


def chat(first, second):
    parts = [{"type": "text", "text": "t5 "}, first, {"type": "text", "text": " t6 "}, second]
    return [{"role": "user", "content": parts}]


PATHS = ["pictures/wide one.png", "pictures/tall.png"]
PLAIN = base64.b64encode(TALL.data).decode()


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TAGGED, "images": PATHS},
        {"Prompt": TAGGED, "Image": ["pictures\\wide one.png", " pictures/tall.png"]},
        {"prompt": [{"role": "user", "content": TAGGED}], "images": [{"image": WIDE.url}, PLAIN]},
        {"conversations": [{"from": "human", "value": TAGGED}], "image": PATHS},
        {"messages": chat({"type": "image", "text": ""}, {"type": "image"}), "images": PATHS},
        {"messages": chat({"type": "image", "image": PATHS[0]}, {"type": "image_url", "image_url": {"url": TALL.url}})},
        {"messages": chat({"type": "input_image", "image_url": WIDE.url}, {"type": "image"}), "images": PATHS[1]},
        {"messages": chat({"image": PATHS[0]}, {"type": "image", "source": {"type": "base64", "data": PLAIN}})},
        {"messages": [{"role": "user", "content": TAGGED, "images": [WIDE.url, PLAIN]}]},
        {"prompt": TAGGED.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>"), "images": PATHS},
        {"messages": [{"role": "user", "content": ["t5", {"image": PATHS[0], "text": "t6"}, {"image": PATHS[1]}]}]},
    ],
)
def test_each_form_of_a_record_gives_the_same_ids_and_images(load, row):
    assert_both(load([row]))


def test_so_do_tables_parquet_data_sets_and_rows_from_python(load, tmp_path, monkeypatch):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["prompt", "images"], [TAGGED, PATHS]])
    pq.write_table(pa.table({"prompt": [TAGGED], "images": [[WIDE.data, TALL.data]]}), tmp_path / "bytes.parquet")
    parts = chat(*({"type": "image", "image": {"bytes": each.data}} for each in (WIDE, TALL)))
    pq.write_table(pa.Table.from_pylist([{"messages": parts}]), tmp_path / "parts.parquet")
    cells = [{"bytes": WIDE.data, "path": "gone.png"}, {"bytes": None, "path": str(tmp_path / PATHS[1])}]
    table = datasets.Dataset.from_dict({"prompt": [TAGGED], "images": [cells]})
    table.cast_column("images", datasets.List(datasets.Image())).save_to_disk(tmp_path / "saved")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    given = named_rows("data.path", [{"prompt": TAGGED, "images": [WIDE.open(), TALL.data]}])
    for name in ("rows.csv", "bytes.parquet", "parts.parquet", "saved", given):
        assert_both(load(tmp_path / name))


def test_images_with_no_place_go_first_and_a_field_may_be_named_or_nested(load):
    prompts = load([{"prompt": "t5", "about": {"photo": PATHS[0], "year": 1}}], image_key="about.photo")
    assert prompts.sample(0).prompt_ids == [1, 49, *[IMAGE_PAD] * 6, 50, 5, 3]
    assert prompts.sample(0).metadata == {"about": {"year": 1}}


def test_an_images_tokens_count_towards_the_limit_and_only_the_reply_is_learned(load):
    rows = [{"prompt": "t5", "label": "t7"}] * 3 + [{"prompt": TAGGED, "images": PATHS, "label": "t7 t8"}]
    assert [len(load(rows, limit=limit)) for limit in (len(IDS), len(IDS) - 1)] == [4, 3]
    sample = load(rows, supervised=True).sample(3)
    assert (sample.prompt_ids, sample.response_ids[:2], sample.images) == (IDS, [7, 8], [WIDE, TALL])


def test_prompts_that_differ_only_in_their_images_are_other_prompts_and_share_an_images_bytes(load):
    prompts = load([{"prompt": "t5", "images": each} for each in (PATHS[0], PATHS[1], WIDE.url)])
    assert len(set(prompts.roster.fingerprints)) == len(prompts.images) == 2
    first = prompts.sample(0)
    assert first.images[0] is prompts.sample(2).images[0] is copy.deepcopy(first).images[0]


def url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"images": "gone.png"}, "'gone.png' is not a file"),
        ({"images": "~gone.png"}, "'~gone.png' is not a file"),
        ({"image": "python:3.12"}, "data.image_key=null"),
        ({"images": "rows.jsonl"}, "is not one of PNG"),
        ({"images": url(WIDE.data[:200])}, "damaged or cut short"),
        ({"images": url(file_bytes(noise(0, 64, 64), "JPEG")[:-300])}, "damaged or cut short"),
        ({"images": url(file_bytes(PIL.Image.new("1", (9000, 8000))))}, "the limit is 64,000,000"),
        ({"images": "data:image/png;base64,A"}, "not valid base64"),
        ({"images": "http://127.0.0.1:9/a.png"}, "data.fetch_images=true"),
        ({"images": 7}, "must be a path"),
        ({"prompt": TAGGED, "images": PATHS[0]}, 'places for 2 images, and "images" has 1'),
        ({"prompt": TAGGED, "picture": PATHS}, "set data.image_key"),
        ({"prompt": [{"role": "user", "content": [{"type": "video", "text": ""}]}]}, "must be text"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(load, row, complaint):
    with pytest.raises(ConfigError, match=f"rows.jsonl, line 2: .*{complaint}"):
        load([{"prompt": "t5"}, {"prompt": "t6"} | row])


def test_a_model_that_cannot_see_is_not_trained_blind(load, miles_log):
    for row in ({"prompt": TAGGED, "images": PATHS}, {"messages": chat({"type": "image"}, {"type": "image"})}):
        with pytest.raises(ConfigError, match="the prompt has an image"):
            load([row], tower=None)
    assert load([{"prompt": "t5", "images": PATHS}], tower=None).sample(0).metadata == {"images": PATHS}
    assert "is not shown" in miles_log.text
    assert load([{"prompt": "t5 <image>"}], image_key=None).sample(0).prompt == "t5 <image>"


def test_an_image_that_changes_or_was_not_decoded_at_the_start_fails_only_its_sample(load, tmp_path, monkeypatch):
    monkeypatch.setattr("miles.data.image_store._DECODED_BYTES", 0)
    damaged = Image(WIDE.data[:60] + bytes(200) + WIDE.data[260:])
    prompts = load([{"prompt": "t5", "images": each} for each in (*PATHS, damaged.url)])
    (tmp_path / PATHS[1]).write_bytes(WIDE.data)
    samples = list(map(prompts.sample, range(3)))
    assert [each.status for each in samples] == [Status.PENDING, Status.FAILED, Status.FAILED]
    assert "has changed" in samples[1].error
    assert "row 2 is damaged" in samples[2].error


def test_an_address_is_fetched_only_when_asked(load, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        row = {"prompt": TAGGED, "images": [WIDE.url, f"http://127.0.0.1:{server.server_port}/{PATHS[1]}"]}
        assert_both(load([row], fetch_images=True))


def test_a_template_that_takes_images_as_parts_writes_what_it_would_for_the_processor(load):
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %} t9 <|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}"
        "{% endif %}{% endfor %}{% endif %}{% endfor %}"
    )
    prompts = load([{"prompt": "t5<image> t6", "images": PATHS[0]}], chat_template_args={"chat_template": template})
    assert prompts.sample(0).prompt_ids == [5, 9, 49, *[IMAGE_PAD] * 6, 50, 6]


def test_a_tools_records_stay_text_though_they_have_a_field_called_image():
    found = [{"name": "web", "image": "nginx"}]
    assert read_messages([{"role": "tool", "content": found}], False) == [
        {"role": "tool", "content": json.dumps(found)}
    ]


def test_a_validation_loss_leaves_out_a_conversation_whose_image_has_gone(load, tmp_path, miles_log):
    class Trainer:
        async def losses(self, groups):
            return [1.0 for group in groups if group.usable]

    prompts = load([{"prompt": "t5", "images": each, "label": "t7"} for each in PATHS], supervised=True)
    (tmp_path / PATHS[0]).unlink()
    result = asyncio.run(_measure(EvalSet("held", prompts, EvalConfig(), by_loss=True), Trainer(), 8, 0, lambda: None))
    assert [each.row for each in result.rows] == [1] and result.metrics["eval/held/samples"] == 1
    assert "An image of row 0" in miles_log.text
