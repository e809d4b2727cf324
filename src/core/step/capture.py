"""Capture of a step in a graph. A replay runs no Python, so all that changes must be on the device."""

from collections.abc import Callable, Sequence

from ..errors import warn
from ..gradients.scaler import scaler_inputs
from ..kernels.ops import is_number
from ..runtime.device import Device
from .buckets import Bucket
from .context import Stage, StepContext

_NOT_CAPTURABLE = (
    "this slimstep optimizer cannot be captured in a CUDA graph, whose replays would not count its "
    "steps; make it with capturable=True"
)


def refuse_planning_in_capture(devices: Sequence[Device], capturable: bool) -> None:
    """Raise during a capture: planning allocates state, which every replay would zero again."""
    if any(device.is_capturing() for device in devices):
        raise RuntimeError(
            "slimstep cannot plan a step while a CUDA graph is being captured; take a step with "
            "the same parameters, gradients and options first"
            if capturable
            else _NOT_CAPTURABLE
        )


def check_capturable(buckets: Sequence[Bucket], nonfinite: str) -> None:
    """Raise unless a step of these buckets can be replayed."""
    devices = list(dict.fromkeys(it.device for it in buckets))
    faults = {
        f"all parameters on one device, not on {', '.join(map(str, devices))}": len(devices) > 1,
        f"a CUDA device, not {next(iter(devices), None)}": any(
            not it.device.runs_ahead for it in buckets
        ),
        "slimstep's fused CUDA kernels": any(
            not (it.executor.capturable or it.empty) for it in buckets
        ),
        'offloaded arrays that the device can reach: offload="cpu", and contiguous weights': any(
            (it.offload or it.store) and not (it.direct or it.empty) for it in buckets
        ),
        "dense state, not Sparse": any(it.sparse for it in buckets),
        'nonfinite="mask" or "skip", as "raise" waits for the device': nonfinite == "raise",
    }
    for need, fails in faults.items():
        if fails:
            raise ValueError(f"capturable=True needs {need}")


class CapturedSteps:
    """Keeps alive the arrays that captured graphs use, as a graph may be replayed at any time."""

    def __init__(self) -> None:
        self._current: list[tuple[object, StepContext]] = []
        self._stale: list[tuple[object, StepContext]] = []

    def retain(self, plan: Callable[[], object], context: StepContext) -> None:
        self._current.append((plan(), context))

    def invalidate(self) -> None:
        """Warn, once, that the graphs no longer do what the optimizer's step does."""
        if self._current:
            self._stale += self._current
            self._current = []
            warn(
                "the parameters, state or options have changed since a CUDA graph captured this "
                "optimizer's step, and its replays do not see that; capture again"
            )


def refuse_capture(devices: Sequence[Device]) -> Stage:
    """Return the first stage of a step that is not capturable. It raises during a capture."""

    def guard(context: StepContext) -> None:
        if any(map(Device.is_capturing, devices)):
            raise RuntimeError(_NOT_CAPTURABLE)

    return guard


class CaptureGuard:
    """The first stage of a capturable step. During a capture it passes the operands to `retain`.

    `converts` says that some gradients are converted or added up before the step reads them.
    """

    def __init__(
        self, devices: Sequence[Device], retain: Callable[[StepContext], None], converts: bool
    ) -> None:
        self._devices, self._retain, self._converts = devices, retain, converts

    def __call__(self, context: StepContext) -> None:
        if not any(map(Device.is_capturing, self._devices)):
            return
        scaler, backend = context.inputs.scaler, self._devices[0].backend
        if scaler is not None and is_number(scaler_inputs(scaler)["loss_scale"]):
            raise RuntimeError(
                "slimstep cannot capture a step whose loss scale is still on the host; take a step "
                "with this scaler first"
            )
        sums = (it for given in context.operands.values() for it in given.sums)
        if any(it.count and not it.is_written_by_graph for it in sums):
            raise RuntimeError(
                "slimstep cannot capture a step from the gradient store by itself, as its replays "
                "would use the norms and factors of this step's gradients; capture backward in the "
                "same graph, or use no store"
            )
        if not backend.has_graph_pool and self._allocates(context):
            raise RuntimeError(
                f"slimstep cannot capture this step: {backend.name} would reuse its temporary "
                "arrays while the graph still writes to them. Those are needed for weights or "
                "gradients that are tied, overlapping or not contiguous, for Muon's matrices, and "
                "for a gradient store"
            )
        self._retain(context)

    def _allocates(self, context: StepContext) -> bool:
        return self._converts or any(
            given.has_copies
            or given.sums
            or bucket.spec.rule.matrix
            or not (bucket.direct or bucket.empty)
            for bucket, given in context.operands.items()
        )
