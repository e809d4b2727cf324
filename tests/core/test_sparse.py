"""Sparse state, and torch's sparse gradients."""

import numpy as np
import pytest
import torch

import slimstep as ss
import slimstep.optim


@pytest.mark.parametrize("sparse", [False, True])
def test_a_million_rows_cost_only_those_in_use(sparse):
    torch.manual_seed(0)
    table = torch.nn.Embedding(1_000_000, 4, sparse=sparse)
    used = torch.randperm(1_000_000)[:10_000]
    twin = torch.nn.Parameter(table.weight[used].detach())
    untouched = table.weight.detach().clone()
    optimizer, reference = (
        slimstep.optim.AdamW(table.parameters(), state=ss.Sparse()),
        torch.optim.AdamW([twin]),
    )
    for half, batch in enumerate(torch.arange(10_000).view(2, -1), 1):
        batch = torch.cat([batch, batch[:7]])
        optimizer.zero_grad(), reference.zero_grad()
        (table(used[batch]).sin().sum() + twin[batch].sin().sum()).backward()
        optimizer.step(), reference.step()
        assert optimizer.memory_usage() == half * 5000 * 4 * 12
    assert optimizer.last_step.fused
    expected = untouched * (1 - 1e-5) ** 2
    expected[used] = twin.detach()
    torch.testing.assert_close(table.weight.detach(), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("kind", [ss.AdamW, ss.Adam, ss.Adagrad, ss.Lion])
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_threshold_zero_is_exact(kind, decay, rng):
    grads = rng.standard_normal((8, 60, 70), "f") * (rng.random((8, 60, 70)) < 0.05)
    grads[3] = 0
    results = []
    for state in (ss.Sparse(0), "fp32"):
        param, optimizer = np.ones((70, 60), "f").T, kind(state=state, weight_decay=decay)
        for grad in grads:
            optimizer.step(param, grad)
        results.append((param, optimizer.moments()))
    np.testing.assert_equal(*results)


def test_moments_are_dropped_together():
    optimizer, param = (
        ss.AdamW(state=ss.Sparse(1e-3), betas=(0.5, 0.9), min_size=0),
        np.zeros(9, "f"),
    )
    optimizer.step(param, np.eye(9, dtype="f")[4])
    sizes = []
    for _ in range(120):
        optimizer.step(param, np.zeros(9, "f"))
        sizes.append(optimizer.memory_usage())
    # m is under the threshold after 9 steps, and √v = √(0.1 · 0.9ⁿ) after 110.
    assert sizes == [12] * 109 + [0] * 11


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_gradients_with_dense_state_and_clipping(layout):
    torch.manual_seed(0)
    grad = torch.randn(70, 60) * (torch.rand(70, 60) < 0.1)
    results = []
    for given in (grad, grad.to_sparse(layout=layout)):
        optimizer = ss.AdamW8bit(max_grad_norm=1.0)
        results.append(optimizer.step(torch.ones(70, 60), given))
        assert (
            optimizer.last_step.grad_norm
            == pytest.approx(ss.global_norm(given))
            == float(grad.norm())
        )
    torch.testing.assert_close(*results)


def test_what_sparse_state_cannot_do_is_refused():
    with pytest.raises(ValueError, match="threshold"):
        ss.Sparse(-1)
    with pytest.raises(ValueError, match="lamb cannot use Sparse"):
        ss.LAMB(state=ss.Sparse()).step(np.ones(5000), np.ones(5000))


def test_a_state_with_min_bits_resumes_from_a_file(tmp_path):
    first, second = (ss.Adadelta(state=ss.Sparse(), min_size=0) for _ in range(2))
    param, grad = np.ones(300, "f"), np.float32(np.arange(300) % 3)
    first.step(param, grad)
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    np.testing.assert_array_equal(second.step(param.copy(), grad), first.step(param, grad))


@pytest.mark.parametrize("extra", ["peak:scalar", "row:sum:row", "param:residual"])
def test_a_sparse_state_that_claims_more_than_moments_is_refused(extra):
    optimizer = ss.AdamW(state=ss.Sparse(), min_size=0)
    optimizer.step({"w": np.ones(300, "f")}, {"w": np.ones(300, "f")})
    saved = optimizer.state_dict()
    saved["parameters"]["w"]["states"] += f",{extra}"
    with pytest.raises(ss.CheckpointError, match="sparse state cannot hold"):
        ss.AdamW().load_state_dict(saved)
