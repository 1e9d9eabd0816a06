"""Where an access goes: each index as a scalar, plus multiples of coordinates, plus whatever is left."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from lowering import build, ops
from lowering.analysis.predicates import conditions
from lowering.backends.accelerator.arrays import Arrays, Lengths, collapsed
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, buffer_of, cached
from lowering.ir.op import Array
from lowering.ir.shapes import varying
from lowering.ops.access import access, access_shape
from lowering.ops.movement import unviewed
from lowering.simplify.linear import Linear, coordinate_axis, linear


@dataclass(frozen=True)
class Index:
    """`base + sum(step * coordinate)`. In a plan the base is a node, and in a kernel an array or a number."""

    base: Any
    steps: Mapping[int, int]
    low: int
    high: int
    """Bounds of the base."""
    multiple: int = 1
    """A divisor of the base; 0 if the base is 0."""

    @property
    def scattered(self) -> list[int]:
        """The axes along which the base varies."""
        return varying(getattr(self.base, "shape", ()))

    @property
    def axes(self) -> set[int]:
        return {*self.steps, *self.scattered}

    @property
    def run(self) -> int | None:
        """The axis along which the index counts up by 1, if it does nothing else."""
        return next(iter(self.steps)) if list(self.steps.values()) == [1] and not self.scattered else None

    def bounds(self, shape: Lengths) -> tuple[int, int]:
        reaches = [step * (shape[axis] - 1) for axis, step in self.steps.items()]
        return self.low + sum(min(x, 0) for x in reaches), self.high + sum(max(x, 0) for x in reaches)

    def array(self, arrays: Arrays, shape: Lengths) -> Array:
        total = self.base
        for axis, step in self.steps.items():
            along = arrays.iota(shape, axis).astype(self.base.dtype)
            total = total + (along if step == 1 else along * step)
        return total

    def at(self, arrays: Arrays, shape: Lengths, axis: int, position: Array) -> Index:
        """The index at one position of an axis."""
        base, step = arrays.pick(self.base, axis, position), self.steps.get(axis, 0)
        base = base if varying(base.shape) else arrays.scalar(base)
        reach = step * (shape[axis] - 1)
        return Index(
            base + position.astype(base.dtype) * step if step else base,
            {k: own for k, own in self.steps.items() if k != axis},
            self.low + min(reach, 0),
            self.high + max(reach, 0),
            math.gcd(self.multiple, step),
        )


@dataclass(frozen=True)
class Place:
    shape: Lengths
    """Of the elements that are moved."""
    indices: tuple[Index, ...]
    lengths: Lengths
    """Of the array that is indexed."""

    @property
    def unused(self) -> list[int]:
        """The axes along which no index changes."""
        return [k for k in varying(self.shape) if all(k not in index.axes for index in self.indices)]

    def irregular(self) -> Iterator[int]:
        """The dimensions of the array that keep the access from being a slice."""
        uses = Counter(axis for index in self.indices for axis in index.axes)
        for dim, index in enumerate(self.indices):
            if index.axes and (index.run is None or uses[index.run] > 1):
                yield dim

    def colliding(self) -> Iterator[int]:
        """The dimensions that may send two elements to one address."""
        told: set[int] = set()
        for index in self.indices:
            reach, apart = 0, not index.scattered
            for axis, step in sorted(index.steps.items(), key=lambda item: abs(item[1])):
                reach, apart = reach + abs(step) * (self.shape[axis] - 1), apart and abs(step) > reach
            told |= index.axes if apart else set()
        return (dim for dim, index in enumerate(self.indices) if index.axes - told)

    def at(self, arrays: Arrays, axis: int, position: Array) -> Place:
        indices = tuple(index.at(arrays, self.shape, axis, position) for index in self.indices)
        return Place(collapsed(self.shape, [axis]), indices, self.lengths)

    def aimed(self, dim: int, target: Array) -> Place:
        """The access with one index replaced by a scalar that is in bounds."""
        indices = (*self.indices[:dim], Index(target, {}, 0, self.lengths[dim] - 1), *self.indices[dim + 1 :])
        return dataclasses.replace(self, indices=indices)

    def trimmed(self) -> Place:
        return dataclasses.replace(self, shape=collapsed(self.shape, self.unused))


def _index(node: Node) -> Index:
    base, steps = Linear(linear(node).offset), {}
    for atom, factor in linear(node).terms.items():
        if (axis := coordinate_axis(atom)) is not None and abs(factor) * cast(int, atom.shape[axis]) < 1 << 27:
            steps[axis] = factor
        else:
            base += Linear(0, {atom if varying(atom.shape) else build.view(atom, ()): factor})
    low, high = base.bounds
    if not steps:
        low, high = max(low, bounds(node)[0]), min(high, bounds(node)[1])
    return Index(base.node(), steps, low, high, math.gcd(base.offset, *base.terms.values()))


@cached
def place_of(node: Node) -> Place:
    """Of a `load`, `store`, `take` or `put`. The dimensions of a value that pass through get indices too."""
    lengths = buffer_of(node).shape if isinstance(node.op, ops.Memory) else node.args[0].shape
    indices = list(map(_index, access(node)[1]))
    indices += [Index(build.index(0), {k: 1} if n > 1 else {}, 0, 0, 0) for k, n in enumerate(lengths[len(indices) :])]
    return Place(cast(Lengths, access_shape(node)), tuple(indices), cast(Lengths, lengths))


def slacks(mask: Node) -> Iterator[Linear]:
    """Forms that are not negative wherever the mask is true."""
    for part in conditions(mask):
        test = unviewed(part)
        if test.op in (ops.LT, ops.LE) and test.args[0].dtype.is_integer:
            a, b = (build.view(x, part.op_as(ops.View).dims) if part is not test and x.rank else x for x in test.args)
            if isinstance(b.op, ops.Extent) and bounds(b.args[0])[0] > 0:
                b = b.args[0]
            yield linear(b) - linear(a) - Linear(int(test.op is ops.LT))


def unproved(node: Node) -> list[tuple[int, bool, bool]]:
    """Each dimension whose index may leave it where the access is valid: whether below, and whether above."""
    (valid, indices), found = access(node), []
    known = list(slacks(valid))
    for dim, (index, length) in enumerate(zip(indices, place_of(node).lengths)):
        form, (low, high) = linear(index), bounds(index)
        below = low < 0 and all((form - slack).bounds[0] < 0 for slack in known)
        above = high >= length and all((form + slack).bounds[1] >= length for slack in known)
        if below or above:
            found.append((dim, below, above))
    return found
