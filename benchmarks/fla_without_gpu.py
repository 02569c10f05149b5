"""fla-core on a machine without a GPU, for Triton's interpreter and for meta tensors."""

import sys
import types
from pathlib import Path
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner

from miles.devices.delta_check import load_fla

# In the cpu set, `scripts/setup.sh --dev` puts it here, where transformers does not find it.
ASIDE = str(Path(sys.prefix, "miles-setup", "fla-core"))
HOPPER, HOPPER_SHARED_BYTES = GPUTarget("cuda", 90, 32), 227 << 10


def load_untuned():
    """Each kernel takes its first configuration, where a GPU would time them all."""
    if ASIDE not in sys.path:
        sys.path.append(ASIDE)
        Autotuner.run = _run_first
    return load_fla()


def load_for_hopper():
    """fla-core chooses its precisions and tiles as it is imported."""
    utils = types.SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": HOPPER_SHARED_BYTES})
    hopper = types.SimpleNamespace(get_current_target=lambda: HOPPER, utils=utils)
    card = {"get_device_name": lambda *_: "NVIDIA H100", "get_device_capability": lambda *_: (9, 0)}
    with mock.patch.object(driver, "_active", hopper), mock.patch.multiple(torch.cuda, device_count=lambda: 1, **card):
        kernel = load_untuned()
    sys.modules["fla.ops.common.chunk_o"].check_shared_mem = lambda *_: True  # This it asks again at a launch.
    return kernel


def _run_first(tuner, *arguments, **options):
    tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
    return tuner.fn.run(*arguments, **options, **tuner.prune_configs(options)[0].all_kwargs())
