"""Watches operations on meta tensors: what they would cost an H100, their memory, and what would stall a GPU."""

import collections
import contextlib
import traceback
import weakref

import numpy as np
import torch
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Assumed rates of an H100 SXM, a second. Attention's are FLOP/s of the pairs that a kernel computes.
PEAK_FLOPS = 989e12
PRODUCT_FLOPS = {torch.bfloat16: 790e12, torch.float32: 50e12}
TRITON_FLOPS = 550e12  # Our own grouped product.
FLASH_FLOPS = {"FA2": 330e12, "FA4": 550e12}
MASKED_FLOPS = 165e12
MEMORY_BYTES, LINK_BYTES = 3e12, 350e9
LEAST_S = 2e-6  # Of any kernel.

_FREE = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "detach", "set_")
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "_grouped_mm")


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def stored_bytes(x):
    return x.element_size() * int(np.prod([size for size, stride in zip(x.shape, x.stride(), strict=True) if stride]))


class Trace(TorchDispatchMode):
    """`used_share` is how much of the experts' buffers is in use when tokens choose evenly."""

    def __init__(self, used_share=1.0, flash="FA4"):
        super().__init__()
        self.used_share, self._flash_flops = used_share, FLASH_FLOPS[flash]
        self.seconds = collections.Counter()
        self.syncs, self.host_tensors = [], []
        self.held = self.peak = 0
        self._storages, self._uploaded = weakref.WeakSet(), weakref.WeakKeyDictionary()
        self._is_timing = False

    def start_again(self):
        self.syncs, self.host_tensors, self.peak = [], [], self.held

    @contextlib.contextmanager
    def timing(self):
        self._is_timing = True
        yield
        self._is_timing = False

    def charge(self, kind, moved, flops=0.0, rate=1.0):
        if self._is_timing:
            self.seconds[kind] += max(LEAST_S, moved / MEMORY_BYTES, flops / rate)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        inputs = tensors_in((args, kwargs))
        on_device = [x for x in inputs if x.is_meta]
        if on_device and (read := self._read_by_host(name, args, kwargs)) is not None:
            return read
        if name.endswith("coalesced_"):  # Gradients and weights travel once a step, and are no micro-batch's cost.
            return FakeWork().boxed()
        result = function(*args, **kwargs)
        outputs = [x for x in tensors_in(result) if x.is_meta]
        if outputs and name == "_to_copy" and not on_device:
            self._uploaded[result.untyped_storage()] = args[0]
            if not kwargs.get("non_blocking"):  # From pageable memory, a copy waits for the stream.
                self.syncs.append(_caller())
        elif outputs and name == "lift_fresh":
            self.syncs.append(_caller())
        elif on_device and any(not x.is_meta and x.ndim for x in inputs):
            self.host_tensors.append(f"{name} in {_caller()}")
        for x in outputs:
            self._hold(x.untyped_storage())
        if (on_device or outputs) and not function.is_view and name not in _FREE:
            self._cost(function, name, args, kwargs, on_device, outputs)
        return result

    def _read_by_host(self, name, args, kwargs):
        """Made-up values, so that the step goes on."""
        if name == "_local_scalar_dense" or (name == "_to_copy" and str(kwargs.get("device")) == "cpu"):
            self.syncs.append(_caller())
            ones = torch.ones(args[0].shape, dtype=args[0].dtype)
            return ones if name == "_to_copy" else ones.item()
        return None

    def _hold(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size):
        self.held -= size

    def _cost(self, function, name, args, kwargs, inputs, outputs):
        moved = sum(map(stored_bytes, inputs + outputs))
        if function.namespace == "c10d":  # Of the largest tensor, all but a rank's own part crosses the links.
            sizes = [x.nbytes for x in inputs]
            self.charge("communication", 0, (max(sizes) - min(sizes)) or 2 * max(sizes), LINK_BYTES)
        elif name in _PRODUCTS:
            left, right = args[1:3] if name.startswith("add") else args[:2]
            share = self.used_share if name == "_grouped_mm" else 1
            flops = 2 * left.numel() * right.shape[-1] * share
            self.charge("products", moved * share, flops, PRODUCT_FLOPS[left.dtype])
        elif "attention" in name:
            is_backward = name.endswith("backward")
            query, key = args[is_backward:][:2]
            if "flash" in name:
                starts = [x for x in inputs if x.dtype == torch.int32][:2]
                queries, keys = (self._uploaded[x.untyped_storage()].diff().double() for x in starts)
                seen = (keys - queries / 2).clamp(max=kwargs.get("window_size_left", np.inf) + 1)
                products = float((queries * seen).sum()) * query[0].numel()
            else:
                products = query.numel() * key.shape[-2]
            rate = self._flash_flops if "flash" in name else MASKED_FLOPS
            self.charge("attention", moved, (10 if is_backward else 4) * products, rate)
        elif name in ("index", "index_select", "gather", "embedding"):
            self.charge("the rest", 2 * outputs[0].nbytes)
        elif name in ("index_add_", "scatter_", "scatter_add_"):
            self.charge("the rest", 3 * inputs[-1].nbytes)
        elif name in ("copy_", "zero_", "fill_") or name.startswith("new_") or name.endswith("_like"):
            self.charge("the rest", moved - stored_bytes(inputs[0]))  # It does not read its first argument.
        else:
            self.charge("the rest", moved)


def _caller():
    """The innermost function outside torch and this file."""
    frames = reversed(traceback.extract_stack())
    frame = next(each for each in frames if "/torch/" not in each.filename and each.filename != __file__)
    return f"{frame.filename.rpartition('/')[2]}:{frame.name}"
