"""Tables and Parquet files as spreadsheets, pandas and `datasets` save them."""

import csv
import io
import random
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from miles import Sample
from miles.config.inputs import DataConfig, RewardConfig
from miles.data.problems import BadRecord
from miles.data.records import Fields
from miles.data.tables import read_table
from miles.errors import ConfigError
from miles.rewards import Grader
from miles.rewards.builtin import grade

BUILT_IN = Grader(RewardConfig(function="exact")).check_record


def pairs(prompts):
    return [(sample.prompt, sample.label) for sample in map(prompts.sample, range(len(prompts)))]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (
            ["2,5", "-0,125", "1.234,5", "1,234", "1.234", "35,5 %"],
            ["2.5", "-0.125", "1234.5", "1.234", "1234", "35.5 %"],
        ),
        (["1,234", "2.5", "1.234"], ["1,234", "2.5", "1.234"]),
        (["1,2", "1,2,3", "2, 5"], ["1,2", "1,2,3", "2, 5"]),
        (["['a', 'b']", "['a' 'b']", "[1 2]"], ["['a', 'b']", "['a' 'b']", "[1, 2]"]),
        (["[np.int64(1), np.str_('b')]", "array([0.5, 1. ])"], ['[1, "b"]', "[0.5, 1.0]"]),
        (
            ["[1,2]", "[0, 1)", "[.5, 1]", "[1 - 2]", "None", "007"],
            ["[1,2]", "[0, 1)", "[.5, 1]", "[1 - 2]", "None", "007"],
        ),
    ],
)
def test_a_comparison_gets_what_a_cell_means_and_a_plug_in_what_it_says(load, write, cells, labels):
    path = write("prompt;label\n" + "".join(f"a;{cell}\n" for cell in cells), "a.csv")
    assert [label for _, label in pairs(load(path, check=BUILT_IN))] == labels
    assert [label for _, label in pairs(load(path, check=lambda *_: None))] == cells
    assert [label for _, label in pairs(load(path, supervised=True))] == cells


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffprompt,label\na,1\n\ufeffprompt,label\nb,2\n",
        '\ufeff"prompt","label"\na,1\n\ufeff"prompt","label"\nb,2\n',
        "prompt,label\na,1\n Prompt , LABEL,\nb,2\n",
        ",prompt,label\n0,a,1\n\ufeff,prompt,label\n0,b,2\n",
        "prompt,label\na,1\nb,2\n\nTotal,\n",
        "id,prompt,label,points\n1,a,1,5\nSubtotal,,,5\n2,b,2,5\nGRAND TOTAL:,,,10\n",
        "prompt,label\na,1\nTotal\nprompt,label\nb,2\nTotal (2 rows),\n",
    ],
)
def test_repeated_headers_and_totals_are_not_prompts(load, write, caplog, text):
    assert pairs(load(write(text, "a.csv"))) == [("a", "1"), ("b", "2")]
    assert ("line 5: the row" in caplog.text) == text.endswith(("Total,\n", "10\n"))


def test_a_printed_list_in_a_cell_matches_each_item_and_itself(load, write):
    [(_, label)] = pairs(load(write("prompt,label\nSplit it.,\"['a', 'b']\"\n", "a.csv"), check=BUILT_IN))
    scores = [grade("exact", Sample("", label, response=reply)) for reply in ("a", "b", "['a', 'b']", "ab")]
    assert scores == [1, 1, 1, 0]


def test_a_quoted_cell_of_two_lines_in_a_middle_column_of_a_tsv_is_read(load, write):
    assert pairs(load(write('id\tprompt\tlabel\n1\t"two\nlines"\t4\n', "a.tsv"))) == [("two\nlines", "4")]


def test_rows_that_only_resemble_totals_or_headers_stay(load, write):
    rows = [("cat", "3"), ("total", "5"), ("prompt", "6"), ("What is typed?", "prompt"), ("Sum: 3 4", "7")]
    assert pairs(load(write("prompt,label\n" + "".join(f"{a},{b}\n" for a, b in rows), "a.csv"))) == rows


@pytest.mark.parametrize("prompts", [['"a', "b", "c"], ['"Hi," I said', '"b"', '5" nail'], ["a", 'b"', "c"]])
def test_a_tsv_with_no_quoting_is_read_as_typed(load, write, prompts):
    text = "prompt\tlabel\n" + "".join(f"{prompt}\t1\n" for prompt in prompts)
    assert pairs(load(write(text, "a.tsv"))) == [(prompt, "1") for prompt in prompts]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "prompt,label\na,1\nlabel,prompt\n2,b\n",
            'line 3: another file seems to begin here, with the columns "label"',
        ),
        ("prompt,label\na,1\nquestion,answer\nb,2\n", "line 3: another file"),
        ("prompt,label\na,1\n\ufeffFrage,Antwort\nb,2\n", "line 3: another file"),
        ("prompt,response\na,1\nprompt,label\nb,2\n", "line 3: another file"),
        ("prompt,label\na,1\nb,2\nTotal,3\n", "line 4: 'Total' looks like a row of totals"),
        ('prompt\tlabel\n"a\t1\nb\t2\nc"\t3\n', "line 2: a quote opens here and closes on line 4"),
        ('prompt\tlabel\na\t"\nb\t2\nc\t"\n', "line 2: a quote opens here"),
        ("prompt,label\na,1\n#REF!,2\n", "line 3: the prompt is empty"),
        ("prompt;label\na;1\nb;1,234\n", "line 3: the comma in the label '1,234'"),
        ("prompt;label\na;1.5\nb;2,5\n", "line 3: the comma in the label '2,5'"),
        (f'prompt,label\na,"{np.arange(2000)}"\n', "line 2: the label is a list that NumPy has cut short"),
        *[
            (f"prompt,label\na,1\nb,{cell}\n", "line 3: the exact reward needs a label")
            for cell in (" ", "nan", "#N/A")
        ],
    ],
)
def test_a_doubtful_row_is_refused_by_its_line(load, write, text, message):
    with pytest.raises(ConfigError, match=message):
        load(write(text, "a.csv"), check=BUILT_IN)


@pytest.mark.parametrize(
    ("column", "label"),
    [
        (pyarrow.array(["é".encode()]), "é"),
        (pyarrow.array([b"4"]).dictionary_encode(), "4"),
        (pyarrow.array([[b"a", b"b"]]), ["a", "b"]),
        (pyarrow.array([0.1], pyarrow.float32()), 0.1),
        (pyarrow.array(np.array([0.1], np.float16)), 0.1),
        (pyarrow.array([[0.1, 123456792.0]], pyarrow.list_(pyarrow.float32())), [0.1, 123456792]),
        (pyarrow.array([Decimal("40")], pyarrow.decimal128(38, 18)), "40"),
        (pyarrow.array([Decimal("0.0000001")], pyarrow.decimal128(38, 18)), "0.0000001"),
    ],
    ids=str,
)
def test_a_parquet_label_is_what_its_writer_meant_at_any_depth(load, tmp_path, column, label):
    path, nested = tmp_path / "a.parquet", pyarrow.StructArray.from_arrays([column], ["ground_truth"])
    for name, values in (("label", column), ("reward_model", nested)):
        pyarrow.parquet.write_table(pyarrow.table({"prompt": [b"a"], name: values}), path)
        assert pairs(load(str(path), check=BUILT_IN)) == [("a", label)]


def test_parquet_bytes_that_are_not_text_are_refused_by_their_record(load, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a", "b"], "label": [b"4", b"\xff"]}), tmp_path / "a.parquet")
    with pytest.raises(ConfigError, match="record 2: the text is not valid UTF-8"):
        load(str(tmp_path / "a.parquet"))


@pytest.mark.parametrize("library", ["pandas", "datasets"])
def test_nested_records_survive_to_csv(load, tmp_path, library):
    chat = [{"role": "system", "content": "Don't."}, {"role": "user", "content": 'Say "a",\nor b'}]
    records = [{"prompt": chat, "reward_model": {"ground_truth": ["a", "b"], "weight": 0.5}}]
    table = pandas.DataFrame(records) if library == "pandas" else datasets.Dataset.from_list(records)
    table.to_csv(tmp_path / "a.csv")
    assert pairs(load(str(tmp_path / "a.csv"), check=BUILT_IN)) == [(chat, ["a", "b"])]


def read_back(path):
    return [record for _, record in read_table(Path(path), Fields(DataConfig(), supervised=True))]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_what_libraries_write_is_read_back_as_written(tmp_path, delimiter):
    rng, path = random.Random(delimiter), tmp_path / "a.csv"
    pieces = [*"ab1 ,;|\t\n\"'\\é[", '""', "\u2028", "2,5"]
    for trial in range(150):
        names = rng.sample(["prompt", "label", "a note"], 3)
        rows = [{n: "x" + "".join(rng.choices(pieces, k=rng.randrange(9))) for n in names} for _ in range(4)]
        rows = [{name: cell[rng.randrange(2) * (name != "prompt") :] for name, cell in row.items()} for row in rows]
        if trial % 50 == 0:
            datasets.Dataset.from_list(rows).to_csv(path, sep=delimiter)
        elif trial % 2:
            pandas.DataFrame(rows).to_csv(path, sep=delimiter, index=rng.random() < 0.5, encoding="utf-8-sig")
        else:
            with path.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, names, delimiter=delimiter, quoting=rng.choice([0, csv.QUOTE_ALL]))
                writer.writeheader()
                writer.writerows(rows)
        for found, row in zip(read_back(path), rows, strict=True):
            if found != row:  # The same bytes are a TSV with no quoting, and other rows.
                assert "each line looks like a row" in str(found)
                assert all("\t" in line for line in path.read_text().split("\n") if line.strip())


def test_any_text_gives_examples_or_refusals_in_the_order_of_its_lines(write):
    rng = random.Random(0)
    pieces = [*',,;\t|\n\n\r""\' 1.[]{}:\0\ufeff', "prompt", "label", "Total", "nan", "2,5", "[{'role': ", "array("]
    for _ in range(1500):
        header = rng.choice(["", "prompt,label\n", "prompt;label\n", "label\tprompt\n", ",instruction,input,output\n"])
        text = header + "".join(rng.choices(pieces, k=rng.randrange(40)))
        fields, lines = Fields(DataConfig(), supervised=False), []
        for line, record in read_table(Path(write(text, rng.choice(["a.csv", "a.tsv"]))), fields):
            lines.append(line)
            try:
                assert isinstance(record, BadRecord) or fields.example(record)[0]
            except BadRecord as problem:
                assert str(problem).endswith(".")
        assert lines == sorted(set(lines)) and max(lines, default=0) <= len(io.StringIO(text, None).readlines())
