"""Reads the pickles of earlier releases, whose classes had other module paths and other fields.

A pickle names each class and function by its module. When one moves, add its old path here.
"""

import sys
import types
from collections.abc import Mapping
from typing import Any

from ..core import optimizer
from ..core.gradients import accumulator, replicas, scaler, transforms
from ..core.options import DEFAULT_OPTIONS, StateConfig
from ..core.pickling import upgrade_fields
from ..core.quantization import formats
from ..core.rules.rule import Rule
from ..core.runtime import backend
from ..core.state.low_precision import LowPrecisionState
from ..core.step.report import StepReport
from . import optax_state

_TRANSFORMS = ("clip_by_norm", "clip_by_value", "global_norm", "is_finite", "scale_gradient")
#: For each old module, what pickles look up in it.
_MOVED: Mapping[str, Mapping[str, Any]] = {
    "slimstep.core.accumulator": {"GradientAccumulator": accumulator.GradientAccumulator},
    "slimstep.core.backend": {"DeviceId": backend.DeviceId},
    "slimstep.core.formats": {"Sparse": formats.Sparse, "State": formats.State},
    "slimstep.core.gradients": {name: getattr(transforms, name) for name in _TRANSFORMS},
    "slimstep.core.low_precision": {"LowPrecisionState": LowPrecisionState},
    "slimstep.core.multi": {"MultiGradients": replicas.MultiGradients},
    "slimstep.core.report": {"StepReport": StepReport},
    "slimstep.core.rule": {"Rule": Rule},
    "slimstep.core.scaler": {"LossScaler": scaler.LossScaler},
    "slimstep.core.work": {"Storage": StateConfig},
    "slimstep.optax": {
        "CompressedState": optax_state.CompressedState,
        "__getattr__": optax_state.removed_name,
    },
    "slimstep.optax.transformation": {
        "CompressedState": optax_state.CompressedState,
        "_Stored": optax_state.Stored,
    },
    "slimstep.optim.state_dicts": {"Live": dict},
}


def register_old_paths() -> None:
    """Make each old module importable, which is how pickle looks for a class."""
    for name, members in _MOVED.items():
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)
    # So that `slimstep.optax.adamw` reaches the error that names the upgrade step.
    vars(sys.modules["slimstep"])["optax"] = sys.modules["slimstep.optax"]


@upgrade_fields.register
def _plain_optimizer(instance: optimizer.Optimizer, fields: dict[str, Any]) -> dict[str, Any]:
    """Give it the defaults of the hyperparameters and options that were added since."""
    return {**instance.rule.defaults, **DEFAULT_OPTIONS, "_groups": [], **fields}


@upgrade_fields.register
def _accumulator(_: accumulator.GradientAccumulator, fields: dict[str, Any]) -> dict[str, Any]:
    """Give it a float32 store if it had none, and key each sum by a tuple of names."""
    totals = {(key,) if isinstance(key, str) else key: x for key, x in fields["_totals"].items()}
    return {"_store": ("fp32", None, None), "_rounds": 0, **fields, "_totals": totals}


@upgrade_fields.register
def _rule(_: Rule, fields: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 had no factored states, and neither it nor 0.2.0 had `linear_in`."""
    return {"factors": {}, "linear_in": {}, **fields}


@upgrade_fields.register
def _report(_: StepReport, fields: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 had another name for `_should_step`."""
    return {"_should_step" if name == "_live" else name: it for name, it in fields.items()}


@upgrade_fields.register
def _multi_gradients(_: replicas.MultiGradients, fields: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 could only pickle an empty one, which had met no device."""
    return {"_devices": {}, **fields}
