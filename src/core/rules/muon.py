"""The rule of `slimstep.Muon`."""

import math
from typing import Any

from array_api_compat import device

from ..arrays import Array, Namespace
from ..quantization.formats import State
from .description import DECOUPLED_DECAY, LR, Description
from .foreign import Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule

_ADJUSTMENTS = (None, "original", "match_rms_adamw")
_DTYPES = (None, "bfloat16", "float32")
#: Where products are several times faster in bfloat16. JAX calls CUDA "gpu".
_BFLOAT16_DEVICES = ("cuda", "gpu", "tpu", "mps", "xpu")


def _average(grad: Array, m: Array, h: Hyper) -> Array:
    return h.momentum * m + (1 - h.momentum) * grad


def _direction(xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper) -> Array:
    m = _average(grad, state["m"], h)
    return _average(grad, m, h) if h.nesterov else m


def _as_matrices(shape: tuple[int, ...], h: Hyper) -> tuple[int, int] | None:
    if len(shape) < 2:
        return None
    is_stack = len(shape) == 3 if h.stacked is None else h.stacked
    return (shape[-2], shape[-1]) if is_stack else (shape[0], math.prod(shape[1:]))


def _iteration_dtype(xp: Namespace, x: Array, h: Hyper) -> Any:
    has_bfloat16 = hasattr(xp, "bfloat16")
    if h.ns_dtype == "bfloat16" and not has_bfloat16:
        raise ValueError('ns_dtype="bfloat16" needs an array library with bfloat16 products')
    if h.ns_dtype:
        return getattr(xp, h.ns_dtype)
    is_faster = has_bfloat16 and h.device in _BFLOAT16_DEVICES
    return xp.bfloat16 if is_faster and x.dtype == xp.float32 else x.dtype


def _iterate(xp: Namespace, x: Array, steps: int, h: Hyper) -> Array:
    """Run Newton–Schulz steps on wide matrices, with square products but for the first and last.

    A step multiplies x by a polynomial in its Gram matrix. So the next Gram matrix is the last one
    multiplied by that polynomial on both sides.
    """
    a, b, c = h.ns_coefficients
    gram, product = x @ xp.matrix_transpose(x), None
    # The polynomial's terms cancel, so it is summed in float32 at least.
    wide = xp.result_type(x.dtype, xp.float32)
    diagonal = a * xp.eye(x.shape[-2], dtype=wide, device=device(x))
    for step in range(steps):
        first, second = (xp.astype(it, wide, copy=False) for it in (gram, gram @ gram))
        polynomial = xp.astype(b * first + c * second + diagonal, x.dtype, copy=False)
        product = polynomial if product is None else polynomial @ product
        if step + 1 < steps:
            gram = polynomial @ gram @ polynomial
    return product @ x


def _orthogonalise(xp: Namespace, x: Array, h: Hyper) -> Array:
    rows, columns = x.shape[-2:]
    dtype, axes = _iteration_dtype(xp, x, h), {"axis": (-2, -1), "keepdims": True}
    # Dividing by the peak keeps the squares in range.
    peak = xp.maximum(xp.maximum(xp.max(x, **axes), -xp.min(x, **axes)), 2.0**-100)
    x = x / peak
    norm = xp.maximum(xp.sqrt(xp.sum(x * x, **axes)), xp.maximum(h.eps / peak, 2.0**-100))
    # Steps on the Gram matrix save work on oblong matrices, but multiply its rounding error by 12 each.
    is_oblong = max(rows, columns) > 1.5 * min(rows, columns)
    run = 3 if is_oblong and xp.finfo(dtype).bits > 16 else 1
    x = xp.astype(x / norm, dtype, copy=False)
    x = xp.matrix_transpose(x) if rows > columns else x
    for done in range(0, h.ns_steps, run):
        x = _iterate(xp, x, min(run, h.ns_steps - done), h)
    x = xp.astype(xp.matrix_transpose(x) if rows > columns else x, norm.dtype, copy=False)
    if h.adjust_lr_fn == "match_rms_adamw":
        return x * (0.2 * math.sqrt(max(rows, columns)))
    return x * math.sqrt(max(1, rows / columns))


def muon(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    m = _average(grad, state["m"], h)
    return param * (1 - h.lr * h.weight_decay) - h.lr * h.matrix, {"m": m}


def _check(h: Hyper) -> None:
    if h.adjust_lr_fn not in _ADJUSTMENTS:
        raise ValueError(f"adjust_lr_fn must be one of {_ADJUSTMENTS}, got {h.adjust_lr_fn!r}")
    if not isinstance(h.ns_steps, int) or not 0 <= h.ns_steps < 100:
        raise ValueError(f"ns_steps must be an integer in [0, 100), got {h.ns_steps!r}")
    if h.ns_dtype not in _DTYPES:
        raise ValueError(f"ns_dtype must be one of {_DTYPES}, got {h.ns_dtype!r}")
    if h.stacked not in (None, False, True):
        raise ValueError(f"stacked must be None, True or False, got {h.stacked!r}")


def _least_bits(h: Hyper) -> dict[str, int]:
    """Orthogonalisation magnifies the rounding error."""
    return {"m": 8}


MUON = Rule(
    "muon",
    muon,
    states={"m": State("average")},
    defaults={
        "lr": 1e-3,
        "weight_decay": 0.1,
        "momentum": 0.95,
        "nesterov": True,
        "ns_coefficients": (3.4445, -4.775, 2.0315),
        "eps": 1e-7,
        "ns_steps": 5,
        "adjust_lr_fn": None,
        "ns_dtype": None,
        "stacked": None,
    },
    check=_check,
    matrix=(_direction, _orthogonalise),
    as_matrices=_as_matrices,
    least_bits=_least_bits,
    foreign=Foreign(
        "Muon",
        {"m": "momentum_buffer"},
        counts_steps=False,
        in_torch=True,
        torch_lacks={
            "maximize": (False,),
            "ns_dtype": (None, "bfloat16"),
            "stacked": (None, False, True),
        },
    ),
    doc=Description(
        summary="Orthogonalised momentum for matrices, as `torch.optim.Muon`.",
        equations="""
            m ← momentum · m + (1 − momentum) g
            p ← p (1 − lr · weight_decay) − lr · scale(shape) · NewtonSchulz(m)
        """,
        arguments={
            "lr": LR,
            "weight_decay": DECOUPLED_DECAY,
            "momentum": "The decay rate of m.",
            "nesterov": "Whether to use Nesterov momentum.",
            "ns_coefficients": "Those of the Newton–Schulz polynomial.",
            "eps": "The least norm that m is divided by before the iteration.",
            "ns_steps": "The number of Newton–Schulz iterations.",
            "adjust_lr_fn": 'The scale. None or "original" is √max(1, rows / columns), and '
            '"match_rms_adamw" is 0.2 √max(rows, columns).',
            "ns_dtype": 'The dtype of the iteration: "bfloat16" or "float32". None is bfloat16 on'
            " a GPU whose array library has it, and otherwise float32, or float64 for"
            " such weights.",
            "stacked": "Whether a tensor of more dimensions is a stack of matrices, like experts,"
            " and not one matrix with a row for each first index, like a convolution. "
            "None: if it has three.",
        },
        types={"adjust_lr_fn": str | None, "ns_dtype": str | None, "stacked": bool | None},
        paper="Jordan et al., 2024. Muon: An Optimizer for Hidden Layers in Neural Networks.",
    ),
)
