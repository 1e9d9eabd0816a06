"""Writing LLVM IR as text, which is several times quicker than building llvmlite's objects."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from lowering.ir.types import BOOL, F64, DType
from lowering.machine import LINE

STAGE_PARAMETERS = "(ptr noalias %buffers, ptr noalias %scratch, i64 %item)"


@dataclass(frozen=True)
class Register:
    """A register or a constant. One lane is a plain scalar."""

    text: str
    element: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(element: str, lanes: int) -> str:
    """How an overloaded intrinsic names a type."""
    short = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return short if lanes == 1 else f"v{lanes}{short}"


def register_element(dtype: DType) -> str:
    """A 16-bit float is held as the f32 of equal value."""
    return "i1" if dtype is BOOL else "double" if dtype is F64 else "float" if dtype.is_float else f"i{dtype.bits}"


def memory_element(dtype: DType) -> str:
    """How a buffer holds an element: a bool as a byte, and a 16-bit float as its bits."""
    return register_element(dtype) if not dtype.is_narrow else f"i{dtype.bits}"


def constant(number: float, element: str = "i64", lanes: int = 1) -> Register:
    if element in ("float", "double"):
        exact = number if element == "double" else struct.unpack("f", struct.pack("f", number))[0]
        text = f"0x{struct.unpack('Q', struct.pack('d', exact))[0]:016X}"
    elif element == "i1":
        text = "true" if number else "false"
    else:
        half = 1 << int(element[1:]) - 1
        text = str((int(number) + half) % (2 * half) - half)
    return Register(text if lanes == 1 else f"splat ({element} {text})", element, lanes)


def like(x: Register, number: Register | float) -> Register:
    """A number takes the type of `x`."""
    return number if isinstance(number, Register) else constant(number, x.element, x.lanes)


def integers(numbers: Sequence[int], element: str = "i32") -> Register:
    return Register("<" + ", ".join(f"{element} {number}" for number in numbers) + ">", element, len(numbers))


@dataclass(frozen=True)
class Variable:
    """A register that can be assigned, in any loop or branch."""

    f: LlvmFunction
    where: Register
    initial: Register

    def get(self) -> Register:
        return self.f.op(f"load {self.initial.type}, {self.where}", self.initial.element, self.initial.lanes)

    def set(self, value: Register) -> None:
        self.f.line(f"store {value}, {self.where}")

    def take(self) -> Register:
        """Its value, and it begins anew."""
        value = self.get()
        self.set(self.initial)
        return value


class LlvmFunction:
    """A function, and any that follow it in its module, written from top to bottom."""

    def __init__(self, header: str = f"void @stage{STAGE_PARAMETERS}") -> None:
        self.lines = [f"define {header} {{", "entry:"]
        self.block, self._entry = "entry", 1
        self.declarations: dict[str, None] = {}
        self._serials = itertools.count()

    def define(self, header: str) -> None:
        """Ends this function, and begins the next."""
        self.lines += ["}", f"define {header} {{"]
        self._entry = len(self.lines)
        self.enter("entry")

    def text(self) -> str:
        return "\n".join([*self.declarations, *self.lines, "}", ""])

    def line(self, text: str) -> None:
        self.lines.append("  " + text)

    def op(self, text: str, element: str, lanes: int = 1) -> Register:
        value = Register(f"%v{next(self._serials)}", element, lanes)
        self.line(f"{value.text} = {text}")
        return value

    def _on_stack(self, type: str) -> Register:
        """LLVM keeps such memory in registers if it can, provided that the function's entry allocates it."""
        where = Register(f"%v{next(self._serials)}", "ptr")
        self.lines[self._entry] += f"\n  {where.text} = alloca {type}, align {LINE}"
        return where

    def zeros(self, size: int) -> Register:
        where = self._on_stack(f"[{size} x i8]")
        self.declarations["declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)"] = None
        self.lines[self._entry] += f"\n  call void @llvm.memset.p0.i64({where}, i8 0, i64 {size}, i1 false)"
        return where

    def variable(self, initial: Register) -> Variable:
        where = self._on_stack(initial.type)
        self.lines[self._entry] += f"\n  store {initial}, {where}"
        return Variable(self, where, initial)

    def binary(self, instruction: str, a: Register, b: Register | float) -> Register:
        """`add`, `fmul`, `icmp slt` and the like."""
        return self.op(f"{instruction} {a}, {like(a, b).text}", "i1" if "cmp" in instruction else a.element, a.lanes)

    def convert(self, instruction: str, a: Register, element: str, lanes: int | None = None) -> Register:
        return self.op(f"{instruction} {a} to {type_of(element, lanes or a.lanes)}", element, lanes or a.lanes)

    def select(self, condition: Register, a: Register, b: Register) -> Register:
        return self.op(f"select {condition}, {a}, {b}", a.element, a.lanes)

    def call(self, name: str, args: Sequence[Register], element: str = "void", lanes: int = 1) -> Register:
        result = type_of(element, lanes)
        self.declarations[f"declare {result} @{name}({', '.join(arg.type for arg in args)})"] = None
        text = f"call {result} @{name}({', '.join(map(str, args))})"
        if element != "void":
            return self.op(text, element, lanes)
        self.line(text)
        return Register("", "void")

    def intrinsic(self, name: str, first: Register, *others: Register | float) -> Register:
        """An overloaded intrinsic whose result has the type of its first argument, such as `fma`."""
        args = [first, *(like(first, x) for x in others)]
        return self.call(f"llvm.{name}.{suffix(first.element, first.lanes)}", args, first.element, first.lanes)

    def any(self, mask: Register) -> Register:
        return mask if mask.lanes == 1 else self.call(f"llvm.vector.reduce.or.v{mask.lanes}i1", [mask], "i1")

    def shuffle(self, a: Register, b: Register | None, picks: Sequence[int]) -> Register:
        if len(picks) == 1:
            chosen = a if b is None or picks[0] < a.lanes else b
            return self.op(f"extractelement {chosen}, i32 {picks[0] % a.lanes}", a.element)
        return self.op(f"shufflevector {a}, {b or f'{a.type} poison'}, {integers(picks)}", a.element, len(picks))

    def splat(self, value: Register, lanes: int) -> Register:
        if value.lanes == lanes:
            return value
        if not value.text.startswith("%"):
            return Register(f"splat ({value})", value.element, lanes)
        one = self.op(f"insertelement {type_of(value.element, lanes)} poison, {value}, i32 0", value.element, lanes)
        return self.shuffle(one, None, [0] * lanes)

    def label(self) -> str:
        return f"b{next(self._serials)}"

    def enter(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def repeat(
        self,
        initial: Sequence[Register],
        test: Callable[[list[Register]], Register],
        body: Callable[[list[Register]], Sequence[Register]],
    ) -> list[Register]:
        """`while test(carried): carried = body(carried)`."""
        before, head, inside, after = self.block, self.label(), self.label(), self.label()
        self.line(f"br label %{head}")
        self.enter(head)
        first = len(self.lines)
        carried = [self.op(f"phi {x.type} [{x.text}, %{before}]", x.element, x.lanes) for x in initial]
        self.line(f"br {test(carried)}, label %{inside}, label %{after}")
        self.enter(inside)
        for position, value in enumerate(body(carried)):
            self.lines[first + position] += f", [{value.text}, %{self.block}]"
        self.line(f"br label %{head}")
        self.enter(after)
        return carried

    def count(
        self,
        begin: Register | int,
        end: Register | int,
        step: int,
        initial: Sequence[Register],
        body: Callable[[Register, list[Register]], Sequence[Register] | None],
    ) -> list[Register]:
        """`for i in range(begin, end, step): carried = body(i, carried)`."""
        if isinstance(begin, int) and isinstance(end, int) and end - begin <= step:
            return list(body(constant(begin), list(initial)) or ()) if begin < end else list(initial)

        def advance(values: list[Register]) -> list[Register]:
            following = body(values[0], values[1:]) or ()
            return [self.binary("add nsw", values[0], step), *following]

        start = begin if isinstance(begin, Register) else constant(begin)
        return self.repeat([start, *initial], lambda values: self.binary("icmp slt", values[0], end), advance)[1:]

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        inside, after = self.label(), self.label()
        self.line(f"br {condition}, label %{inside}, label %{after}")
        self.enter(inside)
        yield
        self.line(f"br label %{after}")
        self.enter(after)

    def branch(
        self, condition: Register, taken: Callable[[], Sequence[Register]], otherwise: Callable[[], Sequence[Register]]
    ) -> list[Register]:
        labels, after, ends = (self.label(), self.label()), self.label(), []
        self.line(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, body in zip(labels, (taken, otherwise)):
            self.enter(label)
            ends.append((body(), self.block))
            self.line(f"br label %{after}")
        self.enter(after)
        (first, here), (second, there) = ends
        return [
            self.op(f"phi {a.type} [{a.text}, %{here}], [{b.text}, %{there}]", a.element, a.lanes)
            for a, b in zip(first, second, strict=True)
        ]
