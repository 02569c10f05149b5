"""The adapter's guards, on a stand-in for a model of SGLang's whose pass can leave a layer out."""

import types
from dataclasses import replace

import pytest
import torch

from miles.devices.checksum import checksum
from miles.engine.adapter import Gates, add_adapter
from miles.engine.slots import Slot
from miles.models.adapter import Adapter
from miles.models.hf_config import parse_config
from miles.weights.proof import mismatches
from miles.weights.weight_set import WeightSet

SHAPE = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
MODEL = replace(parse_config(None, "m", SHAPE, {}), adapter=Adapter(2, 4.0, False, (frozenset({"self_attn.k_proj"}),)))


def served(is_fused, gates=None):
    layer, module = torch.nn.Linear(8, 24, bias=False).requires_grad_(False), torch.nn.Module()
    layer.quant_method = types.SimpleNamespace(apply=lambda own, x: x @ own.weight.T)
    for name in "model", "model.layers", "model.layers.0", "model.layers.0.self_attn":
        module.set_submodule(name, torch.nn.Module())
    module.set_submodule("model.layers.0.self_attn.qkv_proj", layer)
    module.forward = lambda x: x @ layer.weight.T if is_fused else layer.quant_method.apply(layer, x)
    return module, add_adapter(module, MODEL, tp=1, tp_rank=0, gates=gates)


def test_a_pass_that_reads_a_weight_past_its_adapter_fails():
    assert served(is_fused=False)[0].forward(torch.ones(3, 8)).shape == (3, 24)
    with pytest.raises(RuntimeError, match=r"qkv_proj\.weight without its adapter"):
        served(is_fused=True)[0].forward(torch.ones(3, 8))


def test_the_proof_finds_a_factor_that_was_not_loaded():
    (module, loaders), weights = served(is_fused=False), replace(WeightSet.of(MODEL, "float32"), frozen=())
    sent = {each.name: torch.randn(each.shape) for each in weights.tensors}

    def wrong():
        held = {name: f"{checksum(each):x}" for name, each in module.named_parameters() if "lora" in name}
        return mismatches(weights, {name: checksum(each) for name, each in sent.items()}, [held])

    a, b = sent
    loaders[a](sent[a])
    assert wrong() == ["model.layers.0.self_attn.qkv_proj.lora_b"]
    loaders[b](sent[b])
    assert wrong() == []


def load(loaders, slot, rank):
    weights = WeightSet.of(replace(MODEL, adapter=replace(MODEL.adapter, rank=rank)), "float32", slot)
    sent = {each.name: torch.randn(each.shape) for each in weights.tensors}
    for name, tensor in sent.items():
        loaders[name](tensor)
    return replace(weights, frozen=()), sent


@pytest.mark.parametrize("as_in_a_graph", [False, True])
def test_each_token_gets_its_own_adapter_whatever_the_other_slots_hold(as_in_a_graph):
    module, loaders = served(False, gates := Gates(3, 16))
    load(loaders, 0, rank=2)
    factors = {slot: [*load(loaders, slot, rank)[1].values()] for slot, rank in [(0, 1), (2, 2)]}
    name = next(iter(load(loaders, 1, rank=2)[1]))
    loaders[name](torch.full((2, 8), torch.inf))
    slots, x = [Slot(2, 0.5), Slot(0, 3.0), Slot(2, 0.5)], torch.randn(6, 8)
    for slot in slots:
        slot.add_version(0, since=1)
    gates.open([slot.key_at(1) for slot in slots], [1, 3, 2])
    assert len(gates.runs) == 3
    gates.runs *= not as_in_a_graph
    expected = x @ module.get_submodule("model.layers.0.self_attn.qkv_proj").weight.T
    for row, slot in enumerate(slots[index] for index in (0, 1, 1, 1, 2, 2)):
        a, b = factors[slot.index]
        expected[row, 8:16] += slot.scale * b @ a @ x[row]
    torch.testing.assert_close(module.forward(x), expected)
    with pytest.raises(RuntimeError, match="names no adapter"):
        gates.open([None], [1])


def test_the_proof_finds_an_adapter_in_the_wrong_slot():
    module, loaders = served(False, Gates(2, 16))
    weights, sent = load(loaders, 0, rank=1)
    held = {name: f"{checksum(each):x}" for name, each in module.named_parameters() if "lora" in name}
    sums = {name: checksum(each) for name, each in sent.items()}
    assert mismatches(weights, sums, [held]) == []
    other, _ = load(served(False, Gates(2, 16))[1], 1, rank=1)
    assert len(mismatches(other, {name.replace("@0", "@1"): each for name, each in sums.items()}, [held])) == 2


def test_a_slots_cache_key_changes_with_its_own_version_only():
    slot = Slot(0, 2.0)
    slot.add_version(7, since=3)
    slot.add_version(8, since=6)
    assert [slot.version_at(each) for each in (3, 5, 6, 9)] == [7, 7, 8, 8]
    assert slot.key_at(3) == slot.key_at(5) != slot.key_at(6)
