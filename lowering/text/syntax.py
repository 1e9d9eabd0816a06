"""The spellings on which the printer and the parser agree."""

from __future__ import annotations

import re

from lowering import ops
from lowering.ir.types import BOOL, F32, INDEX, DType

VERSION = 2
"""Format 2 added `copy`, and loops of stages. Every text of format 1 is also one of format 2."""
FIRST_LINE = f"intent plan {VERSION}"

COMPARISON, PREFIX, ATOM = 1, 8, 9
INFIX: dict[ops.Op, tuple[str, int]] = {
    ops.LT: ("<", COMPARISON), ops.LE: ("<=", COMPARISON), ops.EQ: ("==", COMPARISON),
    ops.OR: ("|", 2), ops.XOR: ("^", 3), ops.AND: ("&", 4), ops.SHL: ("<<", 5), ops.SHR: (">>", 5),
    ops.ADD: ("+", 6), ops.SUB: ("-", 6),
    ops.MUL: ("*", 7), ops.DIV: ("/", 7), ops.FLOORDIV: ("//", 7), ops.MOD: ("%", 7),
}  # fmt: skip
"""Each operator's sign and precedence, which are Python's."""
UNARY: dict[ops.Op, str] = {ops.NEG: "-", ops.NOT: "~"}

REGIONS = {"fold": ("summarize", "combine"), "while": ("test", "body")}
ITERATORS: dict[str, tuple[str, dict[str, bool]]] = {
    "grid": ("loop", {"grid": True, "parallel": True}),
    "parallel": ("loop", {"parallel": True}),
    "range": ("loop", {}),
    "chunks": ("sweep", {}),
}
"""What may follow `for ... in`: the op, and the attributes that the word stands for."""

KEYWORDS = frozenset(["_", "carry", "else", "false", "for", "if", "in", "inf", "nan", "None", "true", "with", "yield"])
UNNAMED = "_"
"""The name of a value that has a line of its own and no name from the author. It is shown as t1, t2, ..."""
NUMBERED = re.compile(r"t\d+")


def stem(name: str) -> str:
    """A name without the number that sets it apart from others: `total` for `total.2`."""
    return str(name).partition(".")[0]


def literal_dtype(value: bool | int | float) -> DType:
    """The type of a literal that has no typed operand beside it."""
    return BOOL if isinstance(value, bool) else INDEX if isinstance(value, int) else F32
