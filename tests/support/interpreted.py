"""A probe of `miles doctor` on a CPU that runs the GPU's branch: Triton's programs in its interpreter."""

import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl

from benchmarks.fla_without_gpu import load_untuned
from miles.devices import attention
from miles.devices.delta_check import DeltaUse
from miles.devices.kernels.fused import FusedKernels
from miles.devices.kernels.plain import Kernels
from miles.devices.runtime import Cpu
from miles.doctor import probe
from tests.support.plain_flash import PlainFlash


class Interpreted(FusedKernels):
    add_product = Kernels.add_product  # torch has `out_dtype` only on CUDA.


def kernels(_, dtype, uses, *__):
    if not any(isinstance(use, DeltaUse) for use in uses):
        return Interpreted(attention.FlashKernel())
    delta_net = load_untuned()
    # Triton 3.7's interpreter counts a loop in Python's integers, and these kernels call a tensor's methods on them.
    sys.modules["fla.ops.common.chunk_delta_h"].range = lambda *ends: (tl.cast(i, tl.int32) for i in range(*ends))
    return Interpreted(attention.FlashKernel(), delta_net)


if __name__ == "__main__":
    Cpu.kernels, attention._aten = kernels, PlainFlash
    probe.main(*sys.argv[1:])
