"""Saving, copying and forking while another thread steps, and Ctrl-C during backward."""

import concurrent.futures
import contextlib
import copy
import itertools
import linecache
import os
import pickle
import signal
import sys
import threading
import time
import tracemalloc

import pytest
from front_ends import NAMES, BackwardRun, PlainRun, TorchRun, stepped, steps_in

import slimstep as ss
from slimstep.checkpoint import safetensors_writer
from slimstep.optim.hooks import backward, step_gate

pytestmark = pytest.mark.system

RUNS = [PlainRun, TorchRun, BackwardRun]
#: Seconds after which a thread that should have finished is taken to hang.
HANG = 60


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        yield executor


@contextlib.contextmanager
def training(run, pool):
    """Steps go on in another thread until the block ends."""
    stop = threading.Event()

    def train():
        while not stop.is_set() and run.optimizer.step_count < 1 << 20:
            run.step()

    future = pool.submit(train)
    try:
        yield
    finally:
        stop.set()
        future.result(HANG)


def assert_whole_while_training(run, pool, snapshot):
    """Take snapshots until they have shown eight different steps."""
    seen = set()
    with training(run, pool):
        for _ in range(2000):
            seen.add(steps_in(snapshot()))
            if len(seen) == 8:
                break
    assert len(seen) == 8


@pytest.mark.parametrize("kind", RUNS)
def test_a_file_holds_one_step(kind, pool, tmp_path):
    run, path = stepped(kind, 1 << 16), tmp_path / "state"
    assert_whole_while_training(run, pool, lambda: run.optimizer.save(path) or path)


def test_a_state_dict_holds_one_step(pool):
    def snapshot():
        (optimizer := ss.SGD()).load_state_dict(run.optimizer.state_dict())
        return optimizer

    assert_whole_while_training(run := stepped(PlainRun, 1 << 16), pool, snapshot)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_step_in_the_middle_of_pickling_does_not_reach_the_copy(duplicate):
    class Intruder:
        def __reduce__(self):
            run.step()
            return int, ()

    run = stepped(PlainRun)
    run.optimizer.intruder = Intruder()
    assert (steps_in(duplicate(run.optimizer)), run.optimizer.step_count) == (1, 2)


@pytest.mark.parametrize("kind", RUNS)
def test_loads_come_between_steps(kind, pool, tmp_path):
    run = stepped(kind, 1 << 14)
    run.optimizer.save(tmp_path / "first")
    with training(run, pool):
        for _ in range(8):
            run.optimizer.load(tmp_path / "first")
            run.optimizer.save(tmp_path / "later")
            assert steps_in(tmp_path / "later") >= 1


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize(
    "slow", [(os, "fsync"), (safetensors_writer.zlib, "crc32")], ids=["sync", "crc"]
)
def test_steps_wait_for_neither_checksums_nor_the_disk(kind, slow, pool, tmp_path, monkeypatch):
    def step_meanwhile(*arguments):
        monkeypatch.undo()
        pool.submit(run.step).result(HANG)
        return getattr(*slow)(*arguments)

    run = stepped(kind)
    monkeypatch.setattr(*slow, step_meanwhile)
    run.optimizer.save(tmp_path / "state")
    assert (steps_in(tmp_path / "state"), run.optimizer.step_count) == (1, 2)


def test_a_slow_save_does_not_replace_a_later_one(tmp_path, monkeypatch):
    def overtake(_):
        monkeypatch.undo()
        run.step()
        run.optimizer.save(tmp_path / "state")

    run = stepped(PlainRun)
    monkeypatch.setattr(os, "fsync", overtake)
    run.optimizer.save(tmp_path / "state")
    assert (steps_in(tmp_path / "state"), os.listdir(tmp_path)) == (2, ["state"])


def test_saving_takes_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_writer, "PIECE_BYTES", 1 << 16)
    # As from a GPU, where whatever reaches the host is a copy.
    monkeypatch.setattr(safetensors_writer, "to_host", lambda piece: piece.copy())
    stepped(PlainRun).optimizer.save(tmp_path / "imports")
    optimizer = stepped(PlainRun, 1 << 20).optimizer
    tracemalloc.start()
    try:
        optimizer.save(tmp_path / "state")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < optimizer.memory_usage() / 20


def test_a_save_waits_for_the_step_that_backward_began(pool, tmp_path):
    run = stepped(BackwardRun)
    run.params["a"].sum().backward()
    saving = pool.submit(run.optimizer.save, tmp_path / "state")
    while not (run.optimizer._gate._waiting or saving.done()):
        time.sleep(0)
    (run.params["b"] + run.params["c"]).sum().backward()
    run.optimizer.step()
    run.step()  # It may not overtake the save.
    saving.result(HANG)
    assert steps_in(tmp_path / "state") == 2


def test_a_save_gives_up_on_a_step_that_is_never_finished(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(step_gate, "TIMEOUT", 0.01)
    run = stepped(BackwardRun)
    run.backward()
    with pytest.raises(TimeoutError, match=r"must call optimizer.step\(\)"):
        pool.submit(run.optimizer.save, tmp_path / "state").result()
    assert os.listdir(tmp_path) == []


def test_a_step_that_was_refused_holds_up_no_save(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(step_gate, "TIMEOUT", 0.01)
    run = stepped(BackwardRun)
    run.set_lr(-1.0)
    with pytest.raises(ValueError, match="lr"):
        run.backward()
    pool.submit(run.optimizer.save, tmp_path / "state").result()
    assert steps_in(tmp_path / "state") == 1


def test_a_load_abandons_the_step_that_backward_began(tmp_path):
    run = stepped(BackwardRun)
    run.optimizer.save(tmp_path / "state")
    run.params["a"].sum().backward()
    run.optimizer.load(tmp_path / "state")
    run.step()
    assert steps_in(run.optimizer) == 2


@contextlib.contextmanager
def interrupt_at(line):
    """Send Ctrl-C at this line, counting those run by the hooks, the optimizer and the plan."""
    folder, lines = os.path.dirname(backward.__file__), itertools.count()

    def trace(frame, event, _):
        path = frame.f_code.co_filename
        if not (path.startswith(folder) or path.endswith("stages.py")):
            return None
        # A line event also comes before a `with` block's exit, where Python runs no handler.
        is_with = event == "line" and linecache.getline(path, frame.f_lineno).lstrip().startswith(
            "with"
        )
        if event == "line" and not is_with and next(lines) == line:
            sent.append(line)
            signal.raise_signal(signal.SIGINT)
        return trace

    sent, previous = [], sys.gettrace()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        yield sent
    finally:
        sys.settrace(previous)
        signal.signal(signal.SIGINT, handler)


def test_ctrl_c_during_backward_leaves_each_parameter_whole():
    for line in itertools.count(step=2):
        run = stepped(BackwardRun)
        with interrupt_at(line) as sent, contextlib.suppress(KeyboardInterrupt):
            run.step()
            assert not sent, "the interrupt was lost"
        if not sent:
            break
        if run.optimizer.step_count == 1:
            run.optimizer.step()  # It must not apply any gradient a second time.
        for name in NAMES:
            param, m = run.params[name], run.optimizer.moments(name)["m"]
            got = run.optimizer.state[param]["step"], *m.unique().tolist(), *param.unique().tolist()
            assert got in [(1, 1, -1), (2, 2, -3)], line
        run.step()
        assert run.optimizer.step_count == 3
    assert line > 100


FORK = """
import os, signal, sys, threading
import numpy as np
import slimstep as ss
from llvmlite.binding import ffi

def step(optimizer):
    optimizer.step(np.zeros(5000, "f"), np.ones(5000, "f"))

def fork_during(work, owner, name, lock=threading.Lock()):
    '''Another thread does `work`, and stays in `owner.name` until a fork has begun.'''
    original, inside = getattr(owner, name), threading.Event()

    def pause(*arguments, **options):
        setattr(owner, name, original)
        with lock:
            inside.set()
            forking.wait()
        return original(*arguments, **options)

    def finish():
        work()
        finished.append(name)

    forking.clear()
    setattr(owner, name, pause)
    (thread := threading.Thread(target=finish)).start()
    assert inside.wait(60)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        count = shared.step_count
        step(shared), step(ss.Lion()), shared.save("child")
        sys.exit(shared.step_count != count + 1)
    assert os.waitpid(child, 0)[1] == 0, name
    thread.join()

forking, finished = threading.Event(), []
os.register_at_fork(before=forking.set)
step(shared := ss.SGD(momentum=0.9))
shared.save("parent")
from slimstep.checkpoint import safetensors_writer
from slimstep.backends.cpu import jit
from slimstep.core.step import plan

# This compiles outside any optimizer's lock, and pauses while it has llvmlite's.
fork_during(lambda: ss.global_norm(np.ones(9, "f")), jit, "_optimize", ffi.lib._lock)
fork_during(lambda: step(shared), plan.Plan, "run")
fork_during(lambda: shared.save("parent"), safetensors_writer, "to_host")
print(*finished)
"""


def test_a_child_steps_whatever_another_thread_was_doing(python):
    assert "_optimize run to_host" in python("-c", FORK)


def test_a_fork_lets_a_step_reach_its_threads_whatever_is_imported_later(python):
    """`concurrent.futures.thread` takes a lock before a fork, and here it does so before we wait."""
    program = """if True:
        import os, signal, threading
        import numpy as np, slimstep as ss
        from slimstep.core.step import plan
        import concurrent.futures.thread
        inside, forking, run = threading.Event(), threading.Event(), plan.Plan.run
        os.register_at_fork(before=forking.set)
        plan.Plan.run = lambda *arguments: (inside.set(), forking.wait(), run(*arguments))
        signal.alarm(100)
        threading.Thread(target=ss.SGD().step, args=np.ones((2, 10**6), "f")).start()
        inside.wait()
        if (child := os.fork()) == 0:
            os._exit(0)
        print("status", os.waitpid(child, 0)[1])
    """
    assert "status 0" in python("-c", program, SLIMSTEP_NUM_THREADS="2")


def test_a_child_steps_if_it_was_forked_while_llvm_was_being_imported(python):
    program = """if True:
        import os, signal, sys, threading, time
        import numpy as np, slimstep as ss
        threading.Thread(target=ss.global_norm, args=[np.ones(9, "f")]).start()
        while "llvmlite.binding" not in sys.modules:
            time.sleep(0.0005)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            ss.AdamW().step(np.ones(9, "f"), np.ones(9, "f"))
            os._exit(0)
        print("status", os.waitpid(child, 0)[1])
    """
    assert "status 0" in python("-c", program)
