"""Runs kernels on CUDA, for torch and CuPy alike: one launch for all of a device's tensors."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from array_api_compat import array_namespace

from ....core.arrays import Array, Scalar, dtype_name
from ....core.errors import Unavailable, warn
from ....core.kernels.kernel import Batch, Kernel, Totals
from ....core.kernels.ops import Ops, is_number
from ....core.runtime.device import Device
from ....core.runtime.executor import (
    ColumnSum,
    DeviceCounter,
    Executor,
    Launch,
    NonFiniteFlag,
    Operands,
    ScalarFunction,
    Scalars,
    TableLauncher,
    TensorTable,
    table_of,
)
from ..factored import passes
from ..probe import probe
from ..tile_loop import can_tile
from .arguments import SMALL
from .packing import CudaCalls, PackedLaunch, StartKernel
from .scalar_kernel import ScalarKernel
from .source import cuda_kernel, cuda_source


class CudaRuntime:
    """One library on one device, with the entry points that have been compiled for it."""

    def __init__(self, calls: CudaCalls) -> None:
        self.calls = calls
        self._entries: dict[tuple[tuple[Kernel, ...], int], StartKernel] = {}
        self._free_flags: Iterator[Any] = iter(())
        #: Never freed, as a kernel that is still queued may write to one.
        self._pinned: list[Any] = []
        self.scalar_kernel = functools.cache(self._compile_scalars)

    def entry(self, kernels: tuple[Kernel, ...], capacity: int) -> StartKernel:
        """Return the entry point for these kernels. At first use it is compiled, and each is probed."""
        if (kernels, capacity) not in self._entries:
            start = self.calls.compile(cuda_source(kernels, capacity))
            for kernel in kernels:
                launch = functools.partial(self.run, kernel, kernels, lambda _: (start, capacity))
                probe(kernel, launch, self.calls.upload, self.calls.download)
            self._entries[kernels, capacity] = start
        return self._entries[kernels, capacity]

    def entry_for(self, kernels: tuple[Kernel, ...], words: int) -> tuple[StartKernel, int]:
        """Return an entry point that takes at least this many words, and its capacity."""
        capacity = SMALL if words <= SMALL else self.calls.capacity
        return self.entry(kernels, capacity), capacity

    def run(
        self,
        kernel: Kernel,
        kernels: tuple[Kernel, ...],
        entry_for: Callable[[int], tuple[StartKernel, int]],
        batch: Batch,
    ) -> Totals | None:
        """Launch one of an entry point's kernels once."""
        table = table_of(kernel, batch)
        launch = PackedLaunch(self.calls, entry_for, kernels, [table], inline=True)
        operands = Operands(range(len(batch.sizes)), batch.arrays, batch.addresses)
        inputs = {name for case in passes(kernel) for name in cuda_kernel(*case).inputs}
        scalars = [{name: _as_float(row[name]) for name in inputs} for row in batch.scalars]
        return launch([operands], scalars, _as_float(batch.live))[0]

    def _compile_scalars(self, function: ScalarFunction) -> ScalarKernel | None:
        """Return the function's kernel, or warn and return None if there can be none."""
        try:
            return ScalarKernel(self.calls, function)
        except Unavailable as reason:
            warn(
                f"a step on CUDA computes its scalars with array operations, not a kernel: {reason}"
            )
            return None

    def flag(self) -> Any:
        """Return a vector of one integer that the device can set and the host can read at any time."""
        if (flag := next(self._free_flags, None)) is None:
            self._pinned.append(self.calls.pinned(512))
            self._free_flags = iter(self._pinned[-1][:, None])
            return self.flag()
        return flag

    def executor(self, device: Device) -> "CudaExecutor":
        return CudaExecutor(device, self)


def _as_float(value: Scalar) -> Scalar:
    """Return a scalar as a kernel can read it: a number, or a float32 or float64 array."""
    if is_number(value) or dtype_name(value) in ("float32", "float64"):
        return value
    xp = array_namespace(value)
    return xp.astype(value, xp.float64)


class CudaLauncher(TableLauncher):
    """Compiles and probes a kernel, or raises `Unavailable`."""

    def __init__(self, kernel: Kernel, runtime: CudaRuntime) -> None:
        super().__init__(kernel)
        self._runtime, self.executor = runtime, runtime.executor
        runtime.entry((kernel,), SMALL)

    def bind(self, table: TensorTable) -> None:
        """Bind nothing: `CudaExecutor` binds all tables together, and runs any others as batches."""

    def __call__(self, batch: Batch) -> Totals | None:
        runtime, kernels = self._runtime, (self.kernel,)
        return runtime.run(
            self.kernel, kernels, functools.partial(runtime.entry_for, kernels), batch
        )


def cuda_launcher(kernel: Kernel, runtime: CudaRuntime) -> CudaLauncher | None:
    return CudaLauncher(kernel, runtime) if can_tile(kernel) else None


def _pass_on(ops: Ops, inputs: Scalars) -> Scalars:
    return {"nonfinite": inputs["nonfinite"]}


class _PinnedFlag(NonFiniteFlag):
    """A flag in pinned memory, which kernels set. If its own kernel fails, counts come by a copy."""

    def __init__(self, device: Device, runtime: CudaRuntime) -> None:
        super().__init__(device)
        self._runtime, self._flag = runtime, runtime.flag()
        self.address: int = self._flag.ctypes.data

    @functools.cached_property
    def _set_if_nonzero(self) -> Callable[[Sequence[Scalar]], Scalars] | None:
        kernel = self._runtime.scalar_kernel(_pass_on)
        return kernel.bind(self.address) if kernel else None

    def watch(self, count: Array) -> None:
        with self._device.guard():
            if self._set_if_nonzero:
                self._set_if_nonzero([_as_float(count)])
            else:
                super().watch(count)

    def poll(self) -> bool:
        is_set = bool(self._flag[0])
        if is_set:
            self._flag[0] = 0
        return super().poll() or is_set


def _address_of(nonfinite_flag: NonFiniteFlag | None) -> int:
    return nonfinite_flag.address if isinstance(nonfinite_flag, _PinnedFlag) else 0


class CudaExecutor(Executor):
    """Keeps step counts, sums and decisions on the device, and runs no library operation."""

    counts_steps = capturable = True

    def __init__(self, device: Device, runtime: CudaRuntime) -> None:
        super().__init__(device)
        self._runtime = runtime

    def nonfinite_flag(self) -> NonFiniteFlag:
        return _PinnedFlag(self.device, self._runtime)

    def _can_pack(self, table: TensorTable) -> bool:
        """Whether its calls need no copies of arrays, and no step counts or sums from the host."""
        launcher = self.device.launcher(table.kernel) if table.direct and not table.copied else None
        if not (isinstance(launcher, CudaLauncher) and launcher.kernel is table.kernel):
            return False
        return table.counters is not None or not table.addresses

    def bind(
        self,
        tables: Sequence[TensorTable],
        nonfinite_flag: NonFiniteFlag | None = None,
        counter: DeviceCounter | None = None,
    ) -> Launch:
        packed = [at for at, table in enumerate(tables) if self._can_pack(table)]
        if not packed:
            return super().bind(tables, nonfinite_flag, counter)
        chosen, device = [tables[at] for at in packed], self.device
        kernels = tuple(sorted(dict.fromkeys(it.kernel for it in chosen), key=lambda it: it.name))
        try:
            with device.guard():
                launch = PackedLaunch(
                    self._runtime.calls,
                    functools.partial(self._runtime.entry_for, kernels),
                    kernels,
                    chosen,
                    nonfinite_flag=_address_of(nonfinite_flag),
                    counter=counter,
                )
        except Unavailable as reason:
            warn(f"a step on {device} takes a launch for each of its kernels: {reason}")
            return super().bind(tables, nonfinite_flag, counter)
        others = [at for at in range(len(tables)) if at not in packed]
        launch_others = super().bind([tables[at] for at in others], nonfinite_flag)

        def launch_all(
            operands: Sequence[Operands], scalars: Sequence[Scalars], should_step: Scalar
        ) -> list[Totals | None]:
            with device.guard():
                results = dict(
                    zip(packed, launch([operands[at] for at in packed], scalars, should_step))
                )
            for at in packed:
                device.mark_written(tables[at].kernel, operands[at].arrays)
            if others:
                given = [operands[at] for at in others]
                results.update(zip(others, launch_others(given, scalars, should_step)))
            return [results[at] for at in range(len(tables))]

        return launch_all

    def bind_scalars(
        self, function: ScalarFunction, nonfinite_flag: NonFiniteFlag | None = None
    ) -> Callable[[Scalars], Scalars]:
        with self.device.guard():
            kernel = self._runtime.scalar_kernel(function)
            if kernel is None:
                return super().bind_scalars(function, nonfinite_flag)
            launch = kernel.bind(_address_of(nonfinite_flag))

        def evaluate(inputs: Scalars) -> Scalars:
            with self.device.guard():
                return launch([self._readable(inputs[name]) for name in kernel.inputs])

        return evaluate

    def _readable(self, value: Scalar) -> Scalar:
        """Return an input as the scalar kernel can read it. It adds up only float64 columns."""
        if isinstance(value, ColumnSum):
            return value if dtype_name(value.matrix) == "float64" else self.total(value)
        return _as_float(value)
