"""Time and memory of slimstep.jax beside optax.adamw, jitted, with donated buffers."""

import argparse
import functools
import math
import sys

import jax
import jax.numpy as jnp
import optax

import slimstep.jax
from slimstep.cli.table import table
from slimstep.cli.timing import interleaved

UPDATE, TRAINING = "the update", "a training step"
OPTAX, INT8, PORTABLE = "optax.adamw", "slimstep int8", "slimstep int8, portable"


def loss(params, x):
    for weight in params:
        x = jnp.tanh(x @ weight)
    return jnp.mean(x * x)


class Run:
    """The update alone, from gradients that it may not overwrite, or a whole training step."""

    def __init__(self, tx, work, weights, grads):
        self.params, self.state = list(map(jnp.copy, weights)), tx.init(weights)
        self.given = grads[0][:8] * 100 if work == TRAINING else grads

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params, state, given):
            grads = jax.grad(loss)(params, given) if work == TRAINING else given
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.compiled = step.lower(self.params, self.state, self.given).compile()
        self()

    def __call__(self):
        self.params, self.state = jax.block_until_ready(
            self.compiled(self.params, self.state, self.given)
        )


def measure(kinds, work, weights, grads, rounds):
    """For each optimizer: its time over optax's, and its bytes of state and of scratch a parameter."""
    runs = {name: Run(tx, work, weights, grads) for name, tx in kinds.items()}
    times, size = interleaved(runs, rounds), sum(x.size for x in weights)
    return {
        name: (
            times[name] / times[OPTAX],
            sum(x.nbytes for x in jax.tree.leaves(run.state)) / size,
            run.compiled.memory_analysis().temp_size_in_bytes / size,
        )
        for name, run in runs.items()
    }


def targets(results, on_cpu):
    """Each target's description, the figure measured, and its limit."""
    training = results[TRAINING]
    yield "a training step, × optax's time", training[INT8][0], 1.05 if on_cpu else 1.0
    if on_cpu:
        yield "the same compiled by XLA, × optax's time", training[PORTABLE][0], 2.0
    extra = training[PORTABLE if on_cpu else INT8][2] - training[OPTAX][2]
    yield "XLA's scratch, bytes a parameter over optax's", extra, 1.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", default="cpu", help="cpu, gpu or tpu")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--formats", nargs="*", default=["fp32", "int4"], help="besides int8")
    options = parser.parse_args()
    try:
        device = jax.devices(options.platform)[0]
    except RuntimeError:
        sys.exit(f"JAX has no {options.platform}, so nothing was timed")
    kinds = {OPTAX: optax.adamw(1e-3)}
    kinds |= {
        f"slimstep {it}": slimstep.jax.adamw(1e-3, state=it) for it in ("int8", *options.formats)
    }
    if on_cpu := device.platform == "cpu":
        kinds[PORTABLE] = slimstep.jax.adamw(1e-3, backend="portable")

    with jax.default_device(device):
        shape = 2, options.layers, options.width, options.width
        weights, grads = map(
            list, jax.random.normal(jax.random.key(0), shape) / math.sqrt(shape[-1])
        )
        results = {
            it: measure(kinds, it, weights, grads, options.rounds) for it in (TRAINING, UPDATE)
        }

    header = "work", "optimizer", "× optax's time", "state bytes/param", "XLA's scratch bytes/param"
    rows = [
        (work, name, *(f"{x:.2f}" for x in figures))
        for work, result in results.items()
        for name, figures in result.items()
    ]
    print(f"{device.device_kind}\n\n{table(header, rows)}\n")
    rows = [
        (what, f"{figure:.2f}", f"{limit:.2f}", "met" if figure <= limit else "MISSED")
        for what, figure, limit in targets(results, on_cpu)
    ]
    print(table(("target", "measured", "at most", ""), rows))


if __name__ == "__main__":
    main()
