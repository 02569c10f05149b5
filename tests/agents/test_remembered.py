"""A history that is tokenized turn by turn has the ids of the whole text."""

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from miles.chat import literal
from miles.chat.codec import Chat, Question
from miles.chat.literal import LiteralText, Remembered
from tests.support.chat import byte_tokenizer
from tests.support.chat_formats import FORMATS

TEXTS = ["a b", " a \n", "", "<|s|> <|im_end|>a<|e|>", "a b"]


@pytest.mark.parametrize("name", FORMATS)
def test_in_each_family(name):
    chat, remembered, messages = Chat(FORMATS[name].tokenizer(), {}, {}), Remembered(), []
    for text in TEXTS:
        question = Question([*messages, {"role": "user", "content": text}], [])
        assert chat.encode(question, remembered) == chat.encode(question)
        messages = [*question.messages, {"role": "assistant", "content": text}]
    assert len(remembered.ids) > len(TEXTS)


@pytest.mark.parametrize("flag", ["special", "lstrip", "rstrip", "single_word", "normalized"])
@pytest.mark.parametrize("space", ["first", "always", "normalizer"])
def test_whatever_a_tokenizer_does_beside_its_markers(flag, space):
    backend = Tokenizer(models.BPE({each: n for n, each in enumerate("▁ab\n.<>[]")}, []))
    if space == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=space)
    backend.add_tokens([AddedToken("<a>", **{"normalized": False, flag: True}), "[b]", "b[b"])
    text = LiteralText(PreTrainedTokenizerFast(tokenizer_object=backend), "<a>[b]")
    parts = ["a <a> b<a><a>\n<a>b[b] [b]<", "a>a<a>", "<a> a"]
    assert text.encode(parts, remembered=Remembered()) == text.encode(parts)


def test_what_is_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(literal, "_MAX_REMEMBERED", 100)
    text, remembered = LiteralText(byte_tokenizer(), "<|s|>"), Remembered()
    parts = ["".join(f"<|s|>{number:05}" for number in range(95))]
    assert text.encode(parts, remembered=remembered) == text.encode(parts)
    assert 0 < len(remembered.ids) <= 10
