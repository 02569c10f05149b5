"""The CPU engine's fast paths against their plain twins."""

import pytest
import torch
import torch.nn.functional as F

from miles.devices.sglang_cpu.decode import DecodeAttention
from miles.devices.sglang_cpu.product import multiply


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (2, 2), (4, 1)])
def test_attention_in_the_cache_equals_sdpa_on_each_request(heads, kv_heads):
    torch.manual_seed(0)
    lengths, slots = torch.tensor([1, 9, 4, 9]), torch.randperm(36).view(4, 9)
    slots[2:, :3] = slots[1, :3]  # A shared prefix.
    keys, values = torch.full((2, 40, kv_heads, 8), torch.nan)  # Whatever a request does not own is poison.
    owned = [own[:length] for own, length in zip(slots, lengths, strict=True)]
    attend = DecodeAttention(slots, lengths, heads, keys)
    for _layer in range(2):
        for own in owned:
            keys[own], values[own] = torch.randn(2, len(own), kv_heads, 8)
        query = torch.randn(4, heads, 8)
        plain = [
            F.scaled_dot_product_attention(
                q[:, None], keys[own].transpose(0, 1), values[own].transpose(0, 1), scale=0.3, enable_gqa=True
            )[:, 0]
            for q, own in zip(query, owned, strict=True)
        ]
        torch.testing.assert_close(attend(query, keys, values, 0.3), torch.stack(plain))


def test_the_sparse_pattern_keeps_to_the_rules_that_torch_is_told_not_to_check():
    pattern = DecodeAttention(
        torch.tensor([[7, 2, 5], [7, 1, 0]]), torch.tensor([3, 2]), 4, torch.empty(8, 2, 8)
    )._pattern
    parts = pattern.crow_indices(), pattern.col_indices(), pattern.values()
    assert torch.sparse_csr_tensor(*parts, pattern.shape, check_invariants=True)._nnz() == 4 * 5


@pytest.mark.parametrize("rows", [1, 8, 13, 16, 17])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_product_equals_a_linear_layer(rows, has_bias):
    torch.manual_seed(0)
    weight, bias = torch.randn(20, 12), torch.randn(20) if has_bias else None
    for x in (torch.randn(rows, 12), torch.randn(12, rows).T):
        torch.testing.assert_close(multiply(x, weight, bias), F.linear(x, weight, bias))
