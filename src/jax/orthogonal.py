"""optax's Muon: compressed momentum for the matrices, and compressed AdamW for the other leaves."""

from typing import Any, Unpack

import jax
import optax

from . import scalings
from .aliases import Mask, Transformation, decay_and_descent
from .options import Options, StageConfig, refuse_dtypes, with_options
from .scalings import Rate
from .sharding import as_auto
from .transformation import optimizer


def _is_dimensions(node: object) -> bool:
    return node is None or isinstance(node, optax.contrib.MuonDimensionNumbers)


def _orthogonalise(**arguments: Any) -> optax.GradientTransformation:
    """optax's Newton–Schulz iteration and scaling, as its Muon does them with no momentum."""
    traced = {name: x for name, x in arguments.items() if isinstance(x, jax.Array)}

    def orthogonalise(momenta: Any, traced: dict[str, Any]) -> Any:
        plain = optax.contrib.muon(-1.0, beta=0.0, nesterov=False, **arguments | traced)
        return plain.update(momenta, plain.init(momenta), momenta)[0]

    # Its products do not say how to shard their results, as Explicit axes require.
    return optax.stateless(lambda momenta, _: as_auto(orthogonalise, momenta, momenta, traced))


@with_options
def muon(
    learning_rate: Rate,
    ns_coeffs: Any = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    beta: float = 0.95,
    eps: float = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: float = 0.9,
    adam_b2: float = 0.999,
    adam_eps_root: float = 0.0,
    adam_weight_decay: Rate = 0.0,
    adam_learning_rate: Rate = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: float | None = None,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.contrib.muon` with compressed state. Matrices are (in, out); other leaves get `adamw`."""
    refuse_dtypes(mu_dtype=mu_dtype)
    config, given = StageConfig.of(options), muon_weight_dimension_numbers

    def labels(params: Any) -> Any:
        if given is None:
            return jax.tree.map(lambda x: "muon" if x.ndim == 2 else "adam", params)
        return jax.tree.map(
            lambda it, part: jax.tree.map(lambda _: "adam" if it is None else "muon", part),
            given(params) if callable(given) else given,
            params,
            is_leaf=_is_dimensions,
        )

    orthogonalise = _orthogonalise(
        ns_coeffs=ns_coeffs,
        ns_steps=ns_steps,
        eps=eps,
        adaptive=adaptive,
        preconditioning=preconditioning,
        muon_weight_dimension_numbers=given,
        consistent_rms=consistent_rms,
    )
    adam_rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    parts = {
        "muon": optax.chain(
            scalings.muon_momentum(config, beta, nesterov),
            orthogonalise,
            *decay_and_descent(learning_rate, weight_decay, weight_decay_mask),
        ),
        "adam": optax.chain(
            scalings.scale_by_adam(config, adam_b1, adam_b2, eps, adam_eps_root, nesterov),
            *decay_and_descent(adam_rate, adam_weight_decay, None),
        ),
    }
    return optimizer(config, optax.partition(parts, labels))
