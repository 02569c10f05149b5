"""Draws the example's images, and makes a vision model so small that it learns on a CPU in a minute.

python examples/colours/make_inputs.py examples/colours/made
"""

import json
import random
import sys
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3VLConfig, Qwen3VLForConditionalGeneration

COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (40, 70, 220), "yellow": (230, 220, 50)}
QUESTION = "What colour is the shape?"
SPECIAL = ["<unk>", "<end>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]


def draw(colour, rng):
    """A disc or a box, of any size and place, on any grey."""
    width, height = rng.choice([64, 96]), rng.choice([64, 96])
    picture = Image.new("RGB", (width, height), (rng.randrange(90, 170),) * 3)
    side = rng.randrange(36, 60)
    left, top = rng.randrange(width - side), rng.randrange(height - side)
    shape = getattr(ImageDraw.Draw(picture), rng.choice(["ellipse", "rectangle"]))
    shape((left, top, left + side, top + side), tuple(each + rng.randrange(-25, 25) for each in COLOURS[colour]))
    return picture


def write_data(folder):
    """shuffled.jsonl is test.jsonl with its images dealt out to other rows."""
    rng, files = random.Random(0), {"train": [], "test": []}
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for name, count in {"train": 400, "test": 100}.items():
        for number in range(count):
            colour, path = list(COLOURS)[number % len(COLOURS)], f"images/{name}_{number}.png"
            draw(colour, rng).save(folder / path)
            files[name].append({"prompt": f"<image>{QUESTION}", "images": [path], "label": colour})
    others = rng.sample(files["test"], len(files["test"]))
    files["shuffled"] = [row | {"images": other["images"]} for row, other in zip(files["test"], others, strict=True)]
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_model(folder):
    """A Qwen3-VL with random weights, whose only words are the question's and the colours."""
    words = [*SPECIAL, *QUESTION.split(), *COLOURS]
    text = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "eos_token_id": 1}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 64}
    tower |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    torch.manual_seed(0)
    config = Qwen3VLConfig(text_config=text, vision_config=tower, image_token_id=words.index("<|image_pad|>"))
    Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}  "
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template).save_pretrained(folder)


if __name__ == "__main__":
    write_data(Path(sys.argv[1]))
    write_model(Path(sys.argv[1], "model"))
