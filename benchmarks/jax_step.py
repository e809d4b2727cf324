"""Time and memory of slimstep.optax beside optax.adamw, jitted, with donated buffers."""

import functools

import jax
import jax.numpy as jnp

import optax
import slimstep.optax
from slimstep.cli import workloads
from slimstep.cli.table import table
from slimstep.cli.timing import interleaved

SHAPES = workloads.gpt2(1)  # 46 million parameters


class Run:
    def __init__(self, tx):
        pairs = workloads.arrays(SHAPES)
        self.params, self.grads = ([jnp.array(x) for x in column] for column in zip(*pairs))
        self.state = tx.init(self.params)

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.compiled = step.lower(self.params, self.state, self.grads).compile()

    def __call__(self):
        self.params, self.state = jax.block_until_ready(
            self.compiled(self.params, self.state, self.grads)
        )


if __name__ == "__main__":
    runs = {"optax.adamw": Run(optax.adamw(1e-3))}
    runs |= {
        f"slimstep {s}": Run(slimstep.optax.adamw(1e-3, state=s)) for s in ("fp32", "int8", "int4")
    }
    times, size = interleaved(runs, 3), workloads.count(SHAPES)
    rows = [
        (
            name,
            f"{times[name] / times['optax.adamw']:.2f}",
            f"{sum(x.nbytes for x in jax.tree.leaves(run.state)) / size:.2f}",
            f"{run.compiled.memory_analysis().temp_size_in_bytes / size:.2f}",
        )
        for name, run in runs.items()
    ]
    print(
        table(
            ("optimizer", "× optax's time", "state bytes/param", "XLA's scratch bytes/param"), rows
        )
    )
