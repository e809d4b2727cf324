"""What editors, type checkers and `help` read: typed signatures, and docstrings whose examples run."""

import doctest
import inspect
import re
import typing

import pytest

import slimstep
import slimstep.optim

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (slimstep, slimstep.optim)
    for name in module.__all__
}
CLASSES = [
    name for name, value in PUBLIC.items() if hasattr(value, "rule") and "MuonAdamW" not in name
]
UTILITIES = [
    f"slimstep.{name}"
    for name in (
        "GradientAccumulator", "LossScaler", "MultiGradients", "clip_by_norm", "clip_by_value",
        "global_norm", "is_finite", "scale_gradient",
    )
]  # fmt: skip


def section(docstring, title):
    return inspect.cleandoc(docstring).partition(f"\n{title}:\n")[2].partition("\n\n")[0]


def own_methods(kind):
    """The public methods and properties that slimstep defines, by name."""
    members = {name: inspect.getattr_static(kind, name) for name in dir(kind) if name[0] != "_"}
    functions = {
        name: inspect.unwrap(getattr(it, "fget", getattr(it, "__func__", it)))
        for name, it in members.items()
    }
    return {
        name: function
        for name, function in functions.items()
        if inspect.isfunction(function) and function.__module__.startswith("slimstep")
    }


def unannotated(function):
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    hints = typing.get_type_hints(function)
    if hasattr(function, "__signature__"):
        hints |= {
            name: it.annotation
            for name, it in function.__signature__.parameters.items()
            if it.annotation is not it.empty
        }
    return [name for name in [*names, "return"] if name not in hints]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_and_its_methods_are_typed_and_documented(name):
    value = PUBLIC[name]
    functions = own_methods(value) if inspect.isclass(value) else {name: value}
    assert value.__doc__
    assert [name for name, function in functions.items() if not function.__doc__] == []
    assert [(name, x) for name, it in functions.items() for x in unannotated(it)] == []
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        parameters = inspect.signature(value).parameters.values()
        assert [it.name for it in parameters if it.annotation is it.empty] == []


@pytest.mark.parametrize("name", CLASSES + UTILITIES)
def test_a_docstring_describes_each_argument_and_has_an_example(name):
    value = PUBLIC[name]
    described = re.findall(r"^    (\w+): \S", section(value.__doc__, "Args"), re.MULTILINE)
    assert described == list(inspect.signature(value).parameters)
    assert f"{name}(" in section(value.__doc__, "Example")


@pytest.mark.parametrize("name", CLASSES)
def test_an_optimizers_docstring_has_its_equations_and_its_paper(name):
    docstring = PUBLIC[name].__doc__
    assert re.search(r"^    p ← .*lr", docstring.split("\n\n")[1], re.MULTILINE)
    assert re.search(r", (19|20)\d\d\. \w", section(docstring, "References"))


EXAMPLES = {
    name: value.__doc__
    for name, value in {"slimstep": slimstep, **PUBLIC}.items()
    if ">>>" in (value.__doc__ or "")
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_docstrings_example_runs(name):
    example, report = doctest.DocTestParser().get_doctest(EXAMPLES[name], {}, name, None, 0), []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert attempted and not failed, "".join(report)


def test_the_package_imports_without_docstrings(python):
    code = "import slimstep; print(slimstep.AdamW8bit().lr, slimstep.global_norm.__doc__)"
    assert python("-OO", "-B", "-c", code).split() == ["0.001", "None"]


#: Large packages that no signature here depends on.
UNREAD = (
    "cuda jax llvmlite optax torch._dynamo torch._functorch torch._inductor torch.ao "
    "torch.distributed torch.export torch.fx torch.jit torch.onnx torch.testing torch.utils"
)
PROGRAM = """\
import numpy as np
import torch

import slimstep
import slimstep.jax
import slimstep.optim

params = torch.nn.Linear(2, 2).parameters()
plain = slimstep.AdamW8bit(1e-3, betas=(0.9, 0.95), state=slimstep.Sparse(), nonfinite="skip")
plain.step(np.ones(2), np.ones(2), scaler=slimstep.LossScaler())
ours: torch.optim.Optimizer = slimstep.optim.AdamW8bit(params, torch.tensor(0.1), fused=True)
slimstep.optim.Adafactor(params, lr=None, beta1=0.9)
slimstep.optim.Muon(params, ns_steps=3, max_grad_norm=1.0).step()
slimstep.jax.adamw(1e-3, weight_decay=0.1, state="int8")
norm: float = slimstep.global_norm(np.ones(2))

slimstep.AdamW8bit(lr="fast")  # arg-type
slimstep.AdamW8bit(momentum=0.9)  # call-arg
slimstep.SGD(nonfinite="ignore")  # arg-type
slimstep.optim.AdamW8bit(lr=0.1)  # call-arg
slimstep.optim.AdamW8bit(params, betas=0.9)  # arg-type
slimstep.optim.Lion8bit(params, max_grad_nrom=1.0)  # call-arg
slimstep.optim.AdamW4bit(params, min_size="4096")  # arg-type
slimstep.jax.adamw(1e-3, betas=(0.9, 0.95))  # call-arg
slimstep.jax.sgd(1e-3, state=8)  # arg-type
slimstep.clip_by_norm(np.ones(2))  # call-arg
plain.step(np.ones(2), np.ones(2), scaler=2.0)  # arg-type
"""


def test_mypy_rejects_each_wrong_argument_in_a_users_program(python, root, tmp_path):
    """mypy cannot follow an editable install, so it gets the package under its installed name."""
    (tmp_path / "slimstep").symlink_to(root / "src")
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\nignore_missing_imports = True\n"
        f"[mypy-{'.*,'.join(UNREAD.split())}.*]\nfollow_imports = skip\n"
    )
    output = python("-m", "mypy", "--cache-dir=/dev/null", "program.py", status=1)
    errors = re.findall(r"^program.py:(\d+): error: .*\[([\w-]+)\]$", output, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
    assert errors == expected, output
