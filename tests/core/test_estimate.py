"""`estimate_memory`, against the bytes that training then takes."""

import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import slimstep as ss
import slimstep.optim as so


def model_on(device):
    with torch.device(device):
        model = nn.Sequential(nn.Embedding(999, 130), nn.Linear(130, 130), nn.Linear(130, 999))
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    return model.bfloat16()


@pytest.mark.parametrize(
    ("options", "store"),
    [
        ({"state": "fp32", "amsgrad": True}, None),
        ({"state": "int8", "master_bits": 24}, {"format": "int8"}),
        ({"state": "int4", "offload": "disk"}, {"format": "bf16"}),
        (
            {"state": lambda name, _: "fp16" if "0" in name else "int8"},
            {"format": "int8", "offload": "cpu"},
        ),
    ],
    ids=["plain", "master", "offloaded state", "offloaded store"],
)
def test_the_estimate_on_meta_tensors_is_the_later_truth(options, store):
    estimates = []
    for device in ("meta", "cpu"):
        model = model_on(device)
        optimizer = so.AdamW(model.named_parameters(), **options)
        hooks = store and optimizer.accumulate_in_backward(**store)
        estimates.append(optimizer.estimate_memory())
    assert estimates[0] == estimates[1] and not optimizer.state
    model(torch.arange(3)).sum().backward()
    gradients = [param.grad for param in model.parameters() if param.requires_grad]
    if hooks:
        gradients = [x for it in gradients for x in it.source.for_step().arrays.values()]
    sizes = {"gradients": sum(x.nbytes for x in gradients)}
    optimizer.step()
    sizes["state"] = optimizer.memory_usage()
    moved = {"gradients": store and "offload" in store, "state": "offload" in options}
    expected = {name: 0 if moved[name] else size for name, size in sizes.items()}
    expected["offloaded"] = sum(size for name, size in sizes.items() if moved[name])
    assert vars(estimates[0]) == expected | {"weights": sum(p.nbytes for p in model.parameters())}


def test_stepping_during_backward_keeps_no_gradients():
    optimizer = so.AdamW(model_on("meta").parameters())
    with optimizer.step_in_backward():
        assert optimizer.estimate_memory().gradients == 0
    assert optimizer.estimate_memory().gradients == optimizer.estimate_memory().weights - 2 * 130


def test_plain_arrays_and_their_descriptions():
    weight = np.ones((300, 256), "float32")
    params, optimizer = {"a": weight, "tied": weight, "b": np.ones(5)}, ss.AdamW4bit()
    estimate = optimizer.estimate_memory(params)
    optimizer.step(params, {name: np.ones_like(x) for name, x in params.items()})
    size = weight.nbytes + 40
    assert list(vars(estimate).values()) == [size, size, optimizer.memory_usage(), 0]
    outline = jax.ShapeDtypeStruct((300, 256), "bfloat16")
    estimate = optimizer.estimate_memory([outline] * 2, ss.GradientAccumulator(format="int8"))
    assert estimate.weights == 4 * weight.size and 1 < estimate.gradients / weight.size / 2 <= 1.03
    with pytest.raises(ValueError, match="depends on its gradients"):
        ss.AdamW(state=ss.Sparse()).estimate_memory(weight)


@pytest.mark.parametrize("is_given_all", [False, True])
def test_a_frozen_base_counts_once_whether_or_not_the_optimizer_has_it(is_given_all):
    model = model_on("meta").requires_grad_(False)
    adapter = model.append(nn.Linear(999, 8, bias=False, device="meta"))[-1].weight
    optimizer = so.AdamW(model.parameters() if is_given_all else [adapter])
    estimate = optimizer.estimate_memory(model)
    assert (optimizer.estimate_memory() == estimate) == is_given_all
    assert estimate.weights == sum(it.nbytes for it in model.parameters())
    assert (estimate.gradients, estimate.state) == (adapter.nbytes, 2 * adapter.nbytes)


@pytest.mark.parametrize("are_views", [False, True])
def test_ddps_buckets_count_unless_the_gradients_are_views_of_them(are_views, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(
            model_on("cpu"), gradient_as_bucket_view=are_views
        )
        estimate, buckets = so.AdamW(model.parameters()).estimate_memory(), []

        def note(_, bucket):
            buckets.append(bucket.buffer())
            (done := torch.futures.Future()).set_result(bucket.buffer())
            return done

        model.register_comm_hook(None, note)
        model(torch.arange(3)).sum().backward()
        arrays = buckets + [it.grad for it in model.parameters() if it.requires_grad]
        assert estimate.gradients == sum(
            it.nbytes() for it in {x.untyped_storage() for x in arrays}
        )
    finally:
        dist.destroy_process_group()
