"""The gradient store: each parameter's sum of gradients, on its device or offloaded."""

import dataclasses
import functools
import math
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from ..arrays import Array, Scalar, dtype_name
from ..checks import as_float
from ..kernels.kernel import Totals
from ..kernels.norms import NORM_TOTALS, compute_dtype, norm_from
from ..kernels.ops import SCALARS, is_number
from ..quantization.gradients import BLOCK, GradientEncoding
from ..quantization.rounding import FLOAT32_MAX, noise_key
from ..runtime.batches import run_one
from ..runtime.device import Device, device_of, to_host
from ..runtime.offload import Arena, ArraySpec, is_reachable, refuse_fork
from ..runtime.placement import Offload, Place, parse_offload
from ..runtime.sparse import dense
from ..state.estimate import MemoryEstimate, estimate_gradient
from ..state.placement import reserve
from .kernels import add_kernel, decode_kernel

GradientFormat: TypeAlias = Literal["fp32", "bf16", "int8"]
#: An int8 sum's error grows with the square root of its micro-batches. Past this many it gains a
#: residual byte.
_WITHOUT_RESIDUAL = 32


class SumLayout(NamedTuple):
    shape: tuple[int, ...]
    #: The dtype that the sum is computed in.
    dtype: str
    encoding: GradientEncoding

    def after(self, micro_batches: float) -> "SumLayout":
        """Return the layout of a sum of this many micro-batches."""
        if self.encoding.format != "int8" or micro_batches <= _WITHOUT_RESIDUAL:
            return self
        return self._replace(encoding=dataclasses.replace(self.encoding, has_residual=True))

    @property
    def specs(self) -> dict[str, ArraySpec]:
        """The length and dtype of each array."""
        size, buffers = math.prod(self.shape), self.encoding.buffers
        return {name: (it.length(size, BLOCK), it.held_as) for name, it in buffers.items()}


class GradientSum:
    """One parameter's sum of gradients, which a step takes in place of the gradient.

    Its value is `factor` times the decoded arrays. No method waits for a GPU.
    """

    def __init__(
        self, device: Device, layout: SumLayout, offload: Offload | None, arena: Arena | None
    ) -> None:
        self.device, self.layout, self.offload = device, layout, offload
        self.shape, self.dtype, self.encoding = layout
        #: Whether a fused kernel can use the arrays in place.
        self.is_direct = is_reachable(device, offload)
        self._size = math.prod(self.shape)
        self._process = os.getpid()
        self.arrays: dict[str, Array] = {}
        #: The arrays' addresses, if they are offloaded and the device uses them in place.
        self.addresses: dict[str, int] = {}
        self._allocate(layout.specs, arena)
        self._half_grids: Array = None
        self.clear()

    def _allocate(self, specs: Mapping[str, ArraySpec], arena: Arena | None) -> None:
        for name, spec in specs.items():
            self.arrays[name] = array = arena.zeros(spec) if arena else self.device.zeros(*spec)
            if arena and self.is_direct and (memory := self.device.host.backend.memory):
                self.addresses[name] = memory.address(array)

    def clear(self) -> None:
        """Set the sum to zero, and keep its memory."""
        #: The number of gradients in it. At zero, the arrays' values mean nothing.
        self.count = 0
        #: The product of the `scale` calls that have not been applied: a number, or a 0-d array on
        #: the device.
        self.factor: Scalar = 1.0
        self._writes = 0
        #: Whether the last write was made in a graph's capture, so that each replay makes it again.
        self.is_written_by_graph = False
        #: The encoding of the last write. A step reads the sum without its residual.
        self._written: GradientEncoding | None = None
        #: The `NORM_TOTALS` of the last write, and their values once `_read_totals` has read them.
        self._totals: Totals | None = None
        self._measured: tuple[float, float] | None = 0.0, 0.0

    def add(self, grad: Array, weight: float, key: int, steps: Scalar) -> None:
        """Add `weight` times a gradient. `key` and the count of `steps` seed the rounding noise."""
        self._write(self._written, self.count + 1, grad, weight, key, steps)

    def assign(self, grad: Array, key: int, steps: Scalar) -> None:
        """Replace the sum by this gradient. `key` and `steps` are as for `add`."""
        self._write(None, max(self.count, 1), grad, 1.0, key, steps)

    def _write(
        self,
        old: GradientEncoding | None,
        count: int,
        grad: Array,
        weight: float,
        key: int,
        steps: Scalar,
    ) -> None:
        """Store a sum of `count` gradients. With no `old` encoding, the present one is dropped."""
        if self.offload and self.offload.place == "disk":
            refuse_fork(self._process)
        layout = self.layout.after(count)
        if layout.encoding.buffers.keys() - self.arrays.keys():
            specs = {name: it for name, it in layout.specs.items() if name not in self.arrays}
            self._allocate(specs, self.offload and Arena(self.device, self.offload, specs.values()))
        with self.device.guard():
            arrays = {**self.arrays, "addend": dense(self.device, grad)}
        kernel = add_kernel(old, layout.encoding, dtype_name(grad))
        scalars = {"weight": weight, "factor": self.factor, "steps": steps, "writes": self._writes}
        # Under one key, successive ticks' noise is correlated, and that would bias a short sum.
        key = noise_key(key, str(self._writes))
        totals = run_one(self.device, kernel, arrays, self._size, scalars, key, self.addresses)
        self.arrays = {name: arrays[name] for name in self.arrays}
        self._totals, self.factor, self._writes = totals, 1.0, self._writes + 1
        self.count, self._written = count, layout.encoding
        self.is_written_by_graph = self.device.is_capturing()
        self._measured = None if totals else (0.0, 0.0)

    def scale(self, factor: Scalar) -> None:
        """Multiply the sum by a number or a 0-d array, with no pass over its elements."""
        device = self.device
        if is_number(factor) or not (device.runs_ahead and device.holds(factor)):
            self.factor = self.factor * float(factor)
        else:
            with device.guard():
                self.factor = self.factor * device.xp.astype(
                    factor, getattr(device.xp, device.widest_float)
                )

    def norm(self) -> Array:
        """The L2 norm, as a 0-d array on the device. It is infinite if any element is not finite."""
        device, xp = self.device, self.device.xp
        norms, _ = measure_sums(device, [self])
        with device.guard():
            norm = norms[0]
            if is_number(norm):
                norm = norm if self.dtype == "float64" or norm <= FLOAT32_MAX else math.inf
                return xp.full((), norm, dtype=getattr(xp, self.dtype), device=device.native)
            return xp.astype(norm, getattr(xp, self.dtype))

    def arrays_for(self, block: int) -> dict[str, Array]:
        """The arrays, for a kernel with blocks of this length."""
        if block == BLOCK or "grad_grid" not in self.arrays:
            return self.arrays
        words, halves = self.arrays["grad_grid"], self._half_grids
        if halves is None:
            xp, bitcast = (owner := device_of(words)).xp, owner.backend.bitcast
            with owner.guard():
                if bitcast and owner.backend.memory:
                    halves = self._half_grids = bitcast(words, xp.int16)
                else:
                    halves = xp.repeat(xp.astype(words >> 16, xp.int16), 2)
        return {**self.arrays, "grad_grid": halves}

    def decode(self, factor: float = 1.0, dtype: str | None = None) -> Array:
        """The sum times `factor`, as a new array on the device. A narrow `dtype` rounds to nearest."""
        dtype = dtype or self.dtype
        arrays = {**self.arrays, "result": self.device.zeros(self.shape, dtype)}
        if self._written:
            kernel = decode_kernel(self._written, dtype)
            scalars = {"factor": self.factor * factor}
            run_one(self.device, kernel, arrays, self._size, scalars, 0, self.addresses)
        return arrays["result"]

    def _read_totals(self) -> tuple[float, float]:
        """The stored arrays' norm and count of non-finite elements, read to the host once."""
        if self._measured is None:
            assert self._totals
            *squares, count = map(sum, zip(*to_host(self._totals.partials).tolist()))
            self._measured = norm_from(SCALARS, squares, self.dtype), count
        return self._measured


def stack_factors(device: Device, factors: Sequence[Scalar]) -> Array:
    """Numbers and 0-d arrays as one vector on the device, in its widest float."""
    xp, wide = device.xp, getattr(device.xp, device.widest_float)
    # Filling copies nothing from the host, which would wait and could not be in a CUDA graph.
    filled = functools.cache(lambda x: xp.full((), x, dtype=wide, device=device.native))
    return xp.stack([filled(x) if is_number(x) else x for x in factors])


def measure_sums(device: Device, sums: Sequence[GradientSum]) -> tuple[Any, Any]:
    """Each sum's L2 norm and count of non-finite elements, from the totals that `add` left.

    The sums have one dtype. The results are vectors on a device that runs ahead of the
    host, and lists otherwise. A factor that is not finite counts as one such element.
    """
    if not device.runs_ahead:
        norms, counts = [], []
        for it in sums:
            norm, count = it._read_totals()
            counts.append(count or float(not math.isfinite(it.factor)))
            norms.append(math.inf if counts[-1] else norm * abs(it.factor))
        return norms, counts
    xp, ops, dtype, empty = device.xp, SCALARS, sums[0].dtype, (1, len(NORM_TOTALS))
    with device.guard():
        parts = (it._totals.partials if it._totals else device.zeros(empty, dtype) for it in sums)
        parts = (xp.astype(x, getattr(xp, device.widest_float), copy=False) for x in parts)
        rows = xp.concat([x if x.shape[0] == 1 else xp.sum(x, axis=0)[None, :] for x in parts])
        *squares, count = (rows[:, column] for column in range(len(NORM_TOTALS)))
        factor = stack_factors(device, [it.factor for it in sums])
        count = ops.where(xp.isfinite(factor), count, ops.maximum(count, 1.0))
        return ops.where(count > 0, math.inf, norm_from(ops, squares, dtype) * abs(factor)), count


class GradientStore:
    """The sums of a model's gradients, in one format and place. The constructor allocates nothing."""

    def __init__(self, format: object, offload: object, offload_dir: object) -> None:
        if format not in get_args(GradientFormat):
            raise ValueError(
                f"unknown format {format!r} for gradients; expected one of "
                f"{', '.join(get_args(GradientFormat))}"
            )
        self.format, self.offload = str(format), parse_offload(offload, offload_dir)
        self.sums: dict[Hashable, GradientSum] = {}

    def layout(self, shape: tuple[int, ...], dtype: str, is_small: bool) -> SumLayout:
        """Return the layout of a sum of `dtype` gradients. As with state, small ones are not compressed."""
        exact = "fp64" if dtype == "float64" else "fp32"
        format = exact if self.format == "fp32" or is_small else self.format
        return SumLayout(shape, compute_dtype(dtype), GradientEncoding(format))

    def clear(self) -> None:
        """Empty every sum, and keep its memory."""
        for total in self.sums.values():
            total.clear()

    def estimate(self, layout: SumLayout, micro_batches: int = 1) -> MemoryEstimate:
        """Return the memory of a sum of this many micro-batches."""
        specs = layout.after(as_float(micro_batches, "micro_batches", 1)).specs
        return estimate_gradient(specs.values(), self.offload is not None)

    def allocate(self, needs: Iterable[tuple[Hashable, str, Device, SumLayout]]) -> None:
        """Make the sums that are missing or no longer fit. Each comes with its key and name."""
        missing = {}
        for key, name, device, layout in needs:
            old = self.sums.get(key)
            if old is None or (old.device, old.layout) != (device, layout):
                if old and old.count:
                    raise ValueError(
                        f"the gradient of {name!r} is {layout.dtype} of shape {layout.shape} on "
                        f"{device}; expected {old.dtype} of shape {old.shape} on {old.device}, as before"
                    )
                missing[key] = Place(device, self.offload), layout
        arenas = reserve((place, layout.specs.values()) for place, layout in missing.values())
        for key, (place, layout) in missing.items():
            self.sums[key] = GradientSum(place.device, layout, self.offload, arenas.get(place))
