"""The Triton programs behind `fused`. Each computes in float32, and addresses rows in 64 bits.

An argument that is None is a constant, so that its branch is not built.
"""

import triton
import triton.language as tl

_VERY_LOW = tl.constexpr(-1e30)  # In place of minus infinity, which would give NaN when multiplied by 0.


@triton.jit
def _read(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _own_rows(ROWS: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def norm(x, residual, weight, normed, total, scale, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, row * WIDTH + columns
    values = _read(x + places, inside)
    if residual is not None:
        rounded = (values + _read(residual + places, inside)).to(total.dtype.element_ty)
        tl.store(total + places, rounded, inside)
        values = rounded.to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(scale + row, factor)
    tl.store(normed + places, values * factor * _read(weight + columns, inside), inside)


@triton.jit(do_not_specialize=["length"])
def norm_backward(
    grad, total_grad, total, weight, scale, result, weight_grads, length,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weights = _read(weight + columns, columns < WIDTH)
    weight_grad = tl.zeros([BLOCK], tl.float32)
    for step in range(ROWS):
        row = program * ROWS + step
        inside, places = (columns < WIDTH) & (row < length), row * WIDTH + columns
        factor, incoming = _read(scale + row, row < length), _read(grad + places, inside)
        unit = _read(total + places, inside) * factor
        weight_grad += incoming * unit
        incoming *= weights
        outgoing = (incoming - unit * (tl.sum(incoming * unit) / WIDTH)) * factor
        if total_grad is not None:
            outgoing += _read(total_grad + places, inside)
        tl.store(result + places, outgoing, inside)
    tl.store(weight_grads + program * WIDTH + columns, weight_grad, columns < WIDTH)


@triton.jit
def _read_halves(pointers, mask, HALF: tl.constexpr):
    return _read(pointers, mask), _read(pointers + HALF, mask)


@triton.jit
def _inverse_rms(first, second, eps, HALF: tl.constexpr):
    return tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)


@triton.jit(do_not_specialize=["length"])
def rotate(
    x, weight, cos, sin, result, eps, length,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. `STRIDE` is between the tokens of `x`."""
    rows, columns = _own_rows(ROWS), tl.arange(0, BLOCK)[None, :]
    tokens, inside = rows // HEADS, (rows < length) & (columns < HALF)
    first, second = _read_halves(x + tokens * STRIDE + rows % HEADS * (2 * HALF) + columns, inside, HALF)
    if weight is not None:
        factor = _inverse_rms(first, second, eps, HALF)
        first_weights, second_weights = _read_halves(weight + columns, columns < HALF, HALF)
        first, second = first * factor * first_weights, second * factor * second_weights
    cosines, sines = _read(cos + tokens * (2 * HALF) + columns, inside), _read(sin + tokens * HALF + columns, inside)
    target = result + rows * (2 * HALF) + columns
    tl.store(target, first * cosines - second * sines, inside)
    tl.store(target + HALF, second * cosines + first * sines, inside)


@triton.jit(do_not_specialize=["length"])
def rotate_backward(
    grad, x, weight, cos, sin, result, weight_grads, eps, length,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """`STRIDE` is between the tokens of both `x` and `result`."""
    rows, columns = _own_rows(ROWS), tl.arange(0, BLOCK)[None, :]
    tokens, inside = rows // HEADS, (rows < length) & (columns < HALF)
    places = tokens * STRIDE + rows % HEADS * (2 * HALF) + columns
    cosines, sines = _read(cos + tokens * (2 * HALF) + columns, inside), _read(sin + tokens * HALF + columns, inside)
    upper, lower = _read_halves(grad + rows * (2 * HALF) + columns, inside, HALF)
    first, second = upper * cosines + lower * sines, lower * cosines - upper * sines
    if weight is not None:
        first_unit, second_unit = _read_halves(x + places, inside, HALF)
        factor = _inverse_rms(first_unit, second_unit, eps, HALF)
        first_unit, second_unit = first_unit * factor, second_unit * factor
        own = weight_grads + tl.program_id(0).to(tl.int64) * (2 * HALF) + columns
        tl.store(own, tl.sum(first * first_unit, 0, keep_dims=True), columns < HALF)
        tl.store(own + HALF, tl.sum(second * second_unit, 0, keep_dims=True), columns < HALF)
        first_weights, second_weights = _read_halves(weight + columns, columns < HALF, HALF)
        first, second = first * first_weights, second * second_weights
        along = tl.sum(first * first_unit + second * second_unit, 1, keep_dims=True) / (2 * HALF)
        first, second = (first - first_unit * along) * factor, (second - second_unit * along) * factor
    tl.store(result + places, first, inside)
    tl.store(result + places + HALF, second, inside)


@triton.jit
def _opened(gate, up, SLOPE: tl.constexpr, CUBIC: tl.constexpr, OFFSET: tl.constexpr, LIMIT: tl.constexpr):
    """The three factors of an `Activation`."""
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    return gate, tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate)), up + OFFSET


@triton.jit(do_not_specialize=["length"])
def swiglu(
    gate_and_up, shares, count, result, length, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, OFFSET: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    if count is not None:
        length = tl.load(count)
    if tl.program_id(0) * ROWS < length:
        rows = _own_rows(ROWS)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            inside = (rows < length) & (columns < WIDTH)
            gate, up = _read_halves(gate_and_up + rows * (2 * WIDTH) + columns, inside, WIDTH)
            gate, opening, up = _opened(gate, up, SLOPE, CUBIC, OFFSET, LIMIT)
            values = gate * opening * up
            if shares is not None:
                values *= _read(shares + rows, rows < length)
            tl.store(result + rows * WIDTH + columns, values, inside)


@triton.jit(do_not_specialize=["length"])
def swiglu_backward(
    grad, gate_and_up, shares, count, result, shares_grad, length,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, OFFSET: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    if count is not None:
        length = tl.load(count)
    if tl.program_id(0) * ROWS < length:
        rows, products = _own_rows(ROWS), tl.zeros([ROWS, BLOCK], tl.float32)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            inside, places = (rows < length) & (columns < WIDTH), rows * (2 * WIDTH) + columns
            given_gate, given_up = _read_halves(gate_and_up + places, inside, WIDTH)
            gate, opening, up = _opened(given_gate, given_up, SLOPE, CUBIC, OFFSET, LIMIT)
            incoming = _read(grad + rows * WIDTH + columns, inside)
            if shares is not None:
                products += incoming * gate * opening * up
                incoming *= _read(shares + rows, rows < length)
            gate_grad = incoming * up * opening * (1 + gate * (1 - opening) * (SLOPE + 3 * CUBIC * gate * gate))
            up_grad = incoming * gate * opening
            if LIMIT is not None:
                gate_grad = tl.where(given_gate > LIMIT, 0.0, gate_grad)
                up_grad = tl.where(tl.abs(given_up) > LIMIT, 0.0, up_grad)
            tl.store(result + places, gate_grad, inside)
            tl.store(result + places + WIDTH, up_grad, inside)
        if shares is not None:
            tl.store(shares_grad + rows, tl.sum(products, 1, keep_dims=True), rows < length)


@triton.jit
def softmax_tile(logits, normalizer, entropy, coldness, width, BLOCK: tl.constexpr):
    """Keeps the sums of e and of e * log e over a row so far, where e is exp(logit - the largest so far)."""
    row = tl.program_id(0).to(tl.int64)
    largest, total, weighted = tl.full([], _VERY_LOW, tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.where(columns < width, _read(logits + row * width + columns, columns < width) * coldness, _VERY_LOW)
        before, largest = largest, tl.maximum(largest, tl.max(values))
        shrink, exponentials = tl.exp(before - largest), tl.exp(values - largest)
        if entropy is not None:
            weighted = shrink * (weighted + (before - largest) * total) + tl.sum(exponentials * (values - largest))
        total = shrink * total + tl.sum(exponentials)
    tl.store(normalizer + row, tl.log(total) + largest)
    if entropy is not None:
        tl.store(entropy + row, tl.log(total) - weighted / total)


@triton.jit(do_not_specialize=["first"])
def softmax_tile_backward(
    logits, normalizer, of_row, of_entropy, targets, of_target, row_starts, coldness, first, width, BLOCK: tl.constexpr
):
    """A target's own term is added before rounding. For a likely token, it nearly cancels the rest."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places = columns < width, logits + row * width + columns
    logprobs = _read(places, inside) * coldness - tl.load(normalizer + row)
    pull = tl.load(of_row + row)
    if of_entropy is not None:
        pull = pull + tl.load(of_entropy + row) * logprobs
    result = -tl.exp(logprobs) * pull
    for index in range(tl.load(row_starts + row), tl.load(row_starts + row + 1)):
        result += tl.where(first + columns == tl.load(targets + index), tl.load(of_target + index), 0.0)
    tl.store(places, result, inside)


@triton.jit
def take_rows(x, index, count, result, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    length = tl.load(count)
    if tl.program_id(0) * ROWS < length:
        rows = _own_rows(ROWS)
        sources = tl.load(index + rows, rows < length, 0)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            inside = (rows < length) & (columns < WIDTH)
            tl.store(result + rows * WIDTH + columns, tl.load(x + sources * WIDTH + columns, inside), inside)


@triton.jit
def sum_rows(rows, places, count, result, TERMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    length, total = tl.load(count), tl.zeros([BLOCK], tl.float32)
    for term in tl.static_range(TERMS):
        source = tl.load(places + row * TERMS + term)
        total += _read(rows + source * WIDTH + columns, (columns < WIDTH) & (source < length))
    tl.store(result + row * WIDTH + columns, total, columns < WIDTH)


@triton.jit
def add_grouped_biases(
    x, biases, ends,
    GROUPS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A row's group is the number of groups that end before it."""
    length = tl.load(ends + GROUPS - 1)
    if tl.program_id(0) * ROWS < length:
        rows, slots = _own_rows(ROWS), tl.arange(0, SLOTS)[None, :]
        groups = tl.sum((tl.load(ends + slots, slots < GROUPS, length) <= rows).to(tl.int32), 1, keep_dims=True)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            inside, places = (rows < length) & (columns < WIDTH), x + rows * WIDTH + columns
            tl.store(places, _read(places, inside) + _read(biases + groups * WIDTH + columns, inside), inside)


@triton.jit
def add_grouped_product(
    totals, left, right, ends, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
):
    """A program has one square of one group's matrix, and goes down that group's rows."""
    group = tl.program_id(2)
    first, stop = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    across, down = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if first < stop:
        total = tl.zeros([BLOCK, BLOCK], tl.float32)
        for start in range(first, stop, ROWS):
            rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            lefts = tl.load(left + rows * HEIGHT + down[None, :], (rows < stop) & (down[None, :] < HEIGHT), 0.0)
            rights = tl.load(right + rows * WIDTH + across[None, :], (rows < stop) & (across[None, :] < WIDTH), 0.0)
            total = tl.dot(tl.trans(lefts), rights, total)
        target = totals + (group.to(tl.int64) * HEIGHT + down[:, None]) * WIDTH + across[None, :]
        inside = (down[:, None] < HEIGHT) & (across[None, :] < WIDTH)
        tl.store(target, tl.load(target, inside) + total, inside)
