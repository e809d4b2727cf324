"""Factored buffers: what is refused, immutable arrays, and the CPU's workspace."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

from slimstep.backends import Batch, Buffer
from slimstep.backends.cpu.factored import workspace_words
from slimstep.conformance import test_factored_buffers as factored
from slimstep.conformance.subject import Subject
from slimstep.core.kernels.factored import Sums
from slimstep.core.runtime import batches
from slimstep.core.runtime.device import device_of


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("float32", "row"), "access='update'; expected 'read' or 'write'"),
        (("bfloat16", "column", "read"), "element='bfloat16'; expected 'float32' or 'float64'"),
        (("float32", "matrix", "write", "weight"), "role='weight'; expected 'state' or 'scratch'"),
    ],
)
def test_a_factored_buffer_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        Buffer(*arguments)


def test_lengths():
    buffers = [Buffer("float32", per, "read") for per in ("row", "column", "matrix")]
    assert [it.length(2 * 3 * 5, 256, matrix_shape=(3, 5)) for it in buffers] == [6, 10, 2]
    assert [it.length(0, 256, matrix_shape=(3, 0)) for it in buffers] == [0, 0, 0]
    with pytest.raises(ValueError, match="needs a matrix_shape"):
        buffers[0].length(30, 256)


@pytest.mark.parametrize("backend", ["numpy", "portable"])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [([], "0 matrix shapes; expected 1"), ([(4, 4)], "30 elements; expected whole matrices of 4")],
)
def test_shapes_that_do_not_fit_are_refused_before_any_write(backend, shapes, message):
    kernel = factored.squares_kernel()
    arrays = {name: [np.ones(30, "f")] for name in kernel.buffers}
    batch = Batch([30], arrays, [{"eps": 0.0}], [0], [0], matrix_shapes=shapes)
    with pytest.raises(ValueError, match=message):
        batches.run(device_of(np.ones(1), backend), kernel, batch, True)
    assert all((array == 1).all() for (array,) in arrays.values())


@pytest.mark.parametrize("backend", ["numpy", "portable"])
def test_arrays_that_cannot_be_written_are_replaced(backend, rng):
    def put(name, values):
        array = values.astype("f")
        array.flags.writeable = False
        return array

    kernel, shapes = factored.mixed_kernel(), [(3, 211, 209), (60000, 3, 3)]
    values = [factored.make_values(kernel, shape, rng) for shape in shapes]
    results = factored.run(Subject(backend, None), kernel, shapes, values, False, put)
    factored.check(kernel, shapes, values, results)


@pytest.mark.slow
def test_sums_are_carried_in_immutable_arrays():
    values = np.arange(12, dtype="f")
    sums = Sums(jnp, Buffer("float32", "column", "write"), (2, 6))
    done = [sums.add(jnp.asarray(values[at : at + 2])) for at in range(0, 12, 2)]
    assert done[:3] == [None] * 3
    np.testing.assert_array_equal(np.concatenate(done[3:]), values[:6] + values[6:])


@pytest.mark.parametrize(
    "shape", [(1, 50257, 768), (1, 768, 50257), (32768, 3, 3), (8, 512, 4096), (1, 8, 4096)]
)
def test_the_cpus_workspace_is_far_below_the_tensor(shape):
    size = math.prod(shape)
    assert 8 * workspace_words(factored.squares_kernel(), size, shape[1:]) < 0.02 * 4 * size
