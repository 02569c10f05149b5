import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miles.cluster.placement import Device, Node
from miles.devices.host import Host
from miles.errors import ConfigError
from miles.scheduler.nodes import pooled
from miles.scheduler.seating import find_seat


def layout(*counts):
    return [Device(node, index) for node, count in enumerate(counts) for index in range(count)]


def seat_all(sizes, limit, *jobs):
    seats = []
    for devices, ranks in jobs:
        seats.append(find_seat(sizes, list(filter(None, seats)), limit, devices, devices[:ranks]))
    return seats


def test_jobs_spread_over_empty_devices_before_they_share_any():
    seats = seat_all([4, 4], 2, *[(layout(2), 2)] * 5)
    assert [[(d.node, d.index) for d in seat.trainer] for seat in seats] == [
        [(0, 0), (0, 1)],
        [(0, 2), (0, 3)],
        [(1, 0), (1, 1)],
        [(1, 2), (1, 3)],
        [(0, 0), (0, 1)],
    ]


@pytest.mark.parametrize("sizes", [[8], [4, 4]])
def test_the_trainers_of_jobs_that_take_every_device_are_kept_apart(sizes):
    first, second = seat_all(sizes, 2, *[(layout(*sizes), 4)] * 2)
    assert sorted(first.trainer + second.trainer) == layout(*sizes)


def test_a_full_pool_has_no_seat():
    assert seat_all([2], 2, *[(layout(2), 1)] * 3)[2] is None


@given(st.lists(st.integers(1, 8), min_size=1, max_size=4), st.integers(1, 3), st.randoms(use_true_random=False))
def test_a_seat_keeps_the_jobs_shape_and_the_limit(sizes, limit, draw):
    shapes = [layout(*(draw.randint(1, size) for size in sizes[: draw.randint(1, len(sizes))])) for _ in range(6)]
    seats = seat_all(sizes, limit, *[(shape, draw.randint(0, len(shape))) for shape in shapes])
    assert seats[0]
    for shape, seat in zip(shapes, seats, strict=True):
        if seat:
            assert sorted(seat.devices) == shape and len(set(seat.devices.values())) == len(shape)
            assert sorted(seat.nodes) == list(range(len(sizes)))
            assert all(b.node == seat.nodes[a.node] and b.index < sizes[b.node] for a, b in seat.devices.items())
    assert max(collections.Counter(d for seat in seats if seat for d in seat.devices.values()).values()) <= limit


def test_a_pool_takes_the_first_devices_and_plans_for_its_smallest_gpu():
    nodes = [Node(str(n), "", Host("", 8, 1, 1, 8, gib), 8) for n, gib in enumerate([80, 40, 10])]
    assert [(node.pooled, node.host.device_bytes) for node in pooled(nodes, 12)] == [(8, 40), (4, 40)]
    with pytest.raises(ConfigError, match=r"pool\.devices=25, and there are 24"):
        pooled(nodes, 25)
