"""Layouts that only NumPy or torch can have."""

import types

import numpy as np
import pytest
import torch

import slimstep as ss
import slimstep.optim

SHAPE = (900, 700)  # More than one staging piece.


def unaligned(x, _):
    moved = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), offset=1)
    moved[...] = x
    return moved


def mapped(x, folder):
    np.save(folder / "weights.npy", x)
    return np.load(folder / "weights.npy", mmap_mode="r+")


LAYOUTS = {
    "fortran": lambda x, _: np.asfortranarray(x),
    "reversed": lambda x, _: x[::-1].copy()[::-1],
    "big-endian": lambda x, _: x.astype(">f4"),
    "unaligned": unaligned,
    "mapped": mapped,
}


@pytest.mark.parametrize("backend", ["numpy", "portable"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_bits_in_place(layout, backend, rng, tmp_path):
    start, grad = rng.standard_normal((2, *SHAPE), "f")
    param, expected = LAYOUTS[layout](start, tmp_path), start.copy()
    optimizer, reference = ss.AdamW4bit(backend=backend), ss.AdamW4bit(backend=backend)
    for given in (grad, unaligned(grad, None).astype(">f4")):
        assert optimizer.step(param, given) is param
        reference.step(expected, grad)
    np.testing.assert_array_equal(param, expected)


def test_a_read_only_array_is_never_written(tmp_path):
    np.save(tmp_path / "weights.npy", np.ones(5000, "f"))
    optimizer, param = ss.SGD(lr=0.5), np.ones(5000, "f")
    optimizer.step(param, param * 0)
    param.flags.writeable = False  # After the optimizer has seen it writable.
    for frozen in (param, np.load(tmp_path / "weights.npy", mmap_mode="r")):
        assert np.all(optimizer.step(frozen, np.ones(5000, "f")) == 0.5)
        assert np.all(frozen == 1)


def test_a_numpy_scalar_comes_back_new():
    assert ss.SGD(lr=0.5).step(np.float32(1), np.float32(1)) == 0.5


def test_interleaved_views_do_not_overlap():
    whole = np.ones((4, 6), "f")
    ss.SGD(lr=1.0).step(
        [whole[:, ::2], whole[:, 1::2]], [np.ones((4, 3), "f"), np.zeros((4, 3), "f")]
    )
    assert whole[2].tolist() == [0, 1] * 3


def test_channels_last_weights_with_plain_gradients():
    torch.manual_seed(0)
    start, grad = torch.randn(2, 16, 32, 3, 3)
    params = [
        torch.nn.Parameter(x) for x in (start.clone(), start.to(memory_format=torch.channels_last))
    ]
    for param in params:
        param.grad = grad
        slimstep.optim.AdamW8bit([param]).step()
    assert torch.equal(*params) and not params[1].is_contiguous()


def test_replaced_cast_and_moved_storage_is_followed():
    param = torch.nn.Parameter(torch.zeros(5000))
    optimizer = slimstep.optim.AdamW8bit([param], lr=1.0, weight_decay=0)
    old = []
    changes = (torch.clone, torch.Tensor.double, torch.Tensor.float, torch.Tensor.share_memory_)
    for count, change in enumerate(changes, 1):
        param.grad = torch.ones_like(param)
        optimizer.step()
        torch.testing.assert_close(  # Dither may move a momentum by one code in 127.
            param.data.float(), torch.full((5000,), -1.0 * count), rtol=1 / 127, atol=0
        )
        old.append(param.data)
        param.grad, param.data = None, change(param.data)
        optimizer.state[param]["m"].share_memory_()  # This moves the state's memory too.
    assert old[0][0] == pytest.approx(-1)


def test_freed_storage_is_an_error():
    param = torch.nn.Parameter(torch.zeros(5000))
    param.grad, optimizer = torch.ones(5000), slimstep.optim.AdamW([param])
    optimizer.step()
    for tensor in (param.grad, param):
        tensor.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="storage freed"):
            optimizer.step()
        tensor.untyped_storage().resize_(20000)


def test_a_library_is_told_what_it_lacks():
    """MLX's arrays are like these, and its functions take no `device`."""
    xp = types.ModuleType("partial")
    vars(xp).update({name: it for name, it in vars(np).items() if name[0] != "_"})
    xp.zeros = lambda shape, dtype: np.zeros(shape, dtype)

    def make(**attributes):
        members = {"shape": (3,), "dtype": np.dtype("f"), **attributes}
        return type("Array", (), {"__array_namespace__": lambda *_, **__: xp, **members})()

    with pytest.raises(TypeError, match=r"'w': partial lacks .*: the attribute \.device of"):
        ss.AdamW().step({"w": make()}, {"w": make()})
    with pytest.raises(TypeError, match=r"lacks .*: the argument device= of partial\.zeros;"):
        ss.global_norm(make(device="cpu"))
    del xp.concat, xp.where
    with pytest.raises(TypeError, match=r"lacks .*: partial\.concat, partial\.where;"):
        ss.global_norm(make(device="cpu"))


@pytest.mark.huge
def test_more_than_two_billion_elements():
    size = 2**31 + 257
    param, grad = np.zeros(size, np.float16), np.ones(size, np.float16)
    optimizer = ss.AdamW4bit(lr=0.5)
    optimizer.step(param, grad)
    assert np.all(param[:300] == -0.5) and np.all(param[-600:] == -0.5)
