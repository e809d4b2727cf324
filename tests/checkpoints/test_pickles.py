"""A pickle names only public classes and plain values, so that no later move can break it."""

import io
import pickle
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import slimstep as ss
import slimstep.optax
import slimstep.optim as slim

PUBLIC_MODULES = ("slimstep", "slimstep.optim", "slimstep.optax")
#: These have no public name. Release 0.1.0 pickled them by these paths, which therefore stay.
RELEASED = {("slimstep.core.report", "StepReport"), ("slimstep.optax.transformation", "_Stored")}
FORMATS = pytest.mark.parametrize("format", ["fp32", "bf16", "int8", "int4", ss.Sparse()], ids=str)


def private_names(value):
    """What a pickle of the value imports from slimstep, other than its public names."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    assert type(Recorder(io.BytesIO(pickle.dumps(value))).load()) is type(value)
    public = {(module, name) for module in PUBLIC_MODULES for name in sys.modules[module].__all__}
    return {
        ".".join(it) for it in names - public - RELEASED if it[0].partition(".")[0] == "slimstep"
    }


@FORMATS
def test_an_optimizer(format):
    optimizer = ss.AdamW(state=format, min_size=0, max_grad_norm=1.0)
    assert private_names(optimizer) == set()
    optimizer.step(np.ones(300, "f"), np.ones(300, "f"), scaler=ss.LossScaler())
    assert private_names([optimizer, optimizer.state_dict()]) == set()


@FORMATS
def test_a_torch_optimizer(format):
    params = [torch.nn.Parameter(torch.ones(2, 300)) for _ in range(2)]
    groups = [{"params": params[:1]}, {"params": params[1:], "state": format}]
    optimizer = slim.AdamW(groups, state=format, min_size=0, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert private_names(optimizer) == set()
    torch.cat(params).sum().backward()
    optimizer.step()
    assert private_names([optimizer, scheduler, optimizer.state, optimizer.state_dict()]) == set()


def test_a_torch_optimizer_that_steps_during_backward():
    param = torch.nn.Parameter(torch.ones(300))
    optimizer = slim.AdamW([param])
    with optimizer.step_in_backward():
        param.sum().backward()
        optimizer.step()
        assert private_names(optimizer) == set()


def test_optax_state():
    state = slimstep.optax.adamw(0.1, state="int8", min_size=0).init({"w": jnp.ones(300)})
    assert private_names(state) == set()


def test_the_report_of_a_step():
    optimizer = ss.AdamW(max_grad_norm=1.0)
    optimizer.step(np.ones(3, "f"), np.ones(3, "f"))
    assert private_names(optimizer.last_step) == set()


def test_the_utilities():
    grads = {"w": np.ones(300, "f")}
    accumulator, multi = ss.GradientAccumulator(), ss.MultiGradients([grads])
    accumulator.add(grads), multi.add(grads)
    compressed = [ss.LowPrecisionState.from_f32(grads["w"], it) for it in ("int8", ss.Sparse())]
    others = [ss.LossScaler(), ss.DeviceId("cpu"), ss.State("average"), ss.CheckpointError("text")]
    assert private_names([accumulator, multi, compressed, others]) == set()


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_public_names_themselves(module):
    members = [getattr(sys.modules[module], name) for name in sys.modules[module].__all__]
    assert private_names(members) == set()
