"""Buckets and the proof, on a weight set that is no model."""

import pytest

from miles.models.layers import Weight
from miles.weights.buckets import plan_buckets
from miles.weights.proof import mismatches
from miles.weights.weight_set import WeightSet

MIB = 2**18  # Numbers in float32.
WEIGHTS = WeightSet(
    (
        Weight("whole", "", "alone", (MIB,)),
        Weight("divided", "", "fused", (MIB,), split=0),
        Weight("in halves", "", "fused", (3, MIB), split=1, most_parts=2),
    ),
    "float32",
)
SENT = {"whole": 1, "divided": 0x40, "in halves": 0x200}


def test_buckets_hold_each_tensor_once_and_a_large_one_goes_alone():
    buckets = plan_buckets(WEIGHTS, mib=2, ranks=2)
    assert [(list(each.shapes), each.owner) for each in buckets] == [(["whole", "divided"], 0), (["in halves"], 1)]
    assert sum(each.nbytes for each in buckets) == WEIGHTS.nbytes == 5 * 2**20


@pytest.mark.parametrize(
    ("last", "wrong"),
    [
        ({"alone": "1", "fused": "110"}, []),
        ({"alone": "1", "fused": "111"}, ["fused"]),
        ({"fused": "110"}, ["alone"]),
        ({"alone": "1", "fused": "110", "unsent": "0"}, ["unsent"]),
    ],
)
def test_the_proof_follows_what_four_ranks_fuse_divide_and_copy(last, wrong):
    assert mismatches(WEIGHTS, SENT, [{"alone": "1", "fused": "110"}] * 3 + [last]) == wrong
