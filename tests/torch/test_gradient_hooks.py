"""Which parameters have an optimizer's hooks, and for how long."""

import contextlib
import copy
import gc
import os
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import slimstep as ss
import slimstep.optim as so
from slimstep.optim.hooks.placeholder import Placeholder

each_kind = pytest.mark.parametrize("kind", ["option", "accumulate", "step"])


def hooked(kind, params, lr=1.0):
    """An optimizer with one kind of hooks, and their handle if they have one."""
    optimizer = so.SGD(params, lr=lr, gradients="int8" if kind == "option" else None)
    if kind == "accumulate":
        return optimizer, optimizer.accumulate_in_backward("int8")
    return optimizer, optimizer.step_in_backward() if kind == "step" else None


def zeros(count=1, **options):
    return [nn.Parameter(torch.zeros(5000, **options)) for _ in range(count)]


def train(optimizer, params, set_to_none=True):
    """One step in which every element's gradient is 1. Returns which gradients were freed."""
    optimizer.zero_grad(set_to_none)
    sum(it.sum() for it in params).backward()
    freed = [isinstance(it.grad, Placeholder) and it.grad.is_whole for it in params]
    optimizer.step()
    return freed


def mean(param):
    return pytest.approx(param.float().mean().item(), rel=0.01)


@each_kind
@pytest.mark.parametrize("is_mid_step", [False, True])
def test_dropping_a_model_and_its_optimizer_frees_both(kind, is_mid_step):
    model = nn.Linear(80, 80)
    model.optimizer, _ = hooked(kind, model.parameters())
    train(model.optimizer, [model.weight])
    if is_mid_step:
        model.weight.sum().backward()
    references = weakref.ref(model.weight.untyped_storage()), weakref.ref(model.optimizer)
    model.cycle = [model]
    del model
    gc.collect()
    assert [it() for it in references] == [None, None]


@each_kind
def test_a_dropped_optimizer_does_nothing_even_if_its_handle_is_kept(kind):
    params = zeros()
    optimizer, handle = hooked(kind, params)
    train(optimizer, params), optimizer.zero_grad()
    del optimizer
    params[0].sum().backward()
    assert type(params[0].grad) is torch.Tensor and mean(params[0]) == -1
    with handle or contextlib.nullcontext():
        pass


@each_kind
@pytest.mark.parametrize("newer", ["torch", "plain", "option", "step"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_newest_optimizer_trains_its_parameters(kind, newer, set_to_none):
    shared, own = params = zeros(2)
    old, _ = hooked(kind, params, lr=100.0)
    train(old, params)
    shared.data.zero_()
    new = torch.optim.SGD([shared], lr=1.0) if newer == "torch" else hooked(newer, [shared])[0]
    set_to_none = set_to_none or (kind, newer) == ("option", "step")
    for _ in range(2):
        freed = train(new, [shared], set_to_none)
    assert mean(shared) == -2 and (freed == [True] or newer in ("torch", "plain"))
    assert train(old, [own]) == [True] and mean(own) == -200


@pytest.mark.parametrize("newer", ["torch", "plain", "option"])
def test_two_optimizers_may_take_turns(newer):
    params = zeros()
    old, _ = hooked("option", params)
    new = torch.optim.SGD(params, lr=10.0) if newer == "torch" else hooked(newer, params, 10.0)[0]
    for _ in range(2):
        train(old, params), train(new, params)
    assert mean(params[0]) == -22


@each_kind
def test_parameters_that_are_unfrozen_or_added_later_join_at_once(kind):
    first, frozen, added = params = zeros(3)
    optimizer, _ = hooked(kind, [first, frozen.requires_grad_(False)])
    train(optimizer, [first])
    assert not frozen.requires_grad
    frozen.requires_grad_(True), optimizer.add_param_group({"params": [added]})
    assert train(optimizer, params) == [True] * 3
    assert list(map(mean, params)) == [-2, -1, -1]


@each_kind
def test_a_lazy_module_joins_after_its_first_step(kind):
    model = nn.LazyLinear(80)
    optimizer, _ = hooked(kind, model.parameters())
    model(torch.ones(80))
    model.weight.data.zero_()
    train(optimizer, [model.weight])
    assert train(optimizer, [model.weight]) == [True] and mean(model.weight) == -2


@each_kind
def test_bfloat16_weights_may_have_float32_gradients(kind):
    (param,) = params = zeros(dtype=torch.bfloat16)
    param.grad_dtype = torch.float32
    assert so.SGD(params).estimate_memory().gradients == 4 * 5000
    optimizer, _ = hooked(kind, params)
    if kind != "step":
        param.sum().backward()
        assert param.grad.dtype == torch.float32
    assert train(optimizer, params, set_to_none=False) == [True] and mean(param) == -1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_of_the_optimizer_has_a_store_of_its_own(duplicate):
    params = zeros()
    optimizer, _ = hooked("option", params)
    train(optimizer, params)
    copies, twin = duplicate((params, optimizer))
    twin.load_state_dict(optimizer.state_dict())
    assert train(twin, copies) == train(optimizer, params) == [True]
    assert torch.equal(copies[0], params[0]) and mean(copies[0]) == -2


def test_offload_moves_each_groups_store(tmp_path):
    near, far = params = zeros(2)
    groups = [{"params": [near], "offload": None, "offload_dir": None}, {"params": [far]}]
    optimizer = so.SGD(groups, lr=1.0, gradients="bf16", offload="disk", offload_dir=tmp_path)
    estimate = optimizer.estimate_memory()
    assert estimate.gradients == 2 * 5000 <= estimate.offloaded
    train(optimizer, params)
    assert [bool(it.grad.source.for_step().offload) for it in params] == [False, True]
    assert list(map(mean, params)) == [-1, -1]


def test_a_bad_option_is_refused_and_leaves_the_optimizer_as_it_was():
    with pytest.raises(ValueError, match=r"'int4'.*fp32, bf16, int8"):
        so.SGD(zeros(), gradients="int4")
    optimizer = so.AdamW(zeros(), gradients="int8")
    with pytest.raises(ValueError, match="Sparse"):
        optimizer.add_param_group({"params": zeros(), "state": ss.Sparse()})
    with pytest.raises(ValueError, match="gradients holds for all"):
        optimizer.add_param_group({"params": zeros(), "gradients": "bf16"})
    with pytest.raises(RuntimeError, match="already accumulates"):
        optimizer.step_in_backward()
    assert len(optimizer.param_groups) == 1


def test_an_applied_gradient_still_gives_its_norm():
    params = zeros(2)
    optimizer, _ = hooked("step", params)
    (params[0].sum() + 2 * params[1].sum()).backward()
    assert nn.utils.get_total_norm([it.grad for it in params]) == pytest.approx(25000**0.5)
    assert nn.utils.clip_grad_norm_(params, torch.inf) == pytest.approx(25000**0.5)
    with pytest.raises(RuntimeError, match="already been applied"):
        nn.utils.clip_grad_norm_(params, 1.0)
    optimizer.step()
    assert optimizer.step_count == 1


def test_stepping_in_two_reentrant_checkpoints_names_that_cause():
    layer, x = nn.Linear(3, 3), torch.ones(3, requires_grad=True)
    _optimizer, _ = hooked("step", layer.parameters())
    for _ in range(2):
        x = checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match=r"reentrant checkpoints.*use_reentrant=False"):
        x.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "whole"), [("option", True), ("step", True), ("option", False)])
def test_a_model_that_is_compiled_as_one_graph_is_noticed_once(kind, whole):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(80, 80), nn.Linear(80, 80)) for _ in "ab"))
    optimizer, _ = hooked(kind, model.parameters(), lr=0.01)

    def notices():
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                model(torch.ones(80)).sum().backward(), optimizer.step(), optimizer.zero_grad()
        return sum("Compile each block" in str(it.message) for it in caught)

    assert notices() == 0
    torch.compiler.reset()
    if whole:
        model = torch.compile(model, backend="aot_eager")
    else:
        for index, block in enumerate(model):
            model[index] = torch.compile(block, backend="aot_eager")
    assert notices() == whole


def test_many_tensors_that_join_a_disk_store_one_by_one_share_a_few_files(tmp_path):
    optimizer = so.SGD(zeros(), gradients="int8", offload="disk", offload_dir=tmp_path)
    before = len(os.listdir("/dev/fd"))
    for param in zeros(60):
        optimizer.add_param_group({"params": [param]})
        param.sum().backward()
    assert len(os.listdir("/dev/fd")) - before <= 12


def test_the_estimate_counts_the_second_byte_of_a_long_sum():
    (param,) = params = [nn.Parameter(torch.zeros(8192, dtype=torch.bfloat16))]
    optimizer, _ = hooked("option", params)
    for count in range(1, 34):
        param.sum().backward()
        held = sum(it.nbytes for it in param.grad.source.for_step().arrays.values())
        assert optimizer.estimate_memory(micro_batches=count).gradients == held
        assert (held <= 1.04 * 8192) == (count <= 32)
    with pytest.raises(ValueError, match="micro_batches"):
        optimizer.estimate_memory(micro_batches=0)
