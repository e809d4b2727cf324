"""Dask arrays are lazy, so steps on them would each cost more than the last."""

import dask.array as da
import pytest

import slimstep as ss


@pytest.mark.parametrize("kind", [ss.AdamW8bit, ss.LAMB, ss.Muon])
def test_a_step_is_refused_with_the_reason(kind):
    optimizer, weight = kind(), da.ones((4, 4), dtype="f")
    with pytest.raises(TypeError, match=r"lazy.*compute\(\)"):
        optimizer.step(weight, da.ones_like(weight))
    assert (optimizer.step_count, optimizer.memory_usage(), weight.sum().compute()) == (0, 0, 16)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Dask's threads lack our np.errstate.
def test_gradients_can_still_be_measured():
    assert ss.global_norm(da.ones((4, 4), dtype="f")) == pytest.approx(4)
