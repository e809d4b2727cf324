"""The Triton functions that are the same for every kernel."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .layout import Work

_END, _ADD_END, _OFFSET, _PARTS, _ENTRIES = (tl.constexpr(int(it)) for it in Work)
_WIDTH = tl.constexpr(len(Work))

if triton.knobs.runtime.interpret:  # The interpreter has no libdevice.

    def nearest(x: tl.tensor) -> tl.tensor:
        """Round to the nearest integer, and ties to even."""
        shift = tl.full((), 2.0**x.dtype.fp_mantissa_width, x.dtype)
        shift = tl.where(x < 0, -shift, shift)
        return tl.where(tl.abs(x) < tl.abs(shift), x + shift - shift, x)

else:

    @triton.jit
    def nearest(x: tl.tensor) -> tl.tensor:
        return libdevice.nearbyint(x)


@triton.jit
def locate(ends: tl.tensor, tensors: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's tensor, and its number among that tensor's programs."""
    program = tl.program_id(0)
    tensor = 0
    last = tensors - 1
    while tensor < last:
        middle = (tensor + last) >> 1
        is_past = tl.load(ends + middle * _WIDTH) <= program
        tensor = tl.where(is_past, middle + 1, tensor)
        last = tl.where(is_past, last, middle)
    return tensor, program - tl.load(ends + (tensor - 1) * _WIDTH, mask=tensor > 0, other=0)


@triton.jit(do_not_specialize=["tensors", "width", "column"])
def add_parts(
    table: tl.tensor,
    work: tl.tensor,
    partials: tl.tensor,
    tensors: tl.tensor,
    width: tl.tensor,
    column: tl.tensor,
    RESULT: tl.constexpr,
    WIDEST: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Add up partial sums in a fixed order, and store them at the address in `column` of `table`."""
    tensor, number = locate(work + _ADD_END, tensors)
    work += tensor * _WIDTH
    parts = tl.load(work + _PARTS)
    entries = tl.load(work + _ENTRIES)
    entry = number * ACROSS + tl.arange(0, ACROSS)[None, :]
    partials += tl.load(work + _OFFSET)
    sums = tl.full((DOWN, ACROSS), 0, WIDEST)
    first = tl.full((), 0, tl.int64)
    while first < parts:
        part = first + tl.arange(0, DOWN)[:, None]
        is_inside = (part < parts) & (entry < entries)
        sums += tl.load(partials + part * entries + entry, mask=is_inside, other=0).to(WIDEST)
        first += DOWN
    address = tl.load(table + tensor * width + column)
    result = address.to(tl.pointer_type(RESULT)) + entry
    is_wanted = entry < tl.where(address == 0, 0, entries)
    tl.store(result, tl.sum(sums, 0, keep_dims=True).to(RESULT), mask=is_wanted)


# The functions of hyperparameters that Triton's language lacks. They run once for each tensor.


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """Near zero it takes the series, as exp(x) - 1 would cancel."""
    series = 1 + x / 14
    for n in tl.static_range(13, 1, -1):
        series = 1 + x / n * series
    return tl.where(tl.abs(x) < 0.35, x * series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """One step of Newton's method restores the digits that 1 + x loses."""
    guess = tl.log(1 + x)
    return tl.where(tl.abs(x) < 0.3, guess - (expm1(guess) - x) / (1 + x), guess)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    t = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, t, -t) / (t + 2)


@triton.jit
def hypot(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    large = tl.where(tl.abs(x) < tl.abs(y), tl.abs(y), tl.abs(x))
    scale = tl.where((large > 0) & (large < float("inf")), large, 1)
    return scale * tl.sqrt((x / scale) * (x / scale) + (y / scale) * (y / scale))


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    is_whole = tl.floor(y) == y
    size = tl.where(y == 0, 1, tl.exp(y * tl.log(tl.where(is_whole, tl.abs(x), x))))
    return tl.where((x < 0) & (tl.floor(y * 0.5) * 2 != y), -size, size)
