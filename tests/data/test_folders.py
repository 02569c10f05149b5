import datasets
import pytest

from miles.config.inputs import DataConfig
from miles.data import load_prompts
from miles.errors import ConfigError


@pytest.fixture
def read(tokenizer, tmp_path):
    """Makes a folder of these files, each with its own name as its prompt, and gives the prompts that are read."""

    def read(*names, key="data.path", pattern=""):
        for name in names:
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".parquet":
                datasets.Dataset.from_list([{"prompt": name}]).to_parquet(path)
            else:
                path.write_text(f"prompt\n{name}\n" if path.suffix == ".csv" else f'{{"prompt": "{name}"}}\n')
        sizes = {"max_prompt_tokens": 999, "vocab_size": len(tokenizer)}
        prompts = load_prompts(DataConfig(), tokenizer, key=key, path=str(tmp_path / pattern), **sizes)
        return [prompts.sample(i).prompt for i in range(len(prompts))]

    return read


def test_a_folder_of_shards_is_read_without_its_side_files(read, caplog):
    shards = ["part-0.parquet", "part-1.jsonl", "part-2.csv"]
    others = ["_SUCCESS", "README.md", "dataset_info.json", "._part-0.parquet", ".cache/a.json", "_temporary/a.csv"]
    assert read(*others, *reversed(shards)) == shards and not caplog.text


@pytest.mark.parametrize(
    ("train", "test"),
    [("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"), ("train/0.csv", "validation/0.csv")],
)
def test_training_and_evaluation_each_take_their_own_split(read, caplog, train, test):
    assert read(train, test) == [train] and f"{test} left out" in caplog.text
    assert read(key="eval.path") == [test]


def test_a_glob_that_mixes_splits_is_read_with_a_warning(read, caplog):
    assert len(read("train.csv", "test.csv", pattern="*.csv")) == 2 and "different splits" in caplog.text


def test_a_shard_of_an_unknown_format_is_named(read, caplog):
    assert read("0.jsonl", "1.jsonl.zst") == ["0.jsonl"] and "1.jsonl.zst left out" in caplog.text


def test_a_data_set_that_was_saved_to_disk_is_read(read, tmp_path):
    splits = {name: datasets.Dataset.from_list([{"prompt": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert read() == ["train"]


@pytest.mark.parametrize(
    ("names", "key", "message"),
    [
        (["README.md"], "data.path", "no prompt file"),
        (["test-0.csv"], "data.path", "no one split for training"),
        (["sums.csv", "sums_test.csv"], "data.path", "no one split for training"),
        (["dev.csv", "test.csv"], "eval.path", "no one split for evaluation"),
        (["a.csv", "a.jsonl"], "data.path", "may hold the same records"),
        (["a.csv", "runs/samples.jsonl"], "data.path", "several depths"),
    ],
)
def test_a_folder_that_leaves_the_choice_open_is_refused(read, names, key, message):
    with pytest.raises(ConfigError, match=message):
        read(*names, key=key)
