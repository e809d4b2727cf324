"""The optimizers by name. Each is a rule and a default format.

`make classes` generates this file from core/rules, so do not edit it. The constructors here are for
editors and type checkers: at run time each class takes the same arguments from its rule.
"""

from typing import TYPE_CHECKING, Unpack

from .core import rules
from .core.options import PlainOptions
from .core.schedule_free import ScheduleFreeOptimizer
from .docstrings import PLAIN_EXAMPLE, complete_docstrings
from .optimizer import Optimizer

# fmt: off
# ruff: noqa: RUF022
__all__ = [
    "AdamW", "AdamW8bit", "AdamW4bit", "AdamW2bit", "Adam", "Adam8bit", "Adam4bit", "SGD",
    "SGD8bit", "RMSprop", "RMSprop8bit", "Adagrad", "Adagrad8bit", "Lion", "Lion8bit", "AdEMAMix",
    "AdEMAMix8bit", "LAMB", "LAMB8bit", "LARS", "LARS8bit", "Muon", "Muon8bit", "NAdam", "RAdam",
    "Adamax", "Adadelta", "Adafactor", "ScheduleFreeAdamW",
]

class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""
    rule = rules.ADAMW
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.001, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
            weight_decay: float = 0.01, amsgrad: bool = False, cautious: bool = False,
            **options: Unpack[PlainOptions],
        ) -> None: ...

class AdamW8bit(AdamW):
    """`AdamW` whose state has 8 bits an element by default."""
    default_state = "int8"

class AdamW4bit(AdamW):
    """`AdamW` whose state has 4 bits an element by default."""
    default_state = "int4"

class AdamW2bit(AdamW):
    """`AdamW` whose state has 2 bits an element by default."""
    default_state = "int2"

class Adam(Optimizer):
    """Adam with weight decay added to the gradient, as `torch.optim.Adam`."""
    rule = rules.ADAM
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.001, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
            weight_decay: float = 0.0, amsgrad: bool = False, **options: Unpack[PlainOptions],
        ) -> None: ...

class Adam8bit(Adam):
    """`Adam` whose state has 8 bits an element by default."""
    default_state = "int8"

class Adam4bit(Adam):
    """`Adam` whose state has 4 bits an element by default."""
    default_state = "int4"

class SGD(Optimizer):
    """Gradient descent with optional momentum, as `torch.optim.SGD`."""
    rule = rules.SGD
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.001, momentum: float = 0.0, dampening: float = 0.0,
            weight_decay: float = 0.0, nesterov: bool = False, **options: Unpack[PlainOptions],
        ) -> None: ...

class SGD8bit(SGD):
    """`SGD` whose state has 8 bits an element by default."""
    default_state = "int8"

class RMSprop(Optimizer):
    """Divides each gradient by the root of its running mean square, as `torch.optim.RMSprop`."""
    rule = rules.RMSPROP
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.01, alpha: float = 0.99, eps: float = 1e-08,
            weight_decay: float = 0.0, momentum: float = 0.0, centered: bool = False,
            **options: Unpack[PlainOptions],
        ) -> None: ...

class RMSprop8bit(RMSprop):
    """`RMSprop` whose state has 8 bits an element by default."""
    default_state = "int8"

class Adagrad(Optimizer):
    """Divides each gradient by the root of the sum of its squares, as `torch.optim.Adagrad`."""
    rule = rules.ADAGRAD
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.01, lr_decay: float = 0.0, weight_decay: float = 0.0,
            initial_accumulator_value: float = 0.0, eps: float = 1e-10,
            **options: Unpack[PlainOptions],
        ) -> None: ...

class Adagrad8bit(Adagrad):
    """`Adagrad` whose state has 8 bits an element by default."""
    default_state = "int8"

class Lion(Optimizer):
    """Steps by the sign of a momentum."""
    rule = rules.LION
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.0001, betas: tuple[float, float] = (0.9, 0.99),
            weight_decay: float = 0.0, cautious: bool = False, **options: Unpack[PlainOptions],
        ) -> None: ...

class Lion8bit(Lion):
    """`Lion` whose state has 8 bits an element by default."""
    default_state = "int8"

class AdEMAMix(Optimizer):
    """AdamW with a second, slow momentum."""
    rule = rules.ADEMAMIX
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.001, betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
            alpha: float = 5.0, t_alpha: int | None = None, t_beta3: int | None = None,
            eps: float = 1e-08, weight_decay: float = 0.01, **options: Unpack[PlainOptions],
        ) -> None: ...

class AdEMAMix8bit(AdEMAMix):
    """`AdEMAMix` whose state has 8 bits an element by default."""
    default_state = "int8"

class LAMB(Optimizer):
    """Adam with each tensor's update scaled to the size of its weights."""
    rule = rules.LAMB
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.001, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-06,
            weight_decay: float = 0.0, **options: Unpack[PlainOptions],
        ) -> None: ...

class LAMB8bit(LAMB):
    """`LAMB` whose state has 8 bits an element by default."""
    default_state = "int8"

class LARS(Optimizer):
    """SGD with each tensor's gradient scaled to the size of its weights."""
    rule = rules.LARS
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 1.0, momentum: float = 0.9, dampening: float = 0.0,
            weight_decay: float = 0.0, nesterov: bool = False, trust_coefficient: float = 0.001,
            **options: Unpack[PlainOptions],
        ) -> None: ...

class LARS8bit(LARS):
    """`LARS` whose state has 8 bits an element by default."""
    default_state = "int8"

class Muon(Optimizer):
    """Orthogonalised momentum for matrices, as `torch.optim.Muon`."""
    rule = rules.MUON
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.001, weight_decay: float = 0.1, momentum: float = 0.95,
            nesterov: bool = True,
            ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
            eps: float = 1e-07, ns_steps: int = 5, adjust_lr_fn: str | None = None,
            ns_dtype: str | None = None, stacked: bool | None = None,
            **options: Unpack[PlainOptions],
        ) -> None: ...

class Muon8bit(Muon):
    """`Muon` whose state has 8 bits an element by default."""
    default_state = "int8"

class NAdam(Optimizer):
    """Adam with Nesterov momentum, as `torch.optim.NAdam`."""
    rule = rules.NADAM
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.002, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
            weight_decay: float = 0.0, momentum_decay: float = 0.004,
            decoupled_weight_decay: bool = False, **options: Unpack[PlainOptions],
        ) -> None: ...

class RAdam(Optimizer):
    """Adam that trusts v only as far as its variance allows, as `torch.optim.RAdam`."""
    rule = rules.RADAM
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.001, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
            weight_decay: float = 0.0, decoupled_weight_decay: bool = False,
            **options: Unpack[PlainOptions],
        ) -> None: ...

class Adamax(Optimizer):
    """Adam that divides by the largest recent gradient, as `torch.optim.Adamax`."""
    rule = rules.ADAMAX
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.002, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
            weight_decay: float = 0.0, **options: Unpack[PlainOptions],
        ) -> None: ...

class Adadelta(Optimizer):
    """Scales each gradient to the size of its recent updates, as `torch.optim.Adadelta`."""
    rule = rules.ADADELTA
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-06, weight_decay: float = 0.0,
            **options: Unpack[PlainOptions],
        ) -> None: ...

class Adafactor(Optimizer):
    """Keeps a mean square for each row and column, as `torch.optim.Adafactor`."""
    rule = rules.ADAFACTOR
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.01, beta2_decay: float = -0.8,
            eps: tuple[float | None, float] = (None, 0.001), d: float = 1.0,
            weight_decay: float = 0.0, momentum: float = 0.0, scale_parameter: bool = True,
            relative_step: bool = True, warmup_init: bool = False, min_dim_size_to_factor: int = 0,
            as_transformers: bool = False, **options: Unpack[PlainOptions],
        ) -> None: ...

class ScheduleFreeAdamW(ScheduleFreeOptimizer, Optimizer):
    """AdamW that averages its iterates and needs no schedule, as `schedulefree.AdamWScheduleFree`."""
    rule = rules.SCHEDULE_FREE_ADAMW
    if TYPE_CHECKING:
        def __init__(
            self, lr: float = 0.0025, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
            weight_decay: float = 0.0, warmup_steps: int = 0, r: float = 0.0,
            weight_lr_power: float = 2.0, **options: Unpack[PlainOptions],
        ) -> None: ...

complete_docstrings(map(globals().get, __all__), PLAIN_EXAMPLE)
