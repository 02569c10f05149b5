"""Tiny random models, with a tokenizer whose tokens are words."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support.families import SHAPE, TINY, VISION

SPECIAL = ["<pad>", "<bos>", "<eos>", "<sep>"]
CHAT_TEMPLATE = "<bos> {% for m in messages %}{{ m['content'] }} <sep> {% endfor %}"


def write_tokenizer(folder, size, added=None):
    """Ids 0 to 3 are SPECIAL, and id N after that is the word `tN`, unless `added` has a special token for it."""
    added = added or {}
    words = SPECIAL + [added.get(i, f"t{i}") for i in range(len(SPECIAL), size)]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.WordPiece(cleanup=False)
    backend.add_special_tokens(list(added.values()))
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special)
    tokenizer.save_pretrained(folder)


def write_model(folder, family="llama", *, noise=0.05, tokenizer_size=None, max_shard_size="1GB", **settings):
    """Saves a model and its tokenizer, laid out as its family is published. `settings` are those of the text model.

    `noise` moves norms, biases and sinks off constants that would hide a wrong mapping.
    """
    text_family, outer = VISION.get(family, (family, None))
    given = {"model_type": text_family} | SHAPE | TINY.get(text_family, {}) | settings
    vocab_size = given["vocab_size"]
    if outer:
        tied = {key: given[key] for key in ["tie_word_embeddings"] if key in given}
        given.pop("architectures", None)
        given = {"model_type": family, "text_config": given} | outer | tied
    config = AutoConfig.for_model(**copy.deepcopy(given) | {"model_type": family.replace("kimi_k2", "deepseek_v3")})
    torch.manual_seed(0)
    model = (AutoModelForImageTextToText if outer else AutoModelForCausalLM).from_config(config, dtype=torch.float32)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("A_log"):  # A fresh one forgets within a token or two, which would hide a lost state.
            tensor.data.uniform_(-5, -1)
        elif tensor.requires_grad or name.endswith("correction_bias"):
            tensor.data += noise * torch.randn_like(tensor)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    if "architectures" in TINY.get(text_family, ()):
        (folder / "config.json").write_text(json.dumps(given | {"dtype": "float32"}, indent=2))
        _lay_out_as_published(folder, given.get("text_config", given))
    write_tokenizer(folder, tokenizer_size or vocab_size)
    return folder


def saved_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def save_tensors(folder, tensors):
    """In place of those that it has."""
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def _lay_out_as_published(folder, config):
    """transformers saves Qwen3.5's experts one by one, Gemma's tower under a shorter name, and no MTP layer."""
    tensors, count = saved_tensors(folder), config["num_hidden_layers"]
    tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors.items()}
    if config["model_type"] == "qwen3_5_moe_text":
        for stem in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts.0." in name}:
            gate, up, down = (
                torch.stack([tensors.pop(f"{stem}.{i}.{kind}_proj.weight") for i in range(config["num_experts"])])
                for kind in ("gate", "up", "down")
            )
            tensors |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
    last = {name.partition(f".layers.{count - 1}.")[2]: each for name, each in tensors.items()}
    for key, stem in {
        "num_nextn_predict_layers": f"model.layers.{count}.",
        "mtp_num_hidden_layers": "mtp.layers.0.",
    }.items():
        tensors |= {stem + name: each + 1 for name, each in last.items() if name and config.get(key)}
    save_tensors(folder, tensors)
