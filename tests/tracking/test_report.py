"""`miles report`, without a browser."""

import json
import re

import pytest

from miles.cli import main
from miles.files import json_lines
from miles.tracking.activity import Slice
from miles.tracking.report.curves import MAX_POINTS
from miles.tracking.report.summary import device_use
from miles.tracking.timeline import LOOP, START, STOP, Stretch, Timeline, device_track


def shown(run, *arguments):
    assert main(["report", str(run.path), *arguments]) == 0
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


def test_lines_that_are_being_written_and_values_that_are_no_numbers_are_left_out(make_run):
    run = make_run(**{"train/loss": None})
    run.add_samples(1, [[{"logprobs": [float("-inf")], "advantage": float("nan")}]])
    entries = [{"row": row, "outcome": "stale" if row else "trained", "failed_samples": 1} for row in (0, 5, 7, 7)]
    (run.path / "ledger.jsonl").write_text(json_lines(entries))
    for name in ("metrics.jsonl", "ledger.jsonl"):
        with (run.path / name).open("a") as file:
            file.write('{"step": 4, "rew')
    data = shown(run)
    assert data["step"] == 3 and "train/loss" not in data["curves"]
    assert data["ledger"] == {
        "outcomes": {"trained": 1, "stale": 3},
        "failed_samples": 4,
        "dropped_rows": [{"row": 7, "outcomes": {"stale": 2}}, {"row": 5, "outcomes": {"stale": 1}}],
    }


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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "nowhere"], "nowhere is not a run's folder"),
        (["run/config.yaml"], "config.yaml is not a run's folder"),
        (["run", "--step", "9"], "--step 9: no samples"),
        (["run", "-o", "run/config.yaml/page.html"], "Name another place with --output"),
        (["damaged"], "metrics.jsonl, line 1 is damaged"),
    ],
)
def test_a_mistake_is_named(make_run, tmp_path, monkeypatch, capsys, arguments, message):
    make_run()
    (make_run("damaged").path / "metrics.jsonl").write_text("{\n")
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
