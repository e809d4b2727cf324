"""Train a sharded Flax NNX model with 8-bit state, save it with Orbax, and resume on another mesh."""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import slimstep.jax

jax.config.update("jax_num_cpu_devices", 4)  # Where there is no accelerator.

STEPS = 300
X = np.random.default_rng(0).standard_normal((128, 32), "float32")
TX = optax.chain(
    optax.clip_by_global_norm(1.0),
    slimstep.jax.adamw(optax.cosine_decay_schedule(1e-2, STEPS)),  # In place of optax.adamw.
)


class Model(nnx.Module):
    def __init__(self, rngs):
        def linear(inputs, outputs, sharding):
            metadata = {"out_sharding": sharding}
            return nnx.Linear(inputs, outputs, use_bias=False, kernel_metadata=metadata, rngs=rngs)

        self.up, self.down = linear(32, 256, (None, "model")), linear(256, 32, ("model", None))

    def __call__(self, x):
        return self.down(nnx.gelu(self.up(x)), out_sharding=jax.P())


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer):
    loss, grads = nnx.value_and_grad(lambda it: jnp.mean((it(X) - np.sin(X)) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def train(devices, until, checkpoints):
    """Go on from the last checkpoint, if there is one, and write another."""
    with jax.set_mesh(jax.make_mesh((len(devices),), ("model",), devices=devices)):
        model = Model(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
        both = nnx.Dict(model=model, optimizer=optimizer)
        if (last := checkpoints.latest_step()) is not None:
            nnx.update(
                both, checkpoints.restore(last, args=ocp.args.StandardRestore(nnx.state(both)))
            )
        for _ in range(int(optimizer.step[...]), until):
            loss = float(step(model, optimizer))
        checkpoints.save(until, args=ocp.args.StandardSave(nnx.state(both)))
        checkpoints.wait_until_finished()
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(nnx.state(optimizer)))
    print(f"step {until}: loss {loss:.5f}, {held} bytes of state on each of {len(devices)} devices")


with tempfile.TemporaryDirectory() as folder, ocp.CheckpointManager(folder) as checkpoints:
    train(jax.devices()[:4], STEPS // 2, checkpoints)
    train(jax.devices()[:2], STEPS, checkpoints)
