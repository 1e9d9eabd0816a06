"""From the syntax tree of an expression to a node: the inverse of `spelling`."""

from __future__ import annotations

import dataclasses
import difflib
import json
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from lowering import build, ops
from lowering.analysis.verifier import check_signature, check_size, is_inside
from lowering.errors import IntentError, Source, require
from lowering.ir.nodes import Node
from lowering.ir.types import BOOL, DTYPES, INDEX, Buffer, DType, Shape, Type
from lowering.ops.reductions import REDUCTIONS
from lowering.text.attributes import OPS, make_op
from lowering.text.grammar import Document, Syntax
from lowering.text.syntax import INFIX, UNARY, literal_dtype

Numeral: TypeAlias = bool | int | float

MAX_NESTING = 400
MAX_CHAIN = 10_000
"""Operations that each depend on the one before. Analyses recurse along such chains."""
_LONGEST_NUMBER = 40
_WORDS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan, "None": None}
_SIGNS = {sign: op for op, (sign, _) in INFIX.items()}
_MIRRORED = {">": ops.LT, ">=": ops.LE}
_COMBINES = {word: combine for combine, word in REDUCTIONS.items()}
_UNCALLABLE = (ops.Const, ops.Param, ops.Result, ops.Memory, ops.Cast, ops.Reduce, ops.Control)
"""These have forms of their own."""


def _is_a(name: str, kinds: type | tuple[type, ...]) -> bool:
    found = OPS[name]
    return issubclass(found if isinstance(found, type) else type(found), kinds)


_CALLABLE = [*(name for name in OPS if not _is_a(name, _UNCALLABLE)), *_COMBINES]


class _Placed(IntentError):
    """An error that already shows its line and column."""


def _suggestion(name: str, known: Sequence[str]) -> str:
    near = difflib.get_close_matches(name, known, 1)
    return f"; did you mean '{near[0]}'?" if near else ""


def _literal(value: Numeral, dtype: DType) -> Node:
    if dtype.is_float:
        fits = not isinstance(value, bool)
    else:
        fits = type(value) is (bool if dtype is BOOL else int) and dtype.limits[0] <= value <= dtype.limits[1]
    require(fits, f"{str(value).lower()} is not a value of {dtype}")
    return build.const(value, dtype)


class Expressions:
    """Reads expressions, given what the names in scope stand for."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.scope: ChainMap[str, Node | Buffer] = ChainMap()
        self.depth = 0

    @contextmanager
    def at(self, tree: Syntax) -> Iterator[None]:
        """Errors inside point at `tree`, unless they point at a part of it."""
        self.depth += 1
        try:
            require(self.depth <= MAX_NESTING, "this nests too deeply")
            with build.setting(source=Source(self.document.name, tree.meta.line)):
                yield
        except _Placed:
            raise
        except IntentError as error:
            raise _Placed(self.document.error(error.message, tree.meta.line, tree.meta.column).message) from None
        finally:
            self.depth -= 1

    def lookup(self, name: str) -> Node | Buffer:
        if name not in self.scope:
            raise IntentError(f"'{name}' is not defined here{_suggestion(name, list(self.scope))}")
        return self.scope[name]

    def emit(self, op: ops.Op, args: Sequence[Node]) -> Node:
        check_signature(op, args)
        if isinstance(op, ops.Indexing):
            indices = args[op.mask_position + 1 :]
            is_proved = all(x.dtype is INDEX for x in indices) and is_inside(indices, args[0].shape)
            op = dataclasses.replace(op, inside=is_proved)
        node = build.emit(op, *args)
        require(node.depth <= MAX_CHAIN, f"more than {MAX_CHAIN} operations depend on each other in a row")
        for type in node.types:
            check_size(type.shape, "this value")
        return node

    def attribute(self, tree: Syntax) -> Any:
        with self.at(tree):
            first = tree.children[0] if tree.children else ""
            if tree.data == "tuple":
                return tuple([self.attribute(part) for part in tree.children])
            if tree.data == "name" and first in DTYPES:
                return DTYPES[first]
            if (number := self.number(tree)) is not None:
                return number
            require(tree.data == "literal", "an attribute is a number, a string, a dtype, None, or a tuple of them")
            try:
                return None if first == "None" else json.loads(first)
            except ValueError:
                raise IntentError("this string has a bad escape or a control character") from None

    def number(self, tree: Syntax) -> Numeral | None:
        """The value of a literal, with its sign."""
        negative = tree.data == "prefix" and tree.children[0] == "-"
        tree = tree.children[1] if negative else tree
        if tree.data != "literal":
            return None
        (token,) = tree.children
        value = _WORDS.get(token)
        if token.type in ("INT", "FLOAT"):
            require(len(token) <= _LONGEST_NUMBER, "this number is too long")
            value = int(token) if token.type == "INT" else float(token)
        if negative:
            return None if value is None or isinstance(value, bool) else -value
        return value

    def shape(self, tree: Syntax | None) -> Shape:
        if tree is None:
            return ()
        with self.at(tree):
            require(tree.data == "shape", "expected a shape, such as [64, 128]")
            return tuple([self.length(part) for part in tree.children])

    def length(self, tree: Syntax) -> Any:
        """`N <= 512` is a dynamic length."""
        if tree.data == "infix" and tree.children[1] == "<=" and tree.children[0].data == "name":
            with self.at(tree):
                most = self.number(tree.children[2])
                require(type(most) is int, "a dynamic length is a symbol and the end of its bucket, as in N <= 512")
                return self.emit(ops.Length(str(tree.children[0].children[0]), int(most or 0)), [])
        node = self.value(tree)
        length = build.dim(node)
        with self.at(tree):
            valid = node.type == Type(INDEX) and (isinstance(length, Node) or length >= 0)
            require(valid, "a length is a scalar index, and not negative")
        return length

    def type(self, tree: Syntax) -> Type:
        name, shape = tree.children
        with self.at(tree):
            require(name in DTYPES, f"there is no dtype '{name}'; there are: {', '.join(DTYPES)}")
            return Type(DTYPES[name], self.shape(shape))

    def arguments(self, op: str, parts: Sequence[Syntax]) -> tuple[list[Syntax], dict[int, Node], dict[str, Any]]:
        """The positional arguments, unread; the masks by position; and the attributes."""
        plain: list[Syntax] = []
        keywords = OPS[op].masks if op in OPS else {}
        masks = dict.fromkeys(keywords, build.const(True, BOOL))
        positions = {keyword: position for position, keyword in keywords.items()}
        written: dict[str, Any] = {}
        seen: set[str] = set()
        for part in parts:
            with self.at(part):
                if part.data != "keyword":
                    require(not seen, "a positional argument follows a keyword")
                    plain.append(part)
                    continue
                name, value = str(part.children[0]), part.children[1]
                require(name not in seen, f"{name} is given twice")
                require(name != "inside", "a text cannot promise inside: it is proved, or checked at run time")
                seen.add(name)
                if name in positions:
                    masks[positions[name]] = self.value(value)
                else:
                    written[name] = self.attribute(value)
        return plain, masks, written

    def value(self, tree: Syntax) -> Node:
        with self.at(tree):
            if (number := self.number(tree)) is not None:
                return _literal(number, literal_dtype(number))
            node = self._compound(tree)
            require(len(node.types) == 1, f"{node.op} gives no value")
            return node

    def _compound(self, tree: Syntax) -> Node:
        parts = tree.children
        match tree.data:
            case "name":
                found = self.lookup(parts[0])
                if isinstance(found, Buffer):
                    raise IntentError(f"'{parts[0]}' is a buffer: load from it with {parts[0]}[...]")
                return found
            case "group":
                return self.value(parts[0])
            case "prefix":
                return self.elementwise(next(op for op, sign in UNARY.items() if sign == parts[0]), parts[1:])
            case "infix" if parts[1] in _MIRRORED:
                return self.elementwise(_MIRRORED[parts[1]], [parts[2], parts[0]])
            case "infix":
                return self.elementwise(_SIGNS[parts[1]], [parts[0], parts[2]])
            case "call":
                return self.call(tree)
            case "subscript":
                buffer = self.buffer(parts[0])
                return self.view(self.value(parts[0]), parts[1:]) if buffer is None else self.access(buffer, parts[1:])
        raise IntentError("expected a value")

    def elementwise(self, op: ops.Op, parts: Sequence[Syntax]) -> Node:
        """A bare literal takes the type of the operands beside it."""
        assert isinstance(op, ops.Elementwise)
        numbers = [self.number(part) if k >= op.conditions else None for k, part in enumerate(parts)]
        if isinstance(op, ops.CustomJVP):  # the operands of a rule may be masks
            numbers = [None if isinstance(number, bool) else number for number in numbers]
        operands = [self.value(part) if number is None else number for part, number in zip(parts, numbers)]
        dtype = next((x.dtype for x in operands[op.conditions :] if isinstance(x, Node)), None)
        return self.emit(op, [x if isinstance(x, Node) else _literal(x, dtype or literal_dtype(x)) for x in operands])

    def call(self, tree: Syntax) -> Node:
        name = str(tree.children[0])
        plain, masks, written = self.arguments(name, tree.children[1:])
        if name in DTYPES:
            require(len(plain) == 1 and not written, f"{name} takes one operand")
            if (number := self.number(plain[0])) is not None:
                return _literal(number, DTYPES[name])
            return self.emit(ops.Cast(DTYPES[name]), [self.value(plain[0])])
        if name not in _CALLABLE:
            raise IntentError(f"there is no operation '{name}'{_suggestion(name, _CALLABLE)}")
        implied: dict[str, Any] = {}
        if name in _COMBINES:
            name, implied["combine"] = ops.Reduce.name, _COMBINES[name]
        elif _is_a(name, ops.Shaped):
            is_span = _is_a(name, ops.Span)
            require(len(plain) == 2, f"{name} takes a value and a {'length' if is_span else 'shape'}")
            implied["shape"] = (self.length(plain.pop()),) if is_span else self.shape(plain.pop())
        elif _is_a(name, ops.Contract):
            require(len(plain) == 3, "contract takes its labels and two values")
            written["spec"] = self.attribute(plain.pop(0))
        op = make_op(name, written, **implied)
        if isinstance(op, ops.Elementwise):
            return self.elementwise(op, plain)
        args = [self.value(part) for part in plain]
        for position, mask in masks.items():
            require(position <= len(args), f"{name} has too few operands")
            args.insert(position, mask)
        return self.emit(op, args)

    def view(self, x: Node, parts: Sequence[Syntax]) -> Node:
        dims: list[int | None] = []
        passed = 0
        for part in parts:
            word = part.children[0] if part.data in ("whole", "literal") else None
            require(word in (":", "0", "None"), "a value takes only :, None and 0 as subscripts; use take for others")
            dims += [] if word == "0" else [passed if word == ":" else None]
            passed += word != "None"
        require(passed == x.rank, f"{passed} subscripts for {x.type}")
        return self.emit(ops.View(tuple(dims)), [x])

    def buffer(self, tree: Syntax) -> Buffer | None:
        found = self.scope.get(tree.children[0]) if tree.data == "name" else None
        return found if isinstance(found, Buffer) else None

    def indices(self, buffer: Buffer, parts: Sequence[Syntax]) -> list[Node]:
        """Each slice, and each None, takes the next dimension of the result."""
        units = [k for k, part in enumerate(parts) if part.data == "literal" and part.children[0] == "None"]
        axes = [k for k, part in enumerate(parts) if k in units or part.data in ("whole", "slice")]
        given = [(k, part) for k, part in enumerate(parts) if k not in units]
        rank = len(buffer.shape)
        require(len(given) == rank, f"{len(given)} indices for '{buffer.name}', of rank {rank}")
        require(not units or len(axes) > len(units), "None needs a slice beside it")
        indices = []
        for (k, part), whole in zip(given, buffer.shape):
            if k not in axes:
                indices.append(self.value(part))
                continue
            start = build.index(0) if part.data == "whole" else self.value(part.children[0])
            length = whole if part.data == "whole" else self.length(part.children[1])
            indices.append(build.along(self.emit(ops.Span((length,)), [start]), axes.index(k), len(axes)))
        return indices

    def access(self, buffer: Buffer, parts: Sequence[Syntax], stored: Node | None = None, adds: bool = False) -> Node:
        name = ops.Load.name if stored is None else ops.Store.name
        plain, masks, written = self.arguments(name, parts)
        op = make_op(name, written, buffer=buffer, **({"combine": ops.ADD} if adds else {}))
        return self.emit(op, [*([] if stored is None else [stored]), *masks.values(), *self.indices(buffer, plain)])
