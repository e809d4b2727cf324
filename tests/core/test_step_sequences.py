"""Random sequences of what users do between steps, which a cached plan has to notice."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import slimstep as ss
import slimstep.optim as slim

pytestmark = pytest.mark.slow

SHAPES = [(3, 5), (3, 5), (17, 19), (1, 1), (0, 4)]
PLACES = st.integers(0, 7)
GRADIENTS = st.lists(
    st.sampled_from(["dense", "dense", None, "transposed", "expanded", "same"]),
    min_size=len(SHAPES),
    max_size=len(SHAPES),
)


class TorchRun:
    """Each method is an event. Weights are float64, so that only a real difference shows."""

    def __init__(self, kind):
        self.kind, self.generator = kind, torch.Generator().manual_seed(0)
        self.params = [nn.Parameter(self.random(shape)) for shape in SHAPES]
        self.optimizer = kind([{"params": self.params[:2]}, {"params": self.params[2:]}], lr=0.1)

    def random(self, shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def param(self, place):
        return self.params[place % len(self.params)]

    def step(self, gradients):
        for place, param in enumerate(self.params):
            form, (rows, columns) = gradients[place % len(gradients)], param.shape
            if form == "transposed":
                param.grad = self.random((columns, rows)).T
            elif form == "expanded":
                param.grad = self.random((1, columns)).expand(rows, columns)
            elif form != "same":
                param.grad = self.random(param.shape) if form else None
        self.optimizer.step()

    def replace_data(self, place):
        self.param(place).data = self.random(self.param(place).shape)

    def transpose_data(self, place):
        self.param(place).data = self.param(place).data.T.contiguous().T

    def swap_data(self, _):
        first, second = self.params[:2]
        first.data, second.data = second.data, first.data

    def swap_states(self, _):
        state, (first, second) = self.optimizer.state, self.params[:2]
        state[first], state[second] = state[second], state[first]

    def replace_state(self, place):
        state, param = self.optimizer.state, self.param(place)
        state[param] = copy.deepcopy(dict(state[param]))

    def replace_moment(self, place):
        if state := self.optimizer.state.get(self.param(place)):
            name = "m" if "m" in state else "exp_avg"
            state[name] = state[name] * 0.5

    def replace_moments_data(self, place):
        if state := self.optimizer.state.get(self.param(place)):
            moment = state["v" if "v" in state else "exp_avg_sq"]
            moment.data = moment * 2

    def remove_state(self, place):
        self.optimizer.state.pop(self.param(place), None)

    def empty_state(self, place):
        self.optimizer.state[self.param(place)].clear()

    def clear_all_state(self, _):
        self.optimizer.state.clear()

    def edit_step(self, place):
        if state := self.optimizer.state.get(self.param(place)):
            state["step"] = state["step"] * 0 + place

    def add_group(self, place):
        self.params.append(nn.Parameter(self.random(SHAPES[place % 3])))
        self.optimizer.add_param_group({"params": self.params[-1:], "weight_decay": place / 10})

    def set_lr(self, place):
        groups = self.optimizer.param_groups
        groups[place % len(groups)]["lr"] = place / 20

    def set_weight_decay(self, place):
        self.optimizer.param_groups[0]["weight_decay"] = place % 2 / 3

    def reload(self, _):
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))

    def reload_into_a_new_optimizer(self, _):
        old = self.optimizer
        self.optimizer = self.kind([{"params": group["params"]} for group in old.param_groups], 0.1)
        self.optimizer.load_state_dict(old.state_dict())


def rounds(run, steps):
    """Lists of a step's gradients, each with the events that come before it."""
    names = [
        name for name in vars(run) if name[0] != "_" and name not in ("step", "random", "param")
    ]
    events = st.lists(st.tuples(st.sampled_from(names), PLACES), max_size=2)
    return st.lists(st.tuples(events, steps), min_size=4, max_size=10)


@settings(max_examples=100)
@given(rounds(TorchRun, GRADIENTS))
def test_adamw_follows_torch_through_any_events(sequence):
    ours, theirs = TorchRun(slim.AdamW), TorchRun(torch.optim.AdamW)
    for events, gradients in sequence:
        for run in (ours, theirs):
            for name, place in events:
                getattr(run, name)(place)
            run.step(gradients)
        got, expected = (
            torch.cat([x.detach().flatten() for x in it.params]) for it in (ours, theirs)
        )
        np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-12)


NAMES = "abcd"


class TiedRun:
    """The plain optimizer, and beside it the same step on each distinct array with no plan.

    A tied weight is stepped under its first name. Distinct gradients of it are added up, and one
    gradient under several of its names counts once.
    """

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.params = {name: self.random() for name in NAMES}
        self.params["c"] = self.params["a"]
        self.optimizer, self.lr = ss.AdamW(lr=0.1), 0.1
        self.references = {}

    def random(self):
        return self.rng.standard_normal(300)

    def step(self, sources):
        """`sources` says which of a few gradients each name gets."""
        pool = [self.random() for _ in range(3)]
        grads = {name: None if at is None else pool[at] for name, at in zip(NAMES, sources)}
        names_by_weight, expected = {}, {}
        for name, param in self.params.items():
            names_by_weight.setdefault(param.ctypes.data, []).append(name)
        for names in names_by_weight.values():
            weight = self.params[names[0]].copy()
            if parts := {id(grads[n]): grads[n] for n in names if grads[n] is not None}:
                reference = self.references.get(names[0]) or ss.AdamW()
                reference = self.references[names[0]] = copy.deepcopy(reference)
                reference.lr = self.lr
                reference.step(weight, sum(parts.values()))
            expected |= dict.fromkeys(names, weight)
        self.optimizer.step(self.params, grads)
        for name in NAMES:
            np.testing.assert_allclose(
                self.params[name], expected[name], 1e-10, 1e-12, err_msg=name
            )

    def tie(self, place):
        self.params[NAMES[place % 4]] = self.params[NAMES[place // 4]]

    def tie_through_a_view(self, place):
        self.params[NAMES[place % 4]] = self.params[NAMES[2 + place // 4]][:]

    def untie(self, place):
        self.params[NAMES[place % 4]] = self.params[NAMES[place % 4]].copy()

    def set_lr(self, place):
        self.lr = self.optimizer.lr = place / 20

    def reload(self, _):
        self.optimizer.load_state_dict(self.optimizer.state_dict())

    def unpickle(self, _):
        self.optimizer = pickle.loads(pickle.dumps(self.optimizer))


SOURCES = st.tuples(*[st.sampled_from([0, 1, 2, None])] * len(NAMES))


@settings(max_examples=100)
@given(rounds(TiedRun, SOURCES))
def test_tied_weights_are_stepped_once_through_any_events(sequence):
    run = TiedRun()
    for events, sources in sequence:
        for name, place in events:
            getattr(run, name)(place)
        for _ in range(2):  # The second step runs the plan that the first has left.
            run.step(sources)
