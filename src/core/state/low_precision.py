"""Compresses any array, with the codecs of optimizer state."""

from collections.abc import Mapping
from typing import Any

from ..arrays import Array, read_run
from ..checks import float_dtype
from ..errors import NonFiniteError
from ..quantization.formats import Sparse, check_format
from ..runtime.device import chosen_backend, device_of
from ..runtime.sparse import dense
from .convert import decode_state, encode_arrays
from .layout import StateLayout
from .param_state import ParamState

_STATES = "x:average"


class LowPrecisionState:
    """A compressed copy of an array, in that array's library and on its device."""

    def __init__(
        self, record: Mapping[str, Any], format: str | Sparse, backend: str | None
    ) -> None:
        """Use `from_f32`."""
        # The released signature and pickles have these names.
        self._record, self._backend = dict(record), backend
        self.format = format
        self.shape = tuple(record["shape"])

    @classmethod
    def from_f32(
        cls, x: Array, format: str | Sparse, *, backend: str | None = None
    ) -> "LowPrecisionState":
        """Compress finite values, rounding to nearest."""
        format, backend = check_format(format, "format"), chosen_backend(backend)
        device = device_of(x, backend, "x")
        float_dtype(x, "x")
        xp = device.xp

        def source(start: int, stop: int) -> dict[str, Array]:
            run = xp.astype(read_run(xp, x, start, stop), xp.float32, copy=False)
            if not bool(xp.all(xp.isfinite(run))):
                raise NonFiniteError("x holds a NaN, an infinity or a value beyond float32's range")
            return {"x": run}

        with device.guard():
            x = dense(device, x)
            layout = StateLayout(format, _STATES, tuple(x.shape))
            return cls(layout.header | encode_arrays(device, layout, source), format, backend)

    def to_f32(self) -> Array:
        """The values, decoded into a new float32 array."""
        return decode_state(ParamState(self._record), self._backend)["x"]

    def memory_footprint(self) -> int:
        """The bytes stored, scales and indices included."""
        return ParamState(self._record).nbytes

    def __repr__(self) -> str:
        return f"LowPrecisionState(format={self.format!r}, shape={self.shape})"
