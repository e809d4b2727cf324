"""clang's check of Metal's address spaces finds planted faults. Conformance applies it to each kernel."""

import pytest
from address_spaces import checked

from slimstep.backends.gpu.metal.source import metal_source
from slimstep.cli.kernel import default_step_kernel
from slimstep.core.rules import ADAMW

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.whole_matrix]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("*(const GLOBAL Four*)", "*(const Four*)"),
        ("const LOCAL real* scalars", "const GLOBAL real* scalars"),
        ("void store(GLOBAL typename", "void store(typename"),
        ("LOCAL real* totals", "real* totals"),
    ],
)
def test_a_wrong_address_space_is_found(old, new):
    text = checked(metal_source(default_step_kernel(ADAMW, "int8", "float32")).text)
    with pytest.raises(AssertionError, match=r"address space|__global"):
        checked(text.replace(old, new))
