"""Functions and rows from Python: what names they get, and what a resume makes of them. No worker starts."""

import functools
import json
import os
import shutil
import subprocess
import sys
import threading
from importlib import metadata
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

import miles
from miles import given
from miles.config.option import walk
from miles.config.schema import Config
from miles.objects.contents import Contents
from miles.objects.expiry import KEPT_S
from miles.objects.naming import with_names
from miles.plugins import load_plugin, ship_plugin
from tests.support.runs import contents_of, read_lines

SECRET = "sk-captured-0123456789"
ROWS = [{"prompt": f"t{8 + n % 8} t{4 + n // 8}", "label": n} for n in range(16)]

CELLS = """
import dataclasses, enum, functools, re
from os import environ
from random import choice
import numpy as np, openai, pydantic
WORDS, PATTERN, TABLE = {"a", "b", "c", "d", "e"}, re.compile("a+"), np.arange(4)
client = openai.AsyncOpenAI(api_key="none", base_url="http://localhost:1")
# %%
class Kind(enum.Enum):
    GOOD = 2

@dataclasses.dataclass
class Scale:
    by: int = 3
    def __call__(self, text):
        return self.by * Kind.GOOD.value

class Answer(pydantic.BaseModel):
    value: int = pydantic.Field(gt=0)

@functools.cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
# %%
def words(text):
    return sum(word in WORDS and word in {"a", "b", "x"} for word in text) + len(PATTERN.match(text)[0])

async def judged(text):
    return client and 1

rewards = {
    "words": words,
    "closure": (lambda n: lambda text: fib(n) + int(TABLE[-1]))(10),
    "object": Scale(),
    "partial": functools.partial(lambda n, text: Answer(value=n).value, 4),
    "named": lambda text: choice([int(environ["SCORE"])]),
    "client": judged,
}
"""


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "cache/miles/objects"


@pytest.fixture
def start(task, tmp_path, monkeypatch):
    """All that `miles.train` does before it takes devices, and a step's line."""

    async def first_step(plan, directory, *_):
        directory.metrics.write_text('{"step": 1}\n')
        start.prompts = [plan.prompts.training.sample(n) for n in range(len(plan.prompts.training))]

    def start(**settings):
        own = {key.replace("_", ".", 1): value for key, value in settings.items()}
        return miles.train(task | {"run.dir": tmp_path / "run"}, own)

    monkeypatch.setattr("miles.launch.train._run_and_explain", first_step)
    return start


def python(*arguments, text="", **env):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, input=text, capture_output=True, text=True, env=os.environ | env)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def scoring(limit):
    return lambda sample: float(len(sample.response) < limit)


def test_a_notebooks_functions_run_in_another_process_and_only_edits_change_them(tmp_path):
    def cells(text, seed):
        notebook = Path(__file__).with_name("notebook.py")
        return python(notebook, text=text, PYTHONHASHSEED=seed, IPYTHONDIR=str(tmp_path), SCORE=seed)

    first = cells(CELLS, "1")
    edited = CELLS.replace("GOOD = 2", "GOOD = 5").replace("gt=0", "gt=1").replace("# %%", "# %%\n1\n# %%\n# Moved.\n")
    second = cells(edited, "2")
    assert {key for key in first if first[key][1] != second[key][1]} == {"object", "partial"}
    names = [name for key, (name, _) in first.items() if key != "client"]
    call = "import sys; from miles.plugins import load_plugin; print([load_plugin('', n)('aab') for n in sys.argv[1:]])"
    assert python("-c", call, *names, SCORE="9") == [5, 58, 6, 4, 9]
    with pytest.raises(miles.ConfigError, match="Give it to miles again"):
        load_plugin("reward.function", first["client"][0])


def test_a_captured_tensor_counts_by_its_values():
    import torch

    first, again, other = (Contents(scoring(torch.tensor([1.0, value]))).digest for value in (2, 2, 3))
    assert first == again != other


def test_a_resume_takes_the_same_function_and_rows_and_refuses_others(start):
    folder = start(reward_function=scoring(3), data_path=ROWS)
    assert start(reward_function=scoring(3), data_path=datasets.Dataset.from_list(ROWS)) == miles.train(folder)
    with pytest.raises(miles.ConfigError, match=r"reward.function: its contents have changed"):
        start(reward_function=scoring(4), data_path=ROWS)
    with pytest.raises(miles.ConfigError, match=r"data.path: its contents have changed"):
        start(reward_function=scoring(3), data_path=[*ROWS[1:], ROWS[0] | {"label": 99}])


def test_an_edit_of_a_module_that_a_function_uses_counts(start, tmp_path):
    (tmp_path / "length_limit.py").write_text("LIMIT = 1\n")
    sys.path.append(str(tmp_path))

    def reward(sample):
        from length_limit import LIMIT

        return LIMIT

    folder = start(reward_function=reward)
    sys.path.remove(str(tmp_path))
    (tmp_path / "length_limit.py").write_text("LIMIT = 2\n")
    with pytest.raises(miles.ConfigError, match=r"module length_limit.: its contents have changed"):
        miles.train(folder)


def test_the_driver_calls_the_function_itself_and_what_that_changes_is_no_edit():
    seen, texts = [], []

    def keep(group):
        seen.append(group)

    for number in range(2):
        with with_names({"rollout.filter": keep}, []) as (recipe, _):
            load_plugin("rollout.filter", name := recipe["rollout.filter"])(number)
        texts.append(Path(name.rpartition(":")[0]).read_text())
    assert seen == [0, 1] and texts[0] == texts[1]


def test_functions_still_share_their_state_when_the_same_process_loads_their_names_later():
    store = []
    with with_names({"rollout.tools": [lambda x: store.append(x), lambda: list(store)]}, []) as (recipe, _):
        pass
    put, get = (load_plugin("rollout.tools", name) for name in recipe["rollout.tools"])
    put(1)
    assert get() == [1]


def test_loading_a_saved_class_leaves_the_original_alone():
    class Hooks(miles.RolloutHooks):
        def before_training(self, step, groups):
            pass

    method = Hooks.before_training
    with with_names({"rollout.hooks": [Hooks]}, []) as (recipe, _):
        given.originals.clear()  # As in another process.
    assert issubclass(load_plugin("rollout.hooks", recipe["rollout.hooks"][0]), miles.RolloutHooks)
    assert Hooks.before_training is method


def test_a_captured_secret_is_only_in_files_that_others_cannot_read(start, store, tmp_path):
    store.mkdir(parents=True, mode=0o755)
    folder = start(reward_function=lambda sample: len(SECRET))
    name = json.loads((folder / "run.json").read_text())["settings"]["reward.function"]
    assert load_plugin("reward.function", ship_plugin(name, tmp_path / "nodes"))(None) == len(SECRET)
    holders = [tmp_path / name for name, content in contents_of(tmp_path).items() if SECRET.encode() in content]
    assert sorted(path.relative_to(tmp_path).parts[0] for path in holders) == ["cache", "nodes"]
    assert {(path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) for path in holders} == {(0o600, 0o700)}


def test_only_a_function_that_stays_in_the_driver_may_hold_a_lock(start):
    lock = threading.Lock()

    async def in_driver(sample):
        return lock.locked()

    with pytest.raises(miles.ConfigError, match=r"reward.function: function runs in other processes.*lock"):
        start(reward_function=lambda sample: lock.locked())
    assert start(reward_function=in_driver) == start(reward_function=in_driver)


@pytest.mark.parametrize(
    "rows",
    [
        [row | {"label": np.int64(row["label"]), "path": "a.py"} for row in ROWS],
        pd.DataFrame(ROWS),
        datasets.Dataset.from_list([*ROWS, *ROWS]).select(range(16)).with_format("numpy"),
        datasets.Dataset.from_list([{"x": row} for row in ROWS]).with_transform(
            lambda batch: {key: [row[key] for row in batch["x"]] for key in ROWS[0]}
        ),
        [ROWS[:4], {"path": tuple(ROWS[4:])}],
    ],
    ids=["dicts", "frame", "selection", "transform", "entries"],
)
def test_rows_reach_the_run_as_they_were_given(start, rows):
    start(data_path=rows)
    assert [{"prompt": each.prompt, "label": each.label} for each in start.prompts] == ROWS


def test_objects_are_found_in_entries_and_a_list_of_rewards_is_no_rows():
    entry = {"path": ROWS, "reward": [{"function": len, "weight": 2}]}
    given = {"data": {"path": [entry]}, "eval.path": {"a": entry, "b": ROWS}, "eval.path.c": ROWS}
    with with_names(given | {"rollout": {"tools": [len]}}, []) as (recipe, _):
        [named] = recipe["data.path"]
        assert read_lines(named["path"]) == ROWS and recipe["eval.path.c"] == named["path"]
        assert recipe["eval.path"] == {"a": named, "b": named["path"]}
        assert named["reward"] == [{"function": recipe["rollout.tools"][0], "weight": 2}]
        assert load_plugin("rollout.tools", recipe["rollout.tools"][0]) is len


def test_every_key_that_names_a_plug_in_takes_a_function():
    docs = {key: field.metadata["doc"].lower() for key, field, _ in walk(Config())}
    keys = [key for key, doc in docs.items() if "a plug-in" in doc or doc.startswith("plug-ins")]
    with with_names(dict.fromkeys(keys, functools.partial(len)), []) as (recipe, _):
        assert len(keys) > 10 and all(name.endswith(".py:len") for name in recipe.values())


def test_all_objects_that_have_no_place_are_named_together():
    given = {
        "data.prompt_template": lambda row: "",
        "data.path": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)),
        "eval.path.a": iter(ROWS),
        "eval.path.b": [ROWS[0], {"prompt": "", "label": {1}}],
        "rollout.hooks": [miles.RolloutHooks()],
    }
    with pytest.raises(miles.ConfigError) as refusal:
        miles.train("quickstart", given)
    expected = ["takes no function", "several splits: train", "list(rows)", "index 1", "Give its class"]
    assert all(text in problem for text, problem in zip(expected, refusal.value.problems, strict=True))


def test_plan_is_a_function_after_its_namesake_package_is_used(task):
    from miles.plan.fit import Fit  # noqa: F401

    text = miles.plan(task, {"reward": {"function": scoring(3)}, "data.path": ROWS})
    assert "'0' -> 1.0" in text and "'I do not know.' -> 0.0" in text
    assert "H100" in miles.plan(task, {"run.device": "auto"}, on="1xH100")
    assert miles.__version__ == metadata.version("miles")


def test_evaluate_takes_the_settings_that_train_took_and_scores_their_model(monkeypatch):
    monkeypatch.setattr("miles.launch.evaluate.evaluate_model", lambda source, overrides: (source, overrides))
    source, overrides = miles.evaluate({"model.path": "model", "run.dir": "run"})
    assert source is None and [each.partition("=")[0] for each in overrides] == ["model.path"]


def test_what_no_run_holds_is_removed_after_a_month(start, store, tmp_path):
    def objects():
        return {*store.glob("object_*"), *store.glob("rows-*")}

    def files_of(name, limit):
        before = objects()
        start(run_dir=tmp_path / name, reward_function=scoring(limit), data_path=ROWS[limit:], run_allow_changes=True)
        return objects() - before

    changed = files_of("changed", 1) | files_of("changed", 2)
    renamed, away, deleted = files_of("renamed", 3), files_of("disk/run", 4), files_of("deleted", 5)
    (tmp_path / "renamed").rename(tmp_path / "best")
    (tmp_path / "disk").rename(tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "deleted")
    files_of("other", 6)
    assert len(deleted) == 3 and deleted <= objects()
    for path in store.rglob("*"):
        os.utime(path, (0, path.stat().st_mtime - KEPT_S - 1))
    files_of("other", 6)
    assert changed | renamed | away <= objects() and not deleted & objects()
