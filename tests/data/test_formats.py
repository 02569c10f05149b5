import datetime
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from miles.data.problems import MAX_DEPTH, MAX_RECORD_BYTES
from miles.errors import ConfigError

RECORDS = [
    {"prompt": 'Say "café", twice; 请', "label": "007"},
    {"prompt": "one\ntwo\u2028three", "label": "1.50"},
]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TABLE = 'prompt{0}label\n"Say ""café"", twice; 请"{0}007\n"one\ntwo\u2028three"{0}1.50\n'
CSV = TABLE.format(",")
TWINS = {
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blank_rows.jsonl": "\n" + JSONL.replace("\n", "\n  \n").rstrip(),
    "joined.jsonl": JSONL.replace("\n{", "\n\ufeff{"),
    "names.jsonl": JSONL.replace('"prompt"', '"Prompt "', 1).replace('"label"', '"LABEL"'),
    "packed.JSONL.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "lines.json": JSONL,
    "clean.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + TABLE.format(";"),
    "title.csv": "My prompts, March\nPrompt\n\n" + CSV,
    "names.csv": CSV.replace("prompt,label", ' PROMPT, "Label" '),
    "empty_cells.csv": CSV.replace("label\n", "label,,\n,,,\n\n").replace("007", "007,,"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "clean.tsv": TABLE.format("\t"),
}


def contents(prompts):
    return [prompts.sample(i) for i in range(len(prompts))]


@pytest.mark.parametrize("name", TWINS)
def test_files_as_people_save_them_give_the_same_prompts(load, write, name):
    prompts = load(write(TWINS[name], name))
    found = [(s.row, s.prompt, s.label, s.metadata) for s in contents(prompts)]
    assert found == [(row, record["prompt"], record["label"], {}) for row, record in enumerate(RECORDS)]
    assert prompts.digest == load(records=RECORDS).digest


def test_parquet_and_jsonl_twins_give_the_same_samples(load, tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}
    records = [
        {"prompt": [{"role": "user", "content": "a"}], "label": [1, 2], "tools": [{"name": "add", "strict": True}]},
        {"prompt": [{"role": "user", "content": "b"}, call], "label": [3], "tools": [{"name": "echo"}]},
        {"prompt": [{"role": "user", "content": "c"}]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "twin.parquet")
    assert contents(load(str(tmp_path / "twin.parquet"))) == contents(load(records=records))


def test_parquet_dates_and_maps_become_plain_json(load, tmp_path):
    tags = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    table = pyarrow.table({"prompt": ["a"], "day": [datetime.date(2024, 2, 1)], "tags": tags})
    pyarrow.parquet.write_table(table, tmp_path / "dates.parquet")
    assert load(str(tmp_path / "dates.parquet")).sample(0).metadata == {"day": "2024-02-01", "tags": {"a": 1}}


def test_cells_keep_their_spaces_unless_the_header_is_padded_too(load, write):
    assert load(write("prompt,label\na,  b\n", "a.csv")).sample(0).label == "  b"
    assert load(write('prompt, label, note\na, "b, c"\n', "a.csv")).sample(0).label == "b, c"


def test_a_cell_may_hold_messages_as_json(load, write):
    path = write('prompt,label\n"[{""role"": ""user"", ""content"": ""hi""}]",1\n"[1, 2] sorted?",2\n', "a.csv")
    assert [s.prompt for s in contents(load(path))] == [[{"role": "user", "content": "hi"}], "[1, 2] sorted?"]


def test_json_labels_keep_their_type_and_every_digit(load):
    labels = [10**30 + 1, "18", 0, False, 1.5, {"tests": ["a"]}]
    records = [{"prompt": "a", "label": label, "score": float("nan")} for label in labels]
    assert [repr(s.label) for s in contents(load(records=records))] == list(map(repr, labels))


def test_a_json_array_is_read_across_chunks_with_true_line_numbers(load, write):
    records = [{"prompt": f"q{n}", "pad": "x" * 1000} for n in range(3000)]
    assert len(load(write(json.dumps(records, indent=0), "a.json"))) == 3000
    with pytest.raises(ConfigError, match=r'a\.json, line 12002: no "prompt"'):
        load(write(json.dumps([*records, {}], indent=0), "a.json"))


BAD_FILES = [
    ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: not valid JSON"),
    ("a.jsonl", '{"prompt": "a"}\n["b"]\n', "line 2: a record must be an object"),
    ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "caf\xe9"}\n', "line 2: the text is not valid UTF-8"),
    ("a.jsonl", '{"prompt": "\\ud83d"}\n', "line 1: the text is not valid UTF-8"),
    ("a.jsonl", JSONL.encode("utf-16"), "line 1: the text is not valid UTF-8"),
    ("a.jsonl", "\n", "has no records"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot be read"),
    ("a.json", '[{"prompt": "a"},\n{"prompt":\n b}]', "line 3: not valid JSON"),
    ("a.json", '[{"prompt": "a"},\n', "line 2: not valid JSON"),
    ("a.csv", "Title\nquestion;answer\na;1\n", 'line 2: no "prompt" field (it has "question", "answer")'),
    ("a.csv", 'prompt,label\n"a\nb",1\nc, d,2\n', "line 4: 3 cells under a header of 2"),
    ("a.csv", 'prompt,label\na,1\n"b,2\nc,3\n', "line 3: unbalanced quotes"),
    ("a.csv", "prompt,label\na,1\nExported on Monday\n", "line 3: 1 cell under a header of 2"),
    ("a.csv", "prompt,label,label\na,1,2\n", "line 1: the header repeats a name"),
    ("a.csv", "prompt,label\n,1\n", "line 2: the prompt is empty"),
    ("a.csv", CSV.encode("utf-16"), "line 1: the text is not valid UTF-8"),
    ("a.parquet", "not parquet", "cannot be read"),
    ("a.xlsx", "", "is not known. Use one of: .jsonl"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[f"{n}: {m}" for n, _, m in BAD_FILES])
def test_a_bad_file_is_an_error_that_says_where(load, write, name, content, message):
    with pytest.raises(ConfigError) as error:
        load(write(content, name))
    assert name in str(error.value) and message in str(error.value)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_huge_record_is_refused(load, write, name):
    text = "x" * (MAX_RECORD_BYTES + 2**21)
    content = f'prompt\n"{text}"\n' if name == "a.csv" else f'\n{{"prompt": "{text}"}}\n'
    with pytest.raises(ConfigError, match="line 2: the record is over the limit of 16 MiB"):
        load(write(content, name))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_nesting_is_accepted_up_to_the_limit(load, write, name):
    def nested(levels):
        return write(f'{{"prompt": "a", "x": {"[" * (levels - 1)}{"]" * (levels - 1)}}}', name)

    assert len(load(nested(MAX_DEPTH))) == 1
    for levels in (MAX_DEPTH + 1, 100_000):
        with pytest.raises(ConfigError, match="line 1: the record is nested more than 64"):
            load(nested(levels))
