"""The torch optimizers by name. `docstrings.py` adds each rule's description to their summaries."""

import inspect
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..core import rules
from ..core.constructors import constructor_of
from .optimizer import Optimizer
from .options import AdafactorOptions, CommonTorchOptions, TorchOptions, by_position
from .schedule_free import ScheduleFreeOptimizer
from .shared_state import SharedState


class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    rule = rules.ADAMW

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        cautious: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, cautious, **options)


class AdamW8bit(AdamW):
    """`AdamW` whose state has 8 bits an element by default."""

    default_state = "int8"


class AdamW4bit(AdamW):
    """`AdamW` whose state has 4 bits an element by default."""

    default_state = "int4"


class Adam(Optimizer):
    """Adam with weight decay added to the gradient, as `torch.optim.Adam`."""

    rule = rules.ADAM

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        if options.get("decoupled_weight_decay"):
            self._decouple()
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    def _decouple(self) -> None:
        """Take AdamW's rule, as torch's Adam does with decoupled_weight_decay=True."""
        arguments = {**AdamW._arguments.parameters, "state": self._arguments.parameters["state"]}
        vars(self).update(rule=AdamW.rule, _arguments=inspect.Signature([*arguments.values()]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if self.rule is rules.ADAM and state.get("defaults", {}).get("rule") == AdamW.rule.name:
            self._decouple()
        super().__setstate__(state)


class Adam8bit(Adam):
    """`Adam` whose state has 8 bits an element by default."""

    default_state = "int8"


class Adam4bit(Adam):
    """`Adam` whose state has 4 bits an element by default."""

    default_state = "int4"


class SGD(Optimizer):
    """Gradient descent with optional momentum, as `torch.optim.SGD`."""

    rule = rules.SGD

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, **options)


class SGD8bit(SGD):
    """`SGD` whose state has 8 bits an element by default."""

    default_state = "int8"


class RMSprop(Optimizer):
    """Divides each gradient by the root of its running mean square, as `torch.optim.RMSprop`."""

    rule = rules.RMSPROP

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *flags: bool | None,
        **options: Unpack[TorchOptions],
    ) -> None:
        named = by_position(("capturable", "foreach", "maximize", "differentiable"), flags)
        super().__init__(
            params, lr, alpha, eps, weight_decay, momentum, centered, **named, **options
        )


class RMSprop8bit(RMSprop):
    """`RMSprop` whose state has 8 bits an element by default."""

    default_state = "int8"


class Adagrad(SharedState):
    """Divides each gradient by the root of the sum of its squares, as `torch.optim.Adagrad`."""

    rule = rules.ADAGRAD

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *flags: bool | None,
        **options: Unpack[TorchOptions],
    ) -> None:
        named = by_position(("foreach",), flags)
        super().__init__(
            params, lr, lr_decay, weight_decay, initial_accumulator_value, eps, **named, **options
        )


class Adagrad8bit(Adagrad):
    """`Adagrad` whose state has 8 bits an element by default."""

    default_state = "int8"


class Lion(Optimizer):
    """Steps by the sign of a momentum."""

    rule = rules.LION

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        cautious: bool = False,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(params, lr, betas, weight_decay, cautious, **options)


class Lion8bit(Lion):
    """`Lion` whose state has 8 bits an element by default."""

    default_state = "int8"


class AdEMAMix(Optimizer):
    """AdamW with a second, slow momentum."""

    rule = rules.ADEMAMIX

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(params, lr, betas, alpha, t_alpha, t_beta3, eps, weight_decay, **options)


class AdEMAMix8bit(AdEMAMix):
    """`AdEMAMix` whose state has 8 bits an element by default."""

    default_state = "int8"


class LAMB(Optimizer):
    """Adam with each tensor's update scaled to the size of its weights."""

    rule = rules.LAMB

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, **options)


class LAMB8bit(LAMB):
    """`LAMB` whose state has 8 bits an element by default."""

    default_state = "int8"


class LARS(Optimizer):
    """SGD with each tensor's gradient scaled to the size of its weights."""

    rule = rules.LARS

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        trust_coefficient: float = 1e-3,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(
            params, lr, momentum, dampening, weight_decay, nesterov, trust_coefficient, **options
        )


class LARS8bit(LARS):
    """`LARS` whose state has 8 bits an element by default."""

    default_state = "int8"


class Muon(Optimizer):
    """Orthogonalised momentum for matrices, as `torch.optim.Muon`."""

    rule = rules.MUON

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        ns_dtype: str | None = None,
        stacked: bool | None = None,
        **options: Unpack[TorchOptions],
    ) -> None:
        super().__init__(
            params,
            lr,
            weight_decay,
            momentum,
            nesterov,
            ns_coefficients,
            eps,
            ns_steps,
            adjust_lr_fn,
            ns_dtype,
            stacked,
            **options,
        )


class Muon8bit(Muon):
    """`Muon` whose state has 8 bits an element by default."""

    default_state = "int8"


class NAdam(Optimizer):
    """Adam with Nesterov momentum, as `torch.optim.NAdam`."""

    rule = rules.NADAM

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        **options: Unpack[CommonTorchOptions],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, momentum_decay, decoupled_weight_decay, **options
        )


class RAdam(Optimizer):
    """Adam that trusts v only as far as its variance allows, as `torch.optim.RAdam`."""

    rule = rules.RADAM

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        **options: Unpack[CommonTorchOptions],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, decoupled_weight_decay, **options)


class Adamax(Optimizer):
    """Adam that divides by the largest recent gradient, as `torch.optim.Adamax`."""

    rule = rules.ADAMAX

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *flags: bool | None,
        **options: Unpack[TorchOptions],
    ) -> None:
        named = by_position(("foreach",), flags)
        super().__init__(params, lr, betas, eps, weight_decay, **named, **options)


class Adadelta(Optimizer):
    """Scales each gradient to the size of its recent updates, as `torch.optim.Adadelta`."""

    rule = rules.ADADELTA

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *flags: bool | None,
        **options: Unpack[TorchOptions],
    ) -> None:
        named = by_position(("foreach",), flags)
        super().__init__(params, lr, rho, eps, weight_decay, **named, **options)


class Adafactor(Optimizer):
    """Keeps a mean square for each row and column, as `torch.optim.Adafactor`."""

    rule = rules.ADAFACTOR

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        min_dim_size_to_factor: int = 0,
        **options: Unpack[AdafactorOptions],
    ) -> None:
        super().__init__(
            params,
            lr,
            beta2_decay,
            eps,
            d,
            weight_decay,
            momentum,
            scale_parameter,
            relative_step,
            warmup_init,
            min_dim_size_to_factor,
            **options,
        )


class ScheduleFreeAdamW(ScheduleFreeOptimizer):
    """AdamW that averages its iterates and needs no schedule, as `schedulefree.AdamWScheduleFree`."""

    rule = rules.SCHEDULE_FREE_ADAMW

    @constructor_of(rule)
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2.5e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        *flags: bool | None,
        **options: Unpack[TorchOptions],
    ) -> None:
        named = by_position(("foreach",), flags)
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            warmup_steps,
            r,
            weight_lr_power,
            **named,
            **options,
        )
