"""The runs whose checkpoints release 0.2.0 stored in fixtures/0.2.0, and the script that wrote them.

It ran once, at commit f1f8005: `python tests/support/released_0_2_0.py FOLDER`.
"""

import copy
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import slimstep as ss
import slimstep.optim

FOLDER = Path(__file__).parents[1] / "fixtures" / "0.2.0"
#: A state dict lays the first out by rows, and keeps the second flat.
SHAPES = {"wide": (2, 260), "narrow": (5, 3), "bias": (7,)}
STEPS, LR = 3, 0.01
MIXED = [
    {"params": ["wide"], "rule": "muon", "lr": 0.02},
    {"params": ["narrow"], "rule": "nadam", "state": "fp16"},
]
#: The class, the format and the options of each run. Those with master_bits have float16 weights.
CASES = {
    **{f"adamw-{it}": ("AdamW", it, {}) for it in ("fp32", "fp16", "bf16", "int8", "int4")},
    "adamw-sparse": ("AdamW", ss.Sparse(), {}),
    "adamw-master": ("AdamW", "int8", {"master_bits": 24}),
    "adamw-cautious": ("AdamW8bit", "int8", {"cautious": True, "maximize": True}),
    "adam": ("Adam", "int8", {"weight_decay": 0.1, "amsgrad": True}),
    "sgd": ("SGD", "int8", {"momentum": 0.9, "nesterov": True}),
    "sgd-master": ("SGD", "fp32", {"master_bits": 24}),
    "rmsprop": ("RMSprop", "int8", {"momentum": 0.5, "centered": True}),
    **{
        kind.lower(): (kind, "int8", {})
        for kind in ("Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "Lion", "LAMB", "LARS")
    },
    "lion-int4": ("Lion", "int4", {}),
    "ademamix": ("AdEMAMix", "int8", {"t_alpha": 5}),
    "muon": ("Muon", "int8", {"stacked": False, "groups": [{"params": ["bias"], "rule": "sgd"}]}),
    "adafactor": ("Adafactor", "int8", {}),
    "adafactor-momentum": ("Adafactor", "int8", {"momentum": 0.9}),
    "schedule-free": ("ScheduleFreeAdamW", "int8", {"warmup_steps": 2}),
    "schedule-free-eval": ("ScheduleFreeAdamW", "int8", {}),
    "mixed": ("ScheduleFreeAdamW", "int8", {"groups": MIXED}),
}
#: How the model was cut over two ranks, the case, and the form of each distributed checkpoint.
DISTRIBUTED = [
    *(("fsdp", it, "sharded") for it in ("adamw-int8", "adamw-int4", "adamw-master", "mixed")),
    *(("whole", it, "sharded") for it in ("adamw-int8", "adamw-fp16", "adafactor-momentum")),
    *(("columns", it, "sharded") for it in ("adamw-int8", "adamw-int4", "adafactor-momentum")),
    *((how, "adamw-int8", "full") for how in ("whole", "fsdp", "columns")),
    ("fsdp", "adafactor-momentum", "sharded"),
    ("fsdp", "adamw-int8", "flattened"),
    ("whole", "mixed", "flattened"),
]


def arrays(number, case=""):
    """The weights at the start for 0, and otherwise the gradients of that step."""
    dtype = np.float16 if case.endswith("master") else np.float32
    return {
        name: dtype(np.sin(np.arange(np.prod(shape)) ** 2.0 * (1 + number))).reshape(shape)
        for name, shape in SHAPES.items()
    }


def plain_optimizer(case, lr=LR, **more):
    kind, state, options = copy.deepcopy(CASES[case])
    return getattr(ss, kind)(lr, state=state, min_size=0, max_grad_norm=9.0, **options | more)


def torch_model(weights):
    return torch.nn.ParameterDict([(name, torch.tensor(x)) for name, x in weights.items()])


def torch_optimizer(case, model, lr=LR, **more):
    kind, state, options = copy.deepcopy(CASES[case])
    rest = dict(model.named_parameters())
    groups = [
        group | {"params": [(name, rest.pop(name)) for name in group["params"]]}
        for group in options.pop("groups", [])
    ]
    groups.append({"params": list(rest.items())})
    make = getattr(slimstep.optim, kind)
    return make(groups, lr, state=state, min_size=0, max_grad_norm=9.0, **options | more)


def torch_step(optimizer, model, number):
    for param, grad in zip(model.parameters(), arrays(number).values()):
        param.grad = (
            torch.tensor(grad).to(param.dtype) if is_whole(param) else cut_like(grad, param)
        )
    optimizer.step()
    optimizer.zero_grad()


def is_whole(tensor):
    return not hasattr(tensor, "placements")


def cut_like(array, param):
    whole = torch.tensor(array).to(param.dtype)
    return dist.tensor.distribute_tensor(whole, param.device_mesh, param.placements)


def weights_of(model):
    return {
        name: (x if is_whole(x) else x.full_tensor()).detach().numpy().copy()
        for name, x in model.named_parameters()
    }


def cut_model(weights, how):
    """A model that is "whole" on each rank, under "fsdp", or has its matrices cut by "columns"."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    model = torch.nn.Identity()
    mesh = None if how == "whole" else dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for name, x in weights.items():
        x = torch.tensor(x)
        if how == "columns":
            x = distribute_tensor(x, mesh, [Shard(1) if x.ndim > 1 else Replicate()])
        model.register_parameter(name, torch.nn.Parameter(x))
    return fully_shard(model, mesh=mesh) if how == "fsdp" else model


def dcp_options(form):
    from torch.distributed.checkpoint.state_dict import StateDictOptions

    return StateDictOptions(
        full_state_dict=form == "full", flatten_optimizer_state_dict=form == "flattened"
    )


def signum(xp, param, grad, state, h):
    m = h.beta * state["m"] + (1 - h.beta) * grad
    return param - h.lr * xp.sign(m), {"m": m}


def _moments(optimizer):
    return {
        name: {state: np.array(x) for state, x in optimizer.moments(name).items()}
        for name in SHAPES
    }


def _run_plain(case, folder):
    optimizer, params = plain_optimizer(case), arrays(0, case)
    for number in range(1, STEPS + 1):
        optimizer.step(params, arrays(number, case))
    if case.endswith("eval"):
        params = optimizer.eval(params)
    optimizer.save(folder / "file")
    stored = {"weights": params, "moments": _moments(optimizer)}
    stored |= {"pickle": pickle.dumps(optimizer), "state_dict": optimizer.state_dict()}
    stored = copy.deepcopy(stored) | {"file": (folder / "file").read_bytes()}
    if case.endswith("eval"):
        params = optimizer.train(params)
    return stored | {"next": optimizer.step(params, arrays(STEPS + 1, case))}


def _run_torch(case, folder):
    model = torch_model(arrays(0, case))
    optimizer = torch_optimizer(case, model)
    for number in range(1, STEPS + 1):
        torch_step(optimizer, model, number)
    if case.endswith("eval"):
        optimizer.eval()
    optimizer.save(folder / "file")
    torch.save(optimizer.state_dict(), folder / "state_dict")
    stored = {"weights": weights_of(model), "moments": _moments(optimizer)}
    stored |= {it: (folder / it).read_bytes() for it in ("file", "state_dict")}
    stored["pickle"] = pickle.dumps((model, optimizer))
    if case.endswith("eval"):
        optimizer.train()
    torch_step(optimizer, model, STEPS + 1)
    return stored | {"next": weights_of(model)}


def _run_muon_adamw():
    model = torch_model(arrays(0))
    groups = [
        {"params": [model["wide"]], "use_muon": True},
        {"params": [model["narrow"], model["bias"]], "use_muon": False},
    ]
    optimizer = slimstep.optim.MuonAdamW(groups, state="int8", min_size=0, muon={"ns_steps": 4})
    for number in range(1, STEPS + 1):
        torch_step(optimizer, model, number)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    picked = slimstep.optim.MuonAdamW(layers, lr=0.5)
    stored = {"pickle": pickle.dumps((model, optimizer)), "picked": pickle.dumps(picked)}
    torch_step(optimizer, model, STEPS + 1)
    return stored | {"next": weights_of(model)}


def _utilities():
    from released_0_2_0 import signum  # By the name under which the tests import it.

    grad = np.sin(np.arange(4200, dtype="f"))
    scaler, multi = ss.LossScaler(8.0, growth_interval=3), ss.MultiGradients([{"w": grad[:2]}])
    scaler.update(True)
    multi.add({"w": np.float32([1, 2])}, weight=0.5)
    accumulators = {it: ss.GradientAccumulator(format=it) for it in ("fp32", "bf16", "int8")}
    for accumulator in accumulators.values():
        accumulator.add({"w": grad}, weight=3)
    optimizer = ss.AdamW(max_grad_norm=1.0)
    optimizer.step(np.ones(4, "f"), np.ones(4, "f"))
    states = {"m": ss.State("average", min_bits=16)}
    objects = {
        "scaler": scaler,
        "multi": multi,
        **{f"accumulator-{name}": it for name, it in accumulators.items()},
        **{
            f"packed-{name}": ss.LowPrecisionState.from_f32(np.float32([0, 1, -1]), it)
            for name, it in {"int8": "int8", "int4": "int4", "sparse": ss.Sparse()}.items()
        },
        "report": optimizer.last_step,
        "estimate": optimizer.estimate_memory({"w": grad}),
        "device": ss.DeviceId("cpu"),
        "own rule": ss.Rule("signum", signum, states=states, defaults={"lr": 0.5, "beta": 0.9}),
        "errors": [ss.CheckpointError("a"), ss.NonFiniteError("b"), ss.SlimstepWarning("c")],
        "names": [getattr(it, name) for it in (ss, slimstep.optim) for name in it.__all__],
    }
    stored = {name: pickle.dumps(it) for name, it in objects.items()}
    for kind in dict.fromkeys(kind for kind, _, _ in CASES.values()):
        try:
            stored[f"rule-{kind}"] = pickle.dumps(getattr(ss, kind).rule)
        except (pickle.PicklingError, AttributeError):
            print(f"the rule of {kind} cannot be pickled")
    return stored


def _run_rank(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for how, case, form in DISTRIBUTED:
        model, path = cut_model(arrays(0, case), how), folder / "dcp" / f"{how}-{case}-{form}"
        optimizer = torch_optimizer(case, model)
        for number in range(1, STEPS + 1):
            torch_step(optimizer, model, number)
        state = get_optimizer_state_dict(model, optimizer, options=dcp_options(form))
        if form != "full":
            dcp.save({"optimizer": state}, checkpoint_id=path)
        elif rank == 0:
            path.mkdir(parents=True)
            torch.save(state, path / "full.pt")
        weights = weights_of(model)
        torch_step(optimizer, model, STEPS + 1)
        expected = {"weights": weights, "next": weights_of(model)}
        if rank == 0:
            (path / "expected.pickle").write_bytes(pickle.dumps(expected))
    dist.destroy_process_group()


if __name__ == "__main__":
    import lzma

    target, scratch = Path(sys.argv[1]), Path(tempfile.mkdtemp())
    torch.multiprocessing.start_processes(_run_rank, (scratch,), 2, start_method="fork")
    shutil.make_archive(target / "dcp", "xztar", scratch / "dcp")
    for file, content in {
        "plain": {case: _run_plain(case, scratch) for case in CASES},
        "torch": {case: _run_torch(case, scratch) for case in CASES},
        "muon_adamw": _run_muon_adamw(),
        "utilities": _utilities(),
    }.items():
        (target / f"{file}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(content)))
    shutil.rmtree(scratch)
