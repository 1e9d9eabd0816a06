"""What can be known of an access before it runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.lengths import is_under
from lowering.analysis.patterns import stays_near
from lowering.cpus import Cpu
from lowering.ir.intervals import lower
from lowering.ir.nodes import Node, buffer_of, cached, constant
from lowering.ir.shapes import varying
from lowering.ir.types import INDEX, Buffer, Dim
from lowering.ops.access import access, indexed_shape
from lowering.ops.dynamic import true_shape
from lowering.simplify.linear import Linear, affine, coordinate_axis, linear
from lowering.thresholds import NEAR


def strides_of(buffer: Buffer) -> list[Linear]:
    """Each is a number, or a multiple of one product of dynamic lengths."""
    shape, found = true_shape(buffer), []
    for later in (shape[axis + 1 :] for axis in range(len(shape))):
        number = math.prod(length for length in later if isinstance(length, int))
        lengths = [length for length in later if isinstance(length, Node)]
        found.append(linear(functools.reduce(ops.MUL, lengths)) * number if lengths else Linear(number))
    return found


def _times(form: Linear, stride: Linear) -> Linear:
    total = form * stride.offset
    for length, number in stride.terms.items():
        with build.setting(simplifying=True):
            products = {atom * length: factor for atom, factor in form.terms.items()}
        total += (Linear(0, products) + Linear(0, {length: 1}) * form.offset) * number
    return total


def flattened(indices: Sequence[Node], strides: Sequence[int | Linear]) -> Linear:
    """The element's offset. A quotient and a remainder that a reshape made are joined again."""
    total = Linear()
    for index, stride in zip(indices, strides):
        total += linear(index) * stride if isinstance(stride, int) else _times(linear(index), stride)
    for atom, factor in list(total.terms.items()):
        if atom.op is ops.MOD and (period := constant(atom.args[1]) or 0) > 0:
            for other, own in total.terms.items():
                if other.op is ops.FLOORDIV and other.args == atom.args and own == factor * period:
                    total += linear(atom.args[0]) * factor - Linear(0, {atom: factor, other: own})
                    break
    return total


def step_along(offset: Linear, axis: int) -> int | None:
    """How far the offset moves from one element to the next along an axis, if always equally far."""
    moving = [(atom, factor) for atom, factor in offset.terms.items() if axis in varying(atom.shape)]
    return sum(factor for _, factor in moving) if all(coordinate_axis(atom) == axis for atom, _ in moving) else None


@cached
def offset_of(node: Node) -> Linear:
    return flattened(access(node)[1], strides_of(buffer_of(node)))


def contiguous_axis(node: Node, rank: int) -> int | None:
    """The dimension along which an access's elements lie side by side, or nearly."""
    offset = offset_of(node)
    steps = {axis: step_along(offset, axis) for axis in reversed(range(rank))}
    apart = {axis: NEAR * stays_near(offset, axis) if step is None else abs(step) for axis, step in steps.items()}
    return min((axis for axis, step in apart.items() if 0 < step <= NEAR), key=apart.__getitem__, default=None)


def following_dims(node: Node, shape: Sequence[int], most: int) -> list[int]:
    """The last few dimensions of an access, as long as their elements lie side by side and are at most so many."""
    found: list[int] = []
    for dim in reversed(varying(tuple(shape))):
        size = math.prod(shape[d] for d in found)
        if step_along(offset_of(node), dim) != size or size * shape[dim] > most:
            break
        found.insert(0, dim)
    return found


def field_of(load: Node, lane: int) -> tuple[Linear, int] | None:
    """If its lanes take one field each of neighbouring short records: the field's offset, and a record's length."""
    buffer, size = buffer_of(load), step_along(offset_of(load), lane) or 0
    for first in (
        range(1, len(buffer.shape)) if 1 < size <= NEAR and not buffer.symbols and buffer.dtype.bits > 8 else ()
    ):
        field = flattened(access(load)[1][first:], strides_of(buffer)[first:])
        if math.prod(buffer.shape[first:]) == size and step_along(field, lane) == 0:
            return (field, size) if field.bounds[0] >= 0 and field.bounds[1] < size else None
    return None


def is_woven(store: Node, shape: Sequence[int], lane: int) -> bool:
    """Whether it overwrites all the few fields of neighbouring records, with a record in each lane."""
    fields = [d for d in varying(tuple(shape)) if d > lane]
    if not isinstance(store.op, ops.Store) or store.op.combine is not None or buffer_of(store).dtype.bits <= 8:
        return False
    size = math.prod(shape[d] for d in fields)
    return bool(fields) and following_dims(store, shape, NEAR) == fields and step_along(offset_of(store), lane) == size


def masks_cheaply(bits: int, cpu: Cpu) -> bool:
    return bits >= 32 or cpu.has("avx512bw")


def shuffled_step(load: Node, axis: int | None, cpu: Cpu) -> int:
    """How far apart its elements lie along an axis, if so near that whole vectors are read and shuffled. Or 0."""
    step = 0 if axis is None else abs(step_along(offset_of(load), axis) or 0)
    return step if step <= NEAR and masks_cheaply(load.dtype.bits, cpu) else 0


@cached
def unproved(node: Node) -> list[tuple[Node, Dim]]:
    """The indices that may be out of bounds, with their lengths."""
    valid, indices = access(node)

    def is_inside(index: Node, length: Dim) -> bool:
        return (lower(index) >= 0 or is_under(-index, 1, valid)) and is_under(index, length, valid)

    return [pair for pair in zip(indices, indexed_shape(node)) if not is_inside(*pair)]


@cached
def is_never_kept(atom: Node) -> bool:
    """Of an index that stays near, a vector needs an element or two at most. Those are computed on the spot."""
    return any(stays_near(Linear(0, {atom: 1}), axis) for axis in varying(atom.shape))


def address_parts(node: Node) -> list[Node]:
    """The values that an access reads to find its elements."""
    valid, indices = access(node)
    forms = [*map(linear, indices), *([offset_of(node)] if isinstance(node.op, ops.Memory) else ())]
    atoms = dict.fromkeys(atom for form in forms for atom in form.terms if coordinate_axis(atom) is None)
    return [valid, *(atom for atom in atoms if not is_never_kept(atom))]


@cached
def are_edges(mask: Node) -> bool:
    """Whether it only compares indices that move evenly, so that it holds between any two places where it holds."""
    if mask.op is ops.AND:
        return all(map(are_edges, mask.args))
    return mask.op in (ops.LT, ops.LE) and all(arg.dtype is INDEX and affine(arg) for arg in mask.args)


def is_plain(load: Node) -> bool:
    """Whether a load is a mere pointer and strides."""
    offset = offset_of(load)
    regular = all(step_along(offset, axis) is not None for axis in range(load.rank))
    return regular and constant(load.args[0]) is True and not unproved(load)
