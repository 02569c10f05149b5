import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miles.cluster.placement import Device, Node
from miles.devices.host import Host
from miles.errors import ConfigError
from miles.sharing.assignment import find_assignment
from miles.sharing.nodes import pooled


def layout(*counts):
    return [Device(node, index) for node, count in enumerate(counts) for index in range(count)]


def assignment_all(sizes, limit, *jobs):
    assignments = []
    for devices, ranks in jobs:
        assignments.append(find_assignment(sizes, list(filter(None, assignments)), limit, devices, devices[:ranks]))
    return assignments


def test_jobs_spread_over_empty_devices_before_they_share_any():
    assignments = assignment_all([4, 4], 2, *[(layout(2), 2)] * 5)
    assert [[(d.node, d.index) for d in assignment.trainer] for assignment in assignments] == [
        [(0, 0), (0, 1)],
        [(0, 2), (0, 3)],
        [(1, 0), (1, 1)],
        [(1, 2), (1, 3)],
        [(0, 0), (0, 1)],
    ]


@pytest.mark.parametrize("sizes", [[8], [4, 4]])
def test_the_trainers_of_jobs_that_take_every_device_are_kept_apart(sizes):
    first, second = assignment_all(sizes, 2, *[(layout(*sizes), 4)] * 2)
    assert sorted(first.trainer + second.trainer) == layout(*sizes)


def test_a_full_pool_has_no_assignment():
    assert assignment_all([2], 2, *[(layout(2), 1)] * 3)[2] is None


@given(st.lists(st.integers(1, 8), min_size=1, max_size=4), st.integers(1, 3), st.randoms(use_true_random=False))
def test_an_assignment_keeps_the_jobs_shape_and_the_limit(sizes, limit, draw):
    shapes = [layout(*(draw.randint(1, size) for size in sizes[: draw.randint(1, len(sizes))])) for _ in range(6)]
    assignments = assignment_all(sizes, limit, *[(shape, draw.randint(0, len(shape))) for shape in shapes])
    assert assignments[0]
    for shape, assignment in zip(shapes, assignments, strict=True):
        if assignment:
            assert sorted(assignment.devices) == shape and len(set(assignment.devices.values())) == len(shape)
            assert sorted(assignment.nodes) == list(range(len(sizes)))
            assert all(
                b.node == assignment.nodes[a.node] and b.index < sizes[b.node] for a, b in assignment.devices.items()
            )
    assert (
        max(
            collections.Counter(
                d for assignment in assignments if assignment for d in assignment.devices.values()
            ).values()
        )
        <= limit
    )


def test_a_pool_takes_the_first_devices_and_plans_for_its_smallest_gpu():
    nodes = [Node(str(n), "", Host("", 8, 1, 1, 8, gib), 8) for n, gib in enumerate([80, 40, 10])]
    assert [(node.pooled, node.host.device_bytes) for node in pooled(nodes, 12)] == [(8, 40), (4, 40)]
    with pytest.raises(ConfigError, match=r"pool\.devices=25, and there are 24"):
        pooled(nodes, 25)
