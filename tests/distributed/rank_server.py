"""Calls functions on gloo ranks, for conftest.py.

Each pickle on standard input has a number of ranks and a call. The ranks are forked, so that torch
is imported once, and serve one call after another until one fails.
"""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import traceback

import ranks
import test_sharded_checkpoints as checkpoints
import test_sharded_steps as steps
import torch._dynamo  # noqa: F401  Every optimizer imports it.
import torch.distributed as dist


def serve(rank, world, store, pipe):
    dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=world)
    while True:
        call = pipe.recv()
        faulthandler.dump_traceback_later(300, exit=True)  # Ranks that disagree wait forever.
        try:
            function, args, keywords = pickle.loads(call)
            function(*args, **keywords)
            dist.barrier()
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
        else:
            pipe.send(None)
        faulthandler.cancel_dump_traceback_later()


class Group:
    def __init__(self, world):
        context, store = multiprocessing.get_context("fork"), tempfile.mkdtemp(dir=os.getcwd())
        self.pipes, self.processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, world, store, theirs), daemon=True)
            process.start(), theirs.close()
            self.pipes.append(ours), self.processes.append(process)

    def run(self, call):
        """The first error on any rank, or None."""
        for pipe in (waiting := list(self.pipes)):
            pipe.send(call)
        while waiting:
            pipe = multiprocessing.connection.wait(waiting)[0]
            waiting.remove(pipe)
            try:
                if error := pipe.recv():
                    return error
            except EOFError:
                return f"rank {self.pipes.index(pipe)} died"
        return None


def compile_shared_kernels():
    """Once here, in place of once on every rank."""
    for recipe in checkpoints.ERRORS:
        model, optimizer = checkpoints.make(recipe, "whole")
        ranks.step(model, optimizer, [0])
        optimizer.load_state_dict(ranks.checkpoint(model, optimizer)["optimizer"])
        for param in model.parameters():
            optimizer.moments(param)
    for make in steps.RULES.values():
        model = ranks.Model(steps.MATRICES)
        ranks.step(model, make(model.parameters()), [0])


if __name__ == "__main__":
    groups, replies = {}, os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Libraries print.
    compile_shared_kernels()
    gc.freeze()
    while sys.stdin.buffer.peek():
        world, call = pickle.load(sys.stdin.buffer)
        groups[world] = groups.get(world) or Group(world)
        if error := groups[world].run(call):
            for process in groups.pop(world).processes:
                process.kill()
        pickle.dump(error, replies)
