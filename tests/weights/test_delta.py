"""A delta leaves an engine with the bits that a whole sync would, and is sent only where it can."""

import pytest
import torch

from miles.cluster.placement import Device, Node, Placement
from miles.config.schema import WeightsConfig
from miles.devices.changes import fill_in
from miles.devices.host import Host
from miles.engine.patch import patching
from miles.errors import MilesError
from miles.models.weights import Weight, hf_tensors
from miles.plan.memory import Offload
from miles.weights import changes
from miles.weights.buckets import plan_buckets
from miles.weights.buffers import views
from miles.weights.transports import Delta, choose_transport, usable_setting
from miles.weights.weight_set import WeightSet
from tests.support.models import write_model
from tests.support.runs import train
from tests.support.stack import gap
from tests.support.tasks import PLUGINS

TENSORS = hf_tensors(
    [
        Weight("upper", "", "fused", (300, 301)),
        Weight("norm", "", "norm", (3,)),
        Weight("lower", "", "fused", (200, 301)),
        Weight("bias", "", "bias", (2,), float32=True),
    ]
)
DOWN = "model.layers.1.mlp.down_proj.weight"


def same_bits(one, other):
    return one.contiguous().view(torch.uint8).equal(other.contiguous().view(torch.uint8))


def two_versions(dtype):
    [bucket] = plan_buckets(WeightSet(tuple(TENSORS.values()), dtype), None, 1)
    old = torch.empty(bucket.nbytes, dtype=torch.uint8)
    for tensor in views(bucket, old).values():
        tensor.normal_(generator=torch.Generator().manual_seed(0))
    views(bucket, old)["lower"][0, :2] = torch.tensor([0.0, torch.nan])
    return bucket, old, old.clone()


def held_by_a_rank(tensors, dtype):
    """It has half of the columns, fused and transposed."""
    return {"fused": torch.cat([tensors["upper"], tensors["lower"]])[:, 150:].to(dtype).T, "norm": tensors["norm"]}


@pytest.mark.parametrize(("dtype", "held"), [("bfloat16",) * 2, ("bfloat16", "float32"), ("float32",) * 2])
@pytest.mark.parametrize("changed", [0, 1, 5000])
def test_a_delta_gives_the_new_bits(monkeypatch, dtype, held, changed):
    monkeypatch.setattr(changes, "_CHUNK", 50_001)
    (bucket, old, new), held = two_versions(dtype), getattr(torch, held)
    tensors = views(bucket, new)
    tensors["upper"].view(-1)[torch.randperm(300 * 301)[:changed]] *= -1
    if changed:
        tensors["lower"][0, 0], tensors["norm"][1] = -0.0, 7
        tensors["lower"][-1, -3:] = torch.tensor([0.0, -torch.inf, 1e-40])
    delta = changes.encode(bucket, new, old)
    assert len(delta) == bucket.as_delta(len(delta)).nbytes <= 100 + 6 * changed
    module = torch.nn.ParameterDict(held_by_a_rank(views(bucket, old), held))
    with patching(module, TENSORS, list(views(bucket.as_delta(len(delta)), delta).items())) as loaded:
        for name, tensor in held_by_a_rank(dict(loaded), held).items():
            module[name].data.copy_(tensor)
    assert all(same_bits(module[name].data, tensor) for name, tensor in held_by_a_rank(tensors, held).items())


@pytest.mark.parametrize(("rows", "value"), [(300, 1.0), (1, torch.nan)])
def test_a_bucket_goes_whole_if_most_of_it_changed_or_a_weight_became_nan(rows, value):
    bucket, old, new = two_versions("bfloat16")
    views(bucket, new)["upper"][:rows] = value
    assert changes.encode(bucket, new, old) is None


def test_filling_in_equals_its_plain_twin_on_every_bfloat16_and_needs_no_values_on_the_host():
    new = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(256, 256)
    expected = torch.where(new.isnan(), (old := new.roll(1000)).view(torch.int16), new.view(torch.int16))
    fill_in(new.to("meta"), old.to("meta"))
    fill_in(new, old)
    assert same_bits(new, expected)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "delta"),
        ({"args": {"schedule_policy": "lpm", "quantization": None}}, "delta"),
        ({"dtype": "float32"}, "broadcast"),
        ({"node": 0}, "broadcast"),
        ({"uses_tcp": False}, "broadcast"),
        ({"transport": "broadcast"}, "broadcast"),
        ({"transport": "delta", "node": 0, "dtype": "float32"}, "delta"),
        ({"transport": "delta", "node": 0, "index": 0}, "shared memory"),
        ({"transport": "delta", "adapter": True}, "broadcast"),
        ({"transport": "delta", "verify_every": 0}, "broadcast"),
        ({"transport": "delta", "args": {"--moe-runner-backend": "flashinfer_trtllm"}}, "broadcast"),
        ({"transport": "delta", "args": {"quantization": "fp8"}}, "broadcast"),
        ({"transport": "disk", "verify_every": 0}, "disk"),
    ],
)
def test_a_delta_is_chosen_where_it_pays_and_never_where_it_may_be_wrong(given, expected):
    node = Node("", "", Host("", 1, 0, 0, uses_tcp=given.get("uses_tcp", True)), 2)
    placement = Placement((node, node), (Device(0, 0),), ((Device(given.get("node", 1), given.get("index", 1)),),))
    config = WeightsConfig(given.get("transport", "auto"), verify_every=given.get("verify_every", 20))
    setting = usable_setting(config, given.get("dtype", "bfloat16"), given.get("args", {}), "adapter" in given)
    assert choose_transport(setting, placement, 0).name == expected


@pytest.fixture
def publish(stack, monkeypatch):
    """Negates a row of the trainer's weights, sends them as a delta if it can, and gives the share that was sent."""
    job, rows = stack.job, []
    weight = job.ranks.handles[0]._worker.result()._state.network.view

    async def publish(row=None):
        async with job.devices.training() as trainer:
            if row is not None:
                rows.append(row)
                weight(DOWN)[row].neg_()
            await trainer.publish(version=job.trained)
        return job.journal.record["weights/sent_bytes"] / job.workers.host_copy.weights.nbytes

    transport = Delta(stack.engine, job.plan.placement, job.ranks)
    with monkeypatch.context() as patch:
        patch.setattr(job.workers.publisher, "_transports", {stack.engine: transport})
        patch.setattr(job.devices, "offload", Offload())
        yield lambda row=None: stack.run(publish(row))
    stack.run(transport.disconnect())
    for row in list(rows):
        stack.run(publish(row))


def test_the_engine_serves_a_delta_and_gets_all_weights_once_it_has_lost_them(stack, publish):
    old = stack.run(stack.trainer_model())
    assert publish(slice(8)) < 0.01
    request = stack.run(stack.generate())
    assert gap(stack.run(stack.trainer_model()), request) < 1e-4 < gap(old, request)
    stack.job.devices.offload = Offload(cache=True, engine_weights=True)
    assert publish(9) == 1


def test_a_first_delta_is_always_proven_and_a_whole_sync_follows_a_failed_one(stack, publish, monkeypatch):
    encode, publisher = changes.encode, stack.job.workers.publisher
    with monkeypatch.context() as patch:
        patch.setattr(changes, "encode", lambda bucket, new, old: encode(bucket, new, new))
        patch.setattr(publisher, "_proven_patches", set())
        patch.setattr(publisher, "_verify_every", 1 << 30)
        patch.setattr(stack.job, "trained", 1)
        with pytest.raises(MilesError, match=rf"differs in {DOWN}\..*weights.transport=broadcast"):
            publish(1)
    assert stack.engine.version is None
    assert publish() == 1 and publish(2) < 0.01


def test_after_a_sync_that_fails_half_way_the_engine_gets_all_weights(stack, publish, monkeypatch):
    encode = changes.encode

    def fail_at_the_second(bucket, new, old):
        if bucket is stack.job.workers.host_copy.buckets[1]:
            raise MilesError("out of memory")
        return encode(bucket, new, old)

    with monkeypatch.context() as patch:
        patch.setattr(changes, "encode", fail_at_the_second)
        with pytest.raises(MilesError, match="out of memory"):
            publish(3)
    assert stack.engine.version is None
    assert publish() == 1 and publish(4) < 0.01


TP2 = {"placement.rollout_devices": 2, "engine.tp": 2}
TWO_RANKS = {"cluster.backend": "ray", "placement.trainer_devices": 2, "trainer.tp": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape", "layout"),
    [
        ("qwen3_5_moe", {}, TP2),
        ("glm4_moe_lite", {}, TP2),
        ("gpt_oss", {}, TP2),
        ("gemma3", {}, {"lora.rank": 4, "weights.merge_adapter": True}),
        ("llama", {"tie_word_embeddings": True}, TWO_RANKS | {"placement.rollout_devices": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_delta_of_a_run_is_proven_across_an_engines_death(task, tmp_path, family, shape, layout):
    settings = {
        "model.path": write_model(tmp_path / "model", family, **shape),
        "model.dtype": "bfloat16",
        "reward.function": f"{PLUGINS}:varied",
        "rollout.hooks": f"{PLUGINS.with_name('restart.py')}:Hooks",
        "rollout.max_new_tokens": 5,
        "optim.lr": 3e-6,
        "placement.mode": "split",
        "placement.trainer_devices": 1,
        "cluster.backend": "in_process",
        "weights.transport": "delta",
        "weights.verify_every": 1,
        "weights.bucket_mib": 0.05,
        "run.steps": 4,
    }
    run = train(tmp_path / "run", task | settings | layout)
    in_bfloat16 = sum(path.stat().st_size for path in (tmp_path / "model").glob("*.safetensors")) / 2
    assert all(0 < record["weights/sent_bytes"] < in_bfloat16 / 2 for record in (run.steps[0], run.steps[-1]))
    assert all(record["train/on_policy_logprob_abs_diff"] < 0.02 for record in run.steps)
    assert "Starting it again" in run.output and run.steps[0]["train/grad_norm"] > 0
