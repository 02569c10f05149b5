"""The proof covers the tensors that SGLang computes from the weights, through a real engine."""

import pytest

from miles.devices.sharing import serialize, shared_buffer
from miles.engine.client import EngineClient
from miles.errors import MilesError
from tests.support.models import saved_tensors, write_model
from tests.support.stack import gap, running_stack

LAYER = "model.layers.1"


async def republish(stack):
    async with stack.job.devices.training() as trainer:
        await trainer.publish(version=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "source", "stale"),
    [
        ("deepseek_v3", "self_attn.kv_b_proj.weight", ["self_attn.w_kc", "self_attn.w_vc"]),
        ("qwen3_next", "input_layernorm.weight", ["input_layernorm.gemma_weight"]),
    ],
)
def test_a_derived_tensor_that_does_not_follow_its_source_is_caught(tmp_path, monkeypatch, family, source, stale):
    model, control = write_model(tmp_path / "model", family), EngineClient.control
    weight = saved_tensors(model)[f"{LAYER}.{source}"]

    async def reversing(client, route, **body):
        """The source keeps its checksum, and a direct load derives nothing from it."""
        if route == "/end_weight_update":
            shared = shared_buffer(weight.nbytes, weight.device).view(weight.dtype).view_as(weight)
            tensors = [serialize([(f"{LAYER}.{source}", shared.copy_(weight.flip(0)))])]
            await control(client, "/update_weights_from_tensor", serialized_named_tensors=tensors, load_format="direct")
        return await control(client, route, **body)

    with running_stack(tmp_path, model) as stack:
        with monkeypatch.context() as patch:
            patch.setattr(EngineClient, "control", reversing)
            with pytest.raises(MilesError, match=f"differs in {', '.join(f'{LAYER}.{name}' for name in stale)}\\. "):
                stack.run(republish(stack))
        assert stack.engine.version is None
        stack.run(republish(stack))
        assert gap(stack.run(stack.trainer_model()), stack.run(stack.generate())) < 1e-5
