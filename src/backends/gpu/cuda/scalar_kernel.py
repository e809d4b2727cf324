"""The one-warp kernel that evaluates a function of scalars, such as the decision to clip or skip."""

from collections.abc import Callable, Sequence

import numpy as np

from ....core.arrays import Scalar
from ....core.errors import Unavailable
from ....core.kernels.ops import SCALARS
from ....core.runtime.executor import ColumnSum, ScalarFunction, Scalars
from .arguments import SMALL
from .packing import CudaCalls, Words
from .source import cuda_scalar_source

#: The arguments are the addresses of the results and of the flag, and then three words for each input.
_HEADER_WORDS, _INPUT_WORDS = 2, 3


class ScalarKernel:
    """Compiles and probes the kernel for a function, or raises `Unavailable`."""

    def __init__(self, calls: CudaCalls, function: ScalarFunction) -> None:
        text, self.inputs, self._results = cuda_scalar_source(function)
        if _HEADER_WORDS + _INPUT_WORDS * len(self.inputs) > SMALL:
            raise Unavailable(f"a launch cannot carry its {len(self.inputs)} inputs")
        self._calls, self._start = calls, calls.compile(text)
        self._probe(function)

    def bind(self, flag_address: int) -> Callable[[Sequence[Scalar]], Scalars]:
        """Return a function that launches the kernel on the values of `inputs`, in that order.

        Its results are 0-d arrays on the device, which the next call overwrites.
        """
        calls = self._calls
        memory, words = calls.zeros(len(self._results)), Words(calls, SMALL)
        results = {name: memory[index, ...] for index, name in enumerate(self._results)}
        words.array[:_HEADER_WORDS] = calls.address(memory), flag_address

        def launch(values: Sequence[Scalar]) -> Scalars:
            for index, value in zip(range(_HEADER_WORDS, SMALL, _INPUT_WORDS), values):
                if isinstance(value, ColumnSum):
                    first = calls.address(value.matrix) + 8 * value.column
                    words.array[index : index + _INPUT_WORDS] = first, *value.matrix.shape
                else:
                    words.set_scalar(index, value)
                    words.integers[index + 1] = 0
            self._start(1, words.address)
            return results

        return launch

    def _probe(self, function: ScalarFunction) -> None:
        """Compare with the host's results, for inputs given as numbers, arrays and column sums."""
        calls, launch = self._calls, self.bind(0)
        # More rows than a warp has lanes. Each column adds up to less than 1.
        terms = np.random.default_rng(0).uniform(0, 0.025, (40, len(self.inputs)))
        sums = terms.sum(axis=0)
        expected = function(SCALARS, dict(zip(self.inputs, sums.tolist())))
        matrix, vector, columns = calls.upload(terms), calls.upload(sums), range(len(sums))
        for values in (
            sums.tolist(),
            [vector[column, ...] for column in columns],
            [ColumnSum(matrix, column) for column in columns],
        ):
            for name, result in launch(values).items():
                if not np.isclose(calls.download(result), expected[name], rtol=1e-9, atol=0):
                    raise Unavailable(f"in a trial run, its {name!r} differed from the host's")
