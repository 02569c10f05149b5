"""What a resume notices, what it records, and what it never writes. No worker starts."""

import asyncio
import json
import shutil
import sys

import pytest
import yaml
from safetensors.numpy import load_file, save_file

import miles
from miles.cli import main
from miles.data import PromptOrder
from miles.errors import ConfigError
from miles.files import json_lines
from miles.launch.planning import planned
from miles.launch.request import read_request
from miles.resume.changes import adopt, rewind_changes
from miles.resume.differences import compare
from miles.resume.identity import Identity, identify_settings
from miles.resume.rosters import drawn_before
from miles.rundir.directory import RunDirectory
from tests.support.runs import read_lines

SECRETS = {"KEY": "sk-first-0123", "JUDGE": "first-under-another-name", "IN_URL": "first-in/a-url"}
FROM_THE_ENVIRONMENT = [
    "run.plugin_args.api_key=${oc.env:KEY}",
    "run.plugin_args.judge={with: ['${oc.env:JUDGE}']}",
    "run.plugin_args.again=${run.plugin_args.api_key}",
    "reward.url=http://localhost:1/${oc.env:IN_URL}",
    "reward.token=${oc.env:KEY}",
    "optim.lr=${oc.env:LR}",
]


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def start(project, *overrides, recipe=None):
    """All that `miles train` does before it takes devices."""

    async def begin():
        request = read_request(recipe and project / recipe, [f"run.dir={project / 'runs/first'}", *overrides])
        directory = RunDirectory(project / "runs/first")
        async with planned(request.config, request.problems) as plan:
            with directory.owned():
                adopt(directory, plan)
        return plan

    return asyncio.run(begin())


@pytest.fixture
def upgraded(project):
    """Its reward imports a helper when it is called, and it has a file to evaluate on."""
    (project / "helper.py").write_text("from tools import deep\n")
    (project / "tools").mkdir()
    (project / "tools" / "deep.py").write_text("LIMIT = 1\n")
    append(project / "reward.py", "\n\ndef unused():\n    import helper\n")
    shutil.copy(project / "prompts.jsonl", project / "test.jsonl")
    start(project, f"eval.path={project / 'test.jsonl'}", "run.allow_changes=true")
    (project / "runs/first/changes.jsonl").unlink()
    return project


def append(path, text):
    path.write_text(path.read_text() + text)


def other_weights(project):
    tensors = load_file(file := project / "model/model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * 2}, file, {"format": "pt"})


def edit_saved_config(project):
    (file := project / "runs/first/config.yaml").write_text(file.read_text().replace("lr: 0.001", "lr: 0.5"))


EDITS = {
    "model.path (weights)": other_weights,
    "model.path (chat template)": lambda project: append(project / "model/chat_template.jinja", " <sep>"),
    "reward.function (module tools.deep)": lambda project: append(project / "tools/deep.py", "LIMIT = 2\n"),
    "eval.path (eval)": lambda project: append(project / "test.jsonl", '{"prompt": "t4", "label": 5}\n'),
    "data.path": lambda project: append(project / "prompts.jsonl", '{"prompt": "t4", "label": 5}\n'),
    "optim.lr": edit_saved_config,
}


@pytest.mark.parametrize("part", EDITS)
def test_a_change_is_refused_by_name_and_recorded_once_allowed(upgraded, part):
    EDITS[part](upgraded)
    with pytest.raises(ConfigError) as refusal:
        start(upgraded)
    assert [line.partition(":")[0].strip() for line in str(refusal.value).splitlines()[1:-1]] == [part]
    start(upgraded, "run.allow_changes=true")
    start(upgraded)
    [change] = read_lines(upgraded / "runs/first/changes.jsonl")
    assert (change["step"], list(change["differences"])) == (4, [part])
    assert read_request(upgraded / "runs/first" / change["earlier_config"], []).config.optim.lr == 0.001


def test_other_plugin_args_are_a_change(upgraded):
    with pytest.raises(ConfigError, match=r"reward\.function: its contents, or run\.plugin_args, have changed"):
        start(upgraded, "run.plugin_args.scale=3")


def test_code_that_plugin_args_name_is_compared_by_its_contents(upgraded):
    start(upgraded, f"run.plugin_args.env={upgraded / 'helper.py'}:make", "run.allow_changes=true")
    start(upgraded, f"run.plugin_args.env={shutil.copy(upgraded / 'helper.py', upgraded / 'copy.py')}:make")
    append(upgraded / "copy.py", "# edited\n")
    with pytest.raises(ConfigError, match="have changed"):
        start(upgraded)


def test_an_agents_arguments_count_and_its_scripts_folder_does_not(tmp_path):
    def differences(old, new):
        before, now = (
            identify_settings(read_request(None, [f"agent.command={each}"]).config, Identity({})) for each in (old, new)
        )
        return [each.key for each in compare(before, now)]

    assert differences("run --tools http://a/v1", "run --tools http://b/v1") == ["agent.command"]
    assert differences(f"python {__file__}", f"python {shutil.copy(__file__, tmp_path)}") == []


def test_a_project_that_the_environment_names_may_be_renamed(upgraded, monkeypatch):
    monkeypatch.setenv("PROJECT", str(upgraded))
    start(upgraded, "reward.function=${oc.env:PROJECT}/reward.py:reward", "eval.path=${oc.env:PROJECT}/test.jsonl")
    monkeypatch.setenv("PROJECT", str(renamed := upgraded.rename(upgraded.with_name("renamed"))))
    start(renamed)
    assert not (renamed / "runs/first/changes.jsonl").exists()


@pytest.mark.parametrize("recipe", [None, "recipe.yaml"])
def test_a_renamed_project_and_an_unrelated_script_are_no_change(upgraded, recipe):
    renamed = upgraded.rename(upgraded.with_name("renamed"))
    (renamed / "plot.py").write_text("")
    plan = start(renamed, *[f"eval.path={renamed / 'test.jsonl'}"] * bool(recipe), recipe=recipe)
    assert plan.model.folder == renamed / "model" and not (renamed / "runs/first/changes.jsonl").exists()


def test_a_copy_of_the_same_model_is_no_change(upgraded):
    start(upgraded, f"model.path={shutil.copytree(upgraded / 'model', upgraded / 'copy')}")
    assert not (upgraded / "runs/first/changes.jsonl").exists()


def test_naming_another_evaluation_is_allowed_and_recorded(upgraded):
    (upgraded / "other.jsonl").write_text('{"prompt": "t4", "label": 5}\n')
    start(upgraded, f"eval.path={upgraded / 'other.jsonl'}", "eval.temperature=1", "eval.every=7")
    [change] = read_lines(upgraded / "runs/first/changes.jsonl")
    assert change["differences"].keys() == {"eval.path (eval)", "eval.temperature"}


def test_a_folder_of_format_1_keeps_its_own_checks(project):
    append(project / "reward.py", "# edited\n")
    with pytest.raises(ConfigError, match=r"reward\.function: its contents have changed"):
        start(project)


def test_a_value_that_format_1_saved_in_clear_may_come_from_the_environment_and_be_rotated(project, monkeypatch):
    monkeypatch.setenv("KEY", "rotated")
    (recipe := project / "recipe.yaml").write_text(recipe.read_text().replace("scale: 2", "scale: '${oc.env:KEY}'"))
    assert start(project, recipe="recipe.yaml").config.run.plugin_args["scale"] == "rotated"


def test_new_data_is_refused_where_nothing_tells_what_format_1_held_out(project):
    shutil.rmtree(project / "runs/first/eval")
    EDITS["data.path"](project)
    with pytest.raises(ConfigError, match="Resume it for a step with that data"):
        start(project, "run.allow_changes=true")


@pytest.fixture
def with_secrets(project, monkeypatch):
    for name, value in (SECRETS | {"LR": "1e-3"}).items():
        monkeypatch.setenv(name, value)
    start(project, *FROM_THE_ENVIRONMENT, "run.allow_changes=true")
    (project / "runs/first/changes.jsonl").unlink()
    return project


def test_what_came_from_the_environment_is_stored_as_its_reference(with_secrets):
    run = with_secrets / "runs/first"
    assert main(["report", str(run)]) == 0
    everything = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert not [value for value in SECRETS.values() if value.encode() in everything]
    saved, config = yaml.safe_load((run / "config.yaml").read_text()), start(with_secrets).config
    assert (saved["optim"]["lr"], saved["reward"]["token"]) == ("${oc.env:LR}", "${oc.env:KEY}")
    assert config.run.plugin_args["again"] == config.reward.token == SECRETS["KEY"]
    assert config.run.plugin_args["note"] == "costs ${5}"


@pytest.mark.parametrize(("name", "is_recorded"), [("KEY", False), ("IN_URL", False), ("JUDGE", True)])
def test_rotating_a_secret_does_not_block_a_resume(with_secrets, name, is_recorded, monkeypatch, miles_log):
    monkeypatch.setenv(name, "the-second-one")
    start(with_secrets)
    assert "the environment gives it another value" in miles_log.text
    assert (with_secrets / "runs/first/changes.jsonl").exists() == is_recorded


def test_a_setting_from_the_environment_must_keep_its_value(with_secrets, monkeypatch):
    monkeypatch.setenv("LR", "0.5")
    with pytest.raises(ConfigError, match=r"optim\.lr: the environment gives it another value"):
        start(with_secrets)
    monkeypatch.delenv("LR")
    with pytest.raises(ConfigError, match="variable LR, which is not set"):
        start(with_secrets)
    start(with_secrets, "optim.lr=0.001")


def test_a_secret_in_an_error_is_not_shown(with_secrets, capsys):
    (with_secrets / "loud.py").write_text("import miles\nraise OSError(miles.run_config()['run']['plugin_args'])\n")
    assert main(["plan", str(with_secrets / "runs/first"), f"reward.function={with_secrets / 'loud.py'}:f"]) == 2
    error = capsys.readouterr().err
    assert "${oc.env:JUDGE}" in error and not [value for value in SECRETS.values() if value in error]


def texts(prompts):
    return [prompts.sample(i).prompt for i in range(len(prompts))]


@pytest.mark.parametrize("case", ["appended to format 1", "inserted", "inserted twice"])
def test_added_data_keeps_the_held_out_set_and_ends_the_epoch_without_a_repeat(project, tmp_path, case):
    before = start(shutil.copytree(project, tmp_path / "copy") if "format 1" in case else project).prompts
    held, ledger = texts(before.evaluation[0].prompts), read_lines(project / "runs/first/ledger.jsonl")
    old = (project / "prompts.jsonl").read_text()
    trained = [json.loads(old.splitlines()[entry["row"]])["prompt"] for entry in ledger]
    new = [f"t4 t{a} t{b}" for a in range(4, 10) for b in range(4, 10)]
    for added in [new[:9], new] if "twice" in case else [new]:
        lines = json_lines({"prompt": text, "label": 5} for text in [*added, held[0]])
        (project / "prompts.jsonl").write_text(old + lines if "appended" in case else lines + old)
        after = start(project, "run.allow_changes=true").prompts
    assert sorted(texts(after.evaluation[0].prompts)) == sorted(held)
    directory = RunDirectory(project / "runs/first")
    order = PromptOrder(after.training, 1, True, drawn_before(directory, rewind_changes(directory, 4), after.training))
    drawn = [order.at(number) for number in range(200) if number not in {entry["group"] for entry in ledger}]
    everything = sorted(texts(before.training) + new)
    assert sorted(trained + [sample.prompt for sample in drawn if sample.epoch == 0]) == everything
    assert sorted(sample.prompt for sample in drawn if sample.epoch == 1) == everything


def test_a_run_gets_a_date_without_a_change_and_keeps_it(project, monkeypatch):
    template = project / "model/chat_template.jinja"
    template.write_text("t{{ strftime_now('%d') }} " + template.read_text())
    for today in ("2030-01-15", "2030-01-16"):
        monkeypatch.setattr("miles.data.template._today", lambda today=today: today)
        assert start(project).prompts.training.render(0).startswith("t15 ")
        assert (
            miles.render_chat(miles.load_tokenizer(project / "model"), [{"role": "user", "content": ""}])[:3] == "t15"
        )
    assert not (project / "runs/first/changes.jsonl").exists()
    with pytest.raises(ConfigError, match=r"data\.template_date: 2030-01-15 -> 2030-01-16"):
        start(project, "data.template_date=2030-01-16")
