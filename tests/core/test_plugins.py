"""Backends that are written against the public contract."""

import contextlib
import dataclasses
import functools
import warnings

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import slimstep as ss
from slimstep.backends import (
    Batch,
    Executor,
    TableLauncher,
    Totals,
    Unavailable,
    first_available,
    registry,
)


def watch(device):
    return lambda scalar: lambda: float(scalar)


def as_numbers(scalars):
    return [{name: float(x) for name, x in row.items()} for row in scalars]


@pytest.fixture(params=[False, True], ids=["waits", "watch"])
def plugin(request, install):
    """Installs the backend "plugin". Returns whether it has `watch`, and the calls that it gets.

    It takes torch's tensors, whose sums are 0-d arrays as on a GPU. NumPy's would be numbers.
    """
    base, has_watch, calls = registry.by_name("torch"), request.param, []

    def compile(kernel, device):
        fused = base.compile(kernel, device)

        def launch(batch):
            assert type(batch) is Batch and all(batch.sizes)
            assert len(batch.sizes) == len(batch.rows) == len(batch.keys)
            assert batch.arrays.keys() == kernel.buffers.keys()
            for name, arrays in batch.arrays.items():
                assert len(arrays) == len(batch.sizes)
                assert all(array.is_contiguous() for array in arrays)
                addresses = [array.data_ptr() for array in arrays]
                assert batch.addresses.get(name, addresses) == addresses
            calls.append((kernel, batch))
            if batch.live:
                numbers = as_numbers(batch.scalars)
                totals = fused(dataclasses.replace(batch, scalars=numbers, live=True))
                return totals and Totals(torch.from_numpy(totals.partials), totals.ends)
            ends = range(1, len(batch.sizes) + 1)
            return Totals(torch.zeros(len(ends), len(kernel.totals)), ends)

        return launch

    own = {"compile": compile, "watch": watch if has_watch else None}
    install(dataclasses.replace(base, name="plugin", priority=-1, **own))
    return has_watch, calls


def updates(calls):
    return [batch for kernel, batch in calls if "param" in kernel.written]


def tensors(arrays):
    """Views of the arrays' memory."""
    return [None if x is None else torch.from_numpy(x) for x in arrays]


def train(optimizer, steps=4):
    """Its tensors are compressed, small, empty and strided, and some miss steps."""
    rng = np.random.default_rng(0)
    params = [rng.standard_normal(shape, "f") for shape in ((70, 70), (70, 70), (3, 5), (0, 2))]
    params.append(rng.standard_normal((9, 7), "f").T)
    for step in range(steps):
        grads = [rng.standard_normal(param.shape, "f") for param in params]
        grads[step % 3] = None
        optimizer.step(tensors(params), tensors(grads))
    return np.concatenate([param.ravel() for param in params])


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}, {"nonfinite": "skip"}], ids=str)
@pytest.mark.parametrize("kind", [ss.AdamW8bit, ss.LAMB, ss.Muon])
def test_it_takes_the_same_steps_as_the_built_in_backend(plugin, kind, options):
    optimizer = kind(backend="plugin", **options)
    np.testing.assert_allclose(train(optimizer), train(kind(**options)), rtol=1e-6, atol=1e-7)
    assert (optimizer.last_step.backend, optimizer.last_step.fused) == ("plugin", True)
    assert optimizer.step_count == 4 and len(updates(plugin[1])) >= 4


def test_only_a_backend_with_watch_gets_the_decision_as_arrays(plugin):
    has_watch, calls = plugin
    train(ss.AdamW8bit(backend="plugin", max_grad_norm=1.0))
    assert updates(calls)
    for batch in updates(calls):
        row = batch.scalars[batch.rows[0]]
        shapes = [getattr(x, "shape", None) for x in (batch.live, row["factor"], row["step"])]
        assert shapes == [() if has_watch else None] * 3
        assert batch.live and 0 < row["factor"] < 0.1


def test_a_skipped_step_is_cancelled_by_live_or_never_launched(plugin):
    has_watch, calls = plugin
    optimizer, twin = (
        ss.AdamW(backend=it, max_grad_norm=1.0, nonfinite="skip") for it in ("plugin", None)
    )
    param, expected, grad = torch.zeros(300), torch.zeros(300), torch.ones(300)
    for given in (grad, grad * np.inf, grad):
        optimizer.step(param, given), twin.step(expected, given)
        assert optimizer.last_step.skipped == (given is not grad)
        np.testing.assert_allclose(param, expected, rtol=1e-6)
    assert optimizer.step_count == 2
    lives = [bool(batch.live) for batch in updates(calls)]
    assert lives == ([True, False, True] if has_watch else [True, True])


def momentum(xp, param, grad, state, h):
    return 0.5 * state["m"] + grad


def update(xp, param, grad, state, h):
    step = h.matrix * h.norms["weight"] / h.norms["momentum"]
    return param - h.lr * step, {"m": momentum(xp, param, grad, state, h)}


class NormsAndMatrix(ss.Optimizer):
    rule = ss.Rule(
        "both",
        update,
        states={"m": ss.State("average")},
        defaults={"lr": 0.01},
        norms={"weight": lambda xp, param, *_: param, "momentum": momentum},
        matrix=(momentum, lambda xp, term, h: term @ term.T @ term / term.shape[1]),
    )


@pytest.mark.parametrize("limit", [None, 5.0])
@pytest.mark.parametrize("backend", ["torch", "portable", "plugin"])
def test_a_rule_may_have_both_norms_and_a_matrix(plugin, backend, limit, rng):
    optimizer = NormsAndMatrix(backend=backend, max_grad_norm=limit)
    params = [
        n * rng.standard_normal(shape) for n, shape in enumerate([(4, 9), (30, 20), (4, 9)], 1)
    ]
    expected, moments = [param.copy() for param in params], [0.0] * 3
    for absent in (None, 0, 1, None):
        grads = [None if at == absent else rng.normal(size=x.shape) for at, x in enumerate(params)]
        optimizer.step(tensors(params), tensors(grads))
        norm = sum(np.sum(grad**2) for grad in grads if grad is not None) ** 0.5
        for at in {0, 1, 2} - {absent}:
            m = moments[at] = 0.5 * moments[at] + grads[at] * min(1, (limit or norm) / norm)
            scale = np.linalg.norm(expected[at]) / np.linalg.norm(m)
            expected[at] -= 0.01 * scale * m @ m.T @ m / m.shape[1]
        for got, weight in zip(params, expected):
            np.testing.assert_allclose(got, weight, rtol=1e-10)
    assert optimizer.last_step.fused == (backend != "portable")


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "nonfinite": "skip"}], ids=str)
def test_a_backend_that_has_not_opted_in_sees_no_factored_buffer(plugin, install, options, rng):
    """Its launcher gets the elementwise form, and a skipped step still changes nothing."""
    install(dataclasses.replace(registry.by_name("plugin"), name="older", compile_factored=None))
    grads, results = rng.standard_normal((4, 30, 70), "f"), []
    if options:
        grads[2, 5, 5] = np.inf
    for backend in ("older", None):
        optimizer = ss.Adafactor(backend=backend, **options)
        results.append(param := torch.ones(30, 70))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*skipped")
            for grad in tensors(grads):
                optimizer.step(param, grad)
        assert optimizer.step_count == 4 - bool(options)
    np.testing.assert_allclose(*results, rtol=1e-6)
    kinds = {buffer.per for kernel, _ in plugin[1] for buffer in kernel.buffers.values()}
    assert updates(plugin[1]) and kinds == {"element"}


class Counting(Executor):
    counts_steps = True


class TableKernel(TableLauncher):
    """Runs the CPU's kernel as a GPU's would: it reads `live` and the counters, and advances them."""

    executor = Counting

    def __init__(self, kernel, device, calls):
        super().__init__(kernel)
        self.fused, self.calls = registry.by_name("torch").compile(kernel, device), calls

    def bind(self, table):
        self.calls.append("bind")
        return functools.partial(self.run, table)

    def run(self, table, operands, scalars, live):
        self.calls.append("launch")
        partials = torch.zeros(len(table.sizes), len(self.kernel.totals))
        for place, at in enumerate(operands.active if live else ()):
            row = dict(scalars[table.groups[at]])
            if table.counters:
                row["step"] = table.counters[at].array + 1
                table.counters[at].array += table.advances
            if operands.tensor_scalars:
                names, sums = operands.tensor_scalars
                row.update(zip(names, sums[at]))
            arrays = {name: [operands.arrays[name][place]] for name in self.kernel.buffers}
            shapes = table.matrix_shapes[at : at + 1]
            batch = Batch([table.sizes[at]], arrays, as_numbers([row]), [0], [table.keys[at]])
            if totals := self.fused(dataclasses.replace(batch, matrix_shapes=shapes)):
                partials[at] = torch.from_numpy(totals.partials.sum(axis=0).astype("f"))
        return Totals(partials, range(1, len(partials) + 1)) if self.kernel.totals else None


class NoFloat64(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) is not torch.float64, function
        return result


@pytest.mark.parametrize("kind", [ss.AdamW8bit, ss.LAMB, ss.Adafactor])
def test_a_table_launcher_clips_and_skips_on_a_device_without_float64(install, kind, rng):
    calls = []

    def compile(kernel, device):
        return TableKernel(kernel, device, calls)

    own = {"compile": compile, "compile_factored": compile, "has_float64": lambda _: False}
    install(dataclasses.replace(registry.by_name("torch"), name="table", watch=watch, **own))
    grads = torch.from_numpy(rng.standard_normal((4, 3, 70, 70), "f"))
    grads[1] *= 1e30
    grads[2, 0, 0, 0] = np.inf
    results = []
    for backend in ("torch", "table"):
        optimizer = kind(backend=backend, max_grad_norm=1.0, nonfinite="skip")
        results.append(params := torch.ones(3, 70, 70))
        with NoFloat64() if backend == "table" else contextlib.nullcontext():
            for grad in grads:
                calls.clear()
                optimizer.step(list(params), list(grad))
        assert optimizer.step_count == 3
    assert calls == ["launch"] * {ss.AdamW8bit: 2, ss.LAMB: 3, ss.Adafactor: len(calls)}[kind]
    np.testing.assert_allclose(*results, atol=2e-5)


def test_generators_are_tried_in_order_and_all_their_reasons_are_given():
    def failing(reason):
        def compile(kernel, device):
            raise Unavailable(reason)

        return compile

    declines, works = (lambda *_: None), (lambda *_: print)
    assert first_available(failing("a"), declines, works, failing("b"))(None, None) is print
    assert first_available(declines)(None, None) is None
    with pytest.raises(Unavailable, match=r"^a; b$"):
        first_available(failing("a"), declines, failing("b"))(None, None)
