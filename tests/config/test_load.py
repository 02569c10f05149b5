import shlex
from pathlib import Path

import pytest

from miles.config.load import quoted_override
from miles.config.reference import page
from miles.errors import ConfigError
from miles.launch.request import read_request
from miles.rundir.directory import RunDirectory


def read(*overrides, recipe=None):
    request = read_request(recipe, overrides)
    request.problems.raise_any()
    return request.config


def test_overrides_win_over_the_recipe_and_get_their_types():
    config = read("optim.lr=3e-6", "run.steps=1e3", "optim.betas=[0.8,0.9]", "~eval.path", recipe="quickstart")
    assert (config.optim.lr, config.run.steps, config.optim.betas, config.eval.path) == (3e-6, 1000, [0.8, 0.9], None)
    assert config.rollout.max_new_tokens == 12


def test_a_list_of_text_may_hold_symbols_that_hydra_cannot_read():
    assert read("agent.env=[A=1, B]").agent.env == ["A=1", "B"]
    assert read("agent.env=A=1").agent.env == ["A=1"]
    assert read("agent.mounts=[~/no such folder]").agent.mounts == ["~/no such folder"]


def test_maps_take_new_keys_with_or_without_a_plus():
    config = read(
        "engine.args.page_size=4",
        "+engine.args.x=true",
        "eval.path.a=one",
        "+eval.path.b.path=two",
        recipe="quickstart",
    )
    assert config.engine.args == {"page_size": 4, "x": True}
    assert config.eval.path == {"a": "one", "b": {"path": "two"}}


def test_every_mistake_is_reported_at_once():
    with pytest.raises(ConfigError) as caught:
        read(
            "optim.lrr=1",
            "lr=1",
            "run.steps=many",
            "rollout.top_p=2",
            "rollout.mode=fast",
            "optim.lr=1,2",
            "optim.eps=nan",
            "x",
        )
    assert set(caught.value.problems) >= {
        "optim.lrr is not a key. Did you mean optim.lr?",
        "lr is not a key. Did you mean optim.lr?",
        "run.steps=many must be a whole number.",
        "rollout.top_p=2.0 must be at most 1.",
        "rollout.mode=fast is not known. Use one of: sync, async.",
        "optim.eps=nan must be a finite number.",
    }
    assert len(caught.value.problems) == 8


def test_a_recipe_builds_on_another_and_finds_the_files_beside_it(tmp_path):
    (tmp_path / "p.jsonl").touch()
    (tmp_path / "r.py").touch()
    recipe = (
        "defaults: [quickstart]\ndata: {path: p.jsonl}\nreward: {function: 'r.py:f'}\neval: {every: '${run.steps}'}\n"
    )
    (tmp_path / "mine.yaml").write_text(recipe)
    config = read("run.steps=7", recipe=tmp_path / "mine.yaml")
    assert (config.data.path, config.reward.function) == (f"{tmp_path}/p.jsonl", f"{tmp_path}/r.py:f")
    assert (config.rollout.max_new_tokens, config.eval.every) == (12, 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_alike(tmp_path, encoding):
    (tmp_path / "r.yaml").write_bytes(
        "optim:\r\n  lr: 1e-5\r\nrollout:\r\ndata:\r\n  system_prompt: Grüße\r\n".encode(encoding)
    )
    config = read(recipe=tmp_path / "r.yaml")
    assert (config.optim.lr, config.data.system_prompt) == (1e-5, "Grüße")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run:\n\tsteps: 3", "line 2"),
        ("- 1", "map of sections"),
        ("run: {steps: 1}\nrun: {seed: 2}", "duplicate key"),
        ("run: 3", "is a section"),
        ("run:\n  steps:\u00a03", "no-break space"),
        ("run:\n  steps:\u00a03\n  seed: 1", "no-break space"),
    ],
)
def test_a_broken_recipe_names_its_fault(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read(recipe=tmp_path / "r.yaml")


@pytest.mark.parametrize("text", ["/a/b", "/a b/c's", "/данные/x=1,2", 'say "hi"'])
def test_a_printed_override_reads_back_as_it_was(text):
    assert read(*shlex.split(quoted_override("run.dir", text))).run.dir == text


def test_text_that_hydra_cannot_parse_needs_no_second_quotes():
    config = read("data.prompt_template=Solve: {question}", "data.system_prompt=Réponds, (vite)", "run.dir=007")
    assert config.run.dir == "007"
    assert (config.data.prompt_template, config.data.system_prompt) == ("Solve: {question}", "Réponds, (vite)")


def test_a_saved_config_reads_back_without_its_secrets(tmp_path):
    config = read(f"run.dir={tmp_path}", "reward.token=hunter2", r"data.system_prompt='costs \${x}'")
    directory = RunDirectory(tmp_path)
    directory.prepare(config, {})
    assert "hunter2" not in directory.config.read_text()
    config = config.updated({"reward.token": None})
    assert read(f"run.dir={tmp_path}") == config and config.data.system_prompt == "costs ${x}"


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs" / "config.md").read_text() == page() + "\n"


def test_epochs_replace_a_recipes_steps_but_not_steps_that_were_typed():
    assert read("data.epochs=3", recipe="quickstart").data.epochs == 3
    assert read("run.steps=3", "data.epochs=null", recipe={"data": {"epochs": 2}}).run.steps == 3
    with pytest.raises(ConfigError, match=r"add data\.epochs=null"):
        read("run.steps=3", recipe={"data": {"epochs": 2}})


def test_a_revision_stays_with_the_model_that_it_was_set_for(tmp_path):
    pinned = "model: {path: org/a, revision: abc}\nalgorithm: {teacher: org/t, teacher_revision: def}\n"
    (tmp_path / "pinned.yaml").write_text(pinned)
    (tmp_path / "other.yaml").write_text("defaults: [pinned]\nmodel: {path: org/b}\n")
    (tmp_path / "third.yaml").write_text("defaults: [other]\nrun: {steps: 1}\n")

    def revisions(recipe, *overrides):
        config = read(*overrides, recipe=tmp_path / f"{recipe}.yaml")
        return config.model.revision, config.algorithm.teacher_revision

    assert revisions("pinned") == revisions("pinned", "model.path=org/a") == ("abc", "def")
    assert revisions("pinned", "model.path=org/b") == revisions("other") == revisions("third") == (None, "def")
    assert revisions("pinned", "model.revision=v2", "model.path=org/b", "algorithm.teacher=org/u") == ("v2", None)


def test_a_run_that_was_saved_with_flex_attention_opens(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1}')
    (tmp_path / "config.yaml").write_text("trainer: {tp: 1, recompute: false, attention: flex}\n")
    assert (
        read(recipe=tmp_path).trainer.attention == RunDirectory(tmp_path).saved_recipe()["trainer.attention"] == "auto"
    )
