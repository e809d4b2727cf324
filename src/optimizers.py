"""The optimizers by name. Each is a rule and a default format.

The docstrings here describe each rule for all front ends; `docstrings.py` completes them.
"""

import os
from typing import Unpack

from .core import optimizer, rules
from .core.constructors import constructor_of
from .core.locks import FIRST_USE_LOCK
from .core.options import PlainOptions
from .core.schedule_free import ScheduleFreeOptimizer


class Optimizer(optimizer.Optimizer):
    """The base of every optimizer. To use a rule of your own, subclass it and set `rule`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state as a safetensors file. A failure leaves any old file as it was.

        Any thread may call it. The file holds one step's state, and steps wait while that is copied.
        """
        with FIRST_USE_LOCK:
            from .checkpoint import file

        file.write(path, self._engine.lock, self._export)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Read a file from `save`, converting to this optimizer's format if that differs."""
        with FIRST_USE_LOCK:
            from .checkpoint import file

        with file.read(path) as state:
            self._load(state, shared=False)


class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`.

        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) g²
        m̂ = m / (1 − β₁ᵗ),  v̂ = v / (1 − β₂ᵗ)
        p ← p (1 − lr · weight_decay) − lr · m̂ / (√v̂ + eps)

    Args:
        lr: The learning rate.
        betas: The decay rates of m and v.
        eps: Added to the denominator. A value under 2⁻⁶³ / √(1 − β₂) acts as that.
        weight_decay: The decoupled weight decay, which is multiplied by the learning rate.
        amsgrad: Whether to divide by the largest v so far.
        cautious: Whether only the elements whose update agrees with their gradient move. The update is
            then divided by the share of those in its tensor.

    References:
        Loshchilov and Hutter, 2019. Decoupled Weight Decay Regularization. arXiv:1711.05101.
    """

    rule = rules.ADAMW

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        cautious: bool = False,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, cautious, **options)


class AdamW8bit(AdamW):
    """`AdamW` whose state has 8 bits an element by default."""

    default_state = "int8"


class AdamW4bit(AdamW):
    """`AdamW` whose state has 4 bits an element by default."""

    default_state = "int4"


class Adam(Optimizer):
    """Adam with weight decay added to the gradient, as `torch.optim.Adam`.

        g ← g + weight_decay · p
        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) g²
        m̂ = m / (1 − β₁ᵗ),  v̂ = v / (1 − β₂ᵗ)
        p ← p − lr · m̂ / (√v̂ + eps)

    Args:
        lr: The learning rate.
        betas: The decay rates of m and v.
        eps: Added to the denominator. A value under 2⁻⁶³ / √(1 − β₂) acts as that.
        weight_decay: The L2 penalty, which is added to the gradient.
        amsgrad: Whether to divide by the largest v so far.

    References:
        Kingma and Ba, 2015. Adam: A Method for Stochastic Optimization. arXiv:1412.6980.
    """

    rule = rules.ADAM

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, **options)


class Adam8bit(Adam):
    """`Adam` whose state has 8 bits an element by default."""

    default_state = "int8"


class Adam4bit(Adam):
    """`Adam` whose state has 4 bits an element by default."""

    default_state = "int4"


class SGD(Optimizer):
    """Gradient descent with optional momentum, as `torch.optim.SGD`.

        g ← g + weight_decay · p
        m ← momentum · m + (1 − dampening) g     (m = g at the first step)
        p ← p − lr · m                           (Nesterov: g + momentum · m in place of m)

    Args:
        lr: The learning rate.
        momentum: The decay rate of m. At 0 there is no state.
        dampening: The share of each gradient that the momentum leaves out.
        weight_decay: The L2 penalty, which is added to the gradient.
        nesterov: Whether to use Nesterov momentum.

    References:
        Sutskever, Martens, Dahl and Hinton, 2013. On the Importance of Initialization and
        Momentum in Deep Learning.
    """

    rule = rules.SGD

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, momentum, dampening, weight_decay, nesterov, **options)


class SGD8bit(SGD):
    """`SGD` whose state has 8 bits an element by default."""

    default_state = "int8"


class RMSprop(Optimizer):
    """Divides each gradient by the root of its running mean square, as `torch.optim.RMSprop`.

        g ← g + weight_decay · p
        v ← α v + (1 − α) g²
        m ← momentum · m + g / (√v + eps)
        p ← p − lr · m

    Args:
        lr: The learning rate.
        alpha: The decay rate of v.
        eps: Added to the denominator. A value under 2⁻⁶³ / √(1 − α) acts as that.
        weight_decay: The L2 penalty, which is added to the gradient.
        momentum: The decay rate of m. At 0, m is not stored.
        centered: Whether v is the variance of g, in place of its mean square.

    References:
        Tieleman and Hinton, 2012. Neural Networks for Machine Learning, lecture 6.
    """

    rule = rules.RMSPROP

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, alpha, eps, weight_decay, momentum, centered, **options)


class RMSprop8bit(RMSprop):
    """`RMSprop` whose state has 8 bits an element by default."""

    default_state = "int8"


class Adagrad(Optimizer):
    """Divides each gradient by the root of the sum of its squares, as `torch.optim.Adagrad`.

        g ← g + weight_decay · p
        s ← s + g²
        p ← p − lr / (1 + (t − 1) lr_decay) · g / (√s + eps)

    Args:
        lr: The learning rate.
        lr_decay: How fast the learning rate falls with the step count t.
        weight_decay: The L2 penalty, which is added to the gradient.
        initial_accumulator_value: The value that s starts from.
        eps: Added to the denominator. A value under 2⁻⁶³ acts as that.

    References:
        Duchi, Hazan and Singer, 2011. Adaptive Subgradient Methods for Online Learning and
        Stochastic Optimization.
    """

    rule = rules.ADAGRAD

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, lr_decay, weight_decay, initial_accumulator_value, eps, **options)


class Adagrad8bit(Adagrad):
    """`Adagrad` whose state has 8 bits an element by default."""

    default_state = "int8"


class Lion(Optimizer):
    """Steps by the sign of a momentum.

        p ← p (1 − lr · weight_decay) − lr · sign(β₁ m + (1 − β₁) g)
        m ← β₂ m + (1 − β₂) g

    Args:
        lr: The learning rate.
        betas: The weight of m in the direction, and the decay rate of m.
        weight_decay: The decoupled weight decay, which is multiplied by the learning rate.
        cautious: Whether only the elements whose update agrees with their gradient move. The update is
            then divided by the share of those in its tensor.

    References:
        Chen et al., 2023. Symbolic Discovery of Optimization Algorithms. arXiv:2302.06675.
    """

    rule = rules.LION

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        cautious: bool = False,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, betas, weight_decay, cautious, **options)


class Lion8bit(Lion):
    """`Lion` whose state has 8 bits an element by default."""

    default_state = "int8"


class AdEMAMix(Optimizer):
    """AdamW with a second, slow momentum.

        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) g²
        m̂ = m / (1 − β₁ᵗ),  v̂ = v / (1 − β₂ᵗ)
        slow ← β₃ slow + (1 − β₃) g
        p ← p (1 − lr · weight_decay) − lr (m̂ + α slow) / (√v̂ + eps)

    Args:
        lr: The learning rate.
        betas: The decay rates of m, v and the slow momentum.
        alpha: The weight of the slow momentum.
        t_alpha: The steps over which α warms up linearly from 0.
        t_beta3: The steps over which β₃'s half-life warms up linearly from β₁'s.
        eps: Added to the denominator. A value under 2⁻⁶³ / √(1 − β₂) acts as that.
        weight_decay: The decoupled weight decay, which is multiplied by the learning rate.

    References:
        Pagliardini, Ablin and Grangier, 2024. The AdEMAMix Optimizer: Better, Faster, Older.
        arXiv:2409.03137.
    """

    rule = rules.ADEMAMIX

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, betas, alpha, t_alpha, t_beta3, eps, weight_decay, **options)


class AdEMAMix8bit(AdEMAMix):
    """`AdEMAMix` whose state has 8 bits an element by default."""

    default_state = "int8"


class LAMB(Optimizer):
    """Adam with each tensor's update scaled to the size of its weights.

        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) g²
        m̂ = m / (1 − β₁ᵗ),  v̂ = v / (1 − β₂ᵗ)
        u = m̂ / (√v̂ + eps) + weight_decay · p
        p ← p − lr · ‖p‖ / ‖u‖ · u

    Args:
        lr: The learning rate.
        betas: The decay rates of m and v.
        eps: Added to the denominator. A value under 2⁻⁶³ / √(1 − β₂) acts as that.
        weight_decay: The weight decay, which is part of the update u.

    References:
        You et al., 2020. Large Batch Optimization for Deep Learning: Training BERT in 76 Minutes.
        arXiv:1904.00962.
    """

    rule = rules.LAMB

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, **options)


class LAMB8bit(LAMB):
    """`LAMB` whose state has 8 bits an element by default."""

    default_state = "int8"


class LARS(Optimizer):
    """SGD with each tensor's gradient scaled to the size of its weights.

        u = g + weight_decay · p
        m ← momentum · m + (1 − dampening) · trust_coefficient · ‖p‖ / ‖u‖ · u
        p ← p − lr · m

    Args:
        lr: The learning rate.
        momentum: The decay rate of m. At 0 there is no state.
        dampening: The share of each gradient that the momentum leaves out.
        weight_decay: The L2 penalty, which is added to the gradient.
        nesterov: Whether to use Nesterov momentum.
        trust_coefficient: The norm of a tensor's scaled gradient, relative to that of its weights.

    References:
        You, Gitman and Ginsburg, 2017. Large Batch Training of Convolutional Networks.
        arXiv:1708.03888.
    """

    rule = rules.LARS

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1.0,
        momentum: float = 0.9,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        trust_coefficient: float = 1e-3,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(
            lr, momentum, dampening, weight_decay, nesterov, trust_coefficient, **options
        )


class LARS8bit(LARS):
    """`LARS` whose state has 8 bits an element by default."""

    default_state = "int8"


class Muon(Optimizer):
    """Orthogonalised momentum for matrices, as `torch.optim.Muon`.

        m ← momentum · m + (1 − momentum) g
        p ← p (1 − lr · weight_decay) − lr · scale(shape) · NewtonSchulz(m)

    Args:
        lr: The learning rate.
        weight_decay: The decoupled weight decay, which is multiplied by the learning rate.
        momentum: The decay rate of m.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: Those of the Newton–Schulz polynomial.
        eps: The least norm that m is divided by before the iteration.
        ns_steps: The number of Newton–Schulz iterations.
        adjust_lr_fn: The scale. None or "original" is √max(1, rows / columns), and
            "match_rms_adamw" is 0.2 √max(rows, columns).
        ns_dtype: The dtype of the iteration: "bfloat16" or "float32". None is bfloat16 on a GPU whose
            array library has it, and otherwise float32, or float64 for such weights.
        stacked: Whether a tensor of more dimensions is a stack of matrices, like experts, and not one
            matrix with a row for each first index, like a convolution. None: if it has three.

    References:
        Jordan et al., 2024. Muon: An Optimizer for Hidden Layers in Neural Networks.
    """

    rule = rules.MUON

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        ns_dtype: str | None = None,
        stacked: bool | None = None,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(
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
    """Adam with Nesterov momentum, as `torch.optim.NAdam`.

        μₜ = β₁ (1 − 0.5 · 0.96^(t · momentum_decay)),  Πₜ = μ₁ μ₂ … μₜ
        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) g²,  v̂ = v / (1 − β₂ᵗ)
        p ← p − lr (g (1 − μₜ) / (1 − Πₜ) + m μₜ₊₁ / (1 − Πₜ₊₁)) / (√v̂ + eps)

    Args:
        lr: The learning rate.
        betas: The decay rates of m and v.
        eps: Added to the denominator. A value under 2⁻⁶³ / √(1 − β₂) acts as that.
        weight_decay: The weight decay.
        momentum_decay: How fast μ rises from β₁ / 2 to β₁.
        decoupled_weight_decay: Whether it shrinks the weights, as in AdamW, and is not added to g.

    References:
        Dozat, 2016. Incorporating Nesterov Momentum into Adam.
    """

    rule = rules.NADAM

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(
            lr, betas, eps, weight_decay, momentum_decay, decoupled_weight_decay, **options
        )


class RAdam(Optimizer):
    """Adam that trusts v only as far as its variance allows, as `torch.optim.RAdam`.

        m ← β₁ m + (1 − β₁) g,  m̂ = m / (1 − β₁ᵗ)
        v ← β₂ v + (1 − β₂) g²
        ρ∞ = 2 / (1 − β₂) − 1,  ρ = ρ∞ − 2 t β₂ᵗ / (1 − β₂ᵗ)
        r = √((ρ − 4) (ρ − 2) ρ∞ / ((ρ∞ − 4) (ρ∞ − 2) ρ))
        p ← p − lr · m̂ · r √(1 − β₂ᵗ) / (√v + eps)     (while ρ ≤ 5: p − lr · m̂)

    Args:
        lr: The learning rate.
        betas: The decay rates of m and v.
        eps: Added to the denominator. A value under 2⁻⁶³ / √(1 − β₂) acts as that.
        weight_decay: The weight decay.
        decoupled_weight_decay: Whether it shrinks the weights, as in AdamW, and is not added to g.

    References:
        Liu et al., 2020. On the Variance of the Adaptive Learning Rate and Beyond. arXiv:1908.03265.
    """

    rule = rules.RADAM

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, decoupled_weight_decay, **options)


class Adamax(Optimizer):
    """Adam that divides by the largest recent gradient, as `torch.optim.Adamax`.

        g ← g + weight_decay · p
        m ← β₁ m + (1 − β₁) g,  m̂ = m / (1 − β₁ᵗ)
        u ← max(β₂ u, abs(g) + eps)     (the state v is u²)
        p ← p − lr · m̂ / u

    Args:
        lr: The learning rate.
        betas: The decay rates of m and u.
        eps: Added to abs(g). A value under 2⁻⁶³ acts as that.
        weight_decay: The L2 penalty, which is added to the gradient.

    References:
        Kingma and Ba, 2015. Adam: A Method for Stochastic Optimization. arXiv:1412.6980.
    """

    rule = rules.ADAMAX

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, **options)


class Adadelta(Optimizer):
    """Scales each gradient to the size of its recent updates, as `torch.optim.Adadelta`.

        g ← g + weight_decay · p
        v ← ρ v + (1 − ρ) g²     (stored in 16 bits at least)
        Δ = g √(u + eps) / √(v + eps)
        u ← ρ u + (1 − ρ) Δ²
        p ← p − lr · Δ

    Args:
        lr: The learning rate.
        rho: The decay rate of v and u.
        eps: Added under both roots. A value under 2⁻¹²⁶ acts as that.
        weight_decay: The L2 penalty, which is added to the gradient.

    References:
        Zeiler, 2012. ADADELTA: An Adaptive Learning Rate Method. arXiv:1212.5701.
    """

    rule = rules.ADADELTA

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, rho, eps, weight_decay, **options)


class Adafactor(Optimizer):
    """Keeps a mean square for each row and column, as `torch.optim.Adafactor`.

        row, column, total ← running means of g², which give the newest a weight of t^beta2_decay
        u = g / √(row · column / total)     (a vector has a v for each element)
        u ← u / max(1, RMS(u) / d)
        m ← momentum · m + (1 − momentum) · min(lr, 1 / √t) · max(eps[1], RMS(p)) · u
        p ← p (1 − lr · weight_decay) − m

    Args:
        lr: The learning rate.
        beta2_decay: The exponent of the newest square's weight.
        eps: The least total and the least root of a variance, and the least RMS(p). None is the
            machine epsilon of float32, or of float64 for such weights.
        d: The largest RMS of u.
        weight_decay: The decoupled weight decay, which is multiplied by the learning rate.
        momentum: The decay rate of m. At 0, m is not stored.
        scale_parameter: Whether steps are relative to RMS(p).
        relative_step: Whether the learning rate is at most 1 / √t.
        warmup_init: Whether it is also at most 10⁻⁶ t.
        min_dim_size_to_factor: A matrix with fewer rows or columns has a v for each element.

    References:
        Shazeer and Stern, 2018. Adafactor: Adaptive Learning Rates with Sublinear Memory Cost.
        arXiv:1804.04235.
    """

    rule = rules.ADAFACTOR

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        min_dim_size_to_factor: int = 0,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(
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


class ScheduleFreeAdamW(ScheduleFreeOptimizer, Optimizer):
    """AdamW that averages its iterates and needs no schedule, as `schedulefree.AdamWScheduleFree`.

        v ← β₂ v + (1 − β₂) g²,  v̂ = v / (1 − β₂ᵗ)
        z ← z − lr (g / (√v̂ + eps) + weight_decay · p)
        x ← the mean of all z, weighted by tʳ · (the largest lr so far)^weight_lr_power
        p ← β₁ x + (1 − β₁) z     (whatever lr is; between eval() and train(), p = x)

    Args:
        lr: The learning rate.
        betas: The weight of the average in p, and the decay rate of v.
        eps: Added to the denominator. A value under 2⁻⁶³ / √(1 − β₂) acts as that.
        weight_decay: The decoupled weight decay, which is multiplied by the learning rate.
        warmup_steps: The steps over which the learning rate rises linearly.
        r: The power of the step count in the average's weights.
        weight_lr_power: The power of the learning rate in them.

    References:
        Defazio et al., 2024. The Road Less Scheduled. arXiv:2405.15682.
    """

    rule = rules.SCHEDULE_FREE_ADAMW

    @constructor_of(rule)
    def __init__(
        self,
        lr: float = 2.5e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **options: Unpack[PlainOptions],
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, warmup_steps, r, weight_lr_power, **options)
