"""Accesses as boxes of a buffer, which is all that the copy engine (TMA) moves. Outside the buffer it reads zeros."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from lowering import ops
from lowering.analysis.predicates import conditions
from lowering.analysis.rounding import is_cleared
from lowering.backends.accelerator.places import Index, place_of, slacks, unproved
from lowering.backends.accelerator.stages import source_of
from lowering.backends.gpu.rules import ROW_BYTES, TILE_ROWS
from lowering.errors import Unsupported
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, buffer_of, cached, canonical_order
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, BOOL, F16, F32, I32, DType
from lowering.ops.access import access
from lowering.simplify.linear import Linear, linear


@dataclass(frozen=True)
class CopyBox:
    node: Node
    indices: tuple[Index, ...]
    axes: tuple[int, ...]
    """The dimensions of the buffer along which the box is longer than 1."""
    lengths: tuple[int, ...]
    """Along those."""
    is_transposed: bool
    """Whether the value has those two in the other order."""
    mask: tuple[Node, ...]
    """The conditions of the access that say more than that it ends with the buffer."""

    def ends(self) -> list[int]:
        """For each dimension of the buffer, how far the box may reach."""
        lengths = dict(zip(self.axes, self.lengths))
        return [index.high + lengths.get(dim, 1) for dim, index in enumerate(self.indices)]


def _ends_with_buffer(condition: Node, node: Node) -> bool:
    ends = (Linear(length - 1) - linear(index) for index, length in zip(access(node)[1], buffer_of(node).shape))
    return any(end in list(slacks(condition)) for end in ends)


@cached
def box_of(node: Node) -> CopyBox:
    """Of a load or a store."""
    place, name = place_of(node), buffer_of(node).name
    axes = tuple(dim for dim, index in enumerate(place.indices) if index.axes)
    runs = [cast(int, place.indices[dim].run) for dim in axes]
    if any(True for _ in place.irregular()) or sorted(runs) != varying(place.shape):
        raise Unsupported(f"this {node.op} of '{name}' is no box of it", source_of([node]))
    if unproved(node) or any(bounds(index)[0] < 0 for index in access(node)[1]):
        raise Unsupported(f"this {node.op} of '{name}' is not proved to be within bounds", source_of([node]))
    mask = (own for own in conditions(access(node)[0]) if not _ends_with_buffer(own, node))
    lengths = tuple(place.shape[run] for run in runs)
    return CopyBox(node, place.indices, axes, lengths, runs != sorted(runs), tuple(sorted(mask, key=canonical_order)))


def passed_as(dtype: DType) -> DType:
    """The type in which a kernel reads or writes an array. Registers have no layout for the bytes of booleans."""
    return I32 if dtype is BOOL else dtype


def check_copyable(box: CopyBox) -> None:
    buffer = buffer_of(box.node)
    per_row = ROW_BYTES // passed_as(buffer.dtype).bytes
    units = [TILE_ROWS, per_row][-len(box.axes) :]
    is_aligned = all(
        box.indices[dim].multiple % unit == 0 and length % unit == 0
        for dim, length, unit in zip(box.axes, box.lengths, units)
    )
    if not is_aligned or box.axes[-1] != len(buffer.shape) - 1 or len(buffer.shape) > 5:
        raise Unsupported(f"this block of '{buffer.name}' is not aligned for the copy engine", source_of([box.node]))


def keeps_order(view: Node) -> bool:
    """Whether a view only adds or drops dimensions of 1."""
    longer = varying(view.args[0].shape)
    return [dim for dim in view.op_as(ops.View).dims if dim in longer] == longer


def loaded(operand: Node) -> Node | None:
    """The load of a 16-bit matrix that an operand is, but for widening and for clearing what is zero already."""
    if operand.op is ops.SELECT and is_cleared(operand):
        return loaded(operand.args[1])
    is_widened = isinstance(operand.op, ops.Cast) and operand.dtype is F32
    if is_widened or (isinstance(operand.op, ops.View) and keeps_order(operand)):
        return loaded(operand.args[0])
    is_plain = isinstance(operand.op, ops.Load) and not box_of(operand).mask
    return operand if is_plain and operand.dtype in (BF16, F16) else None
