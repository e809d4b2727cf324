"""The runs that release 0.1.0 stored in fixtures/0.1.0, and the script that wrote them.

It ran once, at commit 9f07032: `python tests/support/released.py FOLDER`.
test_released.py reads what it wrote.
"""

import importlib
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch

import slimstep as ss
import slimstep.optim

#: A state dict lays the first out by rows, and keeps the second flat.
SHAPES = {"wide": (2, 260), "narrow": (5, 3)}
#: The class, the format and the hyperparameters of each stored optimizer.
CASES = {
    **{f"adamw-{it}": ("AdamW", it, {}) for it in ("fp32", "fp16", "bf16", "int8", "int4")},
    "adamw-sparse": ("AdamW", ss.Sparse(), {}),
    "adamw-preset": ("AdamW8bit", "int8", {"amsgrad": True}),
    "adam": ("Adam", "int8", {"weight_decay": 0.1}),
    "sgd": ("SGD", "int8", {"momentum": 0.9}),
    "sgd-stateless": ("SGD", "int8", {}),
    "rmsprop": ("RMSprop", "int8", {"momentum": 0.5, "centered": True}),
    **{kind.lower(): (kind, "int8", {}) for kind in ("Adagrad", "Lion", "LAMB", "LARS", "Muon")},
    "ademamix": ("AdEMAMix", "int8", {"t_alpha": 5}),
    "ademamix-int4": ("AdEMAMix", "int4", {}),
}
STEPS, LR = 3, 0.01


def arrays(number):
    """The weights at the start for 0, and otherwise the gradients of that step."""
    return {
        name: np.float32(np.sin(np.arange(np.prod(shape)) ** 2.0 * (1 + number))).reshape(shape)
        for name, shape in SHAPES.items()
    }


def torch_step(optimizer, number):
    for param, grad in zip(optimizer.param_groups[0]["params"], arrays(number).values()):
        param.grad = torch.tensor(grad)
    optimizer.step()
    optimizer.zero_grad()


def _write_plain(folder, expected):
    stored = {}
    for case, (kind, state, options) in CASES.items():
        optimizer = getattr(ss, kind)(LR, state=state, min_size=0, max_grad_norm=9.0, **options)
        params = arrays(0)
        for number in range(1, STEPS + 1):
            optimizer.step(params, arrays(number))
        stored[case] = pickle.dumps((optimizer, params))
        _expect(expected, f"plain/{case}", optimizer.moments)
        optimizer.step(params, arrays(STEPS + 1))
        expected.update({f"plain/{case}/{name}": x for name, x in params.items()})
    (folder / "plain.pickle").write_bytes(pickle.dumps(stored))


def _write_torch(folder, expected):
    pickles, state_dicts = {}, {}
    for case, (kind, state, options) in CASES.items():
        params = {name: torch.nn.Parameter(torch.tensor(x)) for name, x in arrays(0).items()}
        make = getattr(slimstep.optim, kind)
        optimizer = make(params.items(), LR, state=state, min_size=0, max_grad_norm=9.0, **options)
        for number in range(1, STEPS + 1):
            torch_step(optimizer, number)
        pickles[case] = pickle.dumps(optimizer)
        weights = {name: x.detach() for name, x in params.items()}
        state_dicts[case] = pickle.loads(pickle.dumps((optimizer.state_dict(), weights)))
        _expect(expected, f"torch/{case}", optimizer.moments)
        torch_step(optimizer, STEPS + 1)
        expected.update({f"torch/{case}/{name}": x.numpy() for name, x in weights.items()})
    (folder / "torch.pickle").write_bytes(pickle.dumps(pickles))
    torch.save(state_dicts, folder / "state_dicts.pt")


def _write_optax(folder, expected):
    old, leaves, pickles = importlib.import_module("slimstep.optax"), {}, {}
    for case in CASES.keys() - {"adamw-sparse"}:
        kind, format, options = CASES[case]
        tx = getattr(old, getattr(ss, kind).rule.name)(LR, state=format, min_size=0, **options)
        params = jax.tree.map(jnp.array, arrays(0))
        state, update = tx.init(params), jax.jit(tx.update)
        for number in range(1, STEPS + 1):
            _, state = update(arrays(number), state, params)
        for path, leaf in jax.tree.leaves_with_path(state):
            leaves[f"{case}/{jax.tree_util.keystr(path)}"] = leaf
        pickles[case] = pickle.dumps(jax.device_get(state))
        _expect(expected, f"optax/{case}", lambda name, it=state: old.moments(it, name))
        updates, _ = update(arrays(STEPS + 1), state, params)
        expected.update({f"optax/{case}/{name}": x for name, x in updates.items()})
    np.savez_compressed(folder / "optax_leaves.npz", **leaves)
    (folder / "optax.pickle").write_bytes(pickle.dumps(pickles))


def _write_utilities(folder):
    scaler, accumulator = ss.LossScaler(8.0, growth_interval=3), ss.GradientAccumulator()
    scaler.update(True)
    accumulator.add({"w": np.float32([1, 2])}, weight=3)
    objects = {
        "scaler": scaler,
        "accumulator": accumulator,
        "packed": ss.LowPrecisionState.from_f32(np.float32([0, 1, -1]), "int8"),
        "multi": ss.MultiGradients(),
        "rule": ss.AdamW.rule,
        "errors": [ss.CheckpointError("a"), ss.NonFiniteError("b"), ss.SlimstepWarning("c")],
        "names": [
            getattr(module, name)
            for module in (ss, slimstep.optim)
            for name in sorted(module.__all__)
        ],
    }
    (folder / "utilities.pickle").write_bytes(pickle.dumps(objects))


def _expect(expected, prefix, moments):
    for name in SHAPES:
        expected.update({f"{prefix}/{name}/{it}": np.asarray(x) for it, x in moments(name).items()})


if __name__ == "__main__":
    target, values = Path(sys.argv[1]), {}
    for write in (_write_plain, _write_torch, _write_optax):
        write(target, values)
    _write_utilities(target)
    np.savez_compressed(target / "expected.npz", **values)
