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
from released_jax import JAX_CASES, STEPS, jax_transformation, tree

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "fixtures" / "0.2.0" / "jax"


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


@pytest.mark.parametrize("case", JAX_CASES)
def test_the_state_of_slimstep_jax_goes_on(case):
    tx, state = jax_transformation(case), restored("jax")["pickle"][case]
    from_flax = serialization.from_state_dict(
        jax.eval_shape(tx.init, tree(0)), restored("jax")["flax"][case]
    )
    assert jax.tree.structure(from_flax) == jax.tree.structure(state)
    np.testing.assert_equal(jax.tree.leaves(from_flax), jax.tree.leaves(state))
    assert_next_update("jax", case, tx, state)
