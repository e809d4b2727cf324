"""The gradient utilities' interface. Their arithmetic is checked by the conformance suite."""

import array_api_strict as strict
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import slimstep as ss


def test_a_norm_spans_libraries_and_devices():
    grads = [
        np.float32([3]),
        torch.tensor([4.0]),
        jnp.array([12.0]),
        strict.asarray([84.0], device=strict.Device("device1")),
    ]
    assert ss.global_norm(grads) == pytest.approx(85)
    clipped = ss.clip_by_norm(grads, 8.5)
    assert [float(x[0]) for x in clipped] == pytest.approx([0.3, 0.4, 1.2, 8.4])
    assert [a is b for a, b in zip(grads, clipped)] == [True, True, False, True]


def test_nothing_to_clip():
    assert (ss.global_norm([]), ss.is_finite({}), ss.clip_by_norm([], 1.0)) == (0.0, True, [])
    assert ss.clip_by_norm(np.zeros(3), 0.0).tolist() == [0, 0, 0]
    assert ss.clip_by_value(np.array([-5.0, 5.0]), -np.inf, 1).tolist() == [-5, 1]


def test_an_array_under_two_names_is_scaled_once():
    grad = np.ones(4)
    assert ss.global_norm([grad, grad]) == 2
    ss.scale_gradient([grad, grad], 0.5)
    assert grad.tolist() == [0.5] * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: ss.clip_by_norm(g, -1), "max_norm must be at least 0"),
        (lambda g: ss.clip_by_norm(g, np.nan), "max_norm must be finite"),
        (lambda g: ss.clip_by_value(g, 1, -1), "min_value 1.0 is above max_value"),
        (lambda g: ss.scale_gradient(g, np.inf), "scale must be finite"),
        (lambda g: ss.scale_gradient([g, np.ones(2, int)], 2), "'1' has dtype int64"),
        (lambda g: ss.scale_gradient([g[:3], g[1:]], 2), "overlap"),
        (lambda g: ss.LowPrecisionState.from_f32(g, "int3"), "unknown format 'int3'"),
        (lambda g: ss.LowPrecisionState.from_f32(g * np.nan, "int8"), "NaN"),
        (lambda g: ss.LowPrecisionState.from_f32(g * 1e300, "bf16"), "beyond float32"),
        (lambda g: ss.LossScaler(init_scale=0), "init_scale"),
        (lambda g: ss.LossScaler(backoff_factor=2), "backoff_factor"),
        (lambda g: ss.GradientAccumulator().add(g, weight=-1), "weight"),
        (lambda g: ss.GradientAccumulator().pop(), "nothing"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    grad = np.full(4, 9.0)
    with pytest.raises((TypeError, ValueError), match=message):
        call(grad)
    assert np.all(grad == 9)


def test_the_accumulator_gives_the_full_batchs_gradient():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(5, 1), torch.randn(110, 5)

    def gradients(batch):
        return list(torch.autograd.grad(layer(batch).square().mean(), list(layer.parameters())))

    accumulator = ss.GradientAccumulator()
    for batch in x.split([10, 0, 100]):
        accumulator.add(gradients(batch), weight=len(batch))
    for bad in ([torch.ones(1, 5)], [torch.ones(1, 5), torch.ones(2)]):
        with pytest.raises(ValueError, match="gradient '1'"):
            accumulator.add(bad)
    assert (accumulator.count, accumulator.weight) == (3, 110)
    torch.testing.assert_close(accumulator.pop(), gradients(x))
    assert accumulator.count == 0


def test_a_missing_gradient_accumulates_as_zero():
    accumulator = ss.GradientAccumulator()
    accumulator.add({"a": None, "b": None})
    accumulator.add({"a": np.ones(1), "b": None})
    assert accumulator.pop() == {"a": 0.5, "b": None}


def test_the_scaler_follows_torchs():
    ours, theirs = ss.LossScaler(growth_interval=3), torch.amp.GradScaler("cpu", growth_interval=3)
    param = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([param], lr=0.0)
    for value in (1, 1, 1, 1, np.inf, 1, np.nan, 1, 1, 1, 1):
        optimizer.zero_grad()
        theirs.scale(param * value).backward()
        grad = ours.unscale(ours.scale_loss(np.float32([value])))
        theirs.step(optimizer), theirs.update(), ours.update(ss.is_finite(grad))
        np.testing.assert_equal((ours.scale, grad), (theirs.get_scale(), param.grad.numpy()))
        ours, state = ss.LossScaler(growth_interval=3), ours.state_dict()
        ours.load_state_dict(state)
