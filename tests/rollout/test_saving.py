"""A group comes back from a checkpoint as it went in, or is played again."""

import collections
import datetime
import enum
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from miles import Group, Sample, Status
from miles.draws import Draws
from miles.rollout.dispatcher import Dispatcher
from miles.rollout.pacing import Pace
from miles.rollout.saving import save_group
from miles.routing import Routing
from miles.rundir.state import read_state, seal, write_state
from miles.secrecy import hide


def resumed(sample, folder):
    """The sample of a finished group, in a dispatcher that has restored it."""
    saved = {"cursor": 1, "step": 1, "unfinished": [], "finished": [save_group(Group(0, [sample]))], "unwritten": []}
    write_state(folder, {"rollout": saved})
    seal(folder)
    dispatcher = Dispatcher(Pace(1, 9, 1, 2), lambda number: Group(number, [Sample("fresh")]), None, None, 9)
    dispatcher.restore(read_state(folder)["rollout"])
    return (dispatcher.oldest_finished(1) or [dispatcher.lend()])[0].samples[0]


def finished(**fields):
    sample = Sample("played", status=Status.COMPLETED, reward=1.0, **fields)
    sample.append_sampled([5], [-1.0], [0])
    return sample


def test_no_token_is_written_as_json(tmp_path):
    ids = list(range(1000, 9000))
    sample = Sample(
        "played", prompt_ids=ids, draws=[Draws.of(8000, 0.5, ids, [-0.1] * 8000, [1] * 8000, ids, [0] * 8000)]
    )
    sample.append_sampled(ids, [-0.1] * 8000, [3] * 8000)
    sample.status, sample.reward = Status.COMPLETED, 1.0
    back = resumed(sample, tmp_path)
    assert back == sample and back.draws[0].to_json() == sample.draws[0].to_json()
    assert type(back.prompt_ids[0]) is int and (tmp_path / "state.json").stat().st_size < 1000


def test_values_keep_their_types(tmp_path):
    metadata = {
        "cell": (1, [2.5, None]),
        "seen": {(0, 1)},
        "by_id": {3: frozenset("a"), None: b"\xff"},
        "exact": [Fraction(1, 3), Decimal("0.10"), float("inf"), 2**80, datetime.date(2020, 1, 2), Path("/a")],
        "allocations": np.arange(6, dtype=np.int8).reshape(2, 3),
        "score": np.float32(0.1),
        "lookalikes": [{"__type__": "set", "value": []}, {"__array__": "arr_0"}],
    }
    sample = finished(metadata=metadata, label=("a", 1))
    sample.turns = (1, 2)
    after = resumed(sample, tmp_path)
    assert repr(after.metadata) == repr(metadata) and (after.label, after.turns) == (("a", 1), (1, 2))


def test_a_finished_sample_keeps_its_routed_experts(tmp_path):
    sample = finished()
    sample.routing = Routing(np.array([4, 5], np.int32), np.array([[0, 3], [2, 1]], np.int16))
    assert repr(resumed(sample, tmp_path).routing) == repr(sample.routing)


@pytest.mark.parametrize(
    "value", [object(), enum.IntEnum("Move", "UP").UP, collections.Counter("aa"), np.array([None])], ids=type
)
def test_a_group_with_an_object_that_needs_code_is_played_again(value, tmp_path):
    assert resumed(finished(metadata={"state": value}), tmp_path) == Sample("fresh")


def test_a_secret_in_a_sample_is_stored_as_its_reference(tmp_path):
    hide({"sk-in-a-sample": "${oc.env:KEY}"})
    assert resumed(finished(metadata={"url": "/?sk-in-a-sample"}), tmp_path).metadata == {"url": "/?sk-in-a-sample"}
    assert "sk-in-a-sample" not in (tmp_path / "state.json").read_text()
