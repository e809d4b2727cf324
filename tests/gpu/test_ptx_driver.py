"""The interpreter of PTX: that it finds planted faults, and computes as a GPU does."""

import ctypes
import gc
import mmap
import threading

import host_gpu
import numpy as np
import ptx_driver
import pytest

from slimstep.backends.gpu.templates import NAME, THREADS

pytestmark = pytest.mark.slow


def kernel(body):
    """A function that runs these statements on `groups` thread blocks, given the arrays x and y."""
    launch = ptx_driver.load(
        ptx_driver.ptx(f"""
            struct Arguments {{ float *x, *y; }};
            extern "C" __global__ void {NAME}(Arguments arguments) {{
              float *x = arguments.x, *y = arguments.y;
              const int i = blockIdx.x * {THREADS} + threadIdx.x, warp = i / 32, lane = i % 32;
              {body}
            }}""")
    )

    def run(x, y=None, groups=1):
        y = np.zeros(THREADS * groups, "f") if y is None else y
        words = np.array([x.ctypes.data, y.ctypes.data])
        launch(groups, words.ctypes.data)
        return y

    return run


@pytest.mark.parametrize(("barrier", "is_safe"), [("", False), ("__syncwarp();", True)])
def test_a_missing_barrier_shows(barrier, is_safe):
    run = kernel(f"y[i] = x[warp]; {barrier} if (lane == 0) x[warp] = 1;")
    assert (not run(np.zeros(32, "f"), groups=8).any()) == is_safe


def test_warps_go_in_an_order_that_the_seed_decides():
    run, orders = kernel("if (lane == 0) y[warp] = atomicAdd((int*)x, 1);"), []
    for seed in (0, 1, 0):
        ptx_driver.reseed(seed)
        orders.append(run(np.zeros(1, "f"), groups=4)[:16].tolist())
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[0]) == list(range(16)) != orders[0]


def test_a_vote_of_part_of_a_warp_traps():
    with pytest.raises(AssertionError, match="only part of the warp"):
        kernel("if (lane < x[0]) y[i] = __all_sync(~0u, x[1] > 0);")(np.full(2, 7, "f"))


def test_a_misaligned_access_traps():
    run, x = kernel("((float4*)y)[0] = ((float4*)x)[0];"), np.arange(8, dtype="f")
    assert run(x[4:])[:4].tolist() == [4, 5, 6, 7]
    with pytest.raises(AssertionError, match=r"MISALIGNED_ADDRESS.*ld\.global\.v4"):
        run(x[1:])


def test_host_memory_must_be_pinned():
    run, pinned = kernel("y[i] = x[i] + 1;"), np.frombuffer(host_gpu.pin(4 * THREADS), "f")
    assert np.all(run(pinned) == 1)
    with ptx_driver.mappings_are_host_memory(), pytest.raises(AssertionError, match="not pinned"):
        run(np.frombuffer(mmap.mmap(-1, 4096), "f"))
    dangling = np.frombuffer((ctypes.c_float * THREADS).from_address(pinned.ctypes.data), "f")
    del pinned
    with pytest.raises(AssertionError, match="not pinned"):
        run(dangling)


def test_an_unknown_instruction_is_refused_by_name():
    with pytest.raises(AssertionError, match=r"INVALID_PTX.*lacks: sin\.approx"):
        kernel("y[i] = __sinf(x[i]);")


def one_instruction(instruction, x):
    run = kernel(f'asm("{instruction};" : "=f"(y[i]) : "f"(x[i]));')
    return run(np.resize(np.float32(x), 8 * THREADS), groups=8)[: len(x)]


@pytest.mark.parametrize(
    ("instruction", "exact"),
    [
        ("rcp.approx.ftz.f32 %0, %1", np.reciprocal),
        ("sqrt.approx.f32 %0, %1", np.sqrt),
        ("div.full.f32 %0, 0f3F800000, %1", np.reciprocal),
    ],
)
def test_approximations_are_sometimes_one_unit_off(rng, instruction, exact):
    x = rng.uniform(0.1, 100, 1024).astype("f")
    units = np.abs(one_instruction(instruction, x).view("i4") - exact(x).view("i4"))
    assert units.max() == 1 and 0.1 < units.mean() < 0.5


def test_edge_cases_follow_the_ptx_manual():
    assert one_instruction("rcp.approx.ftz.f32 %0, %1", [1e-39, 2e38]).tolist() == [np.inf, 0]
    assert one_instruction("sub.f32 %0, %1, %1", [np.inf]).view("i4") == 2**31 - 1
    assert one_instruction("fma.rn.f32 %0, %1, %1, 0fBF801000", [1 + 2**-12]) == 2**-24
    nearest = "{.reg .s32 t; cvt.rni.s32.f32 t, %1; mov.b32 %0, t;} mov.b32 %0, %0"
    converted = one_instruction(nearest, [2.5, 1e20, -np.inf, np.nan]).view("i4")
    assert converted.tolist() == [2, 2**31 - 1, -(2**31), 0]


def pinned_bytes():
    return ptx_driver.library().pinned_bytes()


def test_pinned_memory_is_zeroed_and_freed():
    gc.collect()
    buffer = host_gpu.pin(9)
    held = pinned_bytes()
    assert list(buffer) == [0] * 9
    del buffer
    assert pinned_bytes() == held - 9
    with pytest.raises(MemoryError):
        host_gpu.pin(2**50)


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_pinned_memory_that_is_dropped_during_a_capture_is_freed_later(on_another_thread):
    gc.collect()
    buffers = [host_gpu.pin(9)]
    held, thread = pinned_bytes(), threading.Thread(target=buffers.clear)
    with host_gpu.Graph():  # It raises at its end if the capture was invalidated.
        if on_another_thread:
            thread.start(), thread.join()
        buffers.clear()
    host_gpu.pin(1)
    assert pinned_bytes() == held - 9


def test_a_launch_uses_its_devices_context_and_leaves_none_current():
    text = f'struct A {{ int* x; }}; extern "C" __global__ void {NAME}(A a) {{ *a.x = 5; }}'
    first, second = (ptx_driver.load(ptx_driver.ptx(text), device) for device in (0, 3))
    for launch in (first, second):
        x = np.zeros(1, "i4")
        words = np.array([x.ctypes.data])
        launch(1, words.ctypes.data)
        assert x == 5 and int(ptx_driver.bindings.cuCtxGetCurrent()[1]) == 0
