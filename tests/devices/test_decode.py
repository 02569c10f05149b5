"""The CPU engine's fast paths against their plain twins."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from miles.devices.delta_rule import Bounds, DeltaKernel
from miles.devices.sglang_cpu import delta_net, prefill
from miles.devices.sglang_cpu.decode import DecodeAttention
from miles.devices.sglang_cpu.dense import _gated, forward
from miles.devices.sglang_cpu.linear import linear
from tests.support.models import write_model
from tests.support.reference import load_model


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(6, 2, 8), (2, 2, 64), (4, 1, 21)])
def test_attention_in_the_cache_equals_sdpa_on_each_request(heads, kv_heads, size):
    torch.manual_seed(0)
    lengths, slots = torch.tensor([1, 9, 4, 9]), torch.randperm(36).view(4, 9)
    slots[2:, :3] = slots[1, :3]  # A shared prefix.
    keys, values = torch.full((2, 40, kv_heads, size), torch.nan)  # Whatever a request does not own is poison.
    owned = [own[:length] for own, length in zip(slots, lengths, strict=True)]
    attend = DecodeAttention(slots, lengths, heads)
    for _layer in range(2):
        for own in owned:
            keys[own], values[own] = torch.randn(2, len(own), kv_heads, size)
        query = torch.randn(4, heads, size)
        plain = [
            F.scaled_dot_product_attention(
                q[:, None], keys[own].transpose(0, 1), values[own].transpose(0, 1), scale=0.3, enable_gqa=True
            )[:, 0]
            for q, own in zip(query, owned, strict=True)
        ]
        torch.testing.assert_close(attend(query, keys, values, 0.3), torch.stack(plain))


def by_definition(query, keys, values, window, sinks):
    """For the last token of one request."""
    keys, values = (x[-(window or len(x)) :].repeat_interleave(len(query) // x.shape[1], 1) for x in (keys, values))
    scores = 0.3 * torch.einsum("hd,khd->hk", query, keys)
    scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)
    return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(keys)], values)


@pytest.mark.parametrize("window", [None, 3, 8, 20])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_windows_and_sinks_equal_their_definition_in_decode_and_prefill(window, has_sinks):
    torch.manual_seed(0)
    (keys, values), query, slots = torch.randn(2, 12, 2, 8), torch.randn(9, 4, 8), torch.randperm(12)[:9]
    sinks = torch.randn(4) if has_sinks else None
    seen = (slots[: last + 1] for last in range(9))
    plain = torch.stack([by_definition(q, keys[s], values[s], window, sinks) for q, s in zip(query, seen, strict=True)])
    decode = DecodeAttention(slots.repeat(9, 1), torch.arange(1, 10), 4, window)
    torch.testing.assert_close(decode(query, keys, values, 0.3, sinks), plain)
    for cached in 0, 5, 8:
        found = prefill.attend(query[cached:], keys, values, slots, 0.3, window, sinks)
        torch.testing.assert_close(found, plain[cached:])


def test_a_delta_net_that_prefills_and_then_decodes_equals_the_whole_sequence_at_once():
    torch.manual_seed(0)
    x, taps, kernel = torch.randn(2, 7, 24), torch.randn(24, 4), DeltaKernel()
    decay, strength, edges = -torch.rand(2, 7, 4), torch.rand(2, 7, 4), torch.tensor([0, 7, 14])

    def heads(rows):
        query, key, value = rows.split([6, 6, 12], 1)
        return query.unflatten(1, (2, 3)), key.unflatten(1, (2, 3)), value.unflatten(1, (4, 3))

    tails, states, found = torch.zeros(2, 24, 3), torch.zeros(2, 4, 3, 3), []
    whole = heads(torch.cat([kernel.convolve(each, taps) for each in x]))
    plain, last = kernel.recur(
        *whole, decay.flatten(0, 1), strength.flatten(0, 1), states, Bounds.of(edges.diff().tolist(), torch.clone)
    )
    for new, *gates in zip(*(each.split([2, 3, 1, 1], 1) for each in (x, decay, strength)), strict=True):
        sizes = [new.shape[1]] * 2
        rows, tails = delta_net.convolve(new.flatten(0, 1), taps, tails, sizes)
        result, states = delta_net.recur(*heads(rows), *(each.flatten(0, 1) for each in gates), states, sizes)
        found.append(result.unflatten(0, (2, -1)))
    torch.testing.assert_close((torch.cat(found, 1).flatten(0, 1), states), (plain, last))


@pytest.mark.parametrize("tokens", [1, 13, 16, 33, 130])
@pytest.mark.parametrize(("outputs", "depth"), [(1, 1), (5, 12), (20, 7), (301, 70)])
def test_the_linear_layer_for_few_tokens_equals_torchs(tokens, outputs, depth):
    torch.manual_seed(0)
    weight, rows = torch.randn(outputs, depth), torch.randn(tokens, 2 * depth)[:, :depth]
    torch.testing.assert_close(linear(rows, weight), F.linear(rows.double(), weight.double()).float())


def test_a_tokens_bits_in_that_layer_depend_neither_on_its_batch_nor_on_the_threads():
    torch.manual_seed(0)
    weight, rows, threads = torch.randn(500, 96), torch.randn(40, 96), torch.get_num_threads()
    rows[0] = torch.nan
    alone = torch.cat([linear(row[None], weight) for row in rows[1:]])
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            assert linear(rows, weight)[1:].equal(alone)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("weight", [torch.ones(4, 3).T, torch.ones(3, 4).bfloat16(), torch.ones(3, 2)])
def test_a_kernel_refuses_a_tensor_that_it_would_misread(weight):
    with pytest.raises(AssertionError):
        linear(torch.ones(2, 4), weight)


def test_the_gate_equals_torchs_over_the_whole_range():
    gate = torch.cat([torch.linspace(-100, 100, 4000), torch.tensor([-1e9, 3e38, 0, torch.nan])]).view(-1, 4)
    found = _gated(torch.cat([gate, torch.ones_like(gate)], 1))
    torch.testing.assert_close(found, F.silu(gate), rtol=1e-6, atol=1e-20, equal_nan=True)


def as_in_sglang(model, length):
    """A transformers model's weights under the names that SGLang gives them, for one request with nothing cached."""
    config, size = model.config, model.layers[0].self_attn.head_dim

    def fused(*parts):
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        method = SimpleNamespace(apply=lambda layer, x, bias: F.linear(x, layer.weight, bias))
        return SimpleNamespace(weight=torch.cat([part.weight for part in parts]), bias=bias, quant_method=method)

    def attend(query, key, value, batch):
        inputs = (x.transpose(0, 1) for x in (query.unflatten(1, (-1, size)), key, value))
        return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)

    cos, sin = model.rotary_emb(torch.zeros(1), torch.arange(length)[None])
    for layer in model.layers:
        own, mlp = layer.self_attn, layer.mlp
        own.qkv_proj, mlp.gate_up_proj = fused(own.q_proj, own.k_proj, own.v_proj), fused(mlp.gate_proj, mlp.up_proj)
        own.o_proj.quant_method = mlp.down_proj.quant_method = own.qkv_proj.quant_method
        own.num_heads, own.num_kv_heads = config.num_attention_heads, config.num_key_value_heads
        own.rotary_emb = SimpleNamespace(cos_sin_cache=torch.cat([x[0, :, : size // 2] for x in (cos, sin)], -1))
        own.attn = SimpleNamespace(forward=attend)
    return model


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("length", [5, 70])
@torch.no_grad()
def test_the_dense_pass_equals_transformers(tmp_path, family, length):
    model = load_model(write_model(tmp_path, family)).model
    ids = torch.randint(64, (length,), generator=torch.Generator().manual_seed(0))
    plain = model(ids[None]).last_hidden_state[0]
    torch.testing.assert_close(forward(as_in_sglang(model, length), ids, torch.arange(length), None), plain)
