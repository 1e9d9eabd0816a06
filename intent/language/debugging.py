"""Looking at values."""

from __future__ import annotations

from typing import Any

from intent.tracing import trees
from intent.tracing.tensor import Tensor
from lowering import build, ops


def print(*values: Any, **named: Any) -> None:
    """Show real values when the reference back end runs this line. Other back ends leave it out."""
    words, nodes = [], []
    for value in (*values, named):
        for name, leaf in trees.leaves(value).items():
            shown = "{}" if isinstance(leaf, Tensor) else str(leaf).replace("{", "{{").replace("}", "}}")
            words.append(f"{name}={shown}" if name else shown)
            nodes += [leaf.node] if isinstance(leaf, Tensor) else []
    build.emit(ops.Print(" ".join(words)), *nodes)
