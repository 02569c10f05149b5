import json
import subprocess
import sys

import pytest

from miles.config.inputs import DataConfig, RewardConfig
from miles.data import load_prompts
from miles.errors import ConfigError
from miles.rewards import Grader


def user(text):
    return {"role": "user", "content": text}


def test_ids_are_those_of_the_chat_template_with_one_bos(load, tokenizer):
    prompts = load(records=[{"prompt": "what is it"}])
    expected = tokenizer.apply_chat_template([user("what is it")], add_generation_prompt=True)["input_ids"]
    assert prompts.sample(0).prompt_ids == expected and expected.count(tokenizer.bos_token_id) == 1
    assert prompts.render(0) == "<s><|start|>user\nwhat is it<|end|>\n<|start|>assistant\n"


@pytest.mark.parametrize("prompt", ["what", "<s>what"])
def test_a_raw_prompt_has_one_bos(load, tokenizer, prompt):
    sample = load(records=[{"prompt": prompt}], apply_chat_template=False).sample(0)
    assert tokenizer.decode(sample.prompt_ids) == "<s>what"


def test_system_prompt_tools_and_arguments_reach_the_template(load):
    records = [
        {"prompt": "a", "tools": [{"name": "add"}]},
        {"prompt": [{"role": "system", "content": "Own."}, user([{"type": "text", "text": "b"}])]},
    ]
    prompts = load(records=records, system_prompt="Be kind.", chat_template_args={"terse": True})
    assert prompts.render(0) == (
        '<s><|start|>tools\n[{"name": "add"}]<|end|>\n<|start|>system\nBe kind.<|end|>\n'
        "<|start|>user\na<|end|>\n<|start|>assistant\nBriefly: "
    )
    assert prompts.render(1).startswith("<s><|start|>system\nOwn.<|end|>\n<|start|>user\nb<|end|>")
    assert prompts.sample(0).prompt == "a" and prompts.sample(0).metadata == {"tools": [{"name": "add"}]}


def test_other_fields_become_metadata_and_may_differ_by_row(load):
    prompts = load(
        records=[{"prompt": "a", "label": 1, "level": 3, "metadata": {"id": 7}}, {"hint": "h", "prompt": "b"}]
    )
    assert [(s.label, s.metadata) for s in map(prompts.sample, (0, 1))] == [
        (1, {"level": 3, "id": 7}),
        (None, {"hint": "h"}),
    ]


def test_without_other_fields_only_the_named_ones_are_read(load):
    record = {"input": "a", "instruction": "b", "system": "c", "level": 3, "metadata": '{"id": 7}'}
    sample = load(records=[record], prompt_key="input", other_fields=False).sample(0)
    assert (sample.prompt, sample.metadata) == ("a", {"id": 7})
    with pytest.raises(ConfigError, match='"instruction", "system", "level"'):
        load(records=[record], prompt_key="input", label_key="answer", other_fields=False)


def test_the_prompt_template_fills_in_fields(load):
    record = {"My Question": "why {x}?", "n": 2, "label": "z"}
    sample = load(records=[record], prompt_template=r"{my_question} {n} \boxed{} {{n}}").sample(0)
    assert (sample.prompt, sample.label) == (r"why {x}? 2 \boxed{} {n}", "z")
    assert sample.metadata == {"My Question": "why {x}?", "n": 2}


def test_samples_are_fresh_and_outlive_an_edit_of_the_file(load, write):
    prompts = load(write([{"prompt": [user("a")], "tags": ["x"]}]))
    first = prompts.sample(0)
    first.prompt.append(user("b"))
    first.metadata["tags"].clear()
    edited = load(write([{"prompt": [user("a")], "tags": ["y"]}]))
    assert (prompts.sample(0).prompt, prompts.sample(0).metadata) == ([user("a")], {"tags": ["x"]})
    assert edited.digest != prompts.digest


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (
            {"question": 1, "answer": 2},
            {},
            'line 1: no "prompt" field (it has "question", "answer"). Set data.prompt_key.',
        ),
        ({"prompt": "a", "answer": 2}, {"label_key": "anwser"}, '"anwser" (the other fields: "answer")'),
        ({"Prompt": "a", "PROMPT": "b"}, {}, 'could each be the "prompt" field'),
        ({"prompt": " \n"}, {}, "line 1: the prompt is empty"),
        ({"prompt": None}, {}, "line 1: the prompt is empty"),
        ({"prompt": 5}, {}, "line 1: the prompt must be text"),
        ({"prompt": [{"who": "human"}]}, {}, "line 1: message 1 must look like"),
        ({"prompt": [user([{"type": "image"}])]}, {}, "line 1: the prompt has an image"),
        ({"prompt": [user([{"type": "audio"}])]}, {}, 'line 1: the "content" of message 1 must be text'),
        ({"prompt": "a", "tools": "hammer"}, {}, "data.tools_key=null"),
        ({"prompt": [user("a")]}, {"apply_chat_template": False}, "line 1: the prompt is a list of messages"),
        ({"prompt": "a"}, {"apply_chat_template": False, "system_prompt": "b"}, "need data.apply_chat_template=true"),
        ({"prompt": "a"}, {"chat_template_args": {"tokenize": True}}, "cannot set tokenize"),
        ({"prompt": "a"}, {"chat_template_args": {"chat_template": "{{ raise_exception('No!') }}"}}, "messages: No!"),
        ({"q": "a"}, {"prompt_template": "{x}"}, 'line 1: no "x" field (it has "q"). Fix data.prompt_template'),
        ({"q": "a"}, {"prompt_template": "{q"}, "data.prompt_template: expected"),
        ({"q": "a"}, {"prompt_template": "q"}, "names no field"),
        ({"prompt": "a"}, {"limit": 3}, "all 1 prompts of"),
    ],
)
def test_a_mistake_names_its_cause(load, record, options, message):
    with pytest.raises(ConfigError) as error:
        load(records=[record], **options)
    assert message in str(error.value)


def test_an_id_outside_the_models_vocabulary_is_refused_on_any_row(load, tokenizer):
    last = len(tokenizer) - 1
    with pytest.raises(ConfigError, match=f"line 3: the token .* has id {last}, outside the model's vocabulary"):
        records = [{"prompt": text} for text in ("1", "2", tokenizer.decode([last]))]
        load(records=records, vocab_size=last, apply_chat_template=False)


def test_a_model_without_a_chat_template_is_named(load, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", None)
    with pytest.raises(ConfigError, match=r"data\.apply_chat_template=false"):
        load(records=[{"prompt": "a"}])


def test_bad_records_are_reported_together_and_bounded(load):
    with pytest.raises(ConfigError) as error:
        load(records=[{"prompt": "a"}, {"prompt": ""}] * 500)
    assert [problem.split(", ")[1].split(":")[0] for problem in error.value.problems[:-1]] == [
        f"line {number}" for number in range(2, 22, 2)
    ]


def test_a_record_that_the_reward_cannot_grade_is_refused(load):
    check = Grader(RewardConfig(function="math")).check_record
    with pytest.raises(ConfigError, match=r'line 2: the math reward needs a label.*data\.label_key.*"answer"'):
        load(records=[{"prompt": "a", "label": 0}, {"prompt": "b", "answer": 1}], check=check)


def test_every_missing_file_is_named_with_its_key(tokenizer):
    with pytest.raises(ConfigError) as error:
        load_prompts(DataConfig(), tokenizer, max_prompt_tokens=9, vocab_size=9, key="eval.path", path=["x.csv", "y*"])
    assert [problem.split(":")[0] for problem in error.value.problems] == ["eval.path=x.csv", "eval.path=y*"]


@pytest.mark.parametrize("path", [None, [], 5, {"path": "builtin:addition/test", "weight": 0}, "builtin:x"])
def test_a_path_that_makes_no_sense_is_refused(load, path):
    with pytest.raises(ConfigError, match=r"data\.path"):
        load(path)


def test_a_glob_reads_files_in_order_and_numbers_rows_through(load, write, tmp_path):
    write([{"prompt": "b"}], "part2.jsonl")
    write("prompt\na\n", "part1.csv")
    prompts = load([str(tmp_path / "part*"), write([{"prompt": "c"}], "[x].jsonl")])
    assert [(s.row, s.prompt) for s in map(prompts.sample, range(3))] == [(0, "a"), (1, "b"), (2, "c")]


def test_a_hugging_face_data_set_is_loaded_by_subset_and_split(load, write, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    write(f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': files}])}\n---\n", "README.md")
    for split in ("train", "test"):
        write([{"prompt": split, "label": "007"}], f"{split}.jsonl")
    assert load(f"hf:{tmp_path}").sample(0).prompt == "train"
    sample = load(f"hf:{tmp_path}:main@test").sample(0)
    assert (sample.prompt, sample.label) == ("test", "007")
    with pytest.raises(ConfigError, match=r"cannot be loaded.*dev"):
        load(f"hf:{tmp_path}@dev")


def test_the_addition_task_keeps_mirror_images_on_one_side(load):
    pairs = {}
    for split, size in (("train", 210), ("test", 100)):
        prompts = load(f"builtin:addition/{split}")
        samples = [prompts.sample(i) for i in range(len(prompts))]
        operands = [[int(word) for word in s.prompt.rstrip("?").split()[2::2]] for s in samples]
        assert len({s.prompt for s in samples}) == len(samples) == size
        assert [s.label for s in samples] == [str(sum(pair)) for pair in operands]
        pairs[split] = set(map(frozenset, operands))
    assert not pairs["train"] & pairs["test"]


def test_importing_loads_no_heavy_library():
    code = (
        "import sys, miles.data, miles.rewards; print({'torch', 'transformers', 'sympy', 'pyarrow'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_loading_a_usual_tokenizer_does_not_import_torch(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    code = "import sys, miles; miles.load_tokenizer(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "False\n"


@pytest.mark.parametrize("rows", [[1, 3], [None, 2], [-2, None], [1, -1], [3, 99]])
def test_rows_takes_a_slice_of_the_records(load, write, rows):
    file = write("".join(json.dumps({"prompt": "a", "label": i}) + "\n" for i in range(5)))
    prompts = load({"path": str(file), "rows": rows})
    assert [prompts.sample(i).label for i in range(len(prompts))] == list(range(5))[slice(*rows)]
