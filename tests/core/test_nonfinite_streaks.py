"""A gradient that is never finite keeps being reported, though Python shows a warning only once."""

import dataclasses
import re
import warnings

import pytest
import torch

import slimstep as ss
import slimstep.optim as so
from slimstep.backends import registry


def streaks(step, values):
    """The lengths of the streaks that a user with Python's default filter is told of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for value in values:
            step(torch.full((3,), value))
    found = (re.search(r"standing still: (\d+) steps", str(it.message)) for it in caught)
    return [int(it[1]) for it in found if it]


def plain(scaler=None, **options):
    optimizer, param = ss.SGD(**options), torch.zeros(3)
    return lambda grad: optimizer.step(param, grad, scaler=scaler)


def with_torch(hooks=None, **options):
    params = [torch.zeros(3, requires_grad=True) for _ in "ab"]
    optimizer = so.SGD(params, **options)
    if hooks:
        hooks(optimizer)

    def step(grad):
        (sum(params) * grad).sum().backward()
        optimizer.step(), optimizer.zero_grad()

    return step


@pytest.mark.parametrize("make", [plain, with_torch])
@pytest.mark.parametrize("options", [{}, {"nonfinite": "skip"}, {"max_grad_norm": 1.0}], ids=str)
def test_masked_and_skipped_steps_are_reported_as_they_double(make, options):
    assert streaks(make(**options), [torch.nan] * 33) == [8, 16, 32]


@pytest.mark.parametrize(
    "hooks", [so.SGD.step_in_backward, lambda it: it.accumulate_in_backward("fp32")]
)
def test_so_are_those_of_hooks_in_backward(hooks):
    assert streaks(with_torch(hooks), [torch.inf] * 17) == [8, 16]


def test_a_loss_scale_has_time_to_come_down():
    assert streaks(plain(ss.LossScaler()), [torch.inf] * 41) == [20, 40]


@pytest.mark.parametrize("store", [None])
def test_torchs_scaler_never_calls_step_and_that_is_reported(store):
    param, scaler = torch.zeros(3, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = so.SGD([("w", param)])
    if store:
        optimizer.accumulate_in_backward(store)
    with pytest.warns(ss.SlimstepWarning, match="no step.*'w' is not finite") as caught:
        for _ in range(40):
            scaler.scale((param * torch.nan).sum()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert [re.search(r"\d+", str(it.message))[0] for it in caught] == ["20", "40"]
    for _ in range(41):  # As for a network that another optimizer's loss passes through.
        param.sum().backward(), optimizer.zero_grad()


def test_a_finite_step_ends_a_streak_and_the_next_is_reported_too():
    values = [*[torch.nan] * 7, 1.0, *[torch.nan] * 9, 1.0, *[torch.nan] * 9]
    assert streaks(plain(nonfinite="skip"), values) == [8, 8]


@pytest.mark.parametrize("options", [{}, {"nonfinite": "skip"}], ids=str)
def test_a_device_whose_results_come_late_is_reported(install, options):
    base = registry.by_name("torch")

    def watch(scalar):
        answers = iter([None, float(scalar)])
        return lambda: next(answers)

    def compile(kernel, device):
        def launch(batch):
            totals = base.compile(kernel, device)(batch)
            return totals and totals._replace(partials=torch.from_numpy(totals.partials))

        return launch

    install(dataclasses.replace(base, name="late", watch=lambda _: watch, compile=compile))
    assert streaks(plain(backend="late", **options), [torch.nan] * 20)[:1] == [8]
