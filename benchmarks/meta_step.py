"""The CUDA branch of a whole step at a real model's shape, on meta tensors, as the first of several ranks.

It replaces what Megatron takes for a GPU, so it needs a process that has not imported Megatron.
"""

import contextlib
import functools
import gc
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import torch.testing._internal.distributed.fake_pg
from triton import JITFunction

from benchmarks.fla_without_gpu import load_for_hopper
from benchmarks.meta_trace import TRITON_FLOPS, Trace, stored_bytes, tensors_in
from miles.devices import megatron_cpu, runtime
from miles.models.mixers import DeltaNet
from miles.trainer import pack
from miles.trainer.worker import TrainerWorker

_BY_ROWS_IN_USE = ("take_rows", "sum_rows", "add_grouped_product", "add_grouped_biases")
_REWRITING = ("softmax_tile_backward", "add_grouped_biases")


class MetaGpu(runtime.Cuda):
    """A Hopper GPU that computes nothing, among ranks that do not exist."""

    backend, generation, torch_device = "fake", 9, torch.device("meta")

    def __init__(self):
        megatron_cpu.install("meta")

    def upload(self, tensor):
        return tensor.to(self.torch_device, non_blocking=True)

    def empty_cache(self):
        pass

    def offloader(self, scratch):
        return mock.Mock()


@dataclass(frozen=True)
class Launch:
    program: object
    arguments: dict  # With each tensor's type in its place.
    constants: dict  # With the compiler's options.


@dataclass(frozen=True)
class Step:
    trace: Trace  # Its seconds are those of the forward and backward passes.
    micro_batches: int
    state_bytes: int
    leftover_bytes: int  # What the step added to that for good.
    launches: dict[tuple, Launch]


@contextlib.contextmanager
def recorded_launches(on_launch=lambda *_: None):
    """Triton's programs do not run. It gives one launch for each way in which one was called."""
    launches = {}

    def run(program, *positional, grid, warmup, **named):
        given = dict(zip(program.arg_names, positional, strict=False)) | named
        arguments = {each.name: given.pop(each.name) for each in program.params if not each.is_constexpr}
        kinds = tuple(getattr(each, "dtype", type(each)) for each in arguments.values())
        stand_ins = {name: each.dtype if torch.is_tensor(each) else each for name, each in arguments.items()}
        launches.setdefault((program, kinds, *given.items()), Launch(program, stand_ins, given))
        on_launch(program, list(arguments.values()))

    with mock.patch.object(JITFunction, "run", run):
        yield launches


def run_step(spec, datums, world_size, flash="FA4"):
    model = spec.model
    own = max((each.count for each in model.experts), default=0) // spec.layout.ep
    used = model.experts_per_token / spec.layout.ep / min(own, model.experts_per_token) if own else 1.0
    trace, batch = Trace(used, flash), pack(datums, spec, world_size)[0]
    delta_net = load_for_hopper() if any(isinstance(part, DeltaNet) for part in model.parts) else None
    choices = {"choose_flash": lambda *_: flash, "choose_delta_kernel": lambda *_: delta_net}
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(mock.patch.multiple(runtime, Cuda=MetaGpu, **choices))
        launches = stack.enter_context(recorded_launches(functools.partial(_charge_launch, trace)))
        worker = stack.enter_context(contextlib.closing(TrainerWorker(spec, 0, world_size)))
        worker.start(Path(stack.enter_context(tempfile.TemporaryDirectory()), "store"))
        from miles.trainer.rank import network, passes, state

        stack.enter_context(mock.patch.multiple(state, read_weights=mock.Mock(), Checkpointer=mock.Mock()))
        stack.enter_context(mock.patch.object(network.Network, "_find_holders"))
        stack.enter_context(mock.patch.object(passes.Passes, "_run", _timed(trace, passes.Passes._run)))
        worker.onload()
        with trace:
            with torch.device("meta"):
                worker.load(None)
            for optimizer in worker._state.optimizers.values():
                optimizer.zero_grad()
            gc.collect()
            trace.start_again()
            held = trace.held
            worker.train(batch)
            leftover = trace.held - held
    return Step(trace, sum(map(len, batch.updates)), held, leftover, launches)


def _timed(trace, function):
    def timed(*arguments, **options):
        with trace.timing():
            return function(*arguments, **options)

    return timed


def _charge_launch(trace, program, arguments):
    """Each tensor is read or written once, but for those that a program rewrites or picks from."""
    name, tensors = program.__name__, tensors_in(arguments)
    trace.host_tensors += [f"{name}'s arguments" for x in tensors if not x.is_meta]
    sizes = list(map(stored_bytes, tensors))
    has_count = name in _BY_ROWS_IN_USE or (name.startswith("swiglu") and any(x.dtype == torch.int32 for x in tensors))
    share = trace.used_share if has_count else 1
    if name == "add_grouped_product":
        _, left, right, _ = tensors
        flops = 2 * left.numel() * right.shape[1] * share
        trace.charge("products", 2 * sizes[0] + share * sum(sizes[1:]), flops, TRITON_FLOPS)
    elif name == "take_rows":
        trace.charge("the rest", 2 * share * sizes[-1])
    elif name == "sum_rows":
        trace.charge("the rest", share * sizes[0] + sum(sizes[1:]))
    else:
        trace.charge("the rest", share * sum(sizes) + sizes[0] * share * (name in _REWRITING))
