"""The JAX fixtures of release 0.2.0: their cases, and the program that wrote them.

It ran once, with that release's code: `python tests/support/released_jax.py FOLDER`.
"""

import importlib
import pickle
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import slimstep as ss
import slimstep.jax

STEPS, LR, FORMATS = 3, 0.01, ("fp32", "fp16", "bf16", "int8", "int4")
SCHEDULE = optax.linear_schedule(LR, LR / 10, 8)

#: The function and the arguments of each state of `slimstep.jax`.
JAX_CASES = {
    **{f"adamw-{it}": ("adamw", {"state": it}) for it in FORMATS},
    **{
        name: (name, {})
        for name in [
            "adam",
            "nadam",
            "nadamw",
            "amsgrad",
            "radam",
            "adamax",
            "adamaxw",
            "lamb",
            "lion",
            "lars",
            "adagrad",
            "adadelta",
            "ademamix",
            "muon",
            "schedule_free_adamw",
        ]
    },
    "sgd": ("sgd", {"momentum": 0.9}),
    "sgd-stateless": ("sgd", {}),
    "rmsprop": ("rmsprop", {"momentum": 0.5, "centered": True}),
    "adafactor": ("adafactor", {"momentum": 0.9, "min_dim_size_to_factor": 4}),
    "lion-int4": ("lion", {"state": "int4"}),
    "ademamix-int4": ("ademamix", {"state": "int4"}),
    "schedule_free_adamw-int4": ("schedule_free_adamw", {"state": "int4"}),
    "adamw-by-name": ("adamw", {"state": lambda name, _: "int4" if "wide" in name else "int8"}),
    "chain": ("adamw", {}),
    "injected": ("adamw", {}),
}


def _own_update(xp, param, grad, state, h):
    m = h.beta * state["m"] + (1 - h.beta) * grad
    v = state["v"] + grad * grad
    return param - h.lr * m / (xp.sqrt(v) + 0.1), {"m": m, "v": v}


OWN_RULE = ss.Rule(
    "own",
    _own_update,
    states={"m": ss.State("average"), "v": ss.State("sum", initial=0.5)},
    defaults={"lr": 1e-4, "beta": 0.9},
)
#: The rule and the arguments of each state of `slimstep.optax`.
OPTAX_CASES = {
    **{f"adamw-{it}": (ss.AdamW.rule, {"state": it}) for it in FORMATS},
    **{it.rule.name: (it.rule, {}) for it in (ss.Adagrad, ss.Lion, ss.LAMB, ss.LARS, ss.Muon)},
    "adam": (ss.Adam.rule, {"amsgrad": True, "weight_decay": 0.1}),
    "sgd": (ss.SGD.rule, {"momentum": 0.9}),
    "sgd-stateless": (ss.SGD.rule, {}),
    "rmsprop": (ss.RMSprop.rule, {"momentum": 0.5, "centered": True}),
    "ademamix": (ss.AdEMAMix.rule, {"t_alpha": 5}),
    "lion-int4": (ss.Lion.rule, {"state": "int4"}),
    "adadelta": (ss.Adadelta.rule, {}),
    "schedule_free": (ss.ScheduleFreeAdamW.rule, {}),
    "own": (OWN_RULE, {"beta": 0.8}),
    "chain": (ss.AdamW.rule, {}),
    "injected": (ss.AdamW.rule, {}),
}


def tree(number):
    """The weights for 0, and otherwise the gradients of that step. Only "wide" is compressed."""

    def values(*shape):
        return np.float32(np.sin(np.arange(np.prod(shape)) ** 2.0 * (1 + number))).reshape(shape)

    return {"block": {"wide": values(4, 130)}, "narrow": values(5, 3)}


def wrapped(case, make):
    """The case's transformation, from `make(learning_rate)`."""
    if case == "injected":
        inner = optax.inject_hyperparams(lambda learning_rate: make(learning_rate))(SCHEDULE)
        return optax.apply_if_finite(inner, 3)
    if case == "chain":
        parts = {"ours": make(SCHEDULE), "theirs": optax.sgd(LR, momentum=0.5)}
        labels = {"block": "ours", "narrow": "theirs"}
        return optax.chain(optax.clip_by_global_norm(9.0), optax.partition(parts, labels))
    return make(LR)


def jax_transformation(case):
    name, options = JAX_CASES[case]
    return wrapped(case, lambda lr: getattr(slimstep.jax, name)(lr, min_size=100, **options))


def rule_transformation(case, from_rule):
    rule, options = OPTAX_CASES[case]
    options = {"state": "int8", "min_size": 100, **options}
    return wrapped(case, lambda lr: from_rule(rule, lr, **options))


def _adam_moments(state):
    """The compressed m and v of "wide", decoded by the release's internals."""
    from slimstep.core.quantization.formats import FORMATS, Encoding
    from slimstep.jax import portable, storage

    arrays = {name: it["block"]["wide"] for name, it in state.arrays.items()}
    known = [Encoding(it, "m:average/v,v:magnitude") for it in FORMATS]
    encoding, tiling = storage.read_layout(known, arrays, (4, 130))
    if tiling is None:
        return arrays
    blocks = {
        name: portable._widen(tiling.to_blocks(arrays[name], it), it, tiling.width)
        for name, it in storage.stored_buffers(encoding).items()
    }
    values = encoding.decode(portable.BlockOps(tiling.box), blocks | {"v_offset": state.offset})
    return {name: tiling.from_blocks(x, storage.Buffer("float32")) for name, x in values.items()}


def _write(folder, module, transformations, moments):
    states, expected = {}, {}
    for case, tx in transformations.items():
        state, update = tx.init(tree(0)), jax.jit(tx.update)
        for number in range(1, STEPS + 1):
            _, state = update(tree(number), state, tree(0))
        states[case] = jax.device_get(state)
        expected |= {f"{case}/moments/{name}": x for name, x in moments(case, state).items()}
        updates, _ = update(tree(STEPS + 1), state, tree(0))
        expected |= {f"{case}/wide": updates["block"]["wide"], f"{case}/narrow": updates["narrow"]}
    (folder / f"{module}.pickle").write_bytes(pickle.dumps(states))
    (folder / f"{module}.msgpack").write_bytes(serialization.to_bytes(states))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / f"{module}.orbax", states)
    np.savez_compressed(folder / f"{module}.npz", **expected)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*is unsafe")
    target, old = Path(sys.argv[1]).resolve(), importlib.import_module("slimstep.optax")
    _write(
        target,
        "jax",
        {case: jax_transformation(case) for case in JAX_CASES},
        lambda case, state: _adam_moments(state.inner[0]) if case.startswith("adamw") else {},
    )
    _write(
        target,
        "optax",
        {case: rule_transformation(case, old.from_rule) for case in OPTAX_CASES},
        lambda case, state: old.moments(state, "block.wide") if hasattr(state, "stored") else {},
    )
