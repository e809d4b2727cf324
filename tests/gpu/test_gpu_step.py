"""What a step asks of a CUDA device, on the host stand-in: launches, copies, waits and graphs."""

import dataclasses
import gc
import warnings
import weakref

import host_gpu
import pytest
import torch
from host_cuda import capture, recorded

import slimstep as ss
import slimstep.optim as so
from slimstep.backends import registry
from slimstep.backends.gpu.cuda.arguments import SMALL

pytestmark = pytest.mark.slow

CUDA = "cuda-on-host"
#: Sizes that take int8 and float32 state, over two chunks, one, and part of a block.
SIZES = (4200, 5000, 300, 7)


@pytest.fixture(scope="module")
def stand_in():
    return host_gpu.CUDA.slimstep_backend()


@pytest.fixture(autouse=True)
def _installed(install, stand_in, monkeypatch):
    install(stand_in)
    monkeypatch.setattr("slimstep.core.standstill.device", lambda _: "cuda")  # As they stand for.
    torch.manual_seed(0)


def parameters(shapes=SIZES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def set_gradients(params, seed, in_place=False):
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        grad = torch.randn(param.shape, generator=generator).to(param.dtype)
        param.grad = param.grad.copy_(grad) if in_place else grad


def flat(params):
    return torch.cat([param.detach().float().ravel() for param in params])


def assert_same_movement(got, expected, start):
    assert (flat(got) - flat(expected)).norm() < 2e-3 * (flat(expected) - flat(start)).norm()


def in_groups(params, count):
    return [{"params": params[n::count], "lr": 0.01 * (n + 1)} for n in range(count)]


def test_the_recorder_sees_operations_and_waits():
    with recorded() as seen:
        float(torch.ones(2).sum())
    assert "aten.sum.default" in seen.operations and seen.waits == ["__float__"]


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(
    ("options", "launches"),
    [({}, 1), ({"max_grad_norm": 1.0}, 3), ({"nonfinite": "skip"}, 3)],
    ids=str,
)
def test_a_steady_step_is_its_launches_and_nothing_else(options, launches, groups):
    params, expected = parameters(), parameters()
    optimizer = so.AdamW8bit(in_groups(params, groups), backend=CUDA, **options)
    reference = so.AdamW8bit(in_groups(expected, groups), backend="portable", **options)
    schedulers = [torch.optim.lr_scheduler.StepLR(it, 1, 0.5) for it in (optimizer, reference)]
    for step in range(3):
        set_gradients(params, step), set_gradients(expected, step)
        if step == 2:
            params[1].grad = expected[1].grad = None
        with recorded() as seen:
            optimizer.step()
        reference.step()
        for scheduler in schedulers:
            scheduler.step()
        if step:
            assert vars(seen) == {"launches": launches, "copies": [], "operations": [], "waits": []}
    assert_same_movement(params, expected, parameters())
    assert [optimizer.state[param]["step"] for param in params] == [3, 2, 3, 3]
    assert optimizer.step_count == 3


def test_groups_of_other_formats_and_dtypes_share_the_launch():
    results = []
    for backend in (CUDA, "portable"):
        params = parameters() + parameters([4100], torch.bfloat16)
        groups = [{"params": params[:1], "state": "int4"}, {"params": params[1:]}]
        optimizer = so.AdamW8bit(groups, lr=0.1, backend=backend)
        for step in range(2):
            set_gradients(params, step)
            with recorded() as seen:
                optimizer.step()
        results.append(params)
        assert backend != CUDA or (seen.launches, seen.operations) == (1, [])
    assert_same_movement(*results, parameters() + parameters([4100], torch.bfloat16))


def test_the_device_skips_a_step_and_the_warning_comes_later():
    params = parameters()
    optimizer = so.AdamW8bit(params, backend=CUDA, max_grad_norm=1.0)
    set_gradients(params, 0), optimizer.step()
    before = flat(params)
    params[-1].grad[-1] = torch.inf
    with recorded() as seen:
        optimizer.step()
    assert not seen.waits and torch.equal(flat(params), before)
    assert (optimizer.last_step.skipped, optimizer.last_step.nonfinite) == (True, 1)
    set_gradients(params, 1)
    with pytest.warns(ss.SlimstepWarning, match="earlier step.*skipped"):
        optimizer.step()
    assert optimizer.step_count == optimizer.state_dict()["state"][0]["step"] == 2


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("at += 32) sum", "at += 64) sum", "trial run"),
        ("FUNCTION double read_input", "?", "compile"),
    ],
)
def test_a_bad_kernel_for_scalars_is_replaced_by_array_operations(install, old, new, reason):
    name, params, expected = f"bad scalars: {reason}", parameters(), parameters()
    install(
        host_gpu.backend(name, "cuda", registry.by_name("torch"), lambda x: x.replace(old, new))
    )
    optimizer = so.AdamW(params, backend=name, max_grad_norm=1.0)
    reference = so.AdamW(expected, backend="portable", max_grad_norm=1.0)
    set_gradients(params, 0), set_gradients(expected, 0)
    with pytest.warns(ss.SlimstepWarning, match=f"array operations.*{reason}"):
        optimizer.step(), reference.step()
    assert optimizer.last_step.grad_norm == pytest.approx(reference.last_step.grad_norm)
    params[0].grad[0] = torch.nan
    optimizer.step()
    with pytest.warns(ss.SlimstepWarning, match="earlier step.*skipped"):
        optimizer.step()
    assert_same_movement(params, expected, parameters())


def test_kernels_work_on_cards_before_volta(install):
    """They have no `__grid_constant__`. CUDA 13 cannot compile for them, so the source is told so."""

    def for_pascal(text):
        return f"#define __grid_constant__ unsupported\n{text.replace('__CUDA_ARCH__', '610')}"

    base, params, expected = registry.by_name("torch"), parameters(), parameters()
    install(host_gpu.backend("pascal", "cuda", base, for_pascal, SMALL, "compute_75"))
    for tensors, backend in (params, "pascal"), (expected, "portable"):
        set_gradients(tensors, 0)
        so.AdamW8bit(tensors, backend=backend, max_grad_norm=1.0).step()
    assert_same_movement(params, expected, parameters())


def test_a_report_keeps_its_numbers_after_later_steps():
    optimizer, param = ss.AdamW(backend=CUDA, max_grad_norm=1.0), torch.zeros(4)
    reports = []
    for size in (1.0, 2.0):
        optimizer.step(param, torch.full((4,), size))
        reports.append(optimizer.last_step)
    assert [report.grad_norm for report in reports] == [2.0, 4.0]


def test_loss_scaling_is_three_launches():
    optimizer, scaler = ss.AdamW(backend=CUDA), ss.LossScaler(8.0, growth_interval=2)
    param = torch.zeros(3)
    optimizer.step(param, torch.ones(3), scaler=scaler)
    for value in (1.0, torch.inf, torch.inf):
        grad = scaler.scale_loss(torch.full((3,), value))
        with recorded() as seen:
            optimizer.step(param, grad, scaler=scaler)
        assert vars(seen) == {"launches": 3, "copies": [], "operations": [], "waits": []}
    assert (scaler.scale, optimizer.step_count, optimizer.last_step.skipped) == (4.0, 2, True)


@pytest.mark.parametrize(
    ("kind", "launches"), [(so.AdamW, 1), (so.LAMB, 2), (so.LARS, 2), (so.Muon, 4)]
)
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_no_rule_waits_even_with_a_tensor_lr(kind, launches, max_grad_norm):
    shapes = [(70, 64), (3, 5)]
    params, expected, lr = parameters(shapes), parameters(shapes), torch.tensor(0.02)
    options = {"max_grad_norm": max_grad_norm}
    optimizer = kind(params, lr=lr, backend=CUDA, **options)
    reference = kind(expected, lr=0.02, backend="portable", **options)
    for step in range(3):
        set_gradients(params, step), set_gradients(expected, step)
        with recorded() as seen:
            optimizer.step()
        reference.step()
        lr *= 0.5
        reference.param_groups[0]["lr"] *= 0.5
    assert (seen.launches, seen.copies, seen.waits) == (launches + 2 * bool(max_grad_norm), [], [])
    assert kind is so.Muon or not seen.operations  # Muon's matrix products are torch's.
    assert_same_movement(params, expected, parameters(shapes))


#: With their launches: Muon has two for each shape, however many tensors have it.
RECIPES = pytest.mark.parametrize(
    ("kind", "options", "launches"),
    [(so.Adafactor, {}, 5), (so.Muon, {"ns_dtype": "bfloat16"}, 4)],
    ids=["Adafactor", "Muon"],
)
MATRICES = [(70, 300), (4, 6, 3, 3)] * 3


@RECIPES
def test_a_recipe_skips_on_the_device_in_a_few_launches(kind, options, launches):
    runs = []
    for backend in ("torch", CUDA):
        runs.append(params := parameters(MATRICES))
        optimizer = kind(params, lr=0.02, backend=backend, nonfinite="skip", **options)
        for step in range(4):
            set_gradients(params, step)
            before, params[1].grad = flat(params), None if step == 1 else params[1].grad
            if step == 2:
                params[-1].grad[0, 0, 0, 0] = torch.inf
            with recorded() as seen, warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*skipped")
                optimizer.step()
            assert torch.equal(flat(params), before) == optimizer.last_step.skipped == (step == 2)
            if step and backend == CUDA:
                assert (seen.launches, seen.copies, seen.waits) == (launches + 2, [], [])
                assert kind is so.Muon or not seen.operations
        assert [optimizer.state[param]["step"] for param in params[:2]] == [3, 2]
    assert_same_movement(*runs, parameters(MATRICES))


@RECIPES
def test_a_recipes_replays_equal_its_eager_steps(kind, options, launches):
    runs = []
    for capturable in (True, False):
        params, lr = parameters(MATRICES), torch.tensor(0.02)
        optimizer = kind(
            params, lr=lr, backend=CUDA, capturable=capturable, nonfinite="skip", **options
        )
        set_gradients(params, 0), optimizer.step()
        take_step = capture(optimizer.step) if capturable else optimizer.step
        for step in range(1, 4):
            lr *= 0.8
            set_gradients(params, step, in_place=True)
            if step == 3:
                params[0].grad[0, 0] = torch.nan
            take_step()
        assert optimizer.step_count == 3
        runs.append(flat(params))
    assert torch.equal(*runs)


@pytest.mark.parametrize(("capacity", "launches"), [(None, 3), (SMALL, 5)])
def test_more_tensors_than_a_launch_can_name(install, capacity, launches):
    if capacity:  # As before CUDA 12.1.
        install(host_gpu.backend("old", "cuda", registry.by_name("torch"), capacity=capacity))
    sizes = [3 + n % 5 for n in range(600)]
    results = []
    for backend in ("portable", "old" if capacity else CUDA):
        results.append(params := parameters(sizes))
        optimizer = so.SGD(in_groups(params, 2), backend=backend, max_grad_norm=1.0)
        for step in range(2):
            set_gradients(params, step)
            with recorded() as seen:
                optimizer.step()
    assert (seen.launches, seen.copies, optimizer.step_count) == (launches, [], 2)
    assert_same_movement(*results, parameters(sizes))


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (so.AdamW8bit, torch.bfloat16, {}),
        (so.AdamW8bit, torch.float32, {"max_grad_norm": 1.0}),
        (so.LAMB, torch.float32, {"nonfinite": "skip"}),
    ],
    ids=str,
)
def test_replays_equal_eager_steps_to_the_bit(kind, dtype, options):
    """Equal bits in 16-bit weights and int8 state mean that each replay drew its step's noise."""
    runs = []
    for capturable in (True, False):
        params = parameters(dtype=dtype)
        lr = torch.tensor(0.01)
        optimizer = kind(params, lr=lr, backend=CUDA, capturable=capturable, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        set_gradients(params, 0), optimizer.step()
        take_step = optimizer.step
        if capturable:
            before = flat(params)
            with host_gpu.Graph() as graph, recorded() as seen:
                optimizer.step()
            assert not seen.operations and torch.equal(flat(params), before)
            take_step = graph.replay
        for step in range(1, 6):
            scheduler.step()
            set_gradients(params, step, in_place=True)
            if step == 3 and "nonfinite" in options:
                params[0].grad[0] = torch.nan
            take_step()
        assert optimizer.step_count == optimizer.state[params[0]]["step"]
        runs.append((flat(params), optimizer.step_count, optimizer.last_step.grad_norm))
    assert torch.equal(runs[0][0], runs[1][0]) and runs[0][1:] == runs[1][1:]
    assert runs[0][1] == 6 - ("nonfinite" in options)


@pytest.mark.parametrize(
    ("capturable", "warm", "reason"),
    [(False, True, "capturable=True"), (False, False, "capturable=True"), (True, False, "first")],
)
def test_capture_is_refused_by_name(capturable, warm, reason):
    params = parameters()
    optimizer = so.AdamW(params, backend=CUDA, capturable=capturable)
    set_gradients(params, 0)
    if warm:
        optimizer.step()
    host_gpu.LAUNCHES.clear()
    with host_gpu.Graph(), pytest.raises(RuntimeError, match=f"slimstep.*{reason}"):
        optimizer.step()
    assert (host_gpu.LAUNCHES, optimizer.step_count) == ([], warm)


def test_capture_is_refused_if_the_first_step_had_no_chance_to_prepare():
    """The gradients differ from the warm-up's, so the step would need a new plan."""
    params = parameters()
    optimizer = so.AdamW(params, backend=CUDA, capturable=True)
    set_gradients(params[:1], 0), optimizer.step()
    set_gradients(params, 1)
    with host_gpu.Graph(), pytest.raises(RuntimeError, match="same parameters"):
        optimizer.step()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"backend": "torch"}, "a CUDA device, not torch cpu"),
        ({"nonfinite": "raise"}, "waits for the device"),
        ({"state": ss.Sparse()}, "dense state"),
    ],
    ids=str,
)
def test_capturable_is_refused_where_a_replay_would_be_wrong(options, reason):
    params = parameters()
    optimizer = so.AdamW(params, **{"backend": CUDA, "capturable": True, **options})
    set_gradients(params, 0)
    with pytest.raises(ValueError, match=f"capturable=True needs.*{reason}"):
        optimizer.step()
    assert torch.equal(flat(params), flat(parameters()))


def test_capture_refuses_an_lr_that_a_replay_could_not_read():
    params = parameters()
    lr = torch.tensor(0.01, dtype=torch.bfloat16)
    optimizer = so.AdamW(params, lr=lr, backend=CUDA, capturable=True)
    set_gradients(params, 0)
    with pytest.raises(ValueError, match=r"capturable=True needs lr.*float32"):
        optimizer.step()


def test_a_graph_keeps_its_arrays_and_a_load_says_that_it_is_stale():
    params = parameters()
    optimizer = so.AdamW(params, backend=CUDA, capturable=True)
    set_gradients(params, 0), optimizer.step()
    with host_gpu.Graph() as graph:
        optimizer.step()
    arrays = [weakref.ref(optimizer.state[params[0]]["m"]), weakref.ref(params[0].grad)]
    optimizer.zero_grad()
    with pytest.warns(ss.SlimstepWarning, match="capture again"):
        optimizer.load_state_dict(optimizer.state_dict())
    gc.collect()
    assert all(array() is not None for array in arrays)
    graph.replay()


def test_a_graph_is_stale_once_the_state_has_been_replaced():
    params = parameters()
    optimizer = so.AdamW(params, backend=CUDA, capturable=True)
    set_gradients(params, 0), optimizer.step()
    with host_gpu.Graph():
        optimizer.step()
    optimizer.param_groups[0]["state"] = "bf16"
    with pytest.warns(ss.SlimstepWarning, match="capture again"):
        optimizer.step()


def test_replays_count_the_steps_that_are_taken_in_backward():
    params = parameters(SIZES[2:])
    optimizer = so.AdamW(params, backend=CUDA, capturable=True)

    def train():
        sum(param.sum() for param in params).backward()
        optimizer.step()

    with optimizer.step_in_backward():
        train()
        with host_gpu.Graph():  # It holds the launches back, and lets torch's operations run.
            sum(param.sum() for param in params).backward()
        replay = capture(optimizer.step)
    assert optimizer.step_count == 1
    replay(), replay()
    assert optimizer.step_count == 3


@pytest.mark.parametrize("case", ["transposed", "tied", "overlapping", "matrices"])
def test_a_library_with_no_pool_for_graphs_refuses_to_capture_temporaries(install, stand_in, case):
    install(dataclasses.replace(stand_in, name="no pool", has_graph_pool=False))
    weight, grad = torch.ones(4, 3), torch.ones(4, 3)
    params, grads = {
        "transposed": ([weight.T], [grad.T]),
        "tied": ([weight, weight], [grad, 2 * grad]),
        "overlapping": ([weight], [weight]),
        "matrices": ([weight], [grad]),
    }[case]
    optimizer = (ss.Muon if case == "matrices" else ss.AdamW)(backend="no pool", capturable=True)
    optimizer.step(params, grads)
    with host_gpu.Graph(), pytest.raises(RuntimeError, match="would reuse its temporary arrays"):
        optimizer.step(params, grads)


def test_a_step_from_the_store_is_captured_with_its_backward_or_refused():
    """Captured alone, it would clip every later gradient by the first one's norm."""
    results, grad = [], torch.ones(5000)
    for record in (lambda work: work, capture):
        param = torch.zeros(5000, requires_grad=True)
        options = {"gradients": "int8", "capturable": True, "max_grad_norm": 1.0}
        optimizer = so.AdamW([param], lr=0.1, backend=CUDA, **options)

        def train(param=param, optimizer=optimizer):
            param.backward(grad), optimizer.step(), optimizer.zero_grad()

        grad.fill_(1), train()
        run = record(train)
        for size in (-5.0, 0.001, 3.0):
            grad.fill_(size), run()
        results.append(param)
    assert torch.equal(*results)
    param.backward(grad)
    with pytest.raises(RuntimeError, match="capture both together"):
        capture(optimizer.step)


def test_replays_update_the_loss_scale():
    optimizer = ss.AdamW(backend=CUDA, capturable=True)
    scaler, param, grad = ss.LossScaler(8.0, growth_interval=2), torch.zeros(3), torch.ones(3)
    optimizer.step(param, grad, scaler=scaler)
    with host_gpu.Graph() as graph:
        optimizer.step(param, grad, scaler=scaler)
    scales = []
    for value in (1.0, torch.inf, 1.0, 1.0):
        grad.fill_(value)
        graph.replay()
        scales.append(scaler.scale)
    assert (scales, optimizer.step_count) == ([16, 8, 8, 16], 4)
    with host_gpu.Graph(), pytest.raises(RuntimeError, match="with this scaler first"):
        optimizer.step(param, grad, scaler=ss.LossScaler())


@pytest.mark.parametrize(
    ("lr", "way_out"), [(0.01, "lr=torch.tensor"), (torch.tensor(0.01), "cycle_momentum=False")]
)
def test_a_scheduler_that_a_replay_cannot_see_is_refused(lr, way_out):
    params = parameters()
    optimizer = so.AdamW(params, lr=lr, backend=CUDA, capturable=True)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    set_gradients(params, 0), optimizer.step()
    with host_gpu.Graph(), pytest.raises(RuntimeError, match=f"scheduler.*{way_out}"):
        optimizer.step()
