"""Tiny models that see, images for them, and made-up batches with those."""

import io
import json
import random

import numpy as np
import PIL.Image

from miles.data import load_tokenizer
from miles.image import Image
from miles.models import read_model_spec
from miles.models.vision.reading import with_tower
from miles.sample import Group
from tests.support.batches import make_sample
from tests.support.families import IMAGE_PAD
from tests.support.models import write_model, write_tokenizer
from tests.support.tasks import PLUGINS

SEEING = ["qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen2_5_vl", "idefics3"]
_QWEN = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "merge_size": 2,
    "size": {"shortest_edge": 256, "longest_edge": 2048},
}
_TILED = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 32},
    "max_image_size": {"longest_edge": 16},
}
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TILED_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>"]
_TILED_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
LR = 1e-3
_SETTINGS = {
    "reward.function": f"{PLUGINS}:varied",
    "rollout.prompts_per_step": 4,
    "rollout.samples_per_prompt": 3,
    "rollout.max_new_tokens": 4,
    "optim.lr": LR,
    "optim.eps": 1e-6,
    "weights.verify_every": 1,
    "placement.offload": "always",
    "placement.trainer_devices": 1,
    "cluster.backend": "in_process",
    "run.steps": 3,
    "run.device": "cpu",
}


def write_seeing_model(folder, family, processor=None, **settings):
    """With its image processor, and a tokenizer that has an image's tokens from IMAGE_PAD on."""
    write_model(folder, family, **settings)
    own, added = (_TILED, _TILED_TOKENS) if family == "idefics3" else (_QWEN, QWEN_TOKENS)
    (folder / "preprocessor_config.json").write_text(json.dumps(own | (processor or {})))
    write_tokenizer(folder, settings.get("vocab_size", 64), dict(enumerate(added, IMAGE_PAD)))
    return folder


def tower_of(folder, most_pixels=2**20):
    return with_tower(read_model_spec(folder), "frozen", most_pixels).tower


def noise(seed, width=24, height=16):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_bytes(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def image(seed, width=24, height=16):
    return Image(file_bytes(noise(seed, width, height)))


def image_task(folder, family, columns=None, **shape):
    """Every step has the same four prompts, so an embedding that outlived its weights would show."""
    for number, size in enumerate([(24, 16), (24, 16), (9, 41), (60, 50)]):
        noise(number, *size).save(folder / f"{number}.png")
    rows = [
        {"prompt": "t5 <image> t6", "images": ["0.png"]},
        {"prompt": "t5 <image> t6", "images": ["1.png"]},
        {"prompt": "<image> t7 <image> t8", "images": ["2.png", "3.png"]},
        {"prompt": "t5 t6 t7"},
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row | (columns or {})) + "\n" for row in rows))
    return _SETTINGS | {
        "model.path": write_seeing_model(folder / "model", family, **shape),
        "data.path": folder / "rows.jsonl",
    }


def image_groups(folder, version):
    """One image, another of its size under the same ids, two of other sizes, one in mid-episode, and text alone."""
    rng, sizing, tokenizer = random.Random(version), tower_of(folder).sizing, load_tokenizer(folder)

    def text(count):
        return [rng.randrange(IMAGE_PAD) for _ in range(count)]

    def tokens(shown):
        return tokenizer.encode(sizing.text(shown.size), add_special_tokens=False)

    def group(prompt, images, lengths):
        samples = [make_sample(prompt, text(n), rng.random(), index, version) for index, n in enumerate(lengths)]
        for sample in samples:
            sample.images = list(images)
        return samples

    first, twin, tall, large, later = (
        image(version + seed, *size) for seed, size in enumerate([(24, 16), (24, 16), (9, 41), (90, 70), (40, 24)])
    )
    prompt = [1, *text(2), *tokens(first), *text(3)]
    groups = [
        group(prompt, [first], [3, 6, 1]),
        group(prompt, [twin], [2, 4]),
        group([1, *tokens(tall), *text(2), *tokens(large), *tokens(tall), 3], [tall, large, tall], [5, 2]),
        group([1, *text(4)], [], [3, 3]),
    ]
    groups[0][1].response_ids[2] = IMAGE_PAD  # A model can sample it.
    for sample, more in (groups[1][0], 3), (groups[3][0], 2), (groups[3][1], 0):
        sample.append_context(tokens(later))
        sample.append_sampled(text(more), [-4.0] * more, [version] * more)
        sample.images.append(later)
    return [Group(number, samples) for number, samples in enumerate(groups)]


def tower_calls(rank, world_size, store_file, spec, groups):
    """How often a step runs the tower, and the tokens that go through the layers."""
    from tests.support.batches import loaded_worker, train

    with loaded_worker(spec, rank, world_size, store_file) as worker:
        calls = []
        worker._state.network.module.tower.register_forward_hook(lambda *_: calls.append(None))
        metrics = train(worker, groups)
        return len(calls), metrics["train/computed_tokens"]
