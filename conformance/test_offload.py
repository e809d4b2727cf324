"""State and stored gradients in host memory and in scratch files."""

import numpy as np
import pytest

import slimstep as ss

SHAPES = {"wide": (37, 117), "tiny": (3, 5), "empty": (0, 4)}


def train(subject, kind, state, grads, offload=None, **options):
    """The optimizer and the weights. Odd steps take their gradients from an int8 store."""
    optimizer = subject.optimizer(kind, state=state, offload=offload, max_grad_norm=1.0, **options)
    accumulator = ss.GradientAccumulator(format="int8", offload=offload, backend=subject.name)
    params = {name: subject.put(np.ones(shape)) for name, shape in SHAPES.items()}
    for step, values in enumerate(grads):
        given = {name: subject.put(np.resize(values, shape)) for name, shape in SHAPES.items()}
        if step % 2:
            accumulator.add(given), accumulator.add(given)
        params = optimizer.step(params, accumulator if step % 2 else given)
    return optimizer, {name: subject.get(param) for name, param in params.items()}


@pytest.mark.basic(kind=ss.AdamW, offload="disk")
@pytest.mark.array_api(kind=ss.AdamW)
@pytest.mark.parametrize("offload", ["cpu", "disk"])
@pytest.mark.parametrize(
    ("kind", "state"),
    [(ss.AdamW, "int8"), (ss.LAMB, "int4"), (ss.Muon, "fp32")],
    ids=lambda it: getattr(it, "__name__", it),
)
def test_offloading_changes_no_bit(subject, kind, state, offload, rng):
    grads = rng.normal(size=(3, 5000))
    optimizer, got = train(subject, kind, state, grads, offload)
    reference, expected = train(subject, kind, state, grads)
    np.testing.assert_equal(got, expected)
    assert optimizer.last_step.fused == reference.last_step.fused
    assert optimizer.memory_usage() == reference.memory_usage()
    for array in optimizer.state_dict()["parameters"]["wide"].values():
        assert str(getattr(array, "device", "cpu")) == "cpu"


@pytest.mark.parametrize(("before", "after"), [(None, "disk"), ("disk", "cpu"), ("cpu", None)])
def test_state_moves_between_places_unchanged(subject, before, after, tmp_path, rng):
    """Once through a file, and once by changing the option."""
    grads, results = rng.normal(size=(3, 5000)), []
    for places in ([None] * 3, [before, after, before]):
        optimizer = subject.optimizer(state="int8", offload=places[0])
        param = optimizer.step(subject.put(np.zeros(5000)), subject.put(grads[0]))
        optimizer.save(tmp_path / "state")
        optimizer = subject.optimizer(state="int8", offload=places[1])
        optimizer.load(tmp_path / "state")
        param = optimizer.step(param, subject.put(grads[1]))
        optimizer.offload = places[2]
        results.append(subject.get(optimizer.step(param, subject.put(grads[2]))))
    np.testing.assert_array_equal(*results)
