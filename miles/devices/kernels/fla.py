"""A delta net's kernels for bfloat16 on a GPU, from fla-core. Importing that takes seconds, and opens the GPU."""

import fla.utils
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from miles.devices.delta_rule import CHUNK, Bounds, DeltaKernel

# fla-core 0.6.2 would keep the last few calls' offsets on the device, also through an offload.
fla.utils.FLA_DISABLE_TENSOR_CACHE = True


class FlaKernel(DeltaKernel):
    """Its kernels are built and tuned for the heads' sizes and the inputs' types, and not again for new lengths."""

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        return causal_conv1d(x[None], taps, activation="silu")[0].squeeze(0)

    def recur(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, states: Tensor, bounds: Bounds
    ) -> tuple[Tensor, Tensor]:
        result, last = chunk_gated_delta_rule(
            *(x[None] for x in (query, key, value, decay, strength)),
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=bounds.on_device,
            # fla-core 0.6.2 can work these out from `cu_seqlens_cpu`, but its upload of them waits for the device.
            chunk_indices=bounds.chunks,
            chunk_size=CHUNK,
        )
        return result.squeeze(0), last
