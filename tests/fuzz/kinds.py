"""The kinds of value in a random kernel, and the words for its shapes."""

FLOAT, EXACT, INT, BOOL = "float", "exact", "int", "bool"
"""An exact float is one that every back end must give to the bit, so it may be compared or cast to an integer."""
RAGGED = "R"
"""The one axis whose length is known only at run time. Its arrays have the length N."""


def items(parts):
    return "(" + "".join(f"{part}, " for part in parts).rstrip() + ")"


def replaced(shape, position, *dims):
    return (*shape[:position], *dims, *shape[position + 1 :])
