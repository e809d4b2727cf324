"""Any tensor that autograd makes is a gradient, and steps as its dense, contiguous copy does."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import slimstep as ss
import slimstep.optim as so

SHAPE = (64, 80)


class Tagged(torch.Tensor):
    pass


def zero_tensor(rows=0):
    """The gradient of `sgn`. Behind a concatenation it is a view with an offset."""
    first, second = (torch.ones(it, SHAPE[1], requires_grad=True) for it in (rows, SHAPE[0]))
    (torch.cat([first, second]) if rows else second).sgn().sum().backward()
    assert second.grad._is_zerotensor() and bool(second.grad.data_ptr()) == bool(rows)
    return second.grad


def in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


#: Each gives a gradient, and its values if they are not those of `x`.
KINDS = {
    "zero tensor": lambda x: (zero_tensor(), 0 * x),
    "view of a zero tensor": lambda x: (zero_tensor(3), 0 * x),
    "negative view": lambda x: (torch._neg_view(-x), x),
    "part of a conjugate": lambda x: (torch.complex(x, -x).conj().imag, x),
    "expanded row": lambda x: (x[0].expand(SHAPE), x[0].repeat(SHAPE[0], 1)),
    "expanded number": lambda x: (x[0, 0].expand(SHAPE), torch.full(SHAPE, float(x[0, 0]))),
    "transposed": lambda x: (x.T.contiguous().T, x),
    "with a graph": lambda x: (x.clone().requires_grad_() * 1, x),
    "inference tensor": lambda x: (in_inference_mode(x), x),
    "subclass": lambda x: (x.as_subclass(Tagged), x),
    "sparse": lambda x: (x.to_sparse(), x),
    "sparse rows": lambda x: (x.to_sparse(1), x),
    "uncoalesced": lambda x: (
        torch.sparse_coo_tensor([[*range(64)] * 2], x.repeat(2, 1) / 2, check_invariants=True),
        x,
    ),
}
#: torch does not let these be a dense parameter's `.grad`.
PLAIN_ONLY = {
    "csr": lambda x: (x.to_sparse_csr(), x),
    "bsc": lambda x: (x.to_sparse_bsc((2, 2)), x),
    "mkldnn": lambda x: (x.to_mkldnn(), x),
}
WRAPPERS = {"wrapper subclass": lambda x: (TwoTensor(x.clone(), x.clone()), x)}


def gradients(make):
    """The odd gradient comes first, and again once a plan has been made for ordinary ones."""
    a, b, c, d = torch.randn(4, *SHAPE, generator=torch.Generator().manual_seed(0))
    return zip(make(a), (b, b), make(c), (d, d))


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}], ids=str)
@pytest.mark.parametrize("kind", [*KINDS, *WRAPPERS])
def test_in_a_torch_optimizer(kind, options):
    results = []
    for grads in gradients((KINDS | WRAPPERS)[kind]):
        results.append(param := torch.ones(SHAPE, requires_grad=True))
        optimizer = so.AdamW([param], **options)
        for grad in (*grads[1:], *grads):
            param.grad = grad
            optimizer.step()
    torch.testing.assert_close(*results, rtol=0, atol=2e-7)


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize("kind", [*KINDS, *PLAIN_ONLY])
def test_in_a_plain_optimizer_an_accumulator_and_a_norm(kind):
    results = []
    for grads in gradients((KINDS | PLAIN_ONLY)[kind]):
        optimizer, accumulator = ss.AdamW(), ss.GradientAccumulator(format="bf16")
        param = torch.ones(SHAPE)
        for grad in grads:
            optimizer.step(param, grad), accumulator.add(grad)
        results.append((param, accumulator.pop(), ss.global_norm(list(grads))))
    torch.testing.assert_close(*results, rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize(
    "hooks", [so.AdamW.step_in_backward, lambda it: it.accumulate_in_backward("int8")]
)
def test_zero_tensors_in_backward(hooks):
    params = [torch.ones(SHAPE, requires_grad=True) for _ in "ab"]
    with hooks(optimizer := so.AdamW(params, lr=0.5, weight_decay=1.0)):
        torch.cat(params).sgn().sum().backward()
        optimizer.step()
    assert all(torch.all(param == 0.5) for param in params)


@pytest.mark.parametrize("freed", ["parameter", "gradient"])
def test_a_view_of_freed_storage_is_an_error_that_names_it(freed):
    weights, grads = torch.ones(2, 300), torch.ones(2, 300)
    (optimizer := ss.AdamW()).step({"w": weights[1]}, {"w": grads[1]})
    views = {"w": weights[1]}, {"w": grads[1]}
    {"parameter": weights, "gradient": grads}[freed].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{freed} .*'w'.*storage freed"):
        optimizer.step(*views)


@pytest.mark.parametrize("has_real", [True, False], ids=["beside real ones", "alone"])
def test_trainable_meta_tensors_are_an_error_that_names_them(has_real):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta"))
    optimizer = so.AdamW((model if has_real else model[1:]).named_parameters())
    before = model[0].weight.clone()
    model[0].weight.sum().backward()
    with pytest.raises(ValueError, match=r"2 trainable .* meta .*'1.weight', '1.bias'"):
        optimizer.step()
    assert torch.equal(model[0].weight, before)
    model[1].requires_grad_(False)
    optimizer.step()
    assert torch.equal(model[0].weight, before) != has_real


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3, dtype=torch.complex64),
        lambda: torch.ones(3, dtype=torch.float8_e4m3fn),
        lambda: torch.ones(3).to_sparse(),
        lambda: torch.ones(1).expand(3),
        lambda: TwoTensor(torch.ones(3), torch.ones(3)),
    ],
    ids=["complex", "float8", "sparse", "expanded", "wrapper subclass"],
)
def test_a_parameter_that_cannot_be_stepped_is_named(make):
    param = make().requires_grad_()
    param.grad = make().clone()
    with pytest.raises((TypeError, ValueError), match="parameter 'odd'"):
        so.AdamW([("odd", param)]).step()
