"""The adapter's guards, on a stand-in for a model of SGLang's whose pass can leave a layer out."""

import types
from dataclasses import replace

import pytest
import torch

from miles.devices.checksum import checksum
from miles.engine.adapter import add_adapter
from miles.models.adapter import Adapter
from miles.models.hf_config import parse_config
from miles.weights.proof import mismatches
from miles.weights.weight_set import WeightSet

SHAPE = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
MODEL = replace(parse_config(None, "m", SHAPE, {}), adapter=Adapter(2, 4.0, False, (frozenset({"self_attn.k_proj"}),)))


def served(is_fused):
    layer, module = torch.nn.Linear(8, 24, bias=False).requires_grad_(False), torch.nn.Module()
    layer.quant_method = types.SimpleNamespace(apply=lambda own, x: x @ own.weight.T)
    for name in "model", "model.layers", "model.layers.0", "model.layers.0.self_attn":
        module.set_submodule(name, torch.nn.Module())
    module.set_submodule("model.layers.0.self_attn.qkv_proj", layer)
    module.forward = lambda x: x @ layer.weight.T if is_fused else layer.quant_method.apply(layer, x)
    return module, add_adapter(module, MODEL, tp=1, tp_rank=0)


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
