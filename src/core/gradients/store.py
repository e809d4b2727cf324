"""The gradient store: each parameter's sum of gradients, on its device or offloaded."""

import math
import os
from collections.abc import Hashable, Iterable
from typing import Literal, NamedTuple, TypeAlias, get_args

from ..arrays import Array, Scalar, dtype_name
from ..kernels.kernel import Totals
from ..kernels.norms import compute_dtype, norm_kernel
from ..quantization.rounding import noise_key
from ..runtime.batches import batch_totals, run_one
from ..runtime.device import Device, device_of
from ..runtime.offload import Arena, ArraySpec, is_reachable, refuse_fork
from ..runtime.placement import Offload, Place, parse_offload
from ..runtime.sparse import dense
from ..state.estimate import MemoryEstimate, estimate_gradient
from ..state.placement import reserve
from .encoding import BLOCK, GradientEncoding, add_kernel, decode_kernel, reading_store

GradientFormat: TypeAlias = Literal["fp32", "bf16", "int8"]


class SumLayout(NamedTuple):
    shape: tuple[int, ...]
    #: What the sum is computed in.
    dtype: str
    encoding: GradientEncoding

    @property
    def specs(self) -> dict[str, ArraySpec]:
        """The length and dtype of each array."""
        size, buffers = math.prod(self.shape), self.encoding.buffers
        return {name: (it.length(size, BLOCK), it.held_as) for name, it in buffers.items()}


class GradientSum:
    """One parameter's sum of gradients. A step takes it in place of the gradient."""

    def __init__(
        self, device: Device, layout: SumLayout, offload: Offload | None, arena: Arena | None
    ) -> None:
        self.device, self.layout, self.offload = device, layout, offload
        self.shape, self.dtype, self.encoding = layout
        #: The gradients that are in it. At zero, the arrays' values mean nothing.
        self.count = 0
        #: Whether a fused kernel can take the arrays as they lie.
        self.is_direct = is_reachable(device, offload)
        self._size = math.prod(self.shape)
        self._process = os.getpid()
        self.arrays = {
            name: arena.zeros(spec) if arena else device.zeros(*spec)
            for name, spec in layout.specs.items()
        }
        memory = device.host.backend.memory if offload and self.is_direct else None
        #: Those of the arrays, if they are offloaded and the device uses them in place.
        self.addresses = {n: memory.address(x) for n, x in self.arrays.items()} if memory else {}
        self._half_scales: Array = None

    def add(self, grad: Array, weight: float, key: int, steps: Scalar) -> None:
        """Add `weight` times a gradient. `key` and the count of `steps` choose the noise."""
        if self.offload and self.offload.place == "disk":
            refuse_fork(self._process)
        with self.device.guard():
            arrays = {**self.arrays, "addend": dense(self.device, grad)}
        kernel = add_kernel(self.encoding, dtype_name(grad), self.count == 0)
        scalars = {"weight": weight, "steps": steps, "micro_batch": self.count}
        # Under one key, successive ticks' noise is correlated, and that would bias a short sum.
        key = noise_key(key, str(self.count))
        run_one(self.device, kernel, arrays, self._size, scalars, key, self.addresses)
        self.arrays = {name: arrays[name] for name in self.arrays}
        self.count += 1

    def arrays_for(self, block: int) -> dict[str, Array]:
        """The arrays, for a kernel with blocks of this length."""
        if block == BLOCK or "grad_scale" not in self.arrays:
            return self.arrays
        words, halves = self.arrays["grad_scale"], self._half_scales
        if halves is None:
            xp, bitcast = (owner := device_of(words)).xp, owner.backend.bitcast
            with owner.guard():
                if bitcast and owner.backend.memory:
                    halves = self._half_scales = bitcast(words, xp.int16)
                else:
                    halves = xp.repeat(xp.astype(words >> 16, xp.int16), 2)
        return {**self.arrays, "grad_scale": halves}

    def decode(self, factor: float = 1.0) -> Array:
        """The sum times `factor`, as a new array on the device."""
        arrays = {**self.arrays, "result": self.device.zeros(self.shape, self.dtype)}
        kernel, scalars = decode_kernel(self.encoding, self.dtype), {"factor": factor}
        run_one(self.device, kernel, arrays, self._size, scalars, 0, self.addresses)
        return arrays["result"]

    def measure(self) -> Totals | None:
        """The norm kernel's totals, of which the first is the sum of squares. None if it is empty."""
        kernel = reading_store(norm_kernel(self.dtype, False), self.encoding, finite=False)
        return run_one(self.device, kernel, dict(self.arrays), self._size, pinned=self.addresses)


def count_nonfinite(sums: Iterable[GradientSum]) -> int:
    """The elements of these sums that are not finite. It waits for their devices."""
    measured = [it.measure() for it in sums]  # All are launched before any is read.
    return sum(int(batch_totals(totals)[-1]) for totals in measured if totals)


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
        """For gradients of `dtype`. As with state, small tensors are not compressed."""
        exact = "fp64" if dtype == "float64" else "fp32"
        format = exact if self.format == "fp32" or is_small else self.format
        return SumLayout(shape, compute_dtype(dtype), GradientEncoding(format))

    def clear(self) -> None:
        """Empty every sum, and keep its memory."""
        for total in self.sums.values():
            total.count = 0

    def estimate(self, layout: SumLayout) -> MemoryEstimate:
        return estimate_gradient(layout.specs.values(), self.offload is not None)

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
