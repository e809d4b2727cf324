"""How other libraries name and store a rule's states and options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..arrays import Array, Namespace
from .hyperparameters import Hyper

Entries = dict[str, Any]
#: Converts a piece of each state in place. `h` has the group's entries, and `step`.
Conversion = Callable[[Namespace, dict[str, Array], Hyper], None]


@dataclass(frozen=True)
class Foreign:
    """A rule's counterpart in other libraries, for their arguments and their checkpoints."""

    #: The name of its class there.
    name: str = ""
    #: The key of each state in torch, torchao and FlashOptim.
    states: Mapping[str, str] = field(default_factory=dict)
    #: Whether the counterpart's state has a "step". If not, only the first step differs from the
    #: others.
    counts_steps: bool = True
    #: The states that the counterpart stores with the weights added.
    includes_weights: tuple[str, ...] = ()
    #: The reason why the counterpart's state cannot be imported, if it cannot.
    incompatible: str | None = None

    #: Whether weight decay shrinks the weights directly. None refuses `decoupled_weight_decay`.
    decoupled_decay: bool | None = None
    #: The built-in rule that `decoupled_weight_decay=True` selects in place of this one.
    decoupled_rule: str | None = None
    #: Whether the moments are corrected for bias, which `correct_bias=False` would turn off.
    corrects_bias: bool = False
    #: Whether a group computes its own learning rate, so that its `lr` has no effect.
    ignores_lr: Callable[[Mapping[str, Any]], bool] | None = None

    #: The types of the arguments that only the counterpart has, or for which it accepts more
    #: values.
    argument_types: Mapping[str, Any] = field(default_factory=dict)
    #: Rewrites a constructor's or a group's arguments in our terms.
    import_arguments: Callable[[Entries], Entries] | None = None
    #: Rewrites a checkpoint's group in our terms.
    import_group: Callable[[Entries], Entries] | None = None
    #: From one parameter's state and its group, gives further entries under the keys of `states`.
    import_entries: Callable[[Entries, Entries], Entries] | None = None
    import_values: Conversion | None = None
    export_values: Conversion | None = None

    #: Whether torch.optim has it.
    in_torch: bool = False
    #: The arguments that torch takes by position, after the hyperparameters.
    torch_positional: tuple[str, ...] = ()
    #: The options that torch lacks, each with the values that describe what torch does.
    torch_lacks: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    #: Whether torch makes all state in its constructor.
    torch_starts_with_state: bool = False

    #: The states that bitsandbytes stacks in "state1". Its "state2" is always v.
    bitsandbytes_state1: tuple[str, ...] = ("m",)
    #: From a group of bitsandbytes, gives the hyperparameters that its kernels really use.
    bitsandbytes_group: Callable[[Entries], Entries] | None = None
