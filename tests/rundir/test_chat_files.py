import json

import pytest
from transformers import AutoTokenizer, GenerationConfig

from miles.config.schema import Config
from miles.data.template import BARE_TEMPLATE
from miles.models.folder import read_config
from miles.rundir.chat_files import adapt_chat_files
from tests.support.chat import END, byte_tokenizer

CHAT = [{"role": "user", "content": "a b"}]
OWN = "\n{{ bos_token }}{{ mood }}{{ sizes }}{% for m in messages %}[{{ m.content }}]<|e|>{% endfor %}"


def change(file, **keys):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | keys))


@pytest.fixture
def folder(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    for name in ("config.json", "generation_config.json"):
        change(tmp_path / name, eos_token_id=END)
    change(tmp_path / "config.json", model_type="llama")
    return tmp_path


def adapt(folder, generate=None, **arguments):
    config = Config().updated({"data.chat_template_args": arguments, "rollout.generate": generate})
    adapt_chat_files(folder, read_config(folder, ""), config)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("options", [{}, {"unread": 1}, {"chat_template": BARE_TEMPLATE, "generate": "a.py:play"}])
def test_files_that_need_no_change_stay_as_they_are(folder, options):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    adapt(folder, **options)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_the_templates_end_of_turn_joins_the_end_ids(folder):
    for name in ("config.json", "generation_config.json"):
        change(folder / name, eos_token_id=0)
    change(folder / "tokenizer_config.json", eos_token="<pad>")
    adapt(folder)
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [0, END]
    assert json.loads((folder / "config.json").read_text())["eos_token_id"] == [0, END]


@pytest.mark.parametrize("tools", [None, [{"name": "add"}]])
@pytest.mark.parametrize("named", [False, True])
def test_an_export_renders_with_the_runs_template_and_variables(folder, named, tools):
    if named:
        (folder / "chat_template.jinja").unlink()
        templates = [{"name": name, "template": name} for name in ("default", "tool_use")]
        change(folder / "tokenizer_config.json", chat_template=templates)
    arguments = {"chat_template": OWN, "mood": 'it\'s "é" %}\n', "sizes": [1, None, {"a": False}], "bos_token": "B"}
    expected = byte_tokenizer().apply_chat_template(CHAT, tools, tokenize=False, **arguments)
    exported = adapt(folder, **arguments)
    assert exported.apply_chat_template(CHAT, tools, tokenize=False) == expected
    assert "calm" in exported.apply_chat_template(CHAT, tools, tokenize=False, mood="calm")


def test_a_variable_becomes_a_default_of_the_models_own_template(folder):
    text = adapt(folder, enable_thinking=False).apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    assert text == "<|s|>user\na b<|e|><|s|>assistant\n<think></think>"


def test_an_export_is_split_as_tokenizer_json_says(folder):
    change(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    exported = adapt(folder)
    assert exported.encode("a b") == byte_tokenizer().encode("a b") and exported.eos_token_id == END
