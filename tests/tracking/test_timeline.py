import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miles.tracking.activity import Activity, Role, Slice
from miles.tracking.report.summary import device_use
from miles.tracking.timeline import LOOP, START, Stretch, Timeline, device_track, read_timeline
from tests.support.watching import seconds_in, timeline_tracks

TRAINER, SHARED, ENGINE = Role(True, None), Role(True, 0), Role(False, 1)
NAMES = {device_track(0, 0): "device 0", device_track(1, 0): "device 0"}


def play(events):
    """Each event is a phase, or an engine and whether it has requests. One second follows each."""
    now = [0]
    activity = Activity([TRAINER, SHARED, ENGINE], lambda: now[0])
    for event in events:
        activity.set_phase(event) if isinstance(event, str) else activity.set_busy(*event)
        now[0] += 10**9
    return activity.read(restart=True)


def letters(slices):
    return "".join(each.kind[:2] * (each.micros // 10**6) for each in slices)


def step(number, tracks=NAMES):
    slices = [Slice("generate", 2_000_000), Slice("train", 1_000_000)]
    return Stretch(f"step {number}", number, number, dict.fromkeys([LOOP, *tracks], slices))


def step_names(path):
    return [each["name"] for each in timeline_tracks(path)["driver/steps"]]


def test_an_engine_apart_generates_while_the_trainer_trains():
    events = ["rollout", (0, True), (1, True), "switch", (0, False), "train", "save", "sync", (1, False), "other"]
    _, tracks = play(events)
    assert letters(tracks[TRAINER]) == "id id id sw sw tr sa sy sy id".replace(" ", "")
    assert letters(tracks[SHARED]) == "id ge ge sw sw tr sa sy sy id".replace(" ", "")
    assert letters(tracks[ENGINE]) == "id id ge ge ge ge ge sy sy id".replace(" ", "")


def test_waiting_for_a_lease_is_idle_and_a_save_in_the_background_does_not_hide_generation():
    loop, tracks = play(["switch", "wait", (0, True), "save"])
    assert letters(tracks[SHARED]) == "swidgege" and letters(tracks[TRAINER]) == "swididsa"
    assert letters(loop) == "swwawasa"


@given(st.lists(st.sampled_from(["rollout", "train", "sync", "eval"]) | st.tuples(st.integers(0, 1), st.booleans())))
def test_every_track_adds_up_to_the_wall_time(events):
    loop, tracks = play(events)
    assert {sum(each.micros for each in slices) for slices in [loop, *tracks.values()]} == {len(events) * 10**6}


def test_an_engine_that_starts_and_stops_without_end_keeps_its_totals_in_few_slices():
    _, tracks = play([(1, True), (1, False), (1, False)] * 20_000)
    assert len(tracks[ENGINE]) < 6000
    assert sum(each.micros for each in tracks[ENGINE] if each.kind == "generate") == 20_000 * 10**6


def test_the_file_is_whole_after_every_step_and_a_sketch_is_replaced(tmp_path):
    timeline = Timeline(path := tmp_path / "timeline.json", NAMES, 0)
    for number in (1, 2):
        timeline.sketch(Stretch("a longer name than the step's", number, number, step(number).tracks))
        assert len(step_names(path)) == number
        timeline.add(step(number))
    assert step_names(path) == ["step 1", "step 2"]
    assert list(timeline_tracks(path)) == ["driver/steps", "driver/loop", "node 0/device 0", "node 1/device 0"]


@pytest.mark.parametrize("cut", [0, 1, 4, 100])
def test_a_resume_holds_each_step_once_even_after_a_torn_write(tmp_path, cut):
    timeline = Timeline(path := tmp_path / "timeline.json", NAMES, 0)
    for number in range(1, 6):
        timeline.add(step(number))
    path.write_bytes(path.read_bytes()[: path.stat().st_size - cut])
    Timeline(path, NAMES, 3).add(step(4))
    assert step_names(path) == ["step 1", "step 2", "step 3", "step 4"]


def test_a_resume_on_other_devices_keeps_the_earlier_tracks(tmp_path):
    Timeline(path := tmp_path / "timeline.json", NAMES, 0).add(step(1))
    Timeline(path, moved := {device_track(0, 1): "device 1"}, 1).add(step(2, moved))
    names, stretches = read_timeline(path)
    assert names == NAMES | moved and [set(each.tracks) - {LOOP} for each in stretches] == [set(NAMES), set(moved)]


@pytest.mark.parametrize(("devices", "steps", "limit"), [(2, 3000, 20_000), (1024, 20, 1_000_000)])
def test_a_long_or_wide_run_stays_small_and_keeps_its_totals(tmp_path, devices, steps, limit):
    names = {device_track(*divmod(number, 8)): f"device {number % 8}" for number in range(devices)}
    timeline = Timeline(path := tmp_path / "timeline.json", names, 0, limit)
    for number in range(1, steps + 1):
        timeline.add(step(number, names))
        assert path.stat().st_size < limit + 10
    tracks = timeline_tracks(path)
    assert seconds_in(tracks["node 0/device 1"]) == {"generate": 2 * steps, "train": steps}
    spans = [each["args"] for each in tracks["driver/steps"]]
    assert spans[0]["first"] == 1 and spans[-1] == {"first": steps, "last": steps}
    assert all(before["last"] + 1 == after["first"] for before, after in itertools.pairwise(spans))

    Timeline(path, names, 5, limit).add(step(6, names))
    assert step_names(path) == ["steps 1 to 5, summed", "step 6"]
    assert seconds_in(timeline_tracks(path)["node 0/device 1"]) == {"generate": 12, "train": 6}


def test_totals_leave_the_last_start_apart_and_add_up_across_layouts(tmp_path):
    Timeline(path := tmp_path / "timeline.json", NAMES, 0).add(step(1))
    names = NAMES | {device_track(0, 1): "device 1 (trainer)"}
    timeline = Timeline(path, names, 1, 20_000)
    timeline.add(step(2, names))
    timeline.add(Stretch(START, 2, 2, {track: [Slice("idle", 10**9)] for track in (LOOP, *names)}))
    for number in range(3, 200):
        timeline.add(step(number, names))
    assert step_names(path)[:2] == ["steps 1 to 2, summed", START]
    assert len({sum(seconds_in(track).values()) for track in timeline_tracks(path).values()}) == 1
    assert device_use(path)["trainer"] == pytest.approx({"generate": 2 / 3, "train": 1 / 3})
