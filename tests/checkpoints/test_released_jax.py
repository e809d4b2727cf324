"""The JAX state that release 0.2.0 stored opens. support/released_jax.py wrote the fixtures."""

import functools
import pickle
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from quick_xla import quick_compilation  # noqa: F401
from released_jax import (
    JAX_CASES,
    LR,
    OPTAX_CASES,
    STEPS,
    jax_transformation,
    rule_transformation,
    tree,
)

import slimstep.jax
from slimstep.jax import from_optax_state, from_rule
from slimstep.jax.storage import decode

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "fixtures" / "0.2.0" / "jax"
#: The cases whose steps are now corrected for the rounding of their momentum.
CORRECTED = ("adamw-int4", "ademamix-int4", "adamw-by-name")
#: The cases whose format's name now gives some states more bits, and the formats that they had.
WIDENED = {
    "lion-int4": {"m": "int4"},
    "ademamix-int4": dict.fromkeys(("m", "v", "slow"), "int4"),
}


@functools.cache
def restored(module):
    """Each case's state: unpickled, and as Flax and Orbax restore it without a template."""
    with ocp.StandardCheckpointer() as checkpointer:
        return {
            "pickle": pickle.loads((FOLDER / f"{module}.pickle").read_bytes()),
            "flax": serialization.msgpack_restore((FOLDER / f"{module}.msgpack").read_bytes()),
            "orbax": checkpointer.restore(FOLDER / f"{module}.orbax"),
        }


def assert_next_update(module, case, tx, state, limit=1e-5):
    updates, _ = jax.jit(tx.update)(tree(STEPS + 1), state, tree(0))
    with np.load(FOLDER / f"{module}.npz") as file:
        for got, name in zip(jax.tree.leaves(updates), ("wide", "narrow"), strict=True):
            expected = file[f"{case}/{name}"]
            assert np.linalg.norm(got - expected) <= limit * np.linalg.norm(expected)


def assert_equal_trees(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    np.testing.assert_equal(*map(jax.device_get, map(jax.tree.leaves, (got, expected))))


def assert_moments(module, case, got, limit):
    with np.load(FOLDER / f"{module}.npz") as file:
        expected = {it.split("/")[-1]: file[it] for it in file if it.startswith(f"{case}/moments/")}
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        assert np.linalg.norm(got[name] - x) <= limit * np.linalg.norm(x), name


def moments_of(state, description="m:average/v,v:magnitude"):
    like = tree(0)["block"]["wide"]
    return decode(description, state.by_parameter()[0], state.offset, like)


@pytest.mark.parametrize("case", JAX_CASES)
def test_the_state_of_slimstep_jax_goes_on(case):
    tx, state = jax_transformation(case), restored("jax")["pickle"][case]
    if case in WIDENED:  # A dict gives the arrays that the name gave in that release.
        tx = getattr(slimstep.jax, JAX_CASES[case][0])(LR, min_size=100, state=WIDENED[case])
    template = jax.eval_shape(tx.init, tree(0))
    from_flax = serialization.from_state_dict(template, restored("jax")["flax"][case])
    assert_equal_trees(from_flax, state)
    if case in CORRECTED:
        # It steps, and in float32, which needs no correction, as the release did.
        jax.eval_shape(tx.update, tree(0), state, tree(0))
        exact = getattr(slimstep.jax, JAX_CASES[case][0])(LR, state="fp32")
        assert_next_update("jax", case, exact, from_optax_state(exact, state, tree(0)))
    else:
        assert_next_update("jax", case, tx, state)
    if case.startswith("adamw"):
        assert_moments("jax", case, moments_of(state.inner[0]), 1e-6)


@pytest.mark.parametrize("case", ["chain", "injected", "adafactor", "schedule_free_adamw"])
def test_it_opens_with_orbaxs_template_or_with_none(case):
    tx, expected = jax_transformation(case), restored("jax")["pickle"][case]
    with ocp.PyTreeCheckpointer() as checkpointer:
        arguments = ocp.args.PyTreeRestore({case: tx.init(tree(0))}, partial_restore=True)
        assert_equal_trees(checkpointer.restore(FOLDER / "jax.orbax", arguments)[case], expected)
    for way in "flax", "orbax":
        assert_equal_trees(from_optax_state(tx, restored("jax")[way][case], tree(0)), expected)


@pytest.mark.parametrize("way", ["pickle", "flax", "orbax"])
def test_it_converts_to_the_formats_that_its_name_now_gives(way):
    tx, exact = jax_transformation("ademamix-int4"), slimstep.jax.ademamix(LR, state="fp32")
    state = from_optax_state(tx, restored("jax")[way]["ademamix-int4"], tree(0))
    assert jax.tree.structure(state) == jax.tree.structure(jax.eval_shape(tx.init, tree(0)))
    assert_next_update("jax", "ademamix-int4", exact, from_optax_state(exact, state, tree(0)), 0.1)


def test_it_converts_to_another_format():
    tx = jax_transformation("adamw-fp32")
    state = from_optax_state(tx, restored("jax")["orbax"]["adamw-int8"], tree(0))
    assert_moments("jax", "adamw-int8", moments_of(state.inner[0]), 1e-6)


@pytest.mark.parametrize("case", OPTAX_CASES)
def test_the_state_of_slimstep_optax_goes_on_under_from_rule(case):
    """Float32 state takes the old values as they are, so the next update is the release's."""
    tx = rule_transformation(case, lambda *args, **it: from_rule(*args, **it | {"state": "fp32"}))
    state, *others = (from_optax_state(tx, it[case], tree(0)) for it in restored("optax").values())
    for other in others:
        assert_equal_trees(other, state)
    if isinstance(state, slimstep.jax.OptimizerState) and case != "schedule_free":
        assert_moments(
            "optax", case, state.inner.by_parameter()[0] if state.inner.arrays else {}, 0
        )
    # The release took the difference of float32 weights, and so does `from_rule`.
    assert_next_update("optax", case, tx, state, 1e-4 if case != "lars" else 0.01)


@pytest.mark.parametrize(
    ("case", "name", "options"),
    [
        ("adamw-int8", "adamw", {"weight_decay": 0.01}),
        ("lars", "lars", {}),
        (
            "rmsprop",
            "rmsprop",
            {"decay": 0.99, "eps_in_sqrt": False, "momentum": 0.5, "centered": True},
        ),
    ],
)
def test_it_goes_on_compressed_under_optaxs_names(case, name, options):
    tx = getattr(slimstep.jax, name)(LR, min_size=100, **options)
    tx = tx._replace(init=jax.jit(tx.init))
    state = from_optax_state(tx, restored("optax")["orbax"][case], tree(0))
    assert_next_update("optax", case, tx, state, 0.02)


@pytest.mark.parametrize("way", ["pickle", "flax"])
def test_the_state_of_another_rule_is_refused(way):
    states = restored("optax")[way]
    with pytest.raises(ValueError, match=r"lacks the moments m, v of 'block\.wide'"):
        from_optax_state(slimstep.jax.adam(LR), states["lion"], tree(0))
    with pytest.raises(ValueError, match="would use the moment 'v'"):
        from_optax_state(slimstep.jax.lion(LR), states["adamw-fp32"], tree(0))


def test_a_program_that_uses_slimstep_optax_is_told_the_upgrade_step():
    import slimstep.optax

    with pytest.raises(ImportError, match=r"slimstep\.jax\.from_rule"):
        slimstep.optax.adamw(LR)
    with pytest.raises(ImportError, match="from_optax_state"):
        from slimstep.optax import from_rule  # noqa: F401
