"""One array in one of the state formats, outside any optimizer."""

from .arrays import Array, read_run, size_of
from .errors import NonFiniteError
from .formats import Sparse, check_format
from .indexing import dense
from .records import Record, build, decoded, format_name, record_bytes
from .site import chosen_backend, float_dtype, site_of

_STATES = "x:average"


class LowPrecisionState:
    """A compressed copy of an array, in that array's library and on its device."""

    def __init__(self, record: Record, format: str | Sparse, backend: str | None) -> None:
        """Use `from_f32`."""
        self._record, self._backend = record, backend
        self.format = format
        self.shape = tuple(record["shape"])

    @classmethod
    def from_f32(
        cls, x: Array, format: str | Sparse, *, backend: str | None = None
    ) -> "LowPrecisionState":
        """Compress finite values, rounding to nearest."""
        format, backend = check_format(format, "format"), chosen_backend(backend)
        site = site_of(x, backend, "x")
        float_dtype(x, "x")
        xp = site.xp

        def source(start: int, stop: int) -> dict[str, Array]:
            run = xp.astype(read_run(xp, x, start, stop), xp.float32, copy=False)
            if not bool(xp.all(xp.isfinite(run))):
                raise NonFiniteError("x holds a NaN, an infinity or a value beyond float32's range")
            return {"x": run}

        with site.entered():
            x = dense(site, x)
            arrays = build(site, format, _STATES, size_of(x), source)
        header = {"format": format_name(format), "shape": list(x.shape), "states": _STATES}
        return cls(header | arrays, format, backend)

    def to_f32(self) -> Array:
        return decoded(self._record, self._backend)["x"]

    def memory_footprint(self) -> int:
        """The bytes held, scales and indices included."""
        return record_bytes(self._record)

    def __repr__(self) -> str:
        return f"LowPrecisionState(format={self.format!r}, shape={self.shape})"
