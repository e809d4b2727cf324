"""Writing LLVM's textual IR: values, loops, and the vector variant of each traced operation."""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..fusion.graph import COMPARISONS, Node

TYPES = {"float32": "float", "float64": "double", "int32": "i32", "bool": "i1"}
_SUFFIXES = {"float": "f32", "double": "f64"}


class Value(NamedTuple):
    """A scalar, or a vector of `width` elements."""

    name: str
    element: str
    width: int = 0

    @property
    def type(self) -> str:
        return vector(self.element, self.width)

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        return (f"v{self.width}" if self.width else "") + _SUFFIXES.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector(element: str, width: int) -> str:
    return f"<{width} x {element}>" if width else element


def constant(value: float, element: str, width: int = 0) -> Value:
    text = "0x" + struct.pack(">d", value).hex() if element in _SUFFIXES else str(int(value))
    return Value(f"splat ({element} {text})" if width else text, element, width)


def i64(value: int) -> Value:
    return constant(value, "i64")


def integers(values: Sequence[int]) -> Value:
    return Value(f"<{', '.join(f'i32 {value}' for value in values)}>", "i32", len(values))


class Function:
    """The body of one function."""

    def __init__(self, extension: str) -> None:
        #: As `Target.extension`.
        self.extension = extension
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._names = 0

    def fresh(self, prefix: str = "%v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, instruction: str, element: str, width: int = 0) -> Value:
        value = Value(self.fresh(), element, width)
        self.do(f"{value.name} = {instruction}")
        return value

    def binary(self, op: str, a: Value, b: Value | int) -> Value:
        b = constant(b, a.element, a.width) if isinstance(b, int) else b
        return self.let(f"{op} {a}, {b.name}", "i1" if "cmp" in op else a.element, a.width)

    def cast(self, op: str, x: Value, element: str, width: int | None = None) -> Value:
        width = x.width if width is None else width
        return self.let(f"{op} {x} to {vector(element, width)}", element, width)

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        return self.let(f"select {condition}, {yes}, {no}", yes.element, yes.width)

    def call(
        self, name: str, args: Sequence[Value], element: str = "void", width: int = 0
    ) -> Value:
        result = vector(element, width)
        self.declarations.add(f"declare {result} @{name}({', '.join(a.type for a in args)})")
        instruction = f"call {result} @{name}({', '.join(map(str, args))})"
        if element != "void":
            return self.let(instruction, element, width)
        self.do(instruction)
        return Value("", element)

    def intrinsic(self, name: str, *args: Value) -> Value:
        return self.call(f"llvm.{name}.{args[0].suffix}", args, args[0].element, args[0].width)

    def x86(self, name: str, args: Sequence[Value], element: str, width: int) -> Value:
        """Call an intrinsic that AVX2 and AVX-512 both have, on whole registers."""
        suffix = ".512" if self.extension == "avx512" else ""
        return self.call(f"llvm.x86.{self.extension}.{name}{suffix}", args, element, width)

    def shuffle(self, x: Value, lanes: Sequence[int]) -> Value:
        instruction = f"shufflevector {x}, {x.type} poison, {integers(lanes)}"
        return self.let(instruction, x.element, len(lanes))

    def split(self, x: Value, width: int) -> list[Value]:
        return [self.shuffle(x, range(at, at + width)) for at in range(0, x.width, width)]

    def join(self, parts: Sequence[Value]) -> Value:
        """Concatenate vectors of one type. Their number must be a power of two."""
        if len(parts) == 1:
            return parts[0]
        low, high = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        lanes = integers(range(2 * low.width))
        return self.let(f"shufflevector {low}, {high}, {lanes}", low.element, lanes.width)

    def reduce_each(self, parts: Sequence[Value], pick: Callable[[Value, Value], Value]) -> Value:
        """Reduce each vector with `pick`, into one lane of the result. Pairs share their shuffles."""
        count = len(parts)
        while len(parts) * parts[0].width > count:
            pairs = [self.join(parts[at : at + 2]) for at in range(0, len(parts), 2)]
            half = len(pairs) * pairs[0].width // count // 2
            sides = [[i for i in range(pairs[0].width) if i // half % 2 == s] for s in (0, 1)]
            parts = [pick(*(self.shuffle(x, side) for side in sides)) for x in pairs]
        return self.join(parts)

    def splat(self, x: Value, width: int) -> Value:
        if not x.name.startswith("%"):
            return Value(f"splat ({x})", x.element, width)
        one = self.let(f"insertelement <1 x {x.element}> poison, {x}, i32 0", x.element, 1)
        return self.shuffle(one, [0] * width)

    def count_from(self, start: Value, width: int) -> Value:
        """The int32 vector start, start + 1, ..."""
        first = self.splat(self.cast("trunc", start, "i32"), width)
        return self.binary("add", first, integers(range(width)))

    def allocate(self, element: str, count: int) -> Value:
        pointer = Value(self.fresh("%a"), "ptr")
        self.allocations.append(f"  {pointer.name} = alloca [{count} x {element}], align 64")
        return pointer

    def at(self, pointer: Value, element: str, index: Value) -> Value:
        return self.let(f"getelementptr {element}, {pointer}, {index}", "ptr")

    def load(self, pointer: Value, element: str, width: int = 0) -> Value:
        return self.let(f"load {vector(element, width)}, {pointer}, align 1", element, width)

    def store(self, pointer: Value, x: Value) -> None:
        self.do(f"store {x}, {pointer}, align 1")

    def prefetch(self, pointer: Value, offset: int) -> None:
        hints = [constant(hint, "i32") for hint in (0, 3, 1)]  # read, keep, data
        self.call("llvm.prefetch.p0", [self.at(pointer, "i8", i64(offset)), *hints])

    def copy(self, target: Value, source: Value, size: Value) -> None:
        self.call("llvm.memcpy.p0.p0.i64", [target, source, size, constant(0, "i1")])

    def clear(self, target: Value, size: Value) -> None:
        self.call("llvm.memset.p0.i64", [target, constant(0, "i8"), size, constant(0, "i1")])

    def variable(self, initial: Value) -> "Variable":
        variable = Variable(self, self.allocate(initial.type, 1), initial.element, initial.width)
        variable.set(initial)
        return variable

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def jump_out(self, label: str) -> None:
        """Jump to a label, and start a new basic block so that more can be emitted."""
        self.jump_unless(constant(0, "i1"), label)

    def jump_unless(self, condition: Value, label: str) -> None:
        """Jump to the label unless the condition holds."""
        onward = self.fresh("L")
        self.do(f"br {condition}, label %{onward}, label %{label}")
        self.start_block(onward)

    def label(self) -> str:
        """Start a basic block that the present one falls through to, and return its label."""
        label = self.fresh("L")
        self.jump(label)
        self.start_block(label)
        return label

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        after = self.fresh("L")
        self.jump_unless(condition, after)
        yield
        self.jump(after)
        self.start_block(after)

    def cases(self, conditions: Sequence[Value]) -> Iterator[tuple[bool, ...]]:
        """Yield each outcome of the conditions. Code emitted for one runs only in that case."""
        if not conditions:
            yield ()
            return
        otherwise, after = self.fresh("L"), self.fresh("L")
        self.jump_unless(conditions[0], otherwise)
        for outcome, label in ((True, otherwise), (False, after)):
            for rest in self.cases(conditions[1:]):
                yield outcome, *rest
            self.jump(after)
            self.start_block(label)

    @contextlib.contextmanager
    def loop(self, stop: int, step: int = 1) -> Iterator[Value]:
        """A loop over range(0, stop, step), which is not empty."""
        counter = self.variable(i64(0))
        top = self.label()
        index = counter.get()
        yield index
        counter.set(following := self.binary("add", index, step))
        self.jump_unless(self.binary("icmp uge", following, stop), top)

    @contextlib.contextmanager
    def span(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        """A loop over range(start, stop, step), which may be empty."""
        counter = self.variable(start)
        with self.when(self.binary("icmp slt", start, stop)):
            top = self.label()
            index = counter.get()
            yield index
            counter.set(following := self.binary("add", index, step))
            self.jump_unless(self.binary("icmp sge", following, stop), top)

    def operation(self, node: Node, args: Sequence[Value]) -> Value:
        """An elementwise operation on operands of one width."""
        op, element, x = node.op, TYPES[node.dtype], args[0]
        real = x.element in _SUFFIXES
        if op in ("add", "sub", "mul", "div"):
            return self.binary("f" * real + op, *args)
        if op in ("and", "or", "xor", "shl", "shr"):
            return self.binary("ashr" if op == "shr" else op, *args)
        if op in COMPARISONS:
            ordered = f"fcmp {'u' if op == 'ne' else 'o'}{op}"
            return self.binary(ordered if real else f"icmp {'s' * (op[0] in 'lg')}{op}", *args)
        if op in ("min", "max"):
            if not real:
                return self.intrinsic(f"s{op}", *args)
            return self.select(
                self.binary(f"fcmp o{'gt' if op == 'min' else 'lt'}", *args), args[1], x
            )
        if op in ("neg", "abs") and not real:
            negated = self.binary("sub", constant(0, element, x.width), x)
            return negated if op == "neg" else self.intrinsic("smax", x, negated)
        if op == "signed":
            return self._signed(*args)
        if op == "neg":
            return self.let(f"fneg {x}", element, x.width)
        if op == "select":
            return self.select(*args)
        if op == "bitcast":
            return self.cast(op, x, element)
        if op == "convert" and element == "i32":
            name = f"llvm.lrint.{x._replace(element='i32').suffix}.{x.suffix}"
            return self.call(name, args, element, x.width)
        if op == "convert":
            return self.cast(
                {"i32": "sitofp", "float": "fpext", "double": "fptrunc"}[x.element], x, element
            )
        return self.intrinsic({"abs": "fabs", "sqrt": "sqrt", "fma": "fmuladd"}[op], *args)

    def _signed(self, x: Value, like: Value) -> Value:
        if self.extension == "avx2" and x.width == 8:
            return self.call("llvm.x86.avx2.psign.d", [x, like], "i32", 8)
        zero = constant(0, "i32", x.width)
        x = self.select(self.binary("icmp slt", like, 0), self.binary("sub", zero, x), x)
        return self.select(self.binary("icmp eq", like, 0), zero, x)


class Variable(NamedTuple):
    """A mutable local, which LLVM turns into a register."""

    function: Function
    pointer: Value
    element: str
    width: int

    def get(self) -> Value:
        return self.function.load(self.pointer, self.element, self.width)

    def set(self, x: Value) -> None:
        self.function.store(self.pointer, x)
