"""Over any trie, a recurrence and attention with a window give what each sequence gives alone, in float32."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from miles.devices.attention import MaskedKernel, VarlenKernel
from miles.devices.cpu_attention import CpuKernel
from miles.devices.delta_rule import DeltaKernel
from miles.models.mixers import DeltaNet
from miles.trainer.rank import recurrence
from miles.trainer.rank.attention import plan_attention
from miles.trainer.trie import build_trie

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=8)
quick = settings(derandomize=True, deadline=None, max_examples=25)
SPEC = DeltaNet(8, key_heads=2, value_heads=4, key_dim=3, value_dim=5, taps=4, interleaved=False)


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def assert_same_with_gradients(found, expected, leaves):
    [weights] = random(found.shape)
    sides = ([each, *torch.autograd.grad(each, leaves, weights)] for each in (found, expected))
    torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-4)


def token_by_token(taps, mixed, decay, strength):
    x = F.silu(F.conv1d(F.pad(mixed.flatten(1).T, (3, 0)), taps[:, None], groups=len(taps))).T.view_as(mixed)
    query, key = (F.normalize(F.pad(each, (0, 1), value=1e-3), dim=2)[..., :3] for each in (x[..., :3], x[..., 3:6]))
    query, key = query.repeat_interleave(2, 1)[:, :, None], key.repeat_interleave(2, 1)[:, :, None]
    state, results = torch.zeros(4, 3, 5), []
    for q, k, v, g, b in zip(query, key, x[..., 6:].reshape(-1, 4, 1, 5), decay, strength, strict=True):
        state = state * g.view(4, 1, 1).exp()
        state = state + k.mT @ (b.view(4, 1, 1) * (v - k @ state))
        results.append((q @ state)[:, 0] / 3**0.5)
    return torch.stack(results)


def check_recurrence(sequences, wave):
    trie, paths = build_trie([np.array(each, np.int32) for each in sequences], share=True)
    trie = trie.padded(4)
    rows = np.random.default_rng(0).permutation(len(trie))
    leaves = taps, mixed, decay, strength = random((32, 4), *[(len(trie), 2, width) for width in (16, 2, 2)])

    def inputs(some=slice(None)):
        return taps, mixed[some], -decay[some].sigmoid() / 5, strength[some].sigmoid()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrence, "WAVE_CHAINS", wave)
        found = recurrence.Recurrence(trie, rows, SPEC.taps, DeltaKernel(), lambda x: x)(SPEC, *inputs())
    expected = torch.cat([token_by_token(*inputs(rows[path])) for path in paths])
    assert_same_with_gradients(found[rows[np.concatenate(paths)]], expected, leaves)


@quick
@given(SEQUENCES, st.sampled_from([1, 3, 128]))
def test_a_recurrence_over_a_trie_equals_that_over_each_sequence(sequences, wave):
    check_recurrence(sequences, wave)


def test_a_state_carries_through_chains_that_are_longer_than_a_chunk():
    check_recurrence([[0] * 70 + [1] * 130, [0] * 70 + [2] * 64], wave=128)


@pytest.mark.parametrize("kernel", [CpuKernel(), MaskedKernel(3), VarlenKernel()], ids=lambda x: type(x).__name__)
@quick
@given(SEQUENCES, st.sampled_from([1, 2, 5, None]))
def test_a_window_and_sinks_over_a_trie_equal_those_over_each_sequence(kernel, sequences, window):
    trie, paths = build_trie([np.array(each, np.int32) for each in sequences], share=True)
    leaves = query, key, value, sinks = random((len(trie), 4, 8), (len(trie), 2, 8), (len(trie), 2, 8), (4,))
    found = plan_attention(trie, [range(len(trie))], window, kernel, lambda x: x)(0.2, *leaves)

    def alone(path):
        q, k, v = (x[path].repeat_interleave(4 // x.shape[1], 1).transpose(0, 1) for x in (query, key, value))
        back = torch.arange(len(path))[:, None] - torch.arange(len(path))
        scores = (0.2 * q @ k.mT).masked_fill((back < 0) | (back >= (window or 99)), -torch.inf)
        weights = torch.cat([scores, sinks.view(4, 1, 1).expand(-1, len(path), 1)], 2).softmax(2)
        return (weights[..., :-1] @ v).transpose(0, 1)

    assert_same_with_gradients(found[np.concatenate(paths)], torch.cat(list(map(alone, paths))), leaves)
