"""A pickle names classes by their modules, so each path that one can hold must stay importable."""

import importlib
import inspect
import io
import pickle

import numpy as np
import pytest
import torch

import slimstep as ss
import slimstep.jax
import slimstep.optim as slim

#: The modules that pickles of slimstep's objects name, and what they take from each. An entry that
#: has been released stays for ever: if its class moves, migrations/pickles.py keeps the old path.
PATHS = {
    "slimstep.core.errors": "CheckpointError NonFiniteError SlimstepWarning",
    "slimstep.core.gradients.accumulator": "GradientAccumulator",
    "slimstep.core.gradients.replicas": "MultiGradients",
    "slimstep.core.gradients.scaler": "LossScaler",
    "slimstep.core.gradients.transforms": (
        "clip_by_norm clip_by_value global_norm is_finite scale_gradient"
    ),
    "slimstep.core.quantization.formats": "Sparse State",
    "slimstep.core.rules.rule": "Rule",
    "slimstep.core.runtime.backend": "DeviceId",
    "slimstep.core.state.estimate": "MemoryEstimate",
    "slimstep.core.state.low_precision": "LowPrecisionState",
    "slimstep.core.step.report": "StepReport",
    "slimstep.jax.states": "CompressedMoments OptimizerState ScheduleFreeState",
    "slimstep.optim.muon_adamw": "MuonAdamW",
    "slimstep.optim.optimizer": "Optimizer",
    "slimstep.optim.presets": " ".join(
        set(slim.__all__) - {"MuonAdamW", "Optimizer", "Streaming", "stream"}
    ),
    "slimstep.optim.streaming.api": "Streaming stream",
    "slimstep.optimizer": "Optimizer",
    "slimstep.optimizers": " ".join(set(ss.__all__) & set(slim.__all__)),
}
LISTED = {(module, name) for module, names in PATHS.items() for name in names.split()}
PUBLIC = [getattr(module, name) for module in (ss, slim) for name in module.__all__]
FORMATS = pytest.mark.parametrize("format", ["fp32", "int8", ss.Sparse()], ids=str)


def unlisted_names(value):
    """What a pickle of the value imports from slimstep, other than what `PATHS` lists."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    assert type(Recorder(io.BytesIO(pickle.dumps(value))).load()) is type(value)
    return {".".join(it) for it in names - LISTED if it[0].partition(".")[0] == "slimstep"}


def test_every_listed_path_resolves():
    assert [it for it in LISTED if not hasattr(importlib.import_module(it[0]), it[1])] == []


def test_the_public_names_themselves():
    assert unlisted_names(PUBLIC) == set()


@pytest.mark.parametrize(
    "public", [ss.AdamW8bit, slim.AdamW8bit, slim.Optimizer, ss.LossScaler, ss.Rule, ss.Sparse]
)
def test_inspect_finds_the_source(public):
    assert f"class {public.__name__}" in inspect.getsource(public)


def test_each_public_name_belongs_to_the_file_that_defines_it():
    assert [it for it in PUBLIC if inspect.getsourcefile(it).endswith("__init__.py")] == []


@FORMATS
def test_an_optimizer(format):
    optimizer = ss.AdamW(state=format, min_size=0, max_grad_norm=1.0, backend="portable")
    assert unlisted_names(optimizer) == set()
    optimizer.step(np.ones(300, "f"), np.ones(300, "f"), scaler=ss.LossScaler())
    results = optimizer.last_step, ss.AdamW().estimate_memory(np.ones(300, "f"))
    assert unlisted_names([optimizer, optimizer.state_dict(), results]) == set()


@FORMATS
def test_a_torch_optimizer(format):
    params = [torch.nn.Parameter(torch.ones(2, 300)) for _ in range(2)]
    groups = [{"params": params[:1]}, {"params": params[1:], "state": format}]
    optimizer = slim.AdamW(groups, state=format, min_size=0, max_grad_norm=1.0, backend="portable")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert unlisted_names(optimizer) == set()
    torch.cat(params).sum().backward()
    optimizer.step()
    assert unlisted_names([optimizer, scheduler, optimizer.state, optimizer.state_dict()]) == set()


def test_a_torch_optimizer_that_steps_during_backward():
    param = torch.nn.Parameter(torch.ones(300))
    optimizer = slim.AdamW([param], backend="portable")
    with optimizer.step_in_backward():
        param.sum().backward()
        optimizer.step()
        assert unlisted_names(optimizer) == set()


@pytest.mark.slow
def test_jax_state():
    state = slimstep.jax.schedule_free_adamw(min_size=0).init({"w": np.ones(300, "f")})
    assert unlisted_names(state) == set()


def test_the_utilities():
    grads = {"w": np.ones(300, "f")}
    accumulator, multi = ss.GradientAccumulator(), ss.MultiGradients([grads])
    accumulator.add(grads), multi.add(grads)
    compressed = [ss.LowPrecisionState.from_f32(grads["w"], it) for it in ("int8", ss.Sparse())]
    others = [ss.LossScaler(), ss.DeviceId("cpu"), ss.State("average"), ss.CheckpointError("text")]
    assert unlisted_names([accumulator, multi, compressed, others]) == set()
