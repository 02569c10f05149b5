"""Tiny random models, with a tokenizer whose tokens are words."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<pad>", "<bos>", "<eos>", "<sep>"]
CHAT_TEMPLATE = "<bos> {% for m in messages %}{{ m['content'] }} <sep> {% endfor %}"


def write_tokenizer(folder, size):
    """Ids 0 to 3 are SPECIAL, and id N after that is the word `tN`."""
    words = SPECIAL + [f"t{i}" for i in range(len(SPECIAL), size)]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.WordPiece(cleanup=False)
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special)
    tokenizer.save_pretrained(folder)


def write_model(folder, family="llama", *, noise=0.05, tokenizer_size=None, max_shard_size="1GB", **settings):
    """Saves a model and its tokenizer. `noise` moves norms and biases off constants that would hide a wrong mapping."""
    shape = {
        "vocab_size": 64,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "pad_token_id": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if family.startswith("qwen3"):
        shape["head_dim"] = 32
    if family == "qwen3_moe":
        shape |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    if family == "mixtral":
        shape |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    if family in ("mistral", "mixtral"):
        shape["sliding_window"] = None
    config = AutoConfig.for_model(family, **shape | settings)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    write_tokenizer(folder, tokenizer_size or config.vocab_size)
    return folder
