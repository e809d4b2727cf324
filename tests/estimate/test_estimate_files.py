"""`slimstep estimate` on bare safetensors files, and on JSON that it has to refuse."""

import json
import sys

import pytest
import torch
from estimates import estimate, text_of, way, write_header, write_json
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from slimstep.cli.estimate import json_files

MATRIX = ("BF16", [1000, 1000])


def write_shards(folder, numbers, count=4, stem="model"):
    for n in numbers:
        write_header(folder / f"{stem}-{n:05}-of-{count:05}.safetensors", {f"{stem}{n}": MATRIX})


def write_index(folder, count=4, stem="model", **metadata):
    files = {f"{stem}{n}": f"{stem}-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)}
    index = {"metadata": metadata, "weight_map": files}
    return write_json(folder / f"{stem}.safetensors.index.json", index)


def test_a_sharded_model_has_each_ways_bytes_and_is_never_said_to_fit(tmp_path):
    for name in "abc":  # The index leaves "c" out.
        write_header(tmp_path / f"{name}.safetensors", {name: ("BF16", [2000, 256_000])})
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8-sig")
    result, count = estimate(tmp_path, "--budget", "6GiB"), 1_024_000_000
    assert result["parameters"] == count and "no config.json" in result["uncounted"]
    assert not any(it["fits"] for it in result["ways"])
    # Each has one more byte on the device: the gradient that is being made is half of them all.
    for entry, device, host in [
        (way(result, "torch.optim.AdamW"), 9, 0),
        (way(result, "AdamW8bit"), 7.05, 0),
        (way(result, "AdamW8bit", gradients="int8"), 6.06, 0),
        (way(result, "AdamW4bit", gradients="int8", offload="cpu"), 3, 2.11),
        (way(result, "AdamW4bit", gradients="int8", stream=True), 2, 4.11),
    ]:
        sizes = entry["device"] / count, entry["host"] / count
        assert sizes == pytest.approx((device, host), abs=0.01)
    text = text_of(tmp_path, "--budget", "6GiB")
    verdicts = [line.split("|")[-2].strip() for line in text.splitlines() if "| AdamW" in line]
    assert verdicts[:2] == ["no", "unknown"] and "yes" not in verdicts
    assert "1,024,000,000 parameters" in text and "slimstep run" not in text


def test_a_long_sum_takes_another_byte(tmp_path):
    write_header(tmp_path / "model.safetensors", {"w": MATRIX})
    short, long = (
        way(estimate(tmp_path, "--micro-batches", n), "AdamW8bit", gradients="int8", offload="cpu")
        for n in (32, 33)
    )
    assert long["host"] - short["host"] == pytest.approx(1e6, rel=0.03)


@pytest.mark.parametrize(
    "other", ["consolidated", "model.fp16", "adapter_model", "optimizer", "._model"]
)
def test_a_second_copy_of_the_weights_is_not_counted(tmp_path, other):
    write_header(tmp_path / "model.safetensors", {"w": MATRIX})
    write_header(tmp_path / f"{other}.safetensors", {"renamed": ("BF16", [7])})
    assert estimate(tmp_path)["parameters"] == 10**6


@pytest.mark.parametrize("has_indexes", [False, True])
def test_shards_beside_consolidated_shards(tmp_path, has_indexes):
    for stem, count in ("model", 4), ("consolidated", 3):
        write_shards(tmp_path, range(1, count + 1), count, stem)
        if has_indexes:
            write_index(tmp_path, count, stem)
    (tmp_path / "._model-00001-of-00004.safetensors").write_bytes(b"\0\5\x16\7")
    assert estimate(tmp_path)["parameters"] == 4 * 10**6


@pytest.mark.parametrize("numbers", [range(1, 5), range(4), range(5)])
def test_one_shard_stands_for_all_however_they_are_numbered(tmp_path, numbers):
    write_shards(tmp_path, numbers)
    shard = tmp_path / "model-00002-of-00004.safetensors"
    assert estimate(shard)["parameters"] == len(numbers) * 10**6


def test_missing_shards_are_named(tmp_path):
    write_shards(tmp_path, [1, 3])
    missing = "model-00002-of-00004.safetensors, model-00004-of-00004.safetensors"
    assert missing in text_of(tmp_path, status=2)
    assert missing in text_of(write_index(tmp_path), status=2)


def test_an_index_before_its_shards(tmp_path):
    result = estimate(write_index(tmp_path, total_size=28 * 10**9, total_parameters=7 * 10**9))
    assert (result["parameters"], result["dtype"]) == (7 * 10**9, "float32")
    write_index(tmp_path, total_size=14 * 10**9)
    result = estimate(tmp_path)
    assert result["parameters"] == 7 * 10**9 and "assumes" in result["notes"][0]


def test_buffers_are_not_parameters(tmp_path):
    buffers = {
        "h.0.attn.bias": torch.ones(1, 1, 16, 16),
        "h.0.attn.masked_bias": torch.ones(()),
        "rotary_emb.inv_freq": torch.ones(8),
        "bn.running_var": torch.ones(8),
        "position_ids": torch.arange(10),
        "mask": torch.ones(3) > 0,
    }
    parameters = {"h.0.attn.c_attn.bias": torch.ones(48), "conv.weight": torch.ones(1, 1, 3, 3)}
    save_file(buffers | parameters, tmp_path / "weights.safetensors")
    result = estimate(tmp_path / "weights.safetensors")
    assert result["parameters"] == 57
    assert f"{sum(it.nbytes for it in buffers.values()):,} bytes" in result["notes"][0]


@pytest.mark.parametrize(
    ("stored", "options", "item_bytes"),
    [
        ("F32", [], 4),
        ("F32", ["--dtype", "bfloat16"], 2),
        ("F8_E4M3", [], 2),
        ("F8_E4M3", ["--dtype", "float32"], 4),
        ("I8", [], 2),
    ],
)
def test_weights_are_trained_in_the_dtype_that_is_asked_for(tmp_path, stored, options, item_bytes):
    tensors = {"w.weight": (stored, [7000, 10**6]), "w.weight_scale_inv": ("F32", [5, 5])}
    result = estimate(write_header(tmp_path / "model.safetensors", tensors), *options)
    assert result["parameters"] == 7 * 10**9
    assert way(result, "AdamW8bit")["peak"]["weights"] == 7 * 10**9 * item_bytes + 100


def test_packed_weights_are_pointed_out(tmp_path):
    write_header(tmp_path / "model.safetensors", {"w": ("U8", [500, 1]), "norm": ("F32", [10])})
    assert "quantized" in text_of(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_a_file_larger_than_the_address_space(tmp_path, python):
    write_header(tmp_path / "model.safetensors", {"w": ("BF16", [2500, 10**6])})
    program = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30));"
        "from slimstep.cli import main; main(['estimate', '.']); assert 'torch' not in sys.modules"
    )
    assert "2,500,000,000 parameters" in python("-c", program)


def with_length(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("name", "contents", "reason"),
    [
        ("absent", None, "No such file"),
        (".", None, "no safetensors file"),
        ("model.safetensors", b"version https://git-lfs", "not a safetensors file"),
        ("model.safetensors", b"", "not a safetensors file"),
        ("a.safetensors", with_length(b'{"w": {"dtype": "F32", "shape": [9]}}'), "truncated"),
        ("a.safetensors", with_length(b'{"w": {"dtype": "F32", "shape": [-1]}}'), "no valid"),
        ("a.safetensors", with_length(b"{}"), "no floating-point tensors"),
        ("a.safetensors", with_length(b"[" * 100_000), "nested more than 32"),
        ("config.JSON", b'{"hidden_size": 8}', "neither a config"),
        ("config.json", b'{\n"model_type": "llama",\n}', "line 3"),
        ("config.json", b"[]", "not a JSON object"),
        ("config.json", b"[" * 100_000, "nested more than 32"),
        ("config.json", b'{"a":' * 33 + b"0" + b"}" * 33, "nested more than 32"),
        ("index.json", b'{"weight_map": {"a": 1}}', "weight_map"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_is_wrong_is_named(tmp_path, name, contents, reason):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    assert reason in text_of(tmp_path / name, status=2)


def test_huge_json_is_refused_unread(tmp_path):
    for name, start in ("config.json", b"{"), ("a.safetensors", (10**9).to_bytes(8, "little")):
        with (tmp_path / name).open("wb") as file:
            file.write(start)
            file.truncate(10**10)
        assert f"over {json_files.MAX_BYTES // 10**6} MB" in text_of(tmp_path / name, status=2)


@given(st.integers(1, 6), st.data())
def test_any_missing_shard_is_noticed(tmp_path_factory, count, data):
    present = data.draw(st.sets(st.integers(1, count), min_size=1))
    write_shards(folder := tmp_path_factory.mktemp("shards"), present, count)
    if len(present) == count:
        assert estimate(folder)["parameters"] == count * 10**6
    else:
        error = text_of(folder, status=2)
        assert {n for n in range(1, count + 1) if f"-{n:05}-of" not in error} == present
