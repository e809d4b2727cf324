"""Try a GPU kernel on a little made-up data before it is trusted with a user's."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import array_api_compat.numpy as xp
import numpy as np

from ...core.arrays import Array
from ...core.errors import Unavailable
from ...core.kernels import reference
from ...core.kernels.kernel import Batch, Buffer, Kernel, Launcher
from ...core.kernels.ops import Ops
from ...core.quantization.formats import RESIDUAL
from ..host import reinterpret
from .templates import CHUNK

#: Each tensor's size, and its offset in a larger array: a whole chunk and a tail, a short misaligned
#: tensor, and whole blocks. Only the last has no NaN or infinity in its gradient.
_TENSORS = ((CHUNK + 261, 8), (71, 9), (512, 8))
#: The same for a factored kernel, and its matrices: the last tensor has two tiles each way.
_STACKS = ((5 * 13 * 67, 8), (8 * 3 * 3, 9), (65 * 260, 8))
_MATRIX_SHAPES = ((13, 67), (3, 3), (65, 260))
#: Fills the margins around each tensor, to show a write out of bounds.
_GUARD = 77
#: One unit in the last place is allowed, as a rounding may fall either way.
_TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 2**-9, "bfloat16": 2**-6, "int32": 1e-4}


class _Scalars(dict[str, float]):
    """Gives any scalar a value of its own, between 0.3 and 0.7, and the step 3."""

    def __missing__(self, name: str) -> float:
        return 3 if name == "step" else 0.3 + zlib.crc32(name.encode()) % 64 / 160


def _sample(rng: np.random.Generator, buffer: Buffer, length: int, finite: bool) -> Any:
    if buffer.examples:
        return rng.choice(buffer.examples, length).astype(buffer.held_as)
    if buffer.factored:
        return rng.uniform(0.5, 2, length).astype(buffer.element)
    if "float" not in buffer.element:
        return rng.integers(0, 256, length).astype(buffer.held_as)
    values = rng.uniform(0.01, 0.02, length) if buffer.per == "block" else rng.normal(size=length)
    values = np.abs(values) if buffer.role == "state" else values
    if buffer.role == "gradient" and not finite:
        values[[length // 2, -1]] = np.nan, np.inf  # The fast loop hands over within a chunk.
    if buffer.element == "bfloat16":
        return (values.astype(np.float32).view(np.int32) >> 16).astype(np.int16)
    return values.astype(buffer.element).view(buffer.held_as)


def _values(stored: Any, buffer: Buffer) -> Any:
    """Return a buffer as the portable path takes it: 16-bit floats widened, the rest as stored."""
    if buffer.element == "bfloat16":
        return (stored.astype(np.int32) << 16).view(np.float32)
    return stored.view(np.float16).astype(np.float32) if buffer.element == "float16" else stored


def _agree(got: Any, expected: Any, name: str, buffer: Buffer) -> bool:
    if name.endswith(RESIDUAL):  # It wraps, and shows float32's rounding where terms cancel.
        return bool(np.mean(np.abs((got - expected).astype(np.int32)) > 1) < 0.05)
    if buffer.element in _TOLERANCES:
        tolerance = _TOLERANCES[buffer.element]
        finite = np.abs(expected[np.isfinite(expected)])
        typical = float(np.median(finite)) if finite.size else 0
        floor = 64 if buffer.element == "int32" else tolerance * typical
        return bool(np.allclose(got, expected, rtol=tolerance, atol=floor + 1e-12, equal_nan=True))
    a, b = (reference.widen(Ops(xp), codes, buffer) for codes in (got, expected))
    return bool(np.abs(a - b).max() <= 1 and np.mean(a != b) < 0.05)


def _has_same_codes(kernel: Kernel, got: Any, expected: Any, size: int) -> Any:
    """The elements whose packed codes agree. Where one does not, the weight's correction differs too."""
    same = np.ones(size, bool)
    for name in expected:
        if (buffer := kernel.buffers[name]).packed:
            a, b = (reference.widen(Ops(xp), it[name], buffer)[:size] for it in (got, expected))
            same &= a == b
    return same


def probe(
    kernel: Kernel,
    launch: Launcher,
    upload: Callable[[Any], Array],
    download: Callable[[Array], Any],
) -> None:
    """Raises `Unavailable` unless `launch` does what the portable path does, and nothing else."""
    rng, scalars, keys = np.random.default_rng(0), _Scalars(), [12345, 7, 99]
    tensors = _STACKS if kernel.factored else _TENSORS
    has_packed_codes = any(it.packed for it in kernel.buffers.values())
    sizes, shapes = [size for size, _ in tensors], _MATRIX_SHAPES
    given = [
        {
            name: _sample(rng, b, b.length(size, kernel.block, shape), size == sizes[-1])
            for name, b in kernel.buffers.items()
        }
        for size, shape in zip(sizes, shapes)
    ]
    padded = [
        {name: upload(np.pad(x, margin, constant_values=_GUARD)) for name, x in arrays.items()}
        for arrays, (_, margin) in zip(given, tensors)
    ]
    columns = {
        name: [arrays[name][margin:-margin] for arrays, (_, margin) in zip(padded, tensors)]
        for name in kernel.buffers
    }
    totals = launch(Batch(sizes, columns, [scalars], [0] * len(keys), keys, matrix_shapes=shapes))
    sums = np.split(download(totals.partials), totals.ends[:-1]) if totals else []

    def require(good: bool, what: str) -> None:
        if not good:
            raise Unavailable(
                f"in a trial run, the kernel's {what} differed from the portable path's"
            )

    for tensor, (size, margin) in enumerate(tensors):
        inputs = {name: _values(x, kernel.buffers[name]) for name, x in given[tensor].items()}
        with np.errstate(all="ignore"):
            outputs, expected = reference.evaluate(
                Ops(xp, reinterpret),
                kernel,
                inputs,
                size,
                keys[tensor],
                scalars,
                None,
                shapes[tensor],
            )
            results = {name: download(x) for name, x in padded[tensor].items()}
            written = {name: results[name][margin:-margin] for name in outputs}
            is_alike = _has_same_codes(kernel, written, outputs, size)
            for name, buffer in kernel.buffers.items():
                whole = results[name]
                require(
                    bool(np.all(np.r_[whole[:margin], whole[-margin:]] == _GUARD)),
                    f"reach in {name!r}",
                )
                got = _values(whole[margin:-margin], buffer)
                wanted = outputs.get(name, inputs[name])
                if buffer.per == "element" and not buffer.packed:
                    got, wanted = got[is_alike], wanted[is_alike]
                if buffer.element == "float64" and has_packed_codes:
                    buffer = dataclasses.replace(buffer, element="float32")  # As its correction is.
                require(_agree(got, wanted, name, buffer), repr(name))
            if totals:  # A sum of squares that has left float32's range is not used.
                usable = (np.array(expected) < 1e30) & (
                    (np.array(expected) > 1e-30) | (np.array(expected) == 0)
                )
                close = np.isclose(sums[tensor].sum(axis=0), expected, rtol=1e-3, atol=1e-30)
                require(bool(np.all(close | ~usable)), "totals")
