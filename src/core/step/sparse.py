"""A step with sparse state: the dense kernel, on the elements that have a gradient or a moment."""

from collections.abc import Mapping

from ..arrays import Array, Scalar, read_run, size_of
from ..kernels.kernel import Totals
from ..quantization.formats import Sparse
from ..runtime.batches import run_one
from ..runtime.device import Device
from ..runtime.sparse import Entries, index_dtype, look_up, nonzero, put, union
from ..state.convert import significant
from .kernels import StepSpec, idle_kernel, step_kernel


def _when_idle(device: Device, spec: StepSpec, scalars: Mapping[str, Scalar]) -> tuple[bool, bool]:
    """Return whether an element with no gradient and no state moves, and whether it gains state."""
    xp = device.xp
    exact = StepSpec.for_arrays(
        spec.rule, spec.static, spec.state.format, spec.compute_dtype, spec.scaled
    )
    before = xp.asarray(
        [1.0, -3e4, 7e-3], dtype=getattr(xp, spec.compute_dtype), device=device.native
    )
    arrays = {name: device.zeros(3, buffer.element) for name, buffer in exact.buffers().items()}
    arrays["param"] = device.copy(before)
    run_one(device, step_kernel(exact), arrays, 3, scalars)
    gains = any(bool(xp.any(arrays[name] != 0)) for name in spec.state.states)
    return bool(xp.any(arrays["param"] != before)), gains


def step_sparse(
    device: Device,
    spec: StepSpec,
    format: Sparse,
    stored: dict[str, Array],
    scalars: Mapping[str, Scalar],
    key: int,
) -> Totals | None:
    """Step one tensor. The state in `stored`, and a weight that cannot be written, are replaced."""
    param, grad = device.gather(stored["param"]), device.gather(stored["grad"])
    xp, size = device.xp, size_of(param)
    given = Entries(*(device.entries(grad) or nonzero(device, grad)))
    moves, gains = _when_idle(device, spec, scalars)
    if gains:  # As under coupled weight decay: every element has a gradient.
        active = xp.arange(size, dtype=getattr(xp, index_dtype(size)), device=device.native)
    else:
        active = union(xp, stored["indices"], given.indices)
    count = active.shape[0]

    def spread(entries: Entries) -> Array:
        zeros = xp.zeros((count,), dtype=entries.values.dtype, device=device.native)
        return look_up(xp, entries, active, zeros)

    arrays = {name: spread(Entries(stored["indices"], stored[name])) for name in spec.state.states}
    arrays |= {"param": xp.take(read_run(xp, param, 0, size), active), "grad": spread(given)}
    totals = run_one(device, step_kernel(spec), arrays, count, scalars, key)
    whole = {"param": param}
    if moves and not gains:
        run_one(device, idle_kernel(spec), whole, size, scalars, key)
    updated = put(device, whole["param"], Entries(active, arrays["param"]))
    stored["param"] = device.scatter(updated, stored["param"])

    if spec.state.states:
        kept = significant(device, spec.state, arrays, format.threshold)
        stored.update({name: arrays[name][kept] for name in spec.state.states})
        stored["indices"] = active[kept]
    return totals
