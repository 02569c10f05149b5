"""The file that `--eval-config` names."""

import pytest

from tests.slime_bridge.test_flags import valid

SETS = """
eval:
  defaults: {max_response_len: 16384, top_p: 7e-1}
  datasets:
    - {name: 2024, path: "${oc.env:DATA}/é.jsonl@[:5]", n_samples_per_eval_prompt: "16", top_p: }
    - {name: gpqa, path: b.jsonl, rm_type: gpqa, top_p: 1, input_key: question}
"""


@pytest.fixture
def read(convert, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "/data")

    def read(text, status=0, encoding="utf-8"):
        (path := tmp_path / "sets.yaml").write_text(text, encoding, newline="\r\n")
        recipe, errors = convert(f"--eval-interval 5 --eval-config {path} --eval-label-key answer", status)
        return errors if status else valid(recipe).eval.path

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_sets_own_settings_come_before_the_defaults_and_the_flags(read, encoding):
    common = {"max_new_tokens": 16384, "label_key": "answer"}
    rows = {"path": "/data/é.jsonl", "rows": [None, 5]}
    assert read(SETS, encoding=encoding) == {
        "2024": common | {"name": "2024", "path": rows, "top_p": 0.7, "samples_per_prompt": 16},
        "gpqa": common | {"name": "gpqa", "path": "b.jsonl", "top_p": 1, "prompt_key": "question"},
    }


def test_the_sets_may_be_a_map_without_a_section(read):
    assert read("datasets:\n  a: {path: a.jsonl}") == {"a": {"name": "a", "path": "a.jsonl", "label_key": "answer"}}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("top_p: 1", "topp: 1", "the set gpqa has topp, which is not supported. Did you mean top_p?"),
        ("top_p: 1", "top_p: high", "top_p: 'high', which must be a finite number"),
        ("rm_type: gpqa", "rm_type: ifbench", "the set gpqa: rm_type ifbench is not supported"),
        ("path: b.jsonl, ", "", "the set gpqa has no path"),
        ("name: gpqa", "name: 2024", "two sets have the same name"),
        ("defaults", "default", "`eval` has default"),
        ("datasets", "sets", "has no sets"),
        ("DATA", "NOT_SET_ANYWHERE", "NOT_SET_ANYWHERE"),
        ("  defaults", "\tdefaults", "cannot be read"),
    ],
)
def test_a_mistake_is_named(read, old, new, message):
    assert message in read(SETS.replace(old, new), status=2)
