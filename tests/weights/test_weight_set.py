"""Buckets and the proof, on a weight set that is no model."""

import pytest

from miles.models.weights import Weight, hf_tensors
from miles.weights.buckets import plan_buckets
from miles.weights.proof import mismatches
from miles.weights.weight_set import WeightSet

MIB = 2**18  # Numbers in float32.


def weight_set(*weights, dtype="float32"):
    return WeightSet(tuple(hf_tensors(weights).values()), dtype)


WEIGHTS = weight_set(
    Weight("whole", "", "alone", (MIB,)),
    Weight("divided", "", "fused", (MIB,), split=0),
    Weight("in halves", "", "fused", (3, MIB), split=1, most_parts=2),
)
SENT = {"whole": 1, "divided": 0x40, "in halves": 0x200}


def test_buckets_hold_each_tensor_once_and_a_large_one_goes_alone():
    buckets = plan_buckets(WEIGHTS, mib=2, ranks=2)
    assert [(list(each.shapes), each.owner) for each in buckets] == [(["whole", "divided"], 0), (["in halves"], 1)]
    assert sum(each.nbytes for each in buckets) == WEIGHTS.nbytes == 5 * 2**20


def test_a_pair_that_sglang_loads_together_stays_in_one_bucket():
    weights = weight_set(*(Weight(name, "", "", (MIB,), with_next=name == "b") for name in "abcd"))
    assert [list(each.shapes) for each in plan_buckets(weights, mib=2, ranks=1)] == [["a", "b", "c"], ["d"]]


def test_a_float32_tensor_keeps_its_type_and_is_aligned():
    weights = weight_set(Weight("odd", "", "", (3,)), Weight("bias", "", "", (2,), float32=True), dtype="bfloat16")
    [bucket] = plan_buckets(weights, mib=1, ranks=1)
    assert list(bucket.spans()) == [("bias", (2,), "float32", 0, 8), ("odd", (3,), "bfloat16", 8, 14)]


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
