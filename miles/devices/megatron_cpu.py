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


def install(device: str = "cpu") -> None:
    """Call this before Megatron is imported. Calling it again does nothing. With "meta", it computes only shapes."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if "megatron.core" in sys.modules:
        raise RuntimeError("megatron.core was imported before its CPU adapter was installed.")
    sys.meta_path.insert(0, _Finder(_torch_view(torch.device(device))))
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
    return f"torch.cuda.{result.rpartition('.')[2]}" if isinstance(result, str) else result


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _Stream:
    """A stand-in for streams and events: work on a CPU is finished when its call returns."""

    __init__ = wait_stream = wait_event = wait = record = synchronize = _nothing

    def record_event(self, event: Any = None) -> "_Stream":
        return self


class _DeviceType(type):
    """A stand-in for `torch.device`, both as a constructor and in `isinstance`."""

    target: torch.device

    def __call__(cls, kind: Any, *index: int) -> torch.device:
        return cls.target if str(kind).startswith("cuda") else torch.device(kind, *index)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.device)


def _view(module: types.ModuleType, **overrides: Any) -> types.ModuleType:
    view = types.ModuleType(module.__name__)
    vars(view).update(overrides, __getattr__=functools.partial(getattr, module))
    return view


def _on(device: torch.device, factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = device
        return factory(*args, **kwargs)

    return create


def _torch_view(device: torch.device) -> types.ModuleType:
    cuda = _view(
        torch.cuda,
        current_device=lambda: device,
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
    factories = {name: _on(device, getattr(torch, name)) for name in _FACTORIES}
    return _view(torch, cuda=cuda, device=_DeviceType("device", (), {"target": device}), **factories)


class _Loader(importlib.machinery.SourceFileLoader):
    """A loader that gives a Megatron module the view in place of `torch`."""

    view: types.ModuleType

    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        names = vars(module)
        if names.get("torch") is torch:
            names["torch"] = self.view
        if module.__name__ == "megatron.core.jit":
            module.disable_jit_fuser()  # It needs a C++ compiler, and other modules apply it as they are imported.
        elif module.__name__ == "megatron.core.tensor_parallel.random":
            names["_set_cuda_rng_state"] = lambda state, *_, **__: torch.set_rng_state(state)
            logging.getLogger(module.__name__).addFilter(lambda record: "CPU RNG" not in str(record.msg))


class _Finder:
    """An import hook that has Megatron's modules loaded by `_Loader`."""

    def __init__(self, view: types.ModuleType) -> None:
        self._view = view

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("megatron."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = loader = _Loader(name, spec.origin)
            loader.view = self._view
        return spec
