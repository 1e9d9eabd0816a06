"""What only the reference does: showing values, and checking promises."""

from __future__ import annotations

from typing import Any

from intent.tracing import trees
from intent.tracing.domain import Domain
from intent.tracing.indexing import Reference
from intent.tracing.scopes import fail
from intent.tracing.tensor import Tensor, axis_of, tensor
from lowering import build, ops
from lowering.ir.types import INDEX


def print(*values: Any, **named: Any) -> None:
    """Show real values when the reference back end runs this line. Other back ends leave it out."""
    words, nodes = [], []
    for value in (*values, named):
        for name, leaf in trees.leaves(value).items():
            shown = "{}" if isinstance(leaf, Tensor) else str(leaf).replace("{", "{{").replace("}", "}}")
            words.append(f"{name}={shown}" if name else shown)
            nodes += [leaf.node] if isinstance(leaf, Tensor) else []
    build.emit(ops.Print(" ".join(words)), *nodes)


def assume_in_bounds(index: Any, view: Any, axis: int) -> None:
    """A promise that every `index` lies within that axis of `view`. No back end relies on it."""
    places, view = index.coordinates() if isinstance(index, Domain) else tensor(index).node, tensor(view)
    if not places.dtype.is_integer:
        fail(f"an index must be an integer, not {places.dtype}")
    axis = axis_of(axis, view.ndim)
    name = f"'{view.buffer.name}'" if isinstance(view, Reference) else "this value"
    length = build.cast(tensor(view.shape[axis]).node, INDEX)
    build.emit(ops.Assume(f"axis {axis} of {name}"), build.cast(places, INDEX), length)
