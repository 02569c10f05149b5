import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from miles.config.inputs import DataConfig
from miles.data import load_prompts, load_tokenizer, reply_text
from miles.errors import ConfigError
from tests.support.chat import byte_tokenizer


def prompts_of(tokenizer, path, **options):
    return load_prompts(DataConfig(path=path), tokenizer, max_prompt_tokens=999, vocab_size=len(tokenizer), **options)


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer"])
def test_text_is_split_as_tokenizer_json_says_whatever_class_is_named(tokenizer, tmp_path, name):
    tokenizer.save_pretrained(tmp_path)
    changes = {"tokenizer_class": name, "clean_up_tokenization_spaces": True}
    (file := tmp_path / "tokenizer_config.json").write_text(json.dumps(json.loads(file.read_text()) | changes))
    loaded, text = load_tokenizer(tmp_path), "what is 123 , the\n\n    answer<|end|> a ."
    assert loaded.encode(text) == Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert loaded.decode(loaded.encode(text, add_special_tokens=False)) == text and len(loaded) == len(tokenizer)


def test_special_tokens_that_only_the_class_names_are_kept(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    loaded = load_tokenizer(tmp_path)
    assert (loaded.bos_token, loaded.eos_token, len(loaded)) == ("<s>", None, len(tokenizer))


def test_a_tokenizer_that_is_the_models_own_code_is_refused_unless_it_has_a_tokenizer_json(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    changes = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    (file := tmp_path / "tokenizer_config.json").write_text(json.dumps(json.loads(file.read_text()) | changes))
    (tmp_path / "own.py").write_text("raise SystemExit('This code was run.')")
    assert load_tokenizer(tmp_path).encode("the answer") == tokenizer.encode("the answer")
    (tmp_path / "tokenizer.json").rename(tmp_path / "tiktoken.model")
    with pytest.raises(ConfigError, match=r"own Python code, which miles does not run.*tokenizer\.json"):
        load_tokenizer(tmp_path)


def test_a_tokenizer_that_garbles_plain_text_is_refused(write):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    with pytest.raises(ConfigError, match=r"model\.path: the tokenizer turns .* into 'WhatĠis"):
        prompts_of(tokenizer, write([{"prompt": "a b"}]))


def test_unicode_normalisation_and_a_leading_space_pass_and_a_lost_character_is_told(write, caplog):
    pieces = ["<unk>", *"▁abé"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    template = "{{ messages[0].content }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, unk_token="<unk>")
    assert len(prompts_of(tokenizer, write([{"prompt": " a be\u0301"}]))) == 1 and not caplog.text
    assert len(prompts_of(tokenizer, write([{"prompt": "a c"}]))) == 1
    assert "'a c' comes back as 'a <unk>'" in caplog.text


@pytest.mark.parametrize(
    "reply",
    [
        ["<think>", "Not 5.", "</think>", "4"],
        ["[THINK]", "x", "[/THINK]", "[TOOL_CALLS]", "add", "[ARGS]", "{}"],
        ["<tool_call>", "{}", "</tool_call>", "<|python_tag|>", "x"],
        ["<answer>", "4", "</answer>", "<|begin_of_box|>", "4", "<|end_of_box|>"],
        ["<search>", "x", "</search>"],
    ],
)
def test_a_replys_text_keeps_its_tags_and_no_other_special_token(reply):
    tokenizer, markers = byte_tokenizer(), ["<|user|>", "<|tool|>", "<|eot_id|>", "<s>", "</s>", "[INST]", "[/INST]"]
    tokenizer.add_special_tokens({"extra_special_tokens": markers + [each for each in reply if each[0] in "<["]})
    ids = tokenizer.encode("<|s|>" + "".join(reply + markers) + "<|e|><pad>")
    assert reply_text(tokenizer, [*ids, len(tokenizer) + 5]) == "".join(reply)
    assert reply_text(tokenizer, []) == ""


def test_a_supervised_response_keeps_its_tags(write):
    tokenizer, label = byte_tokenizer(), "<think>Not 5.</think>4"
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    assert prompts_of(tokenizer, write([{"prompt": "a", "label": label}]), supervised=True).sample(0).response == label
