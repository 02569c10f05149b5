"""The fast attention and LM head against their plain twins, and what they allocate."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from miles.devices.activation import GELU, Activation
from miles.devices.attention import MaskedKernel, VarlenKernel
from miles.devices.cpu_attention import CpuKernel
from miles.devices.kernels.plain import Kernels
from miles.trainer.memory import GATHERED_KEYS
from miles.trainer.rank.attention import plan_attention
from miles.trainer.rank.head import Head
from miles.trainer.rank.inputs import context_spans
from miles.trainer.rank.operators import Norm, SwiGLU
from miles.trainer.trie import build_trie

PLAIN = Kernels(CpuKernel())


def attention(trie, spans, kernel, window=None):
    return plan_attention(trie, spans, window, kernel, lambda tensor: tensor)


def dense_attention(visible, scale, query, key, value, sinks=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(key)], value)


def assert_equals_one_dense_mask(sequences, kernel, cp, window, has_sinks, size=8):
    torch.manual_seed(0)
    trie, paths = build_trie([np.array(each, np.int32) for each in sequences], share=True)
    trie = trie.padded(4)
    visible = torch.eye(len(trie), dtype=torch.bool)
    for path in map(torch.tensor, paths):
        visible[path[:, None], path] = (
            torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
        )
    spans = context_spans(len(trie), cp, cp - 1)
    rows = [node for span in spans for node in span]
    inputs = [torch.randn(n, heads, size, requires_grad=True) for n, heads in [(len(rows), 6), *[(len(trie), 2)] * 2]]
    inputs += [torch.randn(6, requires_grad=True)] * has_sinks
    results = dense_attention(visible[rows], 0.3, *inputs), attention(trie, spans, kernel, window)(0.3, *inputs)
    grad = torch.randn(len(rows), 6, size)
    torch.testing.assert_close(*([result, *torch.autograd.grad(result, inputs, grad)] for result in results))


@pytest.mark.parametrize(("block_size", "cp"), [(1, 1), (5, 1), (128, 1), (4, 2)])
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (5, True)])
def test_blocked_attention_equals_one_dense_mask(block_size, cp, window, has_sinks):
    runs = [[(0, 9), (1, 4), (2, 6)], [(0, 9), (1, 4), (3, 2)], [(0, 9), (4, 11)], [(5, 7)], [(0, 3), (6, 5)]]
    assert_equals_one_dense_mask(
        [[token for token, n in run for _ in range(n)] for run in runs], MaskedKernel(block_size), cp, window, has_sinks
    )


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), max_size=9),
    st.integers(0, 20),
    st.integers(1, 2),
    st.none() | st.integers(1, 12),
    st.booleans(),
)
@pytest.mark.parametrize("kernel", [VarlenKernel(), CpuKernel()], ids=["chained", "cpu"])
def test_attention_on_any_trie_equals_one_dense_mask(kernel, replies, prompt, cp, window, has_sinks):
    assert_equals_one_dense_mask([[7] * prompt + reply for reply in replies], kernel, cp, window, has_sinks)


@pytest.mark.parametrize(("size", "cp", "window"), [(32, 1, None), (32, 2, 110), (6, 1, None)])
def test_a_cpus_attention_equals_one_dense_mask_over_many_runs_of_keys(size, cp, window):
    sequences = [[7] * 205 + [reply] * length for reply, length in enumerate([1, 40, 101])]
    assert_equals_one_dense_mask(sequences, CpuKernel(), cp, window, has_sinks=False, size=size)


def test_a_cpus_attention_takes_huge_scores_and_hands_on_a_nan():
    torch.manual_seed(0)
    trie, _ = build_trie([np.zeros(120, np.int32)], share=True)
    attend, inputs = attention(trie, [range(120)], CpuKernel()), torch.randint(-9, 9, (3, 120, 2, 8)).float()
    visible = torch.ones(120, 120, dtype=torch.bool).tril()
    torch.testing.assert_close(attend(4.0, *inputs), dense_attention(visible, 4.0, *inputs))
    inputs[1, 100] = torch.nan
    assert attend(4.0, *inputs)[100:].isnan().all()


def test_many_short_replies_to_a_long_prompt_gather_its_keys_a_few_at_a_time():
    trie, _ = build_trie([np.array([0] * 1000 + [reply] * 4, np.int32) for reply in range(64)], share=True)
    calls = attention(trie, [range(len(trie))], VarlenKernel()).calls
    assert len(calls) == 32 and max(len(call.keys) for call in calls) <= GATHERED_KEYS * len(trie)


@pytest.mark.parametrize("kept", [0, 1500, 10**6])
@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_the_tiled_head_equals_a_softmax_over_the_unpadded_vocabulary(kept, temperature):
    torch.manual_seed(0)
    weight, hidden = torch.randn(640, 8, requires_grad=True), torch.randn(5, 8, requires_grad=True)
    weight.main_grad = torch.zeros(640, 8)
    rows, targets, grad = torch.tensor([0, 0, 0, 1, 2, 4]), torch.tensor([3, 3, 599, 255, 256, 0]), torch.randn(6)
    plain = (hidden @ weight[:600].T / temperature).log_softmax(-1)[rows, targets]
    tiled, _ = Head(PLAIN, range(600), temperature, tile=1, kept=kept).score(weight, hidden, rows, targets)
    tiled.backward(grad)
    expected = [plain, *torch.autograd.grad(plain, [hidden, weight], grad)]
    torch.testing.assert_close([tiled, hidden.grad, weight.main_grad], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kept", [0, 1500, 10**6])
def test_the_tiled_entropy_equals_that_of_a_softmax(kept):
    torch.manual_seed(0)
    weight, hidden = torch.randn(640, 8, requires_grad=True), torch.randn(5, 8, requires_grad=True)
    weight.main_grad = torch.zeros(640, 8)
    rows, targets, grads = torch.tensor([0, 0, 1, 4]), torch.tensor([3, 599, 256, 0]), list(torch.randn(2, 4))
    everything = (hidden @ weight[:600].T / 0.5).log_softmax(-1)[rows]
    plain = [everything[range(4), targets], -(everything.exp() * everything).sum(1)]
    tiled = Head(PLAIN, range(600), 0.5, tile=1, kept=kept).score(weight, hidden, rows, targets, with_entropy=True)
    torch.autograd.backward(tiled, grads)
    expected = [*plain, *torch.autograd.grad(plain, [hidden, weight], grads)]
    torch.testing.assert_close([*tiled, hidden.grad, weight.main_grad], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("adds_one", [False, True])
def test_the_norm_of_a_sum_has_the_gradients_of_torchs(adds_one):
    torch.manual_seed(0)
    x, residual, weight = (torch.randn(shape, requires_grad=True) for shape in [(5, 1, 8), (5, 1, 8), (8,)])
    weight.main_grad, grads = torch.zeros(8), list(torch.randn(2, 5, 1, 8))
    ours, plain = (
        Norm.apply(PLAIN, x, residual, weight, 0.01, adds_one),
        [F.rms_norm(x + residual, [8], weight + adds_one, 0.01), x + residual],
    )
    found = [*ours, *torch.autograd.grad(ours, [x, residual], grads), weight.main_grad]
    torch.testing.assert_close(found, [*plain, *torch.autograd.grad(plain, [x, residual, weight], grads)])


def clamped_gate(gate, up):
    gate = gate.clamp(max=0.75)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-0.75, 0.75) + 1)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (GELU, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
        (Activation(slope=1.702, offset=1.0, limit=0.75), clamped_gate),
    ],
)
def test_an_activation_equals_its_published_formula(activation, formula):
    torch.manual_seed(0)
    x, grad = torch.randn(9, 32, requires_grad=True), torch.randn(9, 16)
    results = SwiGLU.apply(PLAIN, x, activation), formula(*x.chunk(2, 1))
    torch.testing.assert_close(*([result, *torch.autograd.grad(result, x, grad)] for result in results))


class Watch(TorchDispatchMode):
    """Records the largest tensor made."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.largest = max([self.largest, *sizes])
        return result


def test_no_tensor_has_the_square_of_the_length_or_length_times_vocabulary():
    length, vocabulary = 4096, 4096
    trie, _ = build_trie([np.zeros(length, np.int32)], share=True)
    x, weight = torch.randn(length, 1, 8, requires_grad=True), torch.randn(vocabulary, 8, requires_grad=True)
    weight.main_grad, rows, saved = torch.zeros(vocabulary, 8), torch.arange(length), []
    with Watch() as watch, torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        hidden = attention(trie, [range(length)], CpuKernel())(None, x, x, x)[:, 0]
        logprobs, _ = Head(PLAIN, range(vocabulary), 1.0, tile=2**16, kept=0).score(weight, hidden, rows, rows)
        kept = sum(saved)
        logprobs.sum().backward()
    assert watch.largest <= 4 * 256 * length
    assert kept < 8 * x.nbytes
