"""Made-up rules, fused, against the portable path: the CPU's loops must suit any program."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import slimstep as ss

# Each keeps positive values positive and well conditioned, so that results can be compared closely.
OPERATIONS = {
    "add": lambda xp, h, x, y: x + y,
    "mul": lambda xp, h, x, y: x * y,
    "div": lambda xp, h, x, y: x / (y + 1.0),
    "max": lambda xp, h, x, y: xp.maximum(x, y),
    "root": lambda xp, h, x, y: xp.sqrt(x),
    "scale": lambda xp, h, x, y: h.lr * x,
    "first": lambda xp, h, x, y: xp.where(h.step == 1, x, y),
    "small": lambda xp, h, x, y: xp.where(h.lr < 1, x, y),
    "large": lambda xp, h, x, y: xp.where(h.lr > 1, x, y),
}
STATES = {
    "m": ss.State("average", relative_to="v"),
    "v": ss.State("magnitude"),
    "free": ss.State("average"),
}
SIZE, BAD = 2500, 1300
operands = st.integers(0, 99)


def optimizer_for(program, outputs):
    """Operands count back from the newest value."""

    def update(xp, param, grad, state, h):
        values = [param, *state.values(), grad]
        for name, *places in program:
            values.append(OPERATIONS[name](xp, h, *(values[~(at % len(values))] for at in places)))
        param, m, v, free = (values[~(at % len(values))] for at in outputs)
        return param, {"m": m, "v": v, "free": free}

    rule = ss.Rule("made_up", update, states=STATES, defaults={"lr": 0.5})
    return type("MadeUp", (ss.Optimizer,), {"rule": rule})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the gradient or update:slimstep.SlimstepWarning")
@settings(max_examples=16)
@given(
    st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), operands, operands), max_size=8),
    st.tuples(*[operands] * 4),
    st.sampled_from(["int8", "int4", "fp16", "fp32"]),
    st.sampled_from(["f", ml_dtypes.bfloat16]),
)
@example([], (0, 4, 3, 2), "fp32", "f")  # Each buffer takes another's old value.
@example(
    [], (0, 4, 0, 4), "int4", "f"
)  # One is copied, and the codes are ready at different times.
# The weights are known early, and their old values are read late.
@example([("scale", 0, 0), ("root", 1, 0), ("add", 0, 6)], (2, 0, 0, 1), "int8", "f")
# The root of the greater of a magnitude and another value, which is taken from the stored root.
@example([("max", 2, 0), ("root", 0, 0)], (0, 2, 1, 2), "int8", "f")
# The square of a choice that holds for a whole block, which is a choice between squares.
@example([("first", 0, 2), ("mul", 0, 0), ("add", 0, 4)], (0, 1, 0, 2), "int8", "f")
# A long chain from one 4-bit code, each link of which is used twice.
@example([("max", 1, 1), *[("max", 0, 0)] * 30], (0, 0, 0, 0), "int4", "f")
def test_any_rule(program, outputs, format, dtype):
    rng, kind = np.random.default_rng(0), optimizer_for(program, outputs)
    fused, portable = (kind(state=format, min_size=0, backend=b) for b in ("numpy", "portable"))
    param, *grads = rng.uniform(0.5, 1.5, (4, SIZE)).astype(dtype)
    grads[1][BAD] = np.nan
    for grad in grads:
        portable.load_state_dict(fused.state_dict())
        expected = portable.step(param.copy(), grad)
        fused.step(param, grad)
        assert fused.last_step.fused
        assert fused.last_step.nonfinite == portable.last_step.nonfinite
        np.testing.assert_allclose(
            np.float32(param), np.float32(expected), rtol=1e-4 if dtype == "f" else 2**-7
        )
        for name, x in fused.moments().items():  # A rounding that is near a tie may differ.
            assert np.mean(~np.isclose(x, portable.moments()[name], rtol=1e-3)) < 0.02, name


@pytest.mark.parametrize("decay", [0.0, 1.0])
@pytest.mark.parametrize("kind", [ss.Adam8bit, ss.Adagrad8bit])
def test_a_gradient_whose_square_overflows_is_masked_in_either_branch(kind, decay):
    """Without decay the state's own check implies this one. With it, the weight can cancel it."""
    param, grad = np.ones((2, SIZE), "f")
    param[BAD], grad[BAD] = -1e20, 1e20
    optimizer = kind(weight_decay=decay, min_size=0)
    with pytest.warns(ss.SlimstepWarning, match="not finite"):
        optimizer.step(param, grad)
    assert optimizer.last_step.fused
    assert optimizer.last_step.nonfinite == 1


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e9}, {"amsgrad": True}])
def test_a_blocks_neighbours_change_no_bit_of_it(format, options):
    """They decide which form of the loop it runs through: zero-free, finite or general."""
    grads = np.random.default_rng(0).standard_normal((6, 1024), "f")
    results = set()
    for variant in grads, grads * (np.arange(1024) != 300).astype("f"), grads[:, :256]:
        param = np.ones(variant.shape[1], "f")
        optimizer = ss.AdamW(state=format, min_size=0, **options)
        for grad in variant:
            optimizer.step(param, grad)
        results.add(b"".join(x[:256].tobytes() for x in (param, *optimizer.moments().values())))
    assert len(results) == 1
