"""A step that a signal interrupts has happened wholly or not at all, and the signal still arrives."""

import concurrent.futures
import ctypes
import faulthandler
import functools
import os
import signal
import sys
from contextlib import nullcontext

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from interrupts import points_of, signal_at

import slimstep as ss
import slimstep.optim as slim
from slimstep.core.step import signals

pytestmark = pytest.mark.system

SHAPES = {"a": (20, 30), "b": (3, 5), "c": (20, 30)}
#: The parameters that have gradients in the steps before the interrupted one, and in that one.
HISTORIES = {
    "steady": (["abc", "abc"], "abc"),
    "first step": ([], "abc"),
    "changing gradients": (["ab", "ab"], "bc"),
}


@pytest.fixture(autouse=True)
def default_handlers():
    """A process that was started in the background ignores SIGINT."""
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    terminate = signal.getsignal(signal.SIGTERM)
    with np.errstate(), torch.enable_grad():
        yield
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, terminate)


@functools.cache
def values(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, "f") for name, shape in SHAPES.items()}


def frozen(value):
    """A copy of a tree of arrays that `==` compares to the bit."""
    if isinstance(value, dict):
        return {key: frozen(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return list(map(frozen, value))
    if isinstance(value, torch.Tensor):
        value = value.detach()
    return np.asarray(value).tobytes() if hasattr(value, "shape") else value


class Training:
    """`feed` sets the gradients that `step` then applies."""

    def __init__(self, kind=ss.AdamW8bit, array=np.array, scaled=False, **options):
        self.array, self.optimizer = array, kind(min_size=100, **options)
        self.params = {name: array(x) for name, x in values(0).items()}
        self.scaler = ss.LossScaler(4.0, growth_interval=1) if scaled else None

    def feed(self, seed, names):
        self.grads = {n: self.array(x) if n in names else None for n, x in values(seed).items()}

    def step(self):
        self.params = self.optimizer.step(self.params, self.grads, scaler=self.scaler)

    def snapshot(self):
        scale = self.scaler and self.scaler.state_dict()
        return frozen([self.params, self.optimizer.state_dict(), scale])


class ReplicaTraining(Training):
    def __init__(self):
        super().__init__()
        self.params = [self.params, {name: x.copy() for name, x in self.params.items()}]

    def feed(self, seed, names):
        super().feed(seed, names)
        self.multi = ss.MultiGradients()
        self.multi.add(self.grads)

    def step(self):
        self.optimizer.step_multi(self.params, self.multi)


class ImmutableTraining(Training):
    def __init__(self):
        super().__init__(ss.AdamW, jnp.array)

    def snapshot(self):
        """An abandoned step may leave new state behind. At step 0 and all zero, that is no state."""
        state = self.optimizer.state_dict()
        for name, entries in list(state["parameters"].items()):
            if entries["step"] == 0 and not any(map(np.any, self.optimizer.moments(name).values())):
                del state["parameters"][name]
        return frozen([self.params, state])


class TorchTraining:
    def __init__(self, **options):
        self.params = {name: torch.nn.Parameter(torch.tensor(x)) for name, x in values(0).items()}
        self.optimizer = slim.AdamW8bit(list(self.params.items()), min_size=100, **options)
        self.step = self.optimizer.step

    def feed(self, seed, names):
        for name, param in self.params.items():
            param.grad = torch.tensor(values(seed)[name]) if name in names else None

    def snapshot(self):
        return frozen([self.params, self.optimizer.state_dict()])


KINDS = {
    "fused": Training,
    "portable": lambda: Training(ss.AdamW, backend="portable"),
    "muon": lambda: Training(ss.Muon8bit),
    "norms": lambda: Training(ss.LAMB),
    "sparse": lambda: Training(state=ss.Sparse()),
    "loss scaler": lambda: Training(scaled=True),
    "step_multi": ReplicaTraining,
    "torch": TorchTraining,
    "torch with clipping": lambda: TorchTraining(max_grad_norm=1.0),
}


class Trial:
    """Makes copies of one training run, each just before the same step."""

    def __init__(self, make, history):
        self._make, (self._earlier, self._names) = make, HISTORIES[history]
        self.ready().step()  # Compiling takes another path.
        training = self.ready()
        self.before = training.snapshot()
        self.points = points_of(training.step)
        self.after = training.snapshot()
        assert self.before != self.after
        self.end = self.finish(training)

    def ready(self):
        training = self._make()
        for seed, names in enumerate(self._earlier, 1):
            training.feed(seed, names)
            training.step()
        training.feed(10, self._names)
        return training

    def finish(self, training):
        training.feed(11, "abc")
        training.step()
        return training.snapshot()

    def sample(self, count):
        """Indices of points, spread evenly over the first and the last visits to each line."""
        last = {point: index for index, point in enumerate(self.points)}
        first = {point: index for index, point in reversed(list(enumerate(self.points)))}
        indices = sorted({*first.values(), *last.values()})
        return [indices[at] for at in sorted({*np.linspace(0, len(indices) - 1, count, dtype=int)})]

    def interrupt(self, index):
        """Whether the step happened. Training must go on from there as if undisturbed."""
        training, where = self.ready(), f"interrupted at {self.points[index]}"
        with pytest.raises(KeyboardInterrupt), signal_at(self.points, index):
            training.step()
        snapshot = training.snapshot()
        is_whole = snapshot in (self.before, self.after)
        assert is_whole, where
        if snapshot == self.before:
            training.step()
        goes_on = self.finish(training) == self.end
        assert goes_on, where
        return snapshot == self.after


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_leaves_a_step_whole(kind, history):
    trial = Trial(KINDS[kind], history)
    assert set(map(trial.interrupt, trial.sample(30))) == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fused", "torch"])
def test_ctrl_c_at_any_line_leaves_a_step_whole(kind):
    trial = Trial(KINDS[kind], "changing gradients")
    assert set(map(trial.interrupt, trial.sample(len(trial.points)))) == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("history", HISTORIES)
def test_ctrl_c_abandons_a_step_on_immutable_arrays(history):
    """The new weights are lost with the interrupt, so the state must stay as it was."""
    trial = Trial(ImmutableTraining, history)
    computed = max(at for at, (path, *_) in enumerate(trial.points) if "reference" in path)
    indices = [index for index in trial.sample(20) if index < computed] + [computed]
    assert len(indices) > 10 and not any(map(trial.interrupt, indices))


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("kind", ["fused", "portable", "torch"])
def test_a_sigterm_handler_saves_the_state_of_one_step(kind, history, tmp_path):
    trial, saved, outcomes = Trial(KINDS[kind], history), [], set()

    def save(*_):
        training.optimizer.save(tmp_path / "state")
        saved.append(frozen(training.params))

    signal.signal(signal.SIGTERM, save)
    for index in trial.sample(15):
        training, resumed = trial.ready(), KINDS[kind]()
        with signal_at(trial.points, index, signal.SIGTERM):
            training.step()
        resumed.optimizer.load(tmp_path / "state")
        checkpoint = [saved.pop(), resumed.snapshot()[1]]
        is_whole = checkpoint in (trial.before[:2], trial.after[:2])
        assert is_whole, f"saved at {trial.points[index]}"
        assert training.snapshot() == trial.after and not saved
        outcomes.add(checkpoint == trial.after[:2])
    assert outcomes == {False, True}
    assert signal.getsignal(signal.SIGTERM) is save


def test_ctrl_c_at_any_point_leaves_the_handlers_as_they_were():
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda *_: None}
    signal.signal(signal.SIGTERM, handlers[signal.SIGTERM])
    trial = Trial(Training, "steady")
    files = ("signals.py", "signal.py")
    indices = [at for at, (path, *_) in enumerate(trial.points) if path.endswith(files)]
    assert len(indices) > 10 and any(trial.points[at][2] == "signal" for at in indices)
    for index in indices:
        trial.interrupt(index)
        assert {it: signal.getsignal(it) for it in handlers} == handlers, trial.points[index]


@pytest.mark.skipif(os.name == "nt", reason="faulthandler.register needs POSIX")
@pytest.mark.parametrize("during", [False, True], ids=["after a step", "during one"])
def test_a_c_handler_over_a_python_one_keeps_working(tmp_path, during):
    trial, received = Trial(Training, "steady"), []
    signal.signal(signal.SIGTERM, lambda *_: received.append(training.snapshot()))
    inside = next(at for at, (path, *_) in enumerate(trial.points) if "launcher" in path)
    with open(tmp_path / "stacks", "w") as stacks:
        faulthandler.register(signal.SIGTERM, stacks, chain=True)
        try:
            training = trial.ready()
            with signal_at(trial.points, inside, signal.SIGTERM) if during else nullcontext():
                training.step()
            signal.raise_signal(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
    assert received == [trial.after] * (1 + during)
    assert (tmp_path / "stacks").read_text().count("Current thread") == 1 + during


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's struct sigaction")
def test_a_step_keeps_a_signals_flags():
    def flags():
        ctypes.CDLL(None).sigaction(signal.SIGTERM, None, action := (ctypes.c_int * 64)())
        return action[34]

    signal.signal(signal.SIGTERM, lambda *_: None)
    interrupting = flags()
    signal.siginterrupt(signal.SIGTERM, False)
    restarting = flags()
    ss.SGD().step(np.ones(3), np.ones(3))
    assert flags() == restarting != interrupting


def test_a_c_handler_is_kept_where_there_is_no_sigaction(monkeypatch):
    """As on Windows. The C handler here ignores the signal, behind Python's back."""
    monkeypatch.setattr(signals, "_sigaction", None)
    signal.signal(signal.SIGTERM, lambda *_: pytest.fail("the C handler has been removed"))
    ctypes.pythonapi.PyOS_setsig(signal.SIGTERM, ctypes.c_void_p(signal.SIG_IGN))
    ss.SGD().step(np.ones(3), np.ones(3))
    signal.raise_signal(signal.SIGTERM)


def test_a_step_in_another_thread_leaves_signals_alone():
    trial = Trial(Training, "steady")
    training = trial.ready()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(training.step).result()
    assert training.snapshot() == trial.after
