"""The module paths under which release 0.1.0 pickled objects that have since moved.

Later pickles name only public classes, by their public paths, so this table does not grow.
"""

import sys
import types
from collections.abc import Mapping
from typing import Any

from .core.gradients import accumulator, replicas, scaler, transforms
from .core.options import StateConfig
from .core.quantization import formats
from .core.rules.rule import Rule
from .core.runtime import backend
from .core.state.low_precision import LowPrecisionState
from .core.step.report import StepReport

_TRANSFORMS = ("clip_by_norm", "clip_by_value", "global_norm", "is_finite", "scale_gradient")
_MOVED: Mapping[str, Mapping[str, Any]] = {
    "core.accumulator": {"GradientAccumulator": accumulator.GradientAccumulator},
    "core.backend": {"DeviceId": backend.DeviceId},
    "core.formats": {"Sparse": formats.Sparse, "State": formats.State},
    "core.gradients": {name: getattr(transforms, name) for name in _TRANSFORMS},
    "core.low_precision": {"LowPrecisionState": LowPrecisionState},
    "core.multi": {"MultiGradients": replicas.MultiGradients},
    "core.report": {"StepReport": StepReport},
    "core.rule": {"Rule": Rule},
    "core.scaler": {"LossScaler": scaler.LossScaler},
    "core.work": {"Storage": StateConfig},
    "optim.state_dicts": {"Live": dict},
}


def register_old_paths() -> None:
    """Make each old path importable, which is how pickle looks for a class."""
    for path, members in _MOVED.items():
        name = f"{__package__}.{path}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)
    # It has no public name, so new pickles use the old path, which has to stay in any case.
    StepReport.__module__ = f"{__package__}.core.report"


def publish(package: str) -> None:
    """Have pickle name a package's public classes and functions by that package."""
    module = sys.modules[package]
    for name in module.__all__:
        getattr(module, name).__module__ = package
