"""state_dict, save and load in the core."""

import contextlib
import copy
import json
import os
import zlib

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from front_ends import PlainRun, TorchRun, stepped, steps_in
from hypothesis import given, settings
from hypothesis import strategies as st

import slimstep as ss
import slimstep.optim
from slimstep.cli import main

FORMATS = {
    "fp32": "fp32",
    "fp16": "fp16",
    "bf16": "bf16",
    "int8": "int8",
    "int4": "int4",
    "int2": "int2",
    "sparse": ss.Sparse(),
}
GRADS = np.random.default_rng(0).standard_normal((8, 3, 101), "f") * (np.arange(101) % 5 > 0)


def trained(state, steps=3, dtype="f", convert=lambda x: x):
    optimizer, params = (
        ss.AdamW(lr=0.01, state=state, min_size=0),
        {"w": convert(np.ones((3, 101), dtype))},
    )
    for grad in GRADS[:steps]:
        params = optimizer.step(params, {"w": convert(grad.astype(dtype))})
    return optimizer, params


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("at", [0, 3])
def test_a_resumed_run_is_equal_to_the_bit(format, dtype, at, tmp_path):
    first, start = trained(FORMATS[format], at, dtype)
    first.save(tmp_path / "state")
    before = first.state_dict()
    for load in (lambda it: it.load(tmp_path / "state"), lambda it: it.load_state_dict(before)):
        optimizer, params = ss.AdamW(state=FORMATS[format], min_size=0), copy.deepcopy(start)
        load(optimizer)
        for grad in GRADS[at:]:
            optimizer.step(params, {"w": grad.astype(dtype)})
        assert params["w"].tobytes() == trained(FORMATS[format], 8, dtype)[1]["w"].tobytes()
        assert optimizer.step_count == 8
    np.testing.assert_equal(first.state_dict(), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.tensor, jnp.array), (jnp.array, np.array), (np.array, torch.tensor)],
)
def test_any_library_loads_any_others(source, target, tmp_path):
    first, params = trained("int8", convert=source)
    first.save(tmp_path / "state")
    expected = trained("int8", 4)[1]["w"]
    for load in (
        lambda it: it.load(tmp_path / "state"),
        lambda it: it.load_state_dict(first.state_dict()),
    ):
        optimizer = ss.AdamW8bit(min_size=0)
        load(optimizer)
        got = optimizer.step({"w": target(np.asarray(params["w"]))}, {"w": target(GRADS[3])})["w"]
        assert type(optimizer.moments("w")["m"]) is type(got)
        np.testing.assert_allclose(got, expected, atol=2e-4)


@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("source", FORMATS)
def test_loading_converts(source, target):
    first, optimizer = trained(FORMATS[source])[0], ss.AdamW(state=FORMATS[target], min_size=0)
    optimizer.load_state_dict(first.state_dict())
    assert optimizer.state_dict()["parameters"]["w"]["format"] == target
    error = {"fp16": 1e-3, "bf16": 4e-3, "int8": 0.02, "int4": 0.3, "int2": 0.6}.get(target, 0)
    for name, expected in first.moments("w").items():
        assert np.linalg.norm(optimizer.moments("w")[name] - expected) <= error * np.linalg.norm(
            expected
        )


@pytest.mark.parametrize("format", sorted(FORMATS.keys() - {"int2"} | {"fp64"}))
def test_version_1_files_still_open(format, root):
    """The fixtures are never written again. moments.npz holds what each decoded to when made."""
    optimizer = ss.AdamW(state=FORMATS.get(format, "fp32"), min_size=0)
    optimizer.load(root / "tests" / "fixtures" / f"v1-{format}.safetensors")
    assert (optimizer.step_count, optimizer.lr, optimizer.betas) == (3, 0.01, (0.9, 0.999))
    with np.load(root / "tests" / "fixtures" / "v1-moments.npz") as expected:
        for name, got in optimizer.moments("w").items():
            np.testing.assert_array_equal(got, expected[f"{format}.{name}"])


@pytest.mark.parametrize(("format", "octaves"), [("int8", 4), ("int4", 3)])
def test_version_1_momentum_codes(format, octaves):
    """An average with no magnitude decodes as docs/checkpoints.md says."""
    optimizer, top = (
        ss.SGD(momentum=0.9, state=format, min_size=0),
        {"int8": 127, "int4": 7}[format],
    )
    optimizer.step(np.zeros(101, "f"), GRADS[0, 0])
    state = optimizer.state_dict()["parameters"]["param"]
    codes = state["m"].astype("i")
    if format == "int4":
        codes = (np.stack([codes & 15, codes >> 4], 1).ravel()[:101] ^ 8) - 8
    size = (np.abs(codes) * (octaves * 2**23 // top) + (127 << 23)).astype("i").view("f") - 1
    np.testing.assert_allclose(optimizer.moments()["m"], np.sign(codes) * size * state["m_scale"])


def test_two_bit_codes():
    """They decode as docs/checkpoints.md says."""
    optimizer = ss.SGD(momentum=0.9, state="int2", min_size=0)
    optimizer.step(np.zeros(303, "f"), GRADS[0].ravel())
    state, at = optimizer.state_dict()["parameters"]["param"], np.arange(303)
    codes = (((state["m"].astype("i")[at // 4] >> (at % 4 * 2)) & 3) ^ 2) - 2
    assert set(codes) == {-1, 0, 1}
    np.testing.assert_array_equal(
        optimizer.moments()["m"], codes * state["m_scale"].view("f")[at // 128]
    )


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_version_1_relative_codes(format):
    """Adam's moments decode as docs/checkpoints.md says."""
    optimizer = ss.AdamW(eps=0.5, state=format, min_size=0)
    optimizer.step({"w": np.ones((3, 101), "f")}, {"w": GRADS[0]})
    state, at = optimizer.state_dict()["parameters"]["w"], np.arange(303)
    m, v = state["m"].astype("i"), state["v"].astype("i")
    blocks = at // {"int8": 256, "int4": 128}[format]
    scale = state["m_scale"][blocks]
    if format == "int4":
        m, v = ((codes[at // 2] >> (at % 2 * 4)) & 15 for codes in (m, v))
        base, step = state["v_base"][blocks], state["v_step"][blocks]
        zero, offset = scale.view("i") & 15, 0
    else:
        grid, zero, offset = state["v_grid"][blocks], 0, state["v_offset"][blocks]
        step = (8 + grid % 8) << (9 + grid % 128 // 8)
        base = grid // 128 * step
    root = np.where(v == 0, 0, (base + v * step).astype("i").view("f"))
    moments = optimizer.moments("w")
    np.testing.assert_allclose(moments["v"].ravel(), root**2, rtol=1e-6)
    expected = (m - zero) * scale * (root + offset)
    np.testing.assert_allclose(moments["m"].ravel(), expected, rtol=1e-6)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "state"
    trained("int8")[0].save(path)
    return path


def rewritten(saved, change):
    """The file with its index or arrays changed, and checksums that agree."""
    with safetensors.safe_open(saved, "numpy") as file:
        index = json.loads(file.metadata()["slimstep"])
    arrays = safetensors.numpy.load_file(saved)
    change(index, arrays)
    with contextlib.suppress(LookupError, TypeError):
        sums = index["parameters"]["w"]["crc32"]
        sums |= {name[2:]: zlib.crc32(x) for name, x in arrays.items()}
    text = json.dumps(index)
    return safetensors.numpy.save(
        arrays, {"slimstep": text, "slimstep_crc32": str(zlib.crc32(text.encode()))}
    )


def refused(saved, content):
    """The error's text, having checked that the optimizer is as it was; None if it loaded."""
    optimizer = trained("int8", 1)[0]
    before = optimizer.state_dict()
    (path := saved.with_name("bad")).write_bytes(content)
    try:
        optimizer.load(path)
    except ss.CheckpointError as error:
        np.testing.assert_equal(optimizer.state_dict(), before)
        return str(error)
    return None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index, _: index.update(version=4), "upgrade slimstep"),
        (lambda index, _: index.update(rule="lion"), "of the rule 'lion'"),
        (lambda index, _: index["hyperparameters"].update(lr="1"), "bad hyperparameter"),
        (lambda index, _: index["parameters"]["w"].update(shape=[2**40, 1000]), "expected"),
        (lambda index, _: index["parameters"]["w"].update(shape=[101, 3]), "another model's"),
        (lambda _, arrays: arrays["w/m_scale"].fill(np.nan), "NaN"),
        (lambda _, arrays: arrays["w/v_grid"].fill(500 << 7 | 80), "NaN or an infinity"),
        (lambda _, arrays: arrays.pop("w/v"), "missing"),
    ],
)
def test_a_wrong_file_is_refused(saved, change, message):
    assert message in refused(saved, rewritten(saved, change))


def test_a_foreign_file_is_refused(saved):
    assert "not a slimstep checkpoint" in refused(saved, safetensors.numpy.save({"x": np.ones(3)}))
    for content in (b"", b"PK\3\4" * 50, (2**60).to_bytes(8, "little") + b"{}"):
        assert "not a safetensors file" in refused(saved, content)
    with pytest.raises(FileNotFoundError):
        ss.AdamW().load(saved.with_name("absent"))


def test_another_models_names_are_refused_at_the_first_step(saved):
    optimizer, param = ss.AdamW(), np.ones(3, "f")
    optimizer.load(saved)
    with pytest.raises(ss.CheckpointError, match="state for 'w'"):
        optimizer.step({"other": param}, {"other": param})


@settings(max_examples=300)
@given(data=st.data())
def test_fuzzed_bytes_are_refused_or_harmless(saved, data):
    content = bytearray(saved.read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    assert refused(saved, content[:at])
    content[at] ^= data.draw(st.integers(1, 255))
    if not refused(saved, content):  # Such as one kind of white space for another.
        damaged, whole = ss.AdamW(), ss.AdamW()
        damaged.load(saved.with_name("bad")), whole.load(saved)
        np.testing.assert_equal(damaged.state_dict(), whole.state_dict())


FIELDS = [
    (name,) for name in ("version", "rule", "step_count", "hyperparameters", "parameters", "groups")
]
FIELDS += [("hyperparameters", name) for name in ("lr", "betas", "amsgrad")] + [("parameters", "w")]
FIELDS += [
    ("parameters", "w", name)
    for name in ("step", "format", "shape", "states", "key", "home", "crc32")
]
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just(10**400)
)
values = st.recursive(
    scalars, lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(max_size=2), x, max_size=2)
)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.sampled_from(FIELDS), values)
def test_a_fuzzed_index_is_refused_or_loads_as_written(saved, field, value):
    def change(index, _):
        for name in field[:-1]:
            index = index[name]
        index[field[-1]] = value

    if reason := refused(saved, rewritten(saved, change)):
        assert str(saved.with_name("bad")) in reason
        return
    loaded, intact = (trained("int8", 1)[0] for _ in "ab")
    loaded.load(saved.with_name("bad")), intact.load(saved)
    expected = intact.state_dict()
    if field == ("hyperparameters",):  # Those that it leaves out are at their defaults.
        expected["hyperparameters"] = ss.AdamW().state_dict()["hyperparameters"]
    elif field[-1] == "amsgrad":
        assert value in (None, False, True)
        expected["hyperparameters"]["amsgrad"] = bool(value)
    elif field[-1] not in ("version", "groups", "crc32"):  # A state dict shows none of these.
        change(expected, None)
    np.testing.assert_equal(loaded.state_dict(), expected)


@pytest.mark.parametrize("killed", [False, True])
def test_a_failed_save_leaves_the_old_file(python, saved, tmp_path, killed):
    """Passing the limit on file size is a full disk, or with its signal unblocked a kill."""
    (tmp_path / "state").write_bytes(saved.read_bytes())
    code = (
        "import numpy, resource, signal, slimstep\n"
        "optimizer = slimstep.AdamW(); optimizer.step(*numpy.ones((2, 100000)))\n"
        f"signal.signal(signal.SIGXFSZ, signal.{'SIG_DFL' if killed else 'SIG_IGN'})\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000)); optimizer.save('state')"
    )
    output = python("-c", code, status=-25 if killed else 1)
    assert (tmp_path / "state").read_bytes() == saved.read_bytes()
    assert killed or (
        "could not save" in output and sorted(os.listdir(tmp_path)) == ["site", "state"]
    )


def test_inspect(saved, capsys):
    assert main(["inspect", str(saved)]) == 0
    assert "| w         | (3, 101) | int8   | 630   | 3     |" in capsys.readouterr().out
    assert main(["inspect", __file__]) == 2
    assert "not a safetensors file" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [PlainRun, TorchRun])
@pytest.mark.parametrize("lr", [-1e-9, float("inf"), float("nan")])
def test_any_saved_lr_loads_and_a_bad_one_is_refused_at_the_step(kind, lr, tmp_path):
    first = stepped(kind)
    first.set_lr(lr)
    first.optimizer.save(tmp_path / "state")
    for load in (
        lambda it: it.load(tmp_path / "state"),
        lambda it: it.load_state_dict(first.optimizer.state_dict()),
    ):
        load((second := kind()).optimizer)
        np.testing.assert_equal(second.get_lr(), lr)
        with pytest.raises(ValueError, match="lr must be"):
            second.step()
        second.set_lr(1.0)
        second.step()
        assert steps_in(second.optimizer) == 2


def test_the_end_of_a_linear_one_cycle_loads(tmp_path):
    first, second = TorchRun(), TorchRun()
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        first.optimizer, 0.1, total_steps=10, anneal_strategy="linear"
    )
    for _ in range(10):
        first.step(), scheduler.step()
    first.optimizer.save(tmp_path / "state")
    second.optimizer.load(tmp_path / "state")
    assert second.get_lr() == first.get_lr() < 0


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    path = tmp_path_factory.mktemp("sparse") / "state"
    trained(ss.Sparse())[0].save(path)
    return path


def reshaped(sparse, shape):
    """A copy of the sparse file that claims another shape."""
    content = rewritten(sparse, lambda index, _: index["parameters"]["w"].update(shape=shape))
    (path := sparse.with_name("reshaped")).write_bytes(content)
    return path


@pytest.mark.parametrize(
    "shape", [[2**31 - 1], [46340, 46340], [2**28], [2**40], [2**31] * 3], ids=str
)
def test_a_sparse_state_with_a_huge_shape_is_refused_at_the_load(sparse, shape):
    weight = torch.nn.Parameter(torch.ones(3, 101))
    optimizers = ss.AdamW(), ss.AdamW8bit(), trained(ss.Sparse())[0]
    for optimizer in (*optimizers, slimstep.optim.AdamW([("w", weight)])):
        with pytest.raises(ss.CheckpointError, match="'w'"):
            optimizer.load(reshaped(sparse, shape))


@pytest.mark.parametrize(("state", "size"), [("int8", 2**27), (ss.Sparse(), 2**31 - 1)], ids=str)
def test_any_other_large_sparse_shape_waits_for_its_parameter(sparse, state, size):
    optimizer = ss.AdamW(state=state)
    optimizer.load(reshaped(sparse, [size]))
    assert optimizer.memory_usage() == trained(ss.Sparse())[0].memory_usage()
    with pytest.raises(ss.CheckpointError, match="another model's"):
        optimizer.step({"w": np.ones((3, 101), "f")}, {"w": GRADS[0]})


def test_sparse_state_that_waited_is_converted_at_the_first_step(sparse):
    optimizer, weight = ss.AdamW(), np.zeros(size := 3 << 20, "f")
    optimizer.load(reshaped(sparse, [size]))
    assert optimizer.memory_usage() < 4000
    optimizer.step({"w": weight}, {"w": np.zeros(size, "f")})
    expected = 0.9 * trained(ss.Sparse())[0].moments("w")["m"].ravel()
    np.testing.assert_allclose(optimizer.moments("w")["m"][:303], expected, rtol=1e-6)
    assert optimizer.memory_usage() == 8 * size
