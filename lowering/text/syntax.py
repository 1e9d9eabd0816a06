"""The spellings on which the printer and the parser agree."""

from __future__ import annotations

import re

from lowering.ir.types import BOOL, F32, INDEX, DType

VERSION = 1
FIRST_LINE = f"intent plan {VERSION}"

COMPARISON, PREFIX, ATOM = 1, 8, 9
INFIX = {
    "lt": ("<", COMPARISON), "le": ("<=", COMPARISON), "eq": ("==", COMPARISON),
    "or": ("|", 2), "xor": ("^", 3), "and": ("&", 4), "shl": ("<<", 5), "shr": (">>", 5),
    "add": ("+", 6), "sub": ("-", 6), "mul": ("*", 7), "div": ("/", 7), "floordiv": ("//", 7), "mod": ("%", 7),
}  # fmt: skip
"""Each operator's sign and precedence, which are Python's."""
UNARY = {"neg": "-", "not": "~"}

MASKS = {
    "load": {0: "where"},
    "store": {1: "where"},
    "take": {1: "where"},
    "put": {2: "where"},
    "contract": {2: "left_live", 3: "right_live"},
}
"""Arguments, by position, that are written as keywords and left out when they are `true`."""
REGIONS = {"fold": ("summarize", "combine"), "while": ("test", "body")}
ITERATORS = {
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
