import random

import pytest

from miles.data.rendering import Renderer

WORDS = ["the", "answer", "question", "zzqx", "12345", "\n\n", "   ", "请回答", "🙂", '"', "<|end|>", "ﷺ", "x" * 40]
TEMPLATES = {
    "plain": None,
    "repeats": "{% for m in messages %}{{ m.content * 3 }}{% endfor %}",
    "escapes": "{% for m in messages %}{{ m.content | tojson(ensure_ascii=True) }}{% endfor %}",
    "long preamble": "Some words of caution. " * 4 + "{% for m in messages %}{{ m.content }}{% endfor %}",
}


def random_records(count):
    rng = random.Random(0)
    for _ in range(count):
        words = rng.sample(WORDS, 3)
        texts = ["q" + " ".join(rng.choices(words, k=rng.randrange(40))) for _ in range(2)]
        messages = [{"role": role, "content": text} for role, text in zip(("system", "user"), texts, strict=True)]
        tools = [{"name": "t" * rng.choice([1, 100])}]
        yield {"prompt": rng.choice([texts[0], messages]), "label": texts[1], "tools": rng.choice([None, tools])}


@pytest.mark.parametrize(("template", "supervised"), [(name, False) for name in TEMPLATES] + [("plain", True)])
def test_the_kept_prompts_are_those_that_measuring_each_would_keep(load, template, supervised):
    source = TEMPLATES[template] and "{{ tools[0].name if tools }}" + TEMPLATES[template]
    options = {"chat_template_args": {"chat_template": source}, "supervised": supervised}
    records = list(random_records(250))
    everything = load(records=records, limit=10**6, **options)
    lengths = [len(s.prompt_ids + s.response_ids) for s in map(everything.sample, range(len(records)))]
    for limit in (150, 400):
        prompts = load(records=records, limit=limit, **options)
        expected = [row for row, length in enumerate(lengths) if length <= limit]
        assert [prompts.sample(i).row for i in range(len(prompts))] == expected
        assert prompts.dropped == len(records) - len(expected) > 0


def test_the_limit_applies_after_template_and_tools(load):
    records = [{"prompt": "7" * size, "tools": [{"name": "add"}]} for size in (9, 11, 10)]
    limit = len(load(records=records).sample(2).prompt_ids)
    prompts = load(records=records, limit=limit)
    assert [(s.row, len(s.prompt_ids)) for s in map(prompts.sample, (0, 1))] == [(0, limit - 1), (2, limit)]
    assert (len(prompts), prompts.dropped) == (2, 1)


@pytest.mark.parametrize("limit", [100, 1000])
def test_prompts_that_plainly_fit_are_not_tokenized_at_start_up(load, monkeypatch, limit):
    encode, calls = Renderer.encode, []
    monkeypatch.setattr(Renderer, "encode", lambda *args: calls.append(1) or encode(*args))
    assert len(load(records=[{"prompt": "the answer " * 20 + str(n)} for n in range(500)], limit=limit)) == 500
    assert len(calls) == 1


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize("word", ["the answer ", "x", " ", "请"])
def test_a_huge_record_is_dropped_without_being_tokenized_whole(load, tokenizer, monkeypatch, supervised, word):
    encode, sizes = type(tokenizer)._encode_plus, []

    def counting(self, text, *args, **options):
        sizes.append(len(text))
        return encode(self, text, *args, **options)

    monkeypatch.setattr(type(tokenizer), "_encode_plus", counting)
    records = [{"prompt": "a" + word * 500_000, "label": "b"}, {"prompt": "a", "label": "b"}]
    prompts = load(records=records, supervised=supervised)
    assert (len(prompts), prompts.dropped) == (1, 1) and 0 < sum(sizes) < 50_000


def test_a_huge_text_that_does_not_reach_the_model_does_not_count(load):
    chat = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    assert len(load(records=[{"prompt": [*chat, {"role": "user", "content": "x" * 200_000}]}], supervised=True)) == 1
