"""Reads what a run leaves for those who watch it, as their tools do."""

import json
import os
import struct
from collections import Counter, defaultdict

import pytest

ACTIVITIES = {"generate", "switch", "train", "sync", "save", "idle"}


def timeline_tracks(path):
    """Each track's slices, by its process's and its own name. They must follow one another with no gap or overlap."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(each["pid"], each.get("tid")): each["args"]["name"] for each in events if each["ph"] == "M"}
    tracks = defaultdict(list)
    for event in (each for each in events if each["ph"] != "M"):
        track = tracks[f"{names[event['pid'], None]}/{names[event['pid'], event['tid']]}"]
        assert event["ph"] == "X" and event["dur"] >= 0
        assert event["ts"] == (track[-1]["ts"] + track[-1]["dur"] if track else 0)
        track.append(event)
    assert len({track[-1]["ts"] + track[-1]["dur"] for track in tracks.values()}) == 1
    return dict(tracks)


def seconds_in(track, stretch=None):
    begin, end = (stretch["ts"], stretch["ts"] + stretch["dur"]) if stretch else (0, float("inf"))
    seconds = Counter()
    for each in track:
        if begin <= each["ts"] < end:
            seconds[each["name"]] += each["dur"] / 1e6
    return seconds


def assert_timeline_agrees(run):
    """It has each step once, and on each device what the metrics say of that step."""
    tracks = timeline_tracks(run.folder / "timeline.json")
    steps = [each for each in tracks.pop("driver/steps") if each["name"].startswith("step")]
    assert [each["name"] for each in steps] == [f"step {record['step']}" for record in run.steps]
    del tracks["driver/loop"]
    assert all(any(worker in name for name in tracks) for worker in ("trainer", "engine"))
    for name, track in tracks.items():
        assert set(seconds_in(track)) <= ACTIVITIES
        assert ("generate" in seconds_in(track)) == ("engine" in name)
        for stretch, record in zip(steps, run.steps, strict=True):
            seconds = seconds_in(track, stretch)
            # A step that was killed after its checkpoint has lost its times.
            for part in ("train", "sync", "switch") if record["time/train"] else ():
                expected = record[f"time/{part}"] if "trainer" in name or part == "sync" else 0
                assert seconds[part] == pytest.approx(expected, abs=0.1), (name, part, record["step"])


def tensorboard_curve(folder, tag):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard"), tensor_size_guidance={"scalars": 0}).Reload()
    return [(each.step, pytest.approx(each.tensor_proto.float_val[0])) for each in events.Tensors(tag)]


def wandb_records(folder):
    """Of each offline job in turn. W&B writes LevelDB's log format, after a header of 7 bytes."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        data, at, pieces = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (room := -at % 32768) < 7:
                at += room
            length, kind = struct.unpack_from("<HB", data, at + 4)
            pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4) and at <= len(data):  # A whole record, or its last piece.
                records.append(Record.FromString(pieces))
                pieces = b""
    return records


def wandb_history(folder):
    rows = (record.history.item for record in wandb_records(folder) if record.HasField("history"))
    return [{item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]
