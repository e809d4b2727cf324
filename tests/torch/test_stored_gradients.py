"""Under `gradients=`, a use of `.grad` gives what it does with an ordinary gradient, or raises."""

import copy
import io
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import slimstep as ss
import slimstep.optim as so
from slimstep.core.gradients.store import GradientSum

pytestmark = pytest.mark.filterwarnings("error:grad and param")


class Script:
    """A training script's state. Each `use_` method is something that scripts do to gradients."""

    def __init__(self, make_optimizer, dtype=torch.float32, device="cpu"):
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        shapes = (64, 80), (16, 4, 8, 9), (64, 80), (5,)
        weights = [self.random(torch.empty(it, dtype=dtype)) for it in shapes]
        weights[1] = weights[1].contiguous(memory_format=torch.channels_last)
        self.params = [nn.Parameter(it) for it in weights]
        self.optimizer = make_optimizer(self.params, lr=0.1)
        self.kept = {}

    def random(self, like):
        return torch.randn(like.shape, generator=self.generator).to(self.device, like.dtype)

    @property
    def grads(self):
        return [it.grad for it in self.params if it.grad is not None]

    def backward(self, params):
        sum((it * self.random(it)).sum() for it in params).backward()

    def use_backward(self, p):
        self.backward(self.params)

    def use_backward_of_one(self, p):
        self.backward([p])

    def use_autograd_grad(self, p):
        return torch.autograd.grad(p.square().sum(), p)

    def use_step(self, p):
        self.optimizer.step()

    def use_zero_grad(self, p):
        self.optimizer.zero_grad()

    def use_zero_grad_in_place(self, p):
        self.optimizer.zero_grad(set_to_none=False)

    def use_clip(self, p):
        return nn.utils.clip_grad_norm_(self.params, 60.0)

    def use_clip_with_foreach(self, p):
        return nn.utils.clip_grad_norm_(self.params, 60.0, foreach=True)

    def use_clip_one_by_its_largest(self, p):
        return nn.utils.clip_grad_norm_(p, 2.0, norm_type=torch.inf)

    def use_clip_by_l1(self, p):
        return nn.utils.clip_grad_norm_(self.params[1:], 5e3, norm_type=1, foreach=True)

    def use_clip_by_value(self, p):
        nn.utils.clip_grad_value_(self.params, 0.7)

    def use_clip_by_value_with_foreach(self, p):
        nn.utils.clip_grad_value_(self.params, 0.7, foreach=True)

    def use_unscale(self, p):
        scaler = torch.amp.GradScaler(self.device, init_scale=2.0)
        scaler.scale(torch.ones((), device=self.device))
        scaler.unscale_(self.optimizer)

    def use_scale(self, p):
        p.grad /= -3
        p.grad.data *= torch.tensor(2.0)
        p.grad.T.mul_(1.5) if p.ndim == 2 else p.grad.detach().div_(torch.tensor(0.5))

    def use_zero(self, p):
        p.grad.detach_().zero_()

    def use_mask_rows(self, p):
        for row in (0, 2, -1):
            p.grad[row] = 0
        p.grad.data[torch.tensor([1, 3], device=self.device)] *= 2

    def use_mask_by_view(self, p):
        p.grad.chunk(2)[1].mul_(0.5)
        p.grad.flatten()[::3].fill_(1.0)  # Of the convolution's, `flatten` makes a copy.

    def use_mask(self, p):
        p.grad.masked_fill_(self.random(p) > 0.5, 0.0)

    def use_penalty(self, p):
        p.grad.data.add_(p.data.sign(), alpha=0.3)
        p.grad.sub_(0.2)

    def use_penalty_with_history(self, p):
        p.grad.add_(0.1 * p)
        p.grad.detach_()

    def use_foreach(self, p):
        others = [self.random(it) for it in self.grads]
        torch._foreach_add_(self.grads, others, alpha=0.5)
        torch._foreach_mul_(self.grads, [0.5 + it for it in range(len(others))])
        torch._foreach_addcmul_(self.grads, others, others, torch.arange(len(others)) / 8)
        torch._foreach_add_(others, self.grads)
        return *others, *torch._foreach_neg(self.grads)

    def use_out(self, p):
        assert torch.clamp(p.grad, -1, 2, out=p.grad) is p.grad

    def use_two_gradients(self, p):
        first, _, third, _ = (it.grad for it in self.params)
        if first is not None and third is not None:
            first.add_(third).copy_(first.flip(0))

    def use_logging(self, p):
        grad = p.grad
        finite = grad.isfinite().all()
        return grad.flatten().norm(), grad.abs().max(), grad.norm(dim=0), finite, grad[1].tolist()

    def use_concatenation(self, p):
        return torch.cat([it.reshape(-1) for it in self.grads])

    def use_inference_mode(self, p):
        with torch.inference_mode():
            p.grad.reshape(-1)[:2].neg_()
            return p.grad.to(torch.float64).flatten()[1:]

    def use_numpy(self, p):
        if not p.is_cpu or p.dtype == torch.bfloat16:
            return None
        p.grad.numpy()[1] *= 3
        return np.from_dlpack(p.grad).copy(), np.array(p.grad.data.numpy())

    def use_keep_memory(self, p):
        if p.is_cpu:
            self.kept["memory"] = torch.from_dlpack(p.grad.detach())

    def use_keep_view(self, p):
        self.kept["view"] = p.grad[1:]

    def use_keep(self, p):
        self.kept[p] = p.grad

    def use_put_back(self, p):
        p.grad = self.kept.get(p)

    def use_edit_kept(self, p):
        for it in self.kept.values():
            it[0] += 1

    def use_read_kept(self, p):
        return [it.clone() for it in self.kept.values()]

    def use_drop_kept(self, p):
        self.kept.clear()

    def use_replace(self, p):
        p.grad = p.grad * 0.5

    def use_replace_all(self, p):
        for it in self.params:
            if it.grad is not None:
                it.grad = self.kept["last"] = it.grad / 2

    def use_replace_by_kept_tensor(self, p):
        self.kept["assigned"] = torch.empty_like(p).copy_(self.random(p))
        p.grad = self.kept["assigned"].detach()

    def use_replace_data(self, p):
        p.grad.data = p.grad.data.clamp(-1, 1)

    def use_replace_data_by_kept_tensor(self, p):
        p.grad.data = self.kept["data"] = torch.empty_like(p).copy_(self.random(p))

    def use_share_between_parameters(self, p):
        self.params[2].grad = self.params[0].grad

    def use_save_and_load(self, p):
        torch.save(p.grad, file := io.BytesIO())
        p.grad = torch.load(io.BytesIO(file.getvalue()))

    def use_copies(self, p):
        copies = copy.deepcopy(p.grad), pickle.loads(pickle.dumps(p.grad.cpu())), p.grad.clone()
        p.grad.mul_(2)
        return copies


USES = [name for name in vars(Script) if name.startswith("use_")]


def assert_near(ours, theirs, error, history):
    if isinstance(theirs, (list, tuple)) and set(map(type, theirs)) != {float}:
        for pair in zip(ours, theirs, strict=True):
            assert_near(*pair, error, history)
    elif theirs is None:
        assert ours is None, history
    else:
        ours, theirs = (torch.as_tensor(it).detach() for it in (ours, theirs))
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), history
        ours, theirs = ours.cpu().double(), theirs.cpu().double()
        # A difference of two numbers of about 1 has their error, however small it is.
        found = float((ours - theirs).norm() / max(theirs.norm(), theirs.numel() ** 0.5))
        assert found <= error, history


def run_random_script(seed, format, error, length=25, **where):
    choose, history = random.Random(seed).choice, []
    ours = Script(lambda *args, **options: so.SGD(*args, **options, gradients=format), **where)
    theirs = Script(torch.optim.SGD, **where)
    for use in (*(choose([*USES, *["use_backward"] * 5]) for _ in range(length)), "use_step"):
        index = choose(range(4))
        for name in ("use_backward", use) if theirs.params[index].grad is None else (use,):
            history.append((name, index))
            results = [getattr(it, name)(it.params[index]) for it in (ours, theirs)]
            assert_near(*results, error, f"seed {seed}: {history}")
    ends = (
        [it.params, [p.grad for p in it.params], list(it.kept.values())] for it in (ours, theirs)
    )
    assert_near(*ends, error, f"seed {seed}: {history}")


@pytest.mark.parametrize(
    ("format", "dtype", "error", "scripts"),
    [("fp32", torch.float32, 1e-5, 80), ("int8", torch.bfloat16, 0.1, 15)],
)
def test_random_scripts_do_what_they_do_with_ordinary_gradients(format, dtype, error, scripts):
    for seed in range(scripts):
        run_random_script(seed, format, error, dtype=dtype)


@pytest.mark.second_device
def test_random_scripts_on_the_second_device():
    for seed in range(8):
        run_random_script(seed, "fp32", 1e-5, device="second")


def started(format="int8", shapes=((64, 80),) * 3, **options):
    params = [nn.Parameter(torch.zeros(it)) for it in shapes]
    return params, so.SGD(params, lr=1.0, gradients=format, **options)


def backward(params, value=1.0):
    (sum(it.sum() for it in params) * value).backward()


@pytest.fixture
def decoded(monkeypatch):
    """For each decoding of a sum, how many earlier ones' results were still alive."""
    results, alive, decode = [], [], GradientSum.decode

    def watch(*args, **options):
        alive.append(sum(it() is not None for it in results))
        results.append(weakref.ref((result := decode(*args, **options)).untyped_storage()))
        return result

    monkeypatch.setattr(GradientSum, "decode", watch)
    return alive


@pytest.mark.parametrize("foreach", [None, True])
def test_unscaling_clipping_and_zeroing_decode_nothing(decoded, foreach):
    params, optimizer = started()
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(2):
        scaler.scale(sum(it.sum() for it in params)).backward()
        scaler.unscale_(optimizer)
        assert params[0].grad.data.view(-1).norm() == pytest.approx(5120**0.5, rel=0.01)
        norm = nn.utils.clip_grad_norm_(params, 1.0, foreach=foreach)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad(set_to_none=False)
    assert norm == pytest.approx(15360**0.5, rel=0.01) and not decoded
    assert torch.cat(params).norm().item() == pytest.approx(2.0, rel=0.01)


@pytest.mark.parametrize(
    "use",
    [
        lambda params: nn.utils.clip_grad_norm_(params, 0.5, torch.inf, foreach=True),
        lambda params: nn.utils.clip_grad_value_(params, 0.5, foreach=True),
        lambda params: [it.grad.histc(4) for it in params],
        lambda params: [setattr(it.grad, "data", it.grad.data.clamp(max=0.5)) for it in params],
    ],
)
def test_one_gradient_is_decoded_at_a_time(decoded, use):
    params, optimizer = started()
    backward(params), use(params)
    assert sum(it.grad.source.is_decoded for it in params) <= 1
    optimizer.step()
    assert decoded and not any(decoded)
    assert not any(it.grad.source.is_decoded for it in params)


def test_gradients_that_are_replaced_in_a_loop_go_back_to_the_store():
    params, optimizer = started(shapes=[(64, 80)] * 6)
    backward(params)
    memory = []
    for param in params:
        param.grad = param.grad / 4
        memory.append(weakref.ref(param.grad.untyped_storage()))
        assert sum(it() is not None for it in memory) == 1
    optimizer.step()
    assert torch.cat(params).mean().item() == pytest.approx(-0.25, rel=0.01)


def test_reading_arrays_in_a_loop_keeps_few_decoded_and_changes_no_bit():
    results = []
    for reads in (True, False):
        params, optimizer = started(shapes=[(64, 80)] * 6)
        for param in params:
            param.backward(torch.arange(5120.0).sin().view(64, 80))
        for param in params if reads else ():
            array = param.grad.numpy()
            assert array.any() and sum(it.grad.source.is_decoded for it in params) <= 2
        optimizer.step()
        results.append(torch.cat(params))
    assert torch.equal(*results)


def test_editing_row_after_row_rounds_once(decoded):
    (param,), optimizer = started(shapes=[(200, 80)])
    param.backward(grad := torch.arange(16e3).sin().view(200, 80))
    for row in range(100):
        param.grad[row] = grad[row] = 0
    optimizer.step()
    assert len(decoded) == 1 and (param + grad).norm() < 0.02 * grad.norm()


@pytest.mark.parametrize("format", ["fp32", "bf16", "int8"])
def test_values_that_are_not_finite_can_be_found_and_replaced(format):
    (param,), optimizer = started(format, [(5000,)])
    param.backward(torch.tensor([torch.nan, torch.inf, -torch.inf, *[1.0] * 4997]))
    assert param.grad.isnan().sum() == 1 and param.grad.norm().isnan()
    with pytest.warns(ss.SlimstepWarning, match="skipped"):
        optimizer.step()
    torch.nan_to_num(param.grad, nan=0.0, posinf=2.0, neginf=-2.0, out=param.grad)
    optimizer.step()
    assert param[:4].tolist() == pytest.approx([0, -2, 2, -1], rel=0.05)


def test_the_first_backward_makes_nothing_else_of_a_gradients_size():
    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if "empty" in str(func):
                sizes.append(result.nbytes)
            return result

    ((param,), _optimizer), sizes = started(shapes=[(64, 80)]), []
    with Allocations():
        param.square().sum().backward()
    assert param.nbytes not in sizes and param.grad.untyped_storage().nbytes() == 0


def test_a_long_sum_keeps_its_second_byte_through_edits():
    (param,), _optimizer = started(shapes=[(5000,)])
    grads = torch.randn(200, 5000, generator=torch.Generator().manual_seed(0))
    for grad in grads:
        param.backward(grad), param.grad.clamp_(-1e3, 1e3)
    assert (param.grad - grads.sum(0)).norm() < 0.04 * grads.sum(0).norm()


def test_a_gradient_saved_between_micro_batches_resumes(tmp_path):
    params, _optimizer = started()
    backward(params), backward(params), backward(params)
    torch.save([it.grad for it in params], tmp_path / "grads")
    params, optimizer = started()
    for param, grad in zip(params, torch.load(tmp_path / "grads")):
        param.grad = grad
    del grad
    backward(params), optimizer.step()
    assert torch.cat(params).mean().item() == pytest.approx(-4, rel=0.01)
    assert not any(it.grad.source.is_decoded for it in params)


def test_gradients_in_a_scripts_flat_buffer_stay_there():
    params, optimizer = started()
    flat = torch.zeros(3, 64, 80)
    for index, param in enumerate(params):
        param.grad = flat[index]
    for _ in range(2):
        backward(params), flat.mul_(3), optimizer.step(), flat.zero_()
    assert torch.cat(params).unique().tolist() == [-6]


@pytest.mark.slow
def test_a_compiled_function_may_use_gradients():
    params, optimizer = started("fp32")
    backward(params, 2.0)
    torch.compile(lambda param: param.grad.clamp_(max=0.5) * 2, backend="aot_eager")(params[0])
    optimizer.step()
    assert params[0].unique().tolist() == [-0.5]


def test_a_gradient_with_a_history_can_be_differentiated():
    (param,), optimizer = started("fp32", [(5000,)])
    param.sum().backward()
    with pytest.warns(UserWarning, match="create_graph"):
        (param - 1).square().sum().backward(create_graph=True)
    assert torch.autograd.grad(param.grad.sum(), param)[0].unique().tolist() == [2]
    optimizer.step()
    assert param.unique().tolist() == [1]


def test_converting_the_model_converts_its_gradients():
    model = nn.Linear(80, 64)
    optimizer = so.SGD(model.parameters(), lr=1.0, gradients="fp32")
    backward([model.weight]), model.cpu().double(), backward([model.weight])
    before = model.weight.detach().clone()
    optimizer.step()
    assert model.weight.grad.dtype == torch.float64 and torch.equal(model.weight, before - 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda grad: grad.data_ptr(),
        lambda grad: grad.t_(),
        lambda grad: grad.resize_(3),
        lambda grad: grad.view(torch.int32),
        lambda grad: torch.empty(0).set_(grad),
    ],
)
def test_what_needs_the_gradients_own_memory_is_refused(use):
    params, optimizer = started("fp32")
    backward(params)
    with pytest.raises(RuntimeError, match=r"param\.grad\.clone\(\)"):
        use(params[0].grad)
    optimizer.step()
    assert torch.cat(params).unique().tolist() == [-1]
