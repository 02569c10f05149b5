"""What the plan does with one adapter, and with a sweep of them, on GPUs that CI lacks."""

import types

import pytest

from miles.cluster.placement import Node
from miles.devices.host import Host
from miles.launch.request import read_request
from miles.models.hf_config import parse_config
from miles.plan import company
from miles.plan.company import CannotShare, Member, check_can_share, shared_plan
from miles.plan.defaults import resolved
from miles.plan.fit import fit_model
from miles.plan.lora import with_adapter
from miles.plan.memory import Offload
from tests.plan.test_memory import GIB, MEDIUM


def member(gpu_gib, *overrides, shared_gib=32):
    words = ["run.device=cuda", "model.dtype=bfloat16", "rollout.max_new_tokens=8192", "lora.rank=16", *overrides]
    config = resolved(read_request(None, words).config)
    model = with_adapter(parse_config(None, "model", MEDIUM, {}), config)
    node = Node("n", "n", Host("box", 16, 128 * GIB, shared_gib * GIB, 1, gpu_gib * GIB), 1)
    return Member(config, model, fit_model(config, model, None, [node], training=True))


@pytest.fixture
def share(monkeypatch):
    monkeypatch.setattr(company, "replace", lambda plan, **changes: types.SimpleNamespace(**changes))

    def shared(*members):
        check_can_share([each.config for each in members])
        plan = types.SimpleNamespace(config=members[0].config, placement=members[0].fit.placement, teacher=None)
        return shared_plan(members, plan).fit

    return shared


def test_engines_keep_their_weights_under_an_adapter_though_the_cache_is_smaller_than_wanted():
    assert member(40, shared_gib=1).fit.memory.offload == Offload(cache=True, trainer=True)
    assert member(40, "weights.merge_adapter=true").fit.memory.offload == Offload(True, True, True)


def test_a_shared_base_has_room_for_the_widest_job_in_each_slot(share):
    narrow, wide = member(80, "rollout.max_new_tokens=64"), member(80, "lora.rank=64", "algorithm.name=ppo")
    shared = share(narrow, wide, narrow)
    base = 2 * wide.model.num_parameters
    assert shared.adapter_slots == 3 and shared.memory.context == wide.fit.memory.context
    assert shared.memory.trainer_bytes - base == pytest.approx(3 * (wide.fit.memory.trainer_bytes - base), rel=1e-3)


def test_fewer_jobs_run_at_once_where_more_do_not_fit(share):
    assert 1 < share(*[member(40, "lora.rank=256", "rollout.max_new_tokens=1024")] * 8).adapter_slots < 8


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("model.dtype=float32", "differ in model.dtype"),
        ("trainer.recompute=true", "differ in trainer.recompute"),
        ("data.max_image_pixels=4096", "differ in data.max_image_pixels"),
        ("lora.targets=[q_proj]", "different layers"),
        ("algorithm.loss=mine.py:loss", "a plug-in"),
        ("lora.rank=null", "all weights"),
    ],
)
def test_jobs_that_cannot_share_are_told_why(share, override, reason):
    with pytest.raises(CannotShare, match=reason):
        share(member(80), member(80, override))
