"""The plan of a step follows its arrays, keeps none of them alive, and is not made again in vain."""

import copy
import dataclasses
import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import slimstep as ss
import slimstep.optim as slim
from slimstep.backends import registry

BACKENDS = pytest.mark.parametrize("backend", [None, "portable"])
GUARDS = pytest.mark.parametrize(
    "options", [{}, {"max_grad_norm": 1.0}], ids=["no clipping", "clipping"]
)


def relocate(array):
    """Move a NumPy array's storage, leaving the object and its values as they were."""
    shape, address, occupants = array.shape, array.ctypes.data, []
    for doublings in range(8, 18):
        array.resize(array.size << doublings, refcheck=False)
        # A stale address then points at memory that is still ours, and the test fails, not crashes.
        occupants.append(np.zeros(shape, array.dtype))
        array.resize(shape, refcheck=False)
        if array.ctypes.data != address:
            return occupants
    raise AssertionError("the allocator did not move the array")


@GUARDS
@pytest.mark.parametrize("moved", ["weight", "gradient"])
def test_a_numpy_array_that_was_resized_is_followed(moved, options, rng):
    def run(move):
        optimizer, occupants = ss.AdamW8bit(min_size=0, **options), []
        arrays = {"weight": np.ones(3000, "f"), "gradient": np.empty(3000, "f")}
        for step, grad in enumerate(grads):
            occupants.append(step == 2 and move(arrays[moved]))
            arrays["gradient"][...] = grad
            optimizer.step(*arrays.values())
        return arrays["weight"]

    grads = rng.standard_normal((4, 3000), "f")
    np.testing.assert_array_equal(run(relocate), run(id))


def parameters(count=3, size=5000):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(size)) for _ in range(count)]


def train(optimizer, params, steps=2):
    for _ in range(steps):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()


@BACKENDS
@GUARDS
@pytest.mark.parametrize("negated", ["gradient", "weight", "state"])
@pytest.mark.parametrize("how", ["same values", "same memory"])
def test_torchs_negative_bit_is_obeyed(negated, how, options, backend):
    """The bit comes after a plan has been made, and then goes again."""

    def run(view):
        (param,) = parameters(1)
        optimizer = slim.AdamW([param], lr=0.1, backend=backend, **options)
        train(optimizer, [param])
        param.grad, state = torch.randn_like(param), optimizer.state[param]
        if negated == "gradient":
            param.grad = view(param.grad)
        elif negated == "weight":
            param.data = view(param.data)
        else:
            state["m"] = view(state["m"])
        optimizer.step()
        train(optimizer, [param])
        return param.detach().resolve_neg()

    sign = -1 if how == "same values" else 1
    got = run(lambda x: torch._neg_view(-x if sign < 0 else x))
    torch.testing.assert_close(got, run(lambda x: -sign * x))


@pytest.fixture
def without_gc():
    """Memory must come back when its last reference goes, not at some later collection."""
    gc.disable()
    yield
    gc.enable()


def storages(tensors):
    """Weak references to the bytes, which a view would keep alive too."""
    references = [weakref.ref(x.untyped_storage()) for x in tensors if torch.is_tensor(x)]
    assert references and alive(references) == len(references)
    return references


def alive(references):
    return sum(reference() is not None for reference in references)


def replace_tensors(optimizer):
    for state in optimizer.state.values():
        for name, value in list(state.items()):
            state[name] = value.clone() if torch.is_tensor(value) else value


RELEASES = {
    "state.clear()": lambda optimizer: optimizer.state.clear(),
    "each state cleared": lambda optimizer: [it.clear() for it in optimizer.state.values()],
    "tensors moved away": replace_tensors,
    "reloaded": lambda it: it.load_state_dict(copy.deepcopy(it.state_dict())),
}
KINDS = {
    "fused": slim.AdamW8bit,
    "clipping": lambda params: slim.AdamW8bit(params, max_grad_norm=1.0),
    "portable": lambda params: slim.AdamW8bit(params, backend="portable"),
    "norms": slim.LAMB8bit,
    "matrix": slim.Muon8bit,
    "sparse": lambda params: slim.AdamW(params, state=ss.Sparse()),
}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("kind", KINDS)
def test_state_that_is_dropped_is_freed_at_once(kind, release, without_gc):
    params = parameters(size=(70, 70))
    train(optimizer := KINDS[kind](params), params)
    old = storages(value for state in optimizer.state.values() for value in state.values())
    RELEASES[release](optimizer)
    assert alive(old) == 0
    train(optimizer, params, 1)
    assert len(optimizer.state) == len(params)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_torchs_gradients_and_replaced_weights_are_freed_at_once(kind, steps, without_gc):
    params = parameters(size=(70, 70))
    train(optimizer := KINDS[kind](params), params, steps)
    grads, weights = storages(param.grad for param in params), storages(params)
    optimizer.zero_grad()
    for param in params:
        param.data = param.data.clone()
    assert (alive(grads), alive(weights)) == (0, 0)


@BACKENDS
@GUARDS
@pytest.mark.parametrize("size", [10, 400_000], ids=["one thread", "two threads"])
def test_the_plain_optimizer_keeps_no_weight_or_gradient(size, options, backend, without_gc):
    optimizer = ss.AdamW8bit(backend=backend, **options)
    params, grads = ({name: np.ones(size, "f") for name in "ab"} for _ in range(2))
    params["tied"], grads["tied"] = params["a"], np.ones(size, "f")
    for _ in range(3):
        optimizer.step(params, grads)
    references = [*map(weakref.ref, params.values()), *map(weakref.ref, grads.values())]
    del params, grads
    assert alive(references) == 0


@BACKENDS
@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *((ss.AdamW, format) for format in ("fp32", "bf16", "int8", "int4", ss.Sparse())),
        *((kind, "int8") for kind in (ss.LAMB, ss.Muon, ss.AdEMAMix)),
    ],
)
def test_a_steady_step_leaves_nothing_for_the_garbage_collector(kind, format, backend, without_gc):
    """A reference cycle would keep a step's temporary arrays until the next collection."""
    optimizer = kind(state=format, min_size=0, backend=backend, max_grad_norm=1.0)
    param, grad = np.ones((2, 20, 30), "f")
    optimizer.step(param, grad)
    gc.collect(0)  # With collections off, all new objects are in the youngest generation.
    optimizer.step(param, grad)
    assert gc.collect(0) == 0


def count_calls(function, only=None):
    """Count the functions and Python lines that a call runs, or its calls of the function `only`."""
    count = 0

    def profile(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_code.co_name == only if only else 1

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(previous if only else trace)
    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
        sys.settrace(previous)
    return count


@GUARDS
@pytest.mark.parametrize("front_end", ["plain", "torch"])
def test_a_changing_set_of_gradients_needs_no_new_plan(front_end, options, rng):
    params = [*parameters(100, 8), *parameters(20, 5000)]
    kind = ss.AdamW8bit if front_end == "plain" else lambda **it: slim.AdamW8bit(params, **it)
    optimizer = kind(**options)

    def cost(present, only=None):
        for param, has_grad in zip(params, present):
            param.grad = torch.ones_like(param) if has_grad else None
        arguments = [params, [param.grad for param in params]] * (front_end == "plain")
        return count_calls(lambda: optimizer.step(*arguments), only)

    everyone, first_half = np.ones(120, bool), np.arange(120) % 2 == 0
    assert [cost(it, "compile_step") for it in (first_half, ~first_half)] == [1, 1]
    cost(everyone)  # After a step, torch's front end moves the small tensors that it made.
    assert cost(rng.random(120) < 0.5) < 1.5 * cost(everyone)
    subsets = [*(rng.random((10, 120)) < 0.5), ~everyone, np.arange(120) < 100, everyone]
    assert [cost(it, "compile_step") for it in subsets] == [0] * len(subsets)


@pytest.mark.parametrize("lr", [1e-2, torch.tensor(1e-2)], ids=["float", "tensor"])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 8),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1e-2, 9),
    ],
    ids=["from zero", "one cycle"],
)
def test_groups_and_schedulers_need_no_new_kernel_or_plan(lr, schedule, install):
    """The backend is new, so no kernel that an earlier test compiled can hide a request."""
    base, kernels = registry.by_name("torch"), []

    def compile(kernel, device):
        kernels.append(kernel)
        return base.compile(kernel, device)

    install(dataclasses.replace(base, name="counting", priority=-1, compile=compile))
    params = parameters(2)
    groups = [{"params": params[:1], "weight_decay": 0.5}, {"params": params[1:], "eps": 1e-4}]
    optimizer = slim.AdamW8bit(groups, lr=copy.deepcopy(lr), backend="counting")
    scheduler, plans = schedule(optimizer), []
    for _ in range(8):
        plans.append(count_calls(lambda: train(optimizer, params, 1), "compile_step"))
        scheduler.step()
    assert len(kernels) == 1 and plans == [1] + [0] * 7


def grouped(count):
    params = parameters(count, 4)
    return params, slim.AdamW([{"params": [it], "lr": 1 / n} for n, it in enumerate(params, 1)])


def assert_linear(cost):
    """Equal additions to the number of groups add equal work."""
    cost(2)  # Imports and compiles.
    small, middle, large = map(cost, (40, 80, 120))
    assert 0 < large - middle <= 1.02 * (middle - small)


def test_stepping_during_backward_is_linear_in_the_groups():
    def cost(count):
        def step():
            loss.backward()
            optimizer.step()

        params, optimizer = grouped(count)
        with optimizer.step_in_backward():
            for _ in range(2):
                loss = torch.cat(params).sum()
                calls = count_calls(step)
        assert optimizer.step_count == 2
        return calls

    assert_linear(cost)


@pytest.mark.parametrize("method", ["load", "load_state_dict"])
def test_loading_is_linear_in_the_groups(method, tmp_path):
    def cost(count):
        (params, first), (_, second) = grouped(count), grouped(count)
        train(first, params, 1)
        first.save(tmp_path / "state")
        source = tmp_path / "state" if method == "load" else first.state_dict()
        calls = count_calls(lambda: getattr(second, method)(source))
        assert len(second.state) == count
        return calls

    assert_linear(cost)
