"""An optimizer is declared once, on its rule, and its classes follow from that."""

import ast
import dataclasses
import inspect
import pickle
import runpy

import numpy as np
import pytest
import torch

import slimstep as ss
import slimstep.optim as slim
from slimstep.core import rules

NAMES = set(rules.RULES)
CONSTANTS = {name for name, it in vars(rules).items() if isinstance(it, ss.Rule)}


def mentions_a_rule(node):
    """Whether an operand is a built-in rule or its name, or a literal collection of those."""
    if isinstance(node, (ast.Tuple, ast.List, ast.Set)):
        return any(map(mentions_a_rule, node.elts))
    if isinstance(node, ast.Constant):
        return node.value in NAMES
    return getattr(node, "id", getattr(node, "attr", None)) in CONSTANTS


def branches_on_rules(source):
    """The lines that compare something with a particular rule, or that key a table by rules."""
    for node in ast.walk(ast.parse(source)):
        operands = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        keys = node.keys if isinstance(node, ast.Dict) else []
        operands += [it for it in keys if not isinstance(it, ast.Tuple)]
        operands += [node.value] if isinstance(node, ast.MatchValue) else []
        if any(map(mentions_a_rule, operands)):
            yield node.lineno


def test_no_code_branches_on_which_rule_it_has(root):
    planted = 'r.name == "sgd"\nr is rules.MUON\nr in (LION, x)\n{"adam": 1}\nx == "sum"'
    assert sorted(branches_on_rules(planted)) == [1, 2, 3, 4]
    found = [
        f"{path}:{line}"
        for path in (root / "src").rglob("*.py")
        # What a release stored is history, and optax labels the parts of its Muon by these names.
        if "migrations" not in path.parts and path.parts[-2:] != ("jax", "orthogonal.py")
        for line in branches_on_rules(path.read_text(encoding="utf-8"))
    ]
    assert found == []


def test_the_generated_classes_are_current(root):
    generator = runpy.run_path(str(root / "tools" / "generate_classes.py"))
    for path, text in generator["sources"]().items():
        assert path.read_text(encoding="utf-8") == text, "run `make classes`"
    for module in (ss, slim):
        classes = (getattr(module, name) for name in module.__all__)
        assert {it.rule for it in classes if hasattr(it, "rule")} == set(rules.RULES.values())


@pytest.mark.parametrize("module", [ss, slim])
def test_each_public_class_has_source_and_pickles(module):
    for name in module.__all__:
        if inspect.isclass(kind := getattr(module, name)):
            assert f"class {name}" in inspect.getsource(kind)
            assert pickle.loads(pickle.dumps(kind)) is kind


def test_a_derived_rule_keeps_what_is_known_of_its_original():
    class Mine(slim.AdamW4bit):
        rule = dataclasses.replace(
            rules.ADAMW, name="mine", defaults={**rules.ADAMW.defaults, "betas": (0.99, 0.999)}
        )

    assert inspect.signature(Mine).parameters["betas"].default == (0.99, 0.999)
    param = torch.zeros(4096)
    param.grad = torch.ones(4096)
    optimizer, theirs = Mine([param], backend="portable"), torch.optim.AdamW([param], 0.5)
    theirs.step(), optimizer.load_state_dict(theirs.state_dict())
    assert (optimizer.step_count, optimizer.param_groups[0]["lr"]) == (1, 0.5)
    assert Mine.rule.least_bits is rules.ADAMW.least_bits


def test_a_subclass_may_have_a_constructor_of_its_own():
    class Doubled(ss.SGD8bit):
        def __init__(self, half, **options):
            super().__init__(2 * half, **options)

    class Below(Doubled):
        default_state = "bf16"

    assert list(inspect.signature(Below).parameters) == ["half", "options"]
    assert Below(0.25).step(np.zeros(1), np.ones(1)) == -0.5 and Below(1).state == "bf16"


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [((0.1,), {"lr": 0.1}, "multiple values for argument 'lr'"), ((0,) * 6, {}, "too many")],
)
def test_arguments_that_do_not_fit_are_refused(args, options, message):
    with pytest.raises(TypeError, match=message):
        ss.SGD(*args, **options)
