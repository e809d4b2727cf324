"""A step with sparse state: the dense kernel, on the elements that have a gradient or a moment."""

from collections.abc import Mapping

from .arrays import Array, Scalar, read_run, size_of
from .execute import overall, run_one
from .indexing import Entries, index_dtype, look_up, nonzero, put, union
from .records import Record, significant
from .site import Site
from .step_kernel import StepSpec, idle_kernel, step_kernel


def _when_idle(site: Site, spec: StepSpec, scalars: Mapping[str, Scalar]) -> tuple[bool, bool]:
    """Whether an element with no gradient and no state moves, and whether it gains state."""
    xp = site.xp
    exact = StepSpec(spec.rule, spec.variant, spec.format, spec.real, spec.real, spec.scaled)
    before = xp.asarray([1.0, -3e4, 7e-3], dtype=getattr(xp, spec.real), device=site.device)
    arrays = {name: site.zeros(3, buffer.element) for name, buffer in exact.buffers().items()}
    arrays["param"] = site.copy(before)
    run_one(site, step_kernel(exact), arrays, 3, scalars)
    gains = any(bool(xp.any(arrays[name] != 0)) for name in spec.encoding.states)
    return bool(xp.any(arrays["param"] != before)), gains


def step_sparse(
    site: Site,
    spec: StepSpec,
    threshold: float,
    record: Record,
    param: Array,
    grad: Array,
    scalars: Mapping[str, Scalar],
) -> tuple[Array, float]:
    """Update `record`. Returns the parameter and the number of elements that were not finite."""
    xp, size = site.xp, size_of(param)
    given = Entries(*(site.entries(grad) or nonzero(site, grad)))
    moves, gains = _when_idle(site, spec, scalars)
    if gains:  # As under coupled weight decay: every element has a gradient.
        active = xp.arange(size, dtype=getattr(xp, index_dtype(size)), device=site.device)
    else:
        active = union(xp, record["indices"], given.indices)
    count = active.shape[0]

    def spread(entries: Entries) -> Array:
        zeros = xp.zeros((count,), dtype=entries.values.dtype, device=site.device)
        return look_up(xp, entries, active, zeros)

    arrays = {
        name: spread(Entries(record["indices"], record[name])) for name in spec.encoding.states
    }
    arrays |= {"param": xp.take(read_run(xp, param, 0, size), active), "grad": spread(given)}
    totals = run_one(site, step_kernel(spec), arrays, count, scalars, record["key"])
    whole = {"param": param}
    if moves and not gains:
        run_one(site, idle_kernel(spec), whole, size, scalars, record["key"])
    param = put(site, whole["param"], Entries(active, arrays["param"]))

    if spec.encoding.states:
        kept = significant(site, spec.encoding, arrays, threshold)
        record.update({name: arrays[name][kept] for name in spec.encoding.states})
        record["indices"] = active[kept]
    return param, float(overall(totals)[0]) if totals else 0.0
