"""A Python function while it is being written: expressions, statements, and the text that they come to.

Whoever writes it makes one `Expr` for each operation. Those that nothing uses are left out of the text, and a short one
with a single use is nested there, so the text reads as a person would have written it.
"""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from lowering.text.syntax import ATOM

_NESTED_WIDTH = 64
_INDENT = "    "
_RESERVED = frozenset([*keyword.kwlist, "float", "libdevice", "range", "tl", "triton"])


class Kind(Enum):
    NOTATION = auto()
    """Spelled out wherever it is used."""
    PURE = auto()
    STATED = auto()
    """Has a line of its own, where it was made."""
    VARIABLE = auto()
    """A name that statements assign."""


@dataclass(eq=False)
class Expr:
    kind: Kind
    template: str = ""
    """With a field for each operand. `{:7}` puts brackets round one that binds less tightly than precedence 7."""
    operands: tuple[Expr, ...] = ()
    precedence: int = ATOM
    name: str = ""


@dataclass(eq=False)
class _Line:
    template: str
    operands: tuple[Expr, ...]
    body: _Suite | None = None


_Suite: TypeAlias = list[Expr | _Line]


class _Text(NamedTuple):
    text: str
    precedence: int = ATOM

    def __format__(self, least: str) -> str:
        return f"({self.text})" if self.precedence < int(least or 0) else self.text


class Code:
    def __init__(self) -> None:
        self.block: _Suite = []

    def term(self, kind: Kind, template: str, operands: Iterable[Expr] = (), precedence: int = ATOM) -> Expr:
        made = Expr(kind, template, tuple(operands), precedence)
        if kind is not Kind.NOTATION:
            self.block.append(made)
        return made

    def statement(self, template: str, *operands: Expr) -> None:
        self.block.append(_Line(template, operands))

    @contextmanager
    def under(self, template: str, *operands: Expr) -> Iterator[None]:
        """What is written inside is the body of that statement."""
        outer, self.block = self.block, []
        outer.append(_Line(template, operands, self.block))
        yield
        self.block = outer

    def function(self, name: str, parameters: Iterable[Expr]) -> str:
        layout = _Listing(self.block, name)
        head = f"def {name}({', '.join(layout.text(own).text for own in parameters)}):"
        return "\n".join([head, *layout.lines(self.block), ""])


class _Listing:
    def __init__(self, top: _Suite, name: str) -> None:
        self.uses: Counter[Expr] = Counter()
        self.count(top)
        self.texts: dict[Expr, _Text] = {}
        self.taken, self.tried = {*_RESERVED, name}, Counter[str]()

    def count(self, block: _Suite) -> None:
        own = set(block)

        def use(terms: Iterable[Expr]) -> None:
            for term in terms:
                if term.kind is Kind.NOTATION:
                    use(term.operands)
                else:  # nesting a value in an inner block would compute it there
                    self.uses[term] += 1 if term in own else 2

        for line in reversed(block):
            if isinstance(line, _Line) and line.body is not None:
                self.count(line.body)
            if isinstance(line, _Line) or self.uses[line]:
                use(line.operands)

    def named(self, term: Expr) -> _Text:
        """No name is used twice, since Triton would take it for a variable that a loop carries."""
        stem = re.sub(r"[^0-9A-Za-z]+", "_", term.name).lstrip("_0123456789")
        name = stem
        while not name or name in self.taken:
            self.tried[stem] += 1
            name = f"{stem}_{self.tried[stem] + 1}" if stem else f"t{self.tried[stem]}"
        self.taken.add(name)
        self.texts[term] = _Text(name)
        return self.texts[term]

    def spelled(self, line: Expr | _Line) -> str:
        return line.template.format(*map(self.text, line.operands))

    def text(self, term: Expr) -> _Text:
        if term.kind is Kind.NOTATION:
            return _Text(self.spelled(term), term.precedence)
        return self.texts.get(term) or self.named(term)

    def lines(self, block: _Suite) -> list[str]:
        out: list[str] = []
        for line in block:
            if isinstance(line, _Line):
                out += [self.spelled(line), *(self.lines(line.body) if line.body is not None else ())]
            elif self.uses[line]:
                text = self.spelled(line)
                if line.kind is Kind.PURE and self.uses[line] == 1 and not line.name and len(text) <= _NESTED_WIDTH:
                    self.texts[line] = _Text(text, line.precedence)
                else:
                    out.append(f"{self.named(line)} = {text}")
        return [_INDENT + line for line in out or ["pass"]]
