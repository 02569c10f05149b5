"""Times the trainer on a group of 8 replies of 16 tokens to a prompt with 256 image tokens, with sharing and without.

    python -m benchmarks.images

The model is a Qwen3-VL with random weights: a text model of SmolLM2-135M's size, and a frozen tower of a tenth of that,
as Qwen3-VL-4B's is. A step includes the optimizer. The table has the medians after a warm-up.
"""

import argparse
import contextlib
import dataclasses
import json
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import PIL.Image
import torch
from safetensors.torch import save_file

from benchmarks.shapes import CONFIGS, QWEN3_VL_PROCESSOR, qwen3_vl
from benchmarks.trainer_gpu import make_groups, make_spec
from benchmarks.trainer_length import train
from miles.image import as_image
from miles.models.folder import read_config
from miles.models.vision.reading import with_tower
from miles.trainer.worker import TrainerWorker

REPLIES, REPLY, TEXT, SIDE = 8, 16, 16, 512
_TEXT_MODEL = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_TOWER = {"depth": 6, "hidden_size": 320, "intermediate_size": 1280, "num_heads": 5, "out_hidden_size": 576}


def write_model(folder):
    tower = _TOWER | {"deepstack_visual_indexes": [1, 2, 4]}
    config = qwen3_vl(CONFIGS["Qwen3-4B"] | _TEXT_MODEL | _HEADS, tower) | {"image_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(QWEN3_VL_PROCESSOR))
    model = with_tower(read_config(folder, "the benchmark's"), "frozen", SIDE**2)
    tensors = {name: torch.randn(each.shape) / 50 + (len(each.shape) == 1) for name, each in model.tensors().items()}
    save_file(tensors, folder / "model.safetensors")
    return model


def with_image(group, model, side=SIDE):
    """At the start of its prompt."""
    image = as_image(PIL.Image.frombytes("RGB", (side, side), random.Random(group.number).randbytes(3 * side**2)))
    pads = [model.tower.pad_id] * model.tower.sizing.grid(image.size).tokens
    for sample in group.samples:
        sample.prompt_ids, sample.images = [1, *pads, 2, *sample.prompt_ids], [image]
    return group


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    warnings.filterwarnings("ignore", module="megatron")
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch))
        shared = dataclasses.replace(make_spec(model, 1536, "cpu"), dtype="float32")
        apart = dataclasses.replace(shared, trainer=dataclasses.replace(shared.trainer, share_prefix=False))
        group = with_image(make_groups(1, model.vocab_size, REPLY, REPLIES, TEXT)[0], model)
        seconds, tokens = {"With sharing": [], "Without": []}, {}
        with contextlib.closing(TrainerWorker(shared, 0, 1)) as worker:
            worker.start(Path(scratch, "store"))
            worker.onload()
            worker.load(None)
            train(worker, shared, group)
            for name, spec in list(zip(seconds, (shared, apart), strict=True)) * repeats:
                start = time.perf_counter()
                tokens[name] = train(worker, spec, group)["train/computed_tokens"]
                seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    print(f"{model.num_parameters / 1e6:.0f}M parameters, {model.tower.num_parameters / 1e6:.0f}M in the tower")
    print("| | Tokens computed | Step, s |\n|---|--:|--:|")
    for name, median in medians.items():
        print(f"| {name} | {tokens[name]:,} | {median:.2f} |")
    print(f"| Ratio | | {medians['Without'] / medians['With sharing']:.1f}x |")


if __name__ == "__main__":
    main()
