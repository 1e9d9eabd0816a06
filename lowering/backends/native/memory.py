"""Moving one vector to or from memory. A masked lane touches nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lowering.backends.native.llvm import LlvmFunction, Register, constant, integers, like, suffix, type_of

SCRATCH = Register("%scratch", "ptr")
NOWHERE = Register("%nowhere", "ptr")
"""Where an access goes whose lanes are all masked off together. It is no part of the scratch, so that LLVM can still
keep a carried value in registers."""
RESERVED = 512
"""The bytes of the widest access."""


def buffer_pointer(f: LlvmFunction, position: int) -> Register:
    """Of one of the buffers that a stage is given."""
    return f.op(f"load ptr, {f.op(f'getelementptr ptr, ptr %buffers, i64 {position}', 'ptr')}", "ptr")


def _fenced(f: LlvmFunction, value: Register) -> Register:
    """Hides from a masked store that its integers were narrowed. The fence takes no instruction.

    On AVX-512, LLVM 22 joins the two. If it then finds that the mask leaves one lane, it stores that at its old width.
    """
    if value.element not in ("i8", "i16", "i32"):
        return value
    bits = int(value.element[1:])
    whole = f.shuffle(value, None, [k % value.lanes for k in range(max(value.lanes, 128 // bits))])
    floats = f.intrinsic("arithmetic.fence", f.convert("bitcast", whole, "float", whole.lanes * bits // 32))
    return f.shuffle(f.convert("bitcast", floats, value.element, whole.lanes), None, range(value.lanes))


def _pieces(mask: Register | None) -> list[range]:
    """Whole vectors that cover just the lanes of a constant mask, if it leaves the first few. The two may overlap."""
    count = mask.text.count("i1 1") if mask else 0
    if not mask or not count or mask != integers([int(k < count) for k in range(mask.lanes)], "i1"):
        return []
    side = 1 << count.bit_length() - 1
    rest = count - side and 1 << (count - side - 1).bit_length()
    return [piece for piece in (range(side), range(count - rest, count)) if piece]


def woven(f: LlvmFunction, vectors: Sequence[Register]) -> Iterator[Register]:
    """As many vectors, which hold the first element of each, then the second of each, and so on."""
    lanes, count = vectors[0].lanes, len(vectors)
    for start in range(0, lanes * count, lanes):
        places = [divmod(start + k, count) for k in range(lanes)]
        found = f.shuffle(vectors[0], None, [lane for lane, _ in places])
        for own, vector in enumerate(vectors[1:], 1):
            found = f.shuffle(found, vector, [lanes + lane if x == own else k for k, (lane, x) in enumerate(places)])
        yield found


@dataclass(frozen=True)
class VectorAddress:
    """`lanes` elements that start at one pointer and lie `step` apart, or that each have a pointer."""

    where: Register
    element: str
    lanes: int
    step: int = 1

    def read(self, f: LlvmFunction, mask: Register | None) -> Register:
        if self.step != 1:
            wide, places = self._window(f)
            return f.shuffle(wide.read(f, wide._spread(f, mask, places)), None, places)
        if (where := self._unmasked(f, mask)) is not None:
            return f.op(f"load {type_of(self.element, self.lanes)}, {where}, align 1", self.element, self.lanes)
        name, args = self._masked(f, "gather" if self.where.lanes > 1 else "load", mask)
        return f.call(name, [*args, constant(0, self.element, self.lanes)], self.element, self.lanes)

    def write(self, f: LlvmFunction, mask: Register | None, value: Register) -> None:
        if self.step != 1:
            wide, places = self._window(f)
            wide.write(f, wide._spread(f, mask, places), wide._spread(f, value, places))
        elif (where := self._unmasked(f, mask)) is not None:
            f.line(f"store {value}, {where}, align 1")
        elif self.where.lanes == 1 and (pieces := _pieces(mask)):
            for piece in pieces:
                where = f.op(f"getelementptr {self.element}, {self.where}, i64 {piece.start}", "ptr")
                f.line(f"store {f.shuffle(value, None, piece)}, {where}, align 1")
        else:
            name, args = self._masked(f, "scatter" if self.where.lanes > 1 else "store", mask)
            f.call(name, [value if self.where.lanes > 1 else _fenced(f, value), *args])

    def _unmasked(self, f: LlvmFunction, mask: Register | None) -> Register | None:
        if self.where.lanes > 1 or (mask is not None and mask.lanes > 1):
            return None
        return self.where if mask is None else f.select(mask, self.where, NOWHERE)

    def _masked(self, f: LlvmFunction, kind: str, mask: Register | None) -> tuple[str, list[Register]]:
        name = f"llvm.masked.{kind}.{suffix(self.element, self.lanes)}.{suffix('ptr', self.where.lanes)}"
        return name, [self.where, constant(1, "i32"), f.splat(mask or constant(1, "i1"), self.lanes)]

    def _window(self, f: LlvmFunction) -> tuple[VectorAddress, list[int]]:
        """The run of neighbours that holds the elements, and where they lie in it."""
        places = [k * self.step - min(0, (self.lanes - 1) * self.step) for k in range(self.lanes)]
        first = f.op(f"getelementptr {self.element}, {self.where}, i64 {-places[0]}", "ptr")
        return VectorAddress(first, self.element, 1 << max(places).bit_length()), places

    def _spread(self, f: LlvmFunction, value: Register | None, places: list[int]) -> Register:
        """A vector at these places among zeros. None is a mask that leaves every lane."""
        value = f.splat(value or constant(1, "i1"), len(places))
        picks = [places.index(k) if k in places else len(places) for k in range(self.lanes)]
        return f.shuffle(value, like(value, 0), picks)


@dataclass(frozen=True)
class Shuffled:
    """Elements at known `places` from one pointer. They move as a few runs of neighbours, the *windows*."""

    where: Register
    element: str
    lanes: int
    places: tuple[int, ...]
    """Of the live lanes."""

    @functools.cached_property
    def windows(self) -> list[range]:
        found, left = [], sorted(self.places)
        while left:
            last = max(place for place in left if place < left[0] + self.lanes)
            found.append(range(left[0], left[0] + max(1 << (last - left[0]).bit_length(), 2)))
            left = [place for place in left if place > last]
        return found

    def read(self, f: LlvmFunction, mask: Register | None) -> Register:
        value = constant(0, self.element, self.lanes)
        for window, memory, wanted in self.each(f, mask):
            picks = [window.index(place) if place in window else 0 for place in self.places]
            own = f.shuffle(memory.read(f, wanted), None, picks + [0] * (self.lanes - len(picks)))
            others = {k for k, place in enumerate(self.places) if place not in window}
            value = f.shuffle(own, value, [k + self.lanes * (k in others) for k in range(self.lanes)])
        return value

    def each(self, f: LlvmFunction, mask: Register | None) -> Iterator[tuple[range, VectorAddress, Register | None]]:
        """Each window, with its memory and the mask of what lanes under `mask` touch there."""
        for window in self.windows:
            first = f.op(f"getelementptr {self.element}, {self.where}, i64 {window.start}", "ptr")
            touched = [int(place in self.places) for place in window]
            if mask is None or mask.lanes == 1:
                first = first if mask is None else f.select(mask, first, NOWHERE)
                wanted = None if all(touched) else integers(touched, "i1")
            else:
                wanted = self.spread(f, window, mask, like(mask, 0), functools.partial(f.binary, "or"))
            yield window, VectorAddress(first, self.element, len(window)), wanted

    def spread(
        self,
        f: LlvmFunction,
        window: range,
        value: Register,
        unit: Register,
        join: Callable[[Register, Register], Register],
    ) -> Register:
        """The lanes of a value at their places in a window. Those that share a place are joined, in their order."""
        lanes = [[k for k, own in enumerate(self.places) if own == place] for place in window]
        layers = ([own[n] if n < len(own) else self.lanes for own in lanes] for n in range(max(map(len, lanes))))
        return functools.reduce(join, (f.shuffle(value, unit, picks) for picks in layers))
