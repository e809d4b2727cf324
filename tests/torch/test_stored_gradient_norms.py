"""What a trainer may still do with `.grad` under `accumulate_in_backward`: take its L2 norm."""

import pytest
import torch

import slimstep.optim as slim


def started(format="fp32", dtype=torch.float32, size=5000):
    param = torch.nn.Parameter(torch.zeros(size, dtype=dtype))
    optimizer = slim.AdamW([param])
    return param, optimizer, optimizer.accumulate_in_backward(format)


@pytest.mark.parametrize(
    ("format", "dtype", "size", "error"),
    [
        ("fp32", torch.float32, 5000, 1e-6),
        ("int8", torch.bfloat16, 5000, 5e-3),
        ("fp32", torch.float32, 0, 0),
    ],
)
def test_the_norm_is_the_sums(format, dtype, size, error):
    param, _, _ = started(format, dtype, size)
    grads = torch.randn(3, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    for grad in grads:
        param.backward(grad)
    expected = float(grads.double().sum(0).norm())
    assert float(param.grad.norm()) == pytest.approx(expected, rel=error)
    assert torch.linalg.vector_norm(param.grad, dtype=torch.float64).dtype == torch.float64
    total = torch.nn.utils.get_total_norm([param.grad, torch.tensor([100.0])])
    assert float(total) == pytest.approx((expected**2 + 100**2) ** 0.5, rel=error)
    param.grad.zero_()
    assert param.grad.norm() == 0


def test_other_norms_and_used_sums_are_refused():
    param, optimizer, _ = started()
    param.sum().backward()
    grad = param.grad
    for arguments in {"ord": 1}, {"ord": torch.inf}, {"dim": 0, "keepdim": True}:
        with pytest.raises(RuntimeError, match="store"):
            torch.linalg.vector_norm(grad, **arguments)
    optimizer.step()
    with pytest.raises(RuntimeError, match="store"):
        grad.norm()


def test_a_parameter_is_in_one_store_at_a_time():
    param, _, hooks = started()
    other = slim.AdamW([param])
    with pytest.raises(RuntimeError, match="another optimizer already accumulates"):
        other.accumulate_in_backward("fp32")
    hooks.remove()
    with other.accumulate_in_backward("fp32"):
        param.sum().backward()
        other.step()
    assert other.step_count == 1 and param.max() < 0
