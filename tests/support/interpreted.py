"""A probe of `miles doctor` on a CPU that runs the GPU's branch: Triton's programs in its interpreter."""

import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

from miles.devices.attention import VarlenKernel
from miles.devices.kernels.fused import FusedKernels
from miles.devices.kernels.plain import Kernels
from miles.devices.runtime import Cpu
from miles.doctor import probe


class Interpreted(FusedKernels):
    add_product = Kernels.add_product  # torch has `out_dtype` only on CUDA.


if __name__ == "__main__":
    Cpu.kernels = lambda *_, **__: Interpreted(VarlenKernel())
    probe.main(*sys.argv[1:])
