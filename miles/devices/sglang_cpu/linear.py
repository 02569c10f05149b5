"""A linear layer for a few tokens, which multiplies each of a weight's rows while the next come from memory.

MKL and oneDNN are made for operands that are used many times. Here they first wait for the weight and then compute, and
which of their routes that takes depends on the processor's maker.
"""

import torch
from torch import Tensor

from miles.devices.jit import LANES, ROWS, Floats, Int, Kernel, Program, Vector

MOST_TOKENS = 256  # With more, torch's own product is as fast.
_PARTS_PER_THREAD = 6


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32. A token's bits depend neither on the other tokens nor on the number of threads."""
    (tokens, depth), outputs = x.shape, len(weight)
    assert weight.shape == (outputs, depth)
    count, result = -(-tokens // LANES), x.new_empty(tokens, outputs)
    panels = x.new_empty(count, depth, LANES)
    _transpose(count, x.contiguous(), panels, tokens, depth)
    share = -(-outputs // (ROWS * _PARTS_PER_THREAD * torch.get_num_threads())) * ROWS
    _multiply(-(-outputs // share), weight, panels, result, tokens, depth, outputs, share, -(-ROWS // max(1, count)))
    return result


@Kernel
def _transpose(program: Program, x: Floats, panels: Floats, tokens: Int, depth: Int) -> None:
    first = program.part * LANES
    program.transpose(x + first * depth, depth, tokens - first, depth, panels + first * depth)


@Kernel
def _multiply(
    program: Program,
    weight: Floats,
    panels: Floats,
    result: Floats,
    tokens: Int,
    depth: Int,
    outputs: Int,
    share: Int,
    pace: Int,
) -> None:
    """A part is `share` of the weight's rows. The next tile's are fetched meanwhile, `pace` floats at each step."""
    start = program.part * share
    with program.loop(start, (start + share).at_most(outputs), ROWS) as first, program.loop(0, tokens, LANES) as token:
        numbers = [(first + row).at_most(outputs - 1) for row in range(ROWS)]
        ahead = weight + (first + ROWS) * depth + token // LANES * depth * pace

        def column(k: Int) -> Vector:
            (ahead + k * pace).prefetch()
            return (panels + token * depth + k * LANES).load(LANES)

        tile = program.tile([weight + number * depth for number in numbers], 1, column, depth, LANES)
        with program.loop(0, (tokens - token).at_most(LANES)) as lane:
            for row, number in enumerate(numbers):
                (result + (token + lane) * outputs + number).store((tile + row * LANES + lane).load())
