"""Arithmetic on hyperparameters. It stays out of kernels, and is redone in float64 at each call."""

import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...core.errors import Unavailable
from ...core.kernels.ops import ON_NUMBERS

_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "mod", "lt", "le", "gt", "ge", "eq", "ne")


class ScalarExpr:
    """An expression in the scalars of a call."""

    def __init__(self, op: str, *args: Any) -> None:
        """An operator or one of `Ops`' functions by name, or "input" and the name of a scalar."""
        self.op, self.args = op, args
        #: Identifies the expression. `==` cannot, as it builds a comparison.
        self.key: Any = (op, *(arg.key if isinstance(arg, ScalarExpr) else arg for arg in args))

    @staticmethod
    def call(name: str, *args: Any) -> "ScalarExpr":
        """Return the call of a function that `Ops` has for plain numbers."""
        return ScalarExpr(name, *args)

    def __bool__(self) -> bool:
        raise Unavailable("it branches on a float hyperparameter or the step; use xp.where")

    def __float__(self) -> float:
        raise Unavailable("it passes a hyperparameter to float() or `math`; use xp's function")

    def __neg__(self) -> "ScalarExpr":
        return ScalarExpr("neg", self)

    def __abs__(self) -> "ScalarExpr":
        return ScalarExpr("abs", self)


def _install(name: str) -> None:
    def forward(self: ScalarExpr, other: Any) -> Any:
        return ScalarExpr(name, self, other) if is_scalar(other) else NotImplemented

    def reflected(self: ScalarExpr, other: Any) -> Any:
        return ScalarExpr(name, other, self) if is_scalar(other) else NotImplemented

    setattr(ScalarExpr, f"__{name}__", forward)
    setattr(ScalarExpr, f"__r{name}__", reflected)


for _name in _OPERATORS:
    _install(_name)


def is_scalar(value: object) -> bool:
    return isinstance(value, (ScalarExpr, numbers.Real))


class Symbols(dict[str, ScalarExpr]):
    """A call's scalars while a kernel is traced: any name gives a symbolic input."""

    def __missing__(self, name: str) -> ScalarExpr:
        return ScalarExpr("input", name)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **ON_NUMBERS,
    **{name: getattr(operator, name) for name in (*_OPERATORS, "neg")},
    "where": lambda condition, yes, no: yes if condition else no,
}


class ScalarProgram:
    """Expressions as a straight line of instructions, each of which is computed once.

    Values are numbered: first the inputs, then the constants, then the instructions' results.
    """

    def __init__(self, expressions: Sequence[Any]) -> None:
        visited: dict[Any, Any] = {}

        def key_of(item: Any) -> Any:
            return item.key if isinstance(item, ScalarExpr) else (type(item), item)

        def visit(item: Any) -> None:
            if key_of(item) not in visited:
                for arg in item.args if isinstance(item, ScalarExpr) and item.op != "input" else ():
                    visit(arg)
                visited[key_of(item)] = item

        for expression in expressions:
            visit(expression)
        symbols = [it for it in visited.values() if isinstance(it, ScalarExpr)]
        inputs = [it for it in symbols if it.op == "input"]
        computed = [it for it in symbols if it.op != "input"]
        #: The names of the scalars that it reads.
        self.inputs: list[str] = [it.args[0] for it in inputs]
        #: The numbers in its expressions.
        self.constants = [it for it in visited.values() if not isinstance(it, ScalarExpr)]
        numbers = {key_of(it): n for n, it in enumerate([*inputs, *self.constants, *computed])}
        #: Each is the name of an operator or a function, and the numbers of its operands.
        self.instructions = [(it.op, [numbers[key_of(x)] for x in it.args]) for it in computed]
        #: The number of each expression's value.
        self.outputs = [numbers[key_of(it)] for it in expressions]
        namespace: dict[str, Any] = {**_FUNCTIONS, "constants": self.constants}
        exec(self._python(), namespace)
        #: Gives the results for a mapping of numbers.
        self.evaluate: Callable[[Mapping[str, float]], Sequence[float]] = namespace["program"]

    @property
    def length(self) -> int:
        """How many values it has."""
        return len(self.inputs) + len(self.constants) + len(self.instructions)

    def fold(self, inputs: Sequence[float]) -> list[float]:
        """Return every value. An input that only a device knows is NaN, as is all that needs it."""
        values = [*inputs, *self.constants]
        for op, numbers_of_args in self.instructions:
            args = [values[number] for number in numbers_of_args]
            values.append(math.nan if any(map(math.isnan, args)) else _FUNCTIONS[op](*args))
        return values

    def _python(self) -> str:
        """The program as a function, which runs several times faster than a loop over it."""
        values = [f"scalars[{name!r}]" for name in self.inputs]
        values += [f"constants[{index}]" for index in range(len(self.constants))]
        values += [f"{op}({', '.join(f'v{n}' for n in args)})" for op, args in self.instructions]
        lines = [f"    v{number} = {value}\n" for number, value in enumerate(values)]
        results = "".join(f"v{number}, " for number in self.outputs)
        return f"def program(scalars):\n{''.join(lines)}    return ({results})"
