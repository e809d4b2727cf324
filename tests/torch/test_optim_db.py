"""torch's own test data for optimizers, run over every rule that torch and slimstep share.

The differences that are expected here are listed in docs/torch.md.
"""

import copy
import importlib
import io
import warnings
from unittest import mock

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

import slimstep as ss
import slimstep.optim as slim

pytestmark = pytest.mark.slow
SHARED = sorted(set(slim.__all__) & set(torch.optim.__all__) - {"Optimizer"})
#: What torch refuses and slimstep takes, by the description in torch's data.
ACCEPTED = (
    "lr as Tensor doesn't work with foreach & not capturable",
    "betas must be either both floats or both Tensors",
    r"betas\[0\] as a Tensor is not supported for capturable=False and foreach=True",
    "Muon only supports 2D parameters",
)


@pytest.fixture(scope="module")
def database():
    """The data by name. Its module would freeze torch's flags for other tests."""
    with mock.patch("torch.backends.disable_global_flags"):
        module = importlib.import_module("torch.testing._internal.common_optimizers")
    return {info.name: info for info in module.optim_db}


@pytest.fixture(params=SHARED)
def info(request, database):
    return database[request.param]


def configurations(info):
    """Those for a GPU add tensors as lr and betas. Nothing here is captured."""
    for it in info.optim_inputs_func("cuda"):
        if not it.kwargs.pop("capturable", False) or torch.is_tensor(it.kwargs.get("lr")):
            yield it.kwargs


def weights(name, dtype=torch.float32):
    shapes = [(5, 7), (7, 3)] + ([] if name == "Muon" else [(7,), (2, 3, 4), ()])
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(it, generator=generator, dtype=dtype).requires_grad_() for it in shapes]


def members(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, schedulers=(), sparse=False):
    """How far the weights move. The last has a gradient only at odd steps."""
    params = members(optimizer)
    before = torch.nn.utils.parameters_to_vector(params).detach()
    for step in steps:
        generator = torch.Generator().manual_seed(step + 1)

        def closure(generator=generator, step=step):
            for param in params:
                grad = torch.randn(param.shape, generator=generator, dtype=param.dtype)
                param.grad = grad.relu().to_sparse() if sparse else grad
            params[-1].grad = params[-1].grad if step % 2 else None
            return step

        assert optimizer.step(closure) == step
        for scheduler in schedulers:
            scheduler.step(*[step] * isinstance(scheduler, ReduceLROnPlateau))
    return torch.nn.utils.parameters_to_vector(params).detach() - before


def assert_moves_alike(name, got, expected, context):
    """To within the rounding of weights of size 1. torch's Muon iterates in bfloat16."""
    tolerance = 0.05 if name == "Muon" else 1e-5
    bound = tolerance * expected.norm() + 2 * torch.finfo(got.dtype).eps * got.numel() ** 0.5
    assert expected.norm() > 10 * bound, context
    assert (got - expected).norm() <= bound, context


def pair(info, options, grouped=lambda params: params):
    kinds = getattr(slim, info.name), info.optim_cls
    return [kind(grouped(weights(info.name)), **copy.deepcopy(options)) for kind in kinds]


def test_the_shared_rules(database):
    assert database.keys() - set(SHARED) == {"ASGD", "LBFGS", "Rprop", "SparseAdam"}


def test_steps(info):
    for options in configurations(info):
        assert_moves_alike(info.name, *(train(it, range(8)) for it in pair(info, options)), options)


def test_each_choice_of_implementation(info):
    for flag in set(info.supported_impls) - {"differentiable"}:
        ours, theirs = pair(info, {flag: True})
        assert_moves_alike(info.name, train(ours, range(3)), train(theirs, range(3)), flag)
    if "differentiable" in info.supported_impls:
        with pytest.raises(ValueError, match="differentiable=True"):
            pair(info, {"differentiable": True})


def test_groups(info):
    for options in configurations(info):

        def grouped(params, options=options):
            named = [(f"p{number}", param) for number, param in enumerate(params)]
            return [{"params": named[:1], "lr": 0.03}, {"params": named[1:], **options}]

        # torch's Adagrad takes this one from the optimizer, whatever the group says.
        shared = {k: v for k, v in options.items() if k == "initial_accumulator_value"}
        moves = (train(it, range(4)) for it in pair(info, shared, grouped))
        assert_moves_alike(info.name, *moves, options)


@pytest.mark.filterwarnings("ignore:lr has been 0")  # PolynomialLR ends after four steps.
def test_schedulers(info):
    for constructors in info.scheduler_inputs:
        for options in ({"lr": 0.05}, {"lr": torch.tensor(0.05)}):
            ours, theirs = pair(info, options)
            moves = [train(it, range(14), [f(it) for f in constructors]) for it in (ours, theirs)]
            assert ours.param_groups[0]["lr"] == theirs.param_groups[0]["lr"] != 0.05
            assert_moves_alike(info.name, *moves, options)


def test_sparse_gradients(database):
    for name in [name for name in SHARED if database[name].supports_sparse]:
        optimizers = pair(database[name], database[name].metadata_for_sparse[0] | {"lr": 0.01})
        for optimizer in optimizers:
            optimizer.param_groups[0]["params"].pop()  # A scalar has no sparse form.
        assert_moves_alike(name, *(train(it, range(4), sparse=True) for it in optimizers), name)


@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize("way", ["from torch", "to torch", "own"])
def test_resumes(info, way, at):
    """The new optimizer has default options, so it must take the checkpoint's."""
    for options in configurations(info):
        first = pair(info, options)[way == "from torch"]
        train(first, range(at))
        state = first.torch_state_dict() if way == "to torch" else first.state_dict()
        torch.save(state, file := io.BytesIO())
        kind = info.optim_cls if way == "to torch" else getattr(slim, info.name)
        second = kind(copy.deepcopy(members(first)))
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        got, expected = train(second, range(at, at + 4)), train(first, range(at, at + 4))
        assert_moves_alike(info.name, got, expected, options)
        assert way != "own" or torch.equal(got, expected), options


def test_exported_state_has_torchs_entries(info):
    def forms(state):
        return {
            key: {name: (x.shape, x.dtype) for name, x in entries.items()}
            for key, entries in state["state"].items()
            if entries
        }

    for options in configurations(info):
        ours, theirs = pair(info, options)
        train(ours, [0]), train(theirs, [0])
        got, expected = ours.torch_state_dict(), theirs.state_dict()
        assert forms(got) == forms(expected), options
        assert got["param_groups"][0].keys() <= expected["param_groups"][0].keys(), options


@pytest.mark.parametrize("steps", [0, 2])
def test_every_other_optimizers_checkpoint_is_refused_by_name(database, steps):
    for name, info in database.items():
        other = info.optim_cls(weights("Muon"), lr=0.1)
        other.param_groups[0]["weight_decay"] = 0.1 * (name in ("Adam", "AdamW"))
        if name == "SparseAdam":
            del other.param_groups[0]["weight_decay"]
        train(other, range(steps), sparse=name == "SparseAdam")
        for ours in {
            it.rule.name: it for it in vars(slim).values() if hasattr(it, "rule")
        }.values():
            if ours.rule.name != name.lower():
                optimizer = ours([{"params": members(other), "rule": ours.rule}])
                with pytest.raises(ss.CheckpointError, match=name):
                    optimizer.load_state_dict(other.state_dict())


def test_errors(info):
    for error in info.optim_error_inputs_func("cpu", torch.float32):
        given = error.optimizer_error_input
        params = weights(info.name) if given.params is None else given.params

        def run(params=params, given=given):
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                getattr(slim, info.name)(params, **given.kwargs).step()

        if given.desc in ACCEPTED or error.error_regex in ACCEPTED:
            run()
        elif "complex" in error.error_regex:
            with pytest.raises(TypeError, match="complex64"):
                run()
        else:
            # Messages of slimstep's own name the argument.
            with pytest.raises(error.error_type, match=[error.error_regex, *given.kwargs][-1]):
                run()


def test_complex_parameters_are_refused_by_name(info):
    optimizer = getattr(slim, info.name)(weights(info.name, torch.complex64))
    with pytest.raises(TypeError, match="'0' has dtype complex64"):
        train(optimizer, [0])
