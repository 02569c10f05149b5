"""Runs an unmodified megatron-core 0.16.1 on CPU tensors.

Each Megatron module gets a private view of `torch` in which "cuda" means "cpu". Other code in the process still
sees a machine without a GPU.
"""

import contextlib
import functools
import importlib.machinery
import logging
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange", "empty_like", "zeros_like")


def install() -> None:
    """Call this before Megatron is imported. Calling it again does nothing."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if "megatron.core" in sys.modules:
        raise RuntimeError("megatron.core was imported before its CPU adapter was installed.")
    sys.meta_path.insert(0, _Finder())
    plain_type = torch.Tensor.type
    _replace_for_megatron("cuda", lambda tensor, *_, **__: tensor)
    _replace_for_megatron("record_stream", _nothing)
    # Megatron's optimizers compare `tensor.type()` with strings such as "torch.cuda.FloatTensor".
    _replace_for_megatron("type", lambda tensor, *args, **kwargs: _as_cuda_type(plain_type(tensor, *args, **kwargs)))


def _replace_for_megatron(name: str, replacement: Callable[..., Any]) -> None:
    """A method belongs to the whole process, so it has to look at who calls it."""
    original = getattr(torch.Tensor, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        from_megatron = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.")
        return (replacement if from_megatron else original)(*args, **kwargs)

    setattr(torch.Tensor, name, method)


def _as_cuda_type(result: Any) -> Any:
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _Stream:
    """Stands in for streams and events: work on a CPU is finished when its call returns."""

    __init__ = wait_stream = wait_event = wait = record = synchronize = _nothing

    def record_event(self, event: Any = None) -> "_Stream":
        return self


class _DeviceType(type):
    """Stands in for `torch.device`, both as a constructor and in `isinstance`."""

    def __call__(cls, kind: Any, *index: int) -> torch.device:
        return torch.device("cpu") if str(kind).startswith("cuda") else torch.device(kind, *index)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.device)


def _view(module: types.ModuleType, **overrides: Any) -> types.ModuleType:
    view = types.ModuleType(module.__name__)
    vars(view).update(overrides, __getattr__=functools.partial(getattr, module))
    return view


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


@functools.cache
def _torch_view() -> types.ModuleType:
    cuda = _view(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        device_count=lambda: 1,
        is_current_stream_capturing=lambda: False,
        set_device=_nothing,
        synchronize=_nothing,
        Stream=_Stream,
        Event=_Stream,
        current_stream=_Stream,
        default_stream=_Stream,
        stream=contextlib.nullcontext,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
        random=_view(torch.cuda.random, get_rng_state=lambda *_, **__: torch.get_rng_state()),
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}
    distributed = _view(torch.distributed, all_gather=_all_gather)
    return _view(torch, cuda=cuda, distributed=distributed, device=_DeviceType("device", (), {}), **factories)


def _all_gather(outputs: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, **kwargs: Any) -> Any:
    """Experts under tensor parallelism gather unequal parts, which NCCL takes and gloo does not."""
    if len({output.shape for output in outputs}) == 1:
        return torch.distributed.all_gather(outputs, tensor, group, **kwargs)
    outputs[torch.distributed.get_rank(group)].copy_(tensor)
    for rank, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=rank)
    return None


def _maybe_as_numpy(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    """The original converts only CUDA tensors, and gloo's all-to-all refuses tensors as split sizes."""
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        names = vars(module)
        if names.get("torch") is torch:
            names["torch"] = _torch_view()
        if module.__name__ == "megatron.core.jit":
            module.disable_jit_fuser()  # It needs a C++ compiler, and other modules apply it as they are imported.
        elif module.__name__ == "megatron.core.tensor_parallel.random":
            names["_set_cuda_rng_state"] = lambda state, *_, **__: torch.set_rng_state(state)
            logging.getLogger(module.__name__).addFilter(lambda record: "CPU RNG" not in str(record.msg))
        elif module.__name__ == "megatron.core.transformer.moe.moe_utils":
            names["maybe_move_tensor_to_cpu"] = _maybe_as_numpy


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("megatron."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec
