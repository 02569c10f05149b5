"""`miles report`, without a browser."""

import json
import re

import pytest

from miles.cli import main
from miles.files import json_lines
from miles.tracking.activity import Slice
from miles.tracking.report.curves import MAX_POINTS
from miles.tracking.report.samples import read_samples
from miles.tracking.report.summary import device_use
from miles.tracking.timeline import LOOP, START, STOP, Stretch, Timeline, device_track


def shown(run, *arguments):
    assert main(["report", str(run.path), *arguments, "-o", str(run.report)]) == 0
    [data] = re.findall(r'<script id="data" type="application/json">(.*?)</script>', run.report.read_text())
    return json.loads(data)["runs"][0]


def test_a_long_run_gives_a_small_page_that_keeps_a_spike(make_run):
    run = make_run(steps=20_000)
    metrics = run.path / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"reward/mean": 777.7,', '"reward/mean": -5,'))
    for step in range(1, 31):
        run.add_samples(step, [[{"response": "start" + "x" * 30_000 + "end"}] * 8] * 8)
    data = shown(run)
    curve = data["curves"]["reward/mean"]
    assert len(curve["x"]) <= MAX_POINTS and curve["x"][-1] == 20_000 and min(curve["low"]) == -5
    assert run.report.stat().st_size < 13 << 20
    assert (data["samples"][0]["step"], data["samples"][-1]["step"]) == (1, 30)
    response = data["samples"][0]["groups"][0]["attempts"]["0"]["pieces"][0]["response"]
    assert response.startswith("start") and response.endswith("end") and "characters left out" in response

    [chosen] = shown(run, "--step", "2")["samples"]
    assert chosen["step"] == 2 and chosen["is_whole"] and "left out" not in json.dumps(chosen)


def test_lines_that_are_being_written_are_left_out_and_values_that_are_no_numbers_are_null(make_run):
    run = make_run(**{"train/loss": None})
    run.add_samples(1, [[{"logprobs": [float("-inf")], "advantage": float("nan")}]])
    entries = [{"row": row, "outcome": "stale" if row else "trained", "failed_samples": 1} for row in (0, 5, 7, 7)]
    (run.path / "ledger.jsonl").write_text(json_lines(entries))
    for name in ("metrics.jsonl", "ledger.jsonl"):
        with (run.path / name).open("a") as file:
            file.write('{"step": 4, "rew')
    data = shown(run)
    assert data["step"] == 3 and data["curves"]["train/loss"]["y"] == [None] * 3
    assert data["ledger"] == {
        "outcomes": {"trained": 1, "stale": 3},
        "failed_samples": 4,
        "dropped_rows": [{"row": 7, "outcomes": {"stale": 2}}, {"row": 5, "outcomes": {"stale": 1}}],
    }


def test_a_step_that_does_not_fit_keeps_each_sources_worst_and_best_replies(make_run):
    run, rewards = make_run(), [0.5] * 200
    rewards[150], rewards[170], rewards[198], rewards[199] = -3, 4, 0.25, 0.75
    run.add_samples(1, [[{"reward": reward, "response": "x" * 2000}] for reward in rewards])
    run.add_fields(1, [{"source": "large"}] * 197 + [{"source": "small"}] * 3)
    found = read_samples(run.path, run.path / "samples" / "step_1.jsonl", budget=9000)
    kept = [attempt["reward"] for group in found["groups"] for attempt in group["attempts"].values()]
    assert kept == [0.5, -3, 4, 0.25, 0.75]
    assert (found["searched"], found["is_all_searched"], found["is_whole"]) == (200, True, False)
    found = read_samples(run.path, run.path / "samples" / "step_1.jsonl", budget=1000)
    assert found["searched"] < 200 and not found["is_all_searched"]


def test_no_mean_crosses_a_change(make_run):
    run = make_run(steps=1200)
    (run.path / "changes.jsonl").write_text(json_lines([{"step": 4, "differences": {}}]))
    curve = shown(run)["curves"]["reward/mean"]
    assert (curve["first"][:4], curve["x"][:4]) == ([1, 4, 5, 7], [3, 4, 6, 9])


def test_a_key_in_the_agents_command_is_nowhere_in_the_page(make_run):
    key = "sk-4fJ9x2LmQ7vT1bNc8RzW"
    run = make_run(config={"agent.command": f"python agent.py -k {key}"})
    run.add_samples(1, [[{"metadata": run.add_trace("a", ["x"], stderr=f"unknown argument: {key}")}]])
    data = shown(run)
    assert key not in run.report.read_text() and data["config"]["agent.command"] == "python agent.py -k (hidden)"
    assert "unknown argument: (hidden)" in json.dumps(data["samples"])


@pytest.mark.parametrize(
    ("arguments", "page"),
    [
        (["--step", "2"], "run/run-step-2.html"),
        (["other", "--step", "2", "--step", "1"], "report-step-1-2.html"),
        (["-o", "new/folder/"], "new/folder/report.html"),
        (["-o", "other", "--step", "1"], "other/run-step-1.html"),
        (["-o", "new/page"], "new/page"),
    ],
)
def test_where_the_page_goes(make_run, tmp_path, monkeypatch, capsys, arguments, page):
    run, _ = make_run(), make_run("other")
    for step in (1, 2):
        run.add_samples(step, [[{}]])
    monkeypatch.chdir(tmp_path)
    assert main(["report", "run", *arguments]) == 0
    assert capsys.readouterr().out == f"{tmp_path / page}\n" and (tmp_path / page).is_file()
    assert not run.report.exists()


def test_a_field_of_the_data_cannot_put_another_file_in_the_page(make_run, tmp_path):
    run, other = make_run(), make_run("other")
    note = other.add_trace("a", ["private"])["agent"] | {"trace": "../other/traces/ab/a.json"}
    run.add_samples(1, [[{"metadata": {"agent": note}}, {"metadata": {"agent": "a travel agent"}}]])
    assert "private" not in json.dumps(shown(run)["samples"])


def test_a_folder_of_runs_stands_for_them(make_run, tmp_path):
    make_run("sweep/a"), make_run("sweep/b")
    (tmp_path / "sweep" / "other").mkdir()
    assert main(["report", str(tmp_path / "sweep")]) == 0
    assert re.findall(r'{"name":"(\w+)","step"', (tmp_path / "sweep" / "report.html").read_text()) == ["a", "b"]


def test_the_last_save_is_never_the_bottleneck(make_run):
    run = make_run()
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write(json_lines([run.record(4) | {"time/save": 500.0}]))
    data = shown(run)
    assert data["seconds"]["save"] == 500 and data["bottleneck"]["part"] == "switch"


def test_device_use_is_that_of_the_last_job_that_made_steps(tmp_path):
    track = device_track(0, 0)
    timeline = Timeline(tmp_path / "timeline.json", {track: "device 0 (trainer)"}, 0)
    for name, kind in [("step 1", "sync"), (START, "idle"), ("step 2", "train"), ("step 3", "save"), (STOP, "idle")]:
        timeline.add(Stretch(name, 1, 1, dict.fromkeys((LOOP, track), (Slice(kind, 10),))))
    assert device_use(tmp_path / "timeline.json") == {"trainer": {"train": 0.5, "save": 0.5}}
    assert device_use(tmp_path / "timeline.json", last_step=3) == {"trainer": {"train": 1.0}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "nowhere"], "nowhere is not a run's folder"),
        (["run/config.yaml"], "config.yaml is not a run's folder"),
        (["run", "--step", "9"], "--step 9: no samples"),
        (["run", "-o", "run/config.yaml/page.html"], "Name another place with --output"),
        (["damaged"], "metrics.jsonl, line 1 is damaged"),
        (["torn"], "step_1.jsonl, line 2 is damaged"),
    ],
)
def test_a_mistake_is_named(make_run, tmp_path, monkeypatch, capsys, arguments, message):
    make_run()
    (make_run("damaged").path / "metrics.jsonl").write_text("{\n")
    make_run("torn").add_samples(1, [[{}]])
    with (tmp_path / "torn" / "samples" / "step_1.jsonl").open("a") as file:
        file.write("{\n")
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
