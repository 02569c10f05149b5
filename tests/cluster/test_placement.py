import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miles.cluster.placement import Device, Node, plan_placement
from miles.config.schema import PlacementConfig
from miles.devices.host import Host
from miles.errors import ConfigError
from miles.weights.transports import choose_transport


def nodes(*counts):
    return [Node(str(i), f"node{i}", Host("h", 8, 0, 0), count) for i, count in enumerate(counts)]


def plan(mode, *counts, tp=1, unit=1, trainer=None, rollout=None):
    return plan_placement(PlacementConfig(mode, trainer, rollout), tp, unit, nodes(*counts))


@pytest.mark.parametrize(
    ("mode", "devices", "trainer", "engines", "asleep"),
    [
        ("colocate", None, 1, 1, 1),
        ("split", None, 1, 1, 0),
        ("overlap", None, 1, 2, 1),
        ("colocate", 8, 8, 8, 8),
        ("split", 8, 4, 4, 0),
        ("overlap", 8, 4, 8, 4),
    ],
)
def test_the_mode_alone_gives_sensible_counts(mode, devices, trainer, engines, asleep):
    placement = plan(mode, devices)
    assert (len(placement.trainer), len(placement.engines)) == (trainer, engines)
    assert sum(map(placement.is_shared, range(engines))) == asleep


def test_an_engine_skips_a_nodes_leftovers_and_does_not_straddle():
    assert plan("split", 4, 4, tp=4, trainer=2, rollout=4).engines == (tuple(Device(1, i) for i in range(4)),)


def test_an_engine_larger_than_a_node_takes_equal_parts():
    [engine] = plan("colocate", 4, 4, tp=8).engines
    assert [device.node for device in engine] == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("arguments", "options", "key"),
    [
        (("split", 1), {}, "placement.mode=colocate"),
        (("colocate", 4), {"trainer": 8}, "placement.trainer_devices"),
        (("colocate", 4), {"tp": 2, "rollout": 3}, "placement.rollout_devices"),
        (("overlap", 8), {"tp": 2, "trainer": 3}, "a multiple of engine.tp"),
        (("split", 4, 4), {"tp": 4, "trainer": 6, "rollout": 2}, "engine.tp"),
    ],
)
def test_an_impossible_layout_names_the_keys(arguments, options, key):
    with pytest.raises(ConfigError, match=key):
        plan(*arguments, **options)


@given(
    st.sampled_from(["colocate", "split", "overlap"]),
    st.sampled_from([2, 4, 8]),
    st.integers(1, 4),
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([1, 2, 4]),
)
def test_any_default_layout_keeps_the_rules(mode, per_node, count, tp, unit):
    try:
        placement = plan(mode, *[per_node] * count, tp=tp, unit=unit)
    except ConfigError:
        assert per_node * count < 2 * max(tp, unit) or tp > per_node or mode == "split"
        return
    serving = list(itertools.chain(*placement.engines))
    assert len(set(serving)) == len(serving) and len(set(placement.trainer)) == len(placement.trainer)
    assert len(placement.trainer) % unit == 0 and all(device.index < per_node for device in placement.devices)
    for index, engine in enumerate(placement.engines):
        assert len(engine) == tp and len({device.node for device in engine}) == max(1, tp // per_node)
        assert set(engine) <= set(placement.trainer) or not placement.is_shared(index)
        transport = choose_transport("auto", placement, index)
        senders = [placement.trainer[rank] for rank in transport.choose_senders(placement, index)]
        # IPC needs the same device on both ends, and NCCL refuses it.
        assert senders == list(engine) if transport.needs_handles else not set(senders) & set(engine)
