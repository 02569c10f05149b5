"""The fast attention and LM head against their plain twins, and what they allocate."""

import dataclasses
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from miles.devices.attention import CpuKernel, Kernel
from miles.trainer import prepare_batch
from miles.trainer.attention import BlockedAttention, FlexAttention, check_flex_attention
from miles.trainer.head import Head
from miles.trainer.inputs import context_spans, rank_inputs
from miles.trainer.layers import SwiGLU, UnfusedRMSNorm, embed
from miles.trainer.loss import PolicyLoss
from miles.trainer.rope import rotate
from miles.trainer.trie import build_trie
from tests.support.batches import make_groups, make_spec

CPU = torch.device("cpu")


def branching_trie(scale):
    runs = [[(0, 9), (1, 4), (2, 6)], [(0, 9), (1, 4), (3, 2)], [(0, 9), (4, 11)], [(5, 7)], [(0, 3), (6, 5)]]
    sequences = [np.array([token for token, n in run for _ in range(n * scale)], np.int32) for run in runs]
    trie, paths = build_trie(sequences, share=True)
    trie = trie.padded(4)
    visible = torch.eye(len(trie), dtype=torch.bool)
    for path in map(torch.tensor, paths):
        visible[path[:, None], path] = torch.ones(len(path), len(path), dtype=torch.bool).tril()
    return trie, visible


def own_rows(spans):
    return [node for span in spans for node in span]


@pytest.mark.parametrize("kernel", [Kernel, CpuKernel])
@pytest.mark.parametrize(("block_size", "cp"), [(1, 1), (5, 1), (128, 1), (4, 2)])
def test_blocked_attention_equals_one_dense_mask(kernel, block_size, cp):
    torch.manual_seed(0)
    trie, visible = branching_trie(1)
    spans = context_spans(len(trie), cp, 0)
    rows = own_rows(spans)
    inputs = [torch.randn(n, heads, 8, requires_grad=True) for n, heads in [(len(rows), 6), *[(len(trie), 2)] * 2]]
    dense = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in inputs), visible[rows], enable_gqa=True)
    results = dense.transpose(0, 1), BlockedAttention(trie.ends, spans, kernel(block_size), CPU)(*inputs)
    grad = torch.randn(len(rows), 6, 8)
    torch.testing.assert_close(*([result, *torch.autograd.grad(result, inputs, grad)] for result in results))


@pytest.mark.parametrize("cp", [1, 2])
def test_the_flex_mask_is_the_trie_and_skips_only_empty_blocks(cp):
    trie, visible = branching_trie(19)
    spans = context_spans(len(trie), cp, 0)
    expected, mask = visible[own_rows(spans)], FlexAttention(trie.ends, spans, CPU).mask
    assert torch.equal(create_mask(mask.mask_mod, 1, 1, *expected.shape, device="cpu")[0, 0], expected)
    computed = mask.to_dense()[0, 0].bool().repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert computed[: len(expected), : len(trie)][expected].all()
    assert not computed.all()


@pytest.mark.gpu
def test_flex_attention_has_the_gradients_of_sdpa():
    check_flex_attention(torch.device("cuda"))


@pytest.mark.parametrize("kept", [0, 1500, 10**6])
@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_the_tiled_head_equals_a_softmax_over_the_unpadded_vocabulary(kept, temperature):
    torch.manual_seed(0)
    weight, hidden = torch.randn(640, 8, requires_grad=True), torch.randn(5, 8, requires_grad=True)
    weight.main_grad = torch.zeros(640, 8)
    rows, targets, grad = torch.tensor([0, 0, 0, 1, 2, 4]), torch.tensor([3, 3, 599, 255, 256, 0]), torch.randn(6)
    plain = (hidden @ weight[:600].T / temperature).log_softmax(-1)[rows, targets]
    tiled, _ = Head(range(600), temperature, tile=1, kept=kept).score(weight, hidden, rows, targets)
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
    tiled = Head(range(600), 0.5, tile=1, kept=kept).score(weight, hidden, rows, targets, with_entropy=True)
    torch.autograd.backward(tiled, grads)
    expected = [*plain, *torch.autograd.grad(plain, [hidden, weight], grads)]
    torch.testing.assert_close([*tiled, hidden.grad, weight.main_grad], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 1, 8), (5, 1, 3, 8)])
def test_the_norm_has_the_gradients_of_torchs(shape):
    torch.manual_seed(0)
    norm = UnfusedRMSNorm(types.SimpleNamespace(params_dtype=torch.float32, sequence_parallel=False), 8, 0.01)
    torch.nn.init.normal_(norm.weight)
    x, grad = torch.randn(shape, requires_grad=True), torch.randn(shape)
    results = norm(x), F.rms_norm(x, [8], norm.weight, 0.01)
    torch.testing.assert_close(*([result, *torch.autograd.grad(result, [x, norm.weight], grad)] for result in results))


class Watch(TorchDispatchMode):
    """Records the largest tensor made, and operations that mix devices."""

    def __init__(self):
        super().__init__()
        self.largest, self.mixed = 0, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.ndim]
        if len({x.device for x in inputs}) > 1:
            self.mixed.append(function)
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
        hidden = BlockedAttention(trie.ends, [range(length)], CpuKernel(128), CPU)(x, x, x)[:, 0]
        logprobs, _ = Head(range(vocabulary), 1.0, tile=2**16, kept=0).score(weight, hidden, rows, rows)
        kept = sum(saved)
        logprobs.sum().backward()
    assert watch.largest <= 4 * 256 * length
    assert kept < 8 * x.nbytes


EVERY_TERM = {"entropy_coef": 0.1, "kl_loss_coef": 0.1, "minibatches": 2, "dual_clip": 3.0, "replay_routing": True}


@pytest.mark.parametrize(("cp", "algorithm"), [(1, {}), (2, {}), (2, EVERY_TERM)])
def test_a_micro_batch_makes_no_tensor_on_another_device(tiny_model, cp, algorithm):
    spec, meta = make_spec(tiny_model, dtype="bfloat16", cp=cp, algorithm=algorithm), torch.device("meta")
    spec = dataclasses.replace(spec, model=dataclasses.replace(spec.model, experts_per_token=2))
    batch = prepare_batch(make_groups(0), spec, cp, 0)[0].updates[0][0]
    known = dict.fromkeys(["old", "reference"] if algorithm else [], torch.empty(100, device=meta))
    weight = torch.empty(64, 64, dtype=torch.bfloat16, device=meta, requires_grad=True)
    weight.main_grad = torch.empty(64, 64, device=meta)
    with Watch() as watch:
        inputs = rank_inputs(batch, spec, types.SimpleNamespace(torch_device=meta, attention=Kernel(8)), 0)
        x = rotate(embed(weight, inputs.tokens).unflatten(1, (4, 16)), inputs.cos, inputs.sin)
        keys = x[:, :2].repeat(cp, 1, 1).index_select(0, inputs.trie_order)
        hidden = SwiGLU(None)(inputs.attend(x, keys, keys).flatten(1).repeat(1, 2)).index_select(0, inputs.head_rows)
        head = Head(range(64), 0.7, tile=1, kept=0)
        logprobs, entropy = head.score(weight, hidden, inputs.rows, inputs.targets, bool(algorithm))
        loss, sums = PolicyLoss(spec.algorithm)(known, inputs, logprobs, entropy)
        loss.backward()
    assert watch.mixed == []
    tensors = [getattr(inputs, field.name) for field in dataclasses.fields(inputs) if field.name != "attend"]
    assert {tensor.device for tensor in [*tensors, *sums.values()] if tensor is not None} == {meta}
    assert (hidden.dtype, logprobs.dtype) == (torch.bfloat16, torch.float32)
