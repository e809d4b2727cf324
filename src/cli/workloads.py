"""Weights and gradients shaped and sized like a real model's."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Shapes = list[tuple[int, ...]]


def gpt2(layers: int = 12, width: int = 768) -> Shapes:
    """By default GPT-2's 148 tensors, with 124 million parameters."""
    norm: Shapes = [(width,), (width,)]
    sizes = ((width, 3 * width), (width, width), (width, 4 * width), (4 * width, width))
    layer = [*norm, *norm, *(shape for size in sizes for shape in (size, size[1:]))]
    return [(50257, width), (1024, width), *layer * layers, *norm]


def small(count: int = 1000) -> Shapes:
    return [(int(size),) for size in np.random.default_rng(0).integers(64, 4097, count)]


MODELS: dict[str, Callable[[], Shapes]] = {
    "gpt2": gpt2,
    "small": small,
    "1b": lambda: gpt2(18, 2048),
}


def count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def arrays(shapes: Shapes) -> Iterator[tuple[Any, Any]]:
    """Each tensor's weights, and a gradient whose size varies widely, as real ones do."""
    rng, pool = np.random.default_rng(0), 1_000_003
    weights = 0.02 * rng.standard_normal(pool, np.float32)
    grads = (
        1e-3 * rng.standard_normal(pool, np.float32) * np.exp(rng.standard_normal(pool, np.float32))
    )
    for shape in shapes:
        start = int(rng.integers(pool // 2))
        weight, grad = (
            np.resize(x[start : start + math.prod(shape)], shape) for x in (weights, grads)
        )
        yield weight, grad
