"""`estimate_memory` and `slimstep estimate`, against the bytes that training then takes."""

import json

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import slimstep as ss
import slimstep.optim as so
from slimstep.cli import main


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
        gradients = [x for total in hooks._store.sums.values() for x in total.arrays.values()]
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


def write_header(path, tensors):
    """A valid file whose data is a hole, so that a large model costs nothing."""
    header, end = {}, 0
    for name, (dtype, item_bytes, shape) in tensors.items():
        offsets = [end, end := end + item_bytes * int(np.prod(shape))]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def rows(output):
    lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines())
    return {cells[0]: cells[1:] for cells in lines if cells}


def test_the_command_on_a_sharded_model(tmp_path, capsys):
    for name in "abc":  # The index leaves "c" out, as it does a consolidated copy.
        write_header(tmp_path / f"{name}.safetensors", {name: ("BF16", 2, [2000, 256_000])})
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8-sig")
    assert main(["estimate", str(tmp_path), "--budget", "5GiB"]) == 0
    table = rows(output := capsys.readouterr().out)
    assert "1,024,000,000 parameters" in output and "Activations come on top" in output
    assert table["torch's AdamW, mixed precision"] == ["16.38", "0.00", "no"]
    assert table['state="int8"'] == ["6.19", "0.00", "no"]
    assert table['state="int8", int8 gradient store'] == ["5.18", "0.00", "yes"]
    assert table['state="int4", offload="cpu", int8 gradient store'] == ["2.05", "2.16", "yes"]


def test_the_command_on_a_real_file(tmp_path, capsys):
    tensors = {"w": torch.zeros(2500, 1000), "ids": torch.arange(10), "mask": torch.ones(3) > 0}
    save_file(tensors, tmp_path / "model.safetensors")
    assert main(["estimate", str(tmp_path / "model.safetensors")]) == 0
    output = capsys.readouterr().out
    assert rows(output)["torch's AdamW"] == ["0.04", "0.00"] and "83 bytes in other" in output


@pytest.mark.parametrize(
    ("name", "contents", "reason"),
    [
        ("absent", None, "No such file"),
        (".", None, "no safetensors file"),
        ("model.safetensors", b"version https://git-lfs", "not a safetensors file"),
        ("config.JSON", b'{"hidden_size": 8}', "weight_map"),
    ],
)
def test_the_command_names_what_is_wrong(tmp_path, capsys, name, contents, reason):
    if contents:
        (tmp_path / name).write_bytes(contents)
    assert main(["estimate", str(tmp_path / name)]) == 2
    assert reason in capsys.readouterr().err
