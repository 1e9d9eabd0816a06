"""A program that only tests the indices at which another reads integers and booleans, since no NaN can show those.

    y[i] = table[ids[i]] * x[i]      ->      found[0] = max(found[0], code(ids[i]) where it is out of bounds)

It is made from the program as it was written, and tests each read just where the reference would make it. So it knows
nothing of what the passes pad, hoist or skip, and the kernel's own plan stays as it is. It computes only what the
indices depend on.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.guards import implied, is_inside
from lowering.analysis.placement import may_not_end
from lowering.errors import IntentError, Source
from lowering.ir.intervals import lower, upper
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers, constant, postorder
from lowering.ir.rewrite import Rewriter, inline, substitute
from lowering.ir.types import I32, U32, Buffer, Dim, Shape
from lowering.ops import control
from lowering.ops.access import access, indexed_shape
from lowering.ops.dynamic import is_fixed
from lowering.rewriting.pruning import Pruner
from lowering.schedule.features import Work
from lowering.scoping import assigned
from lowering.simplify.linear import Linear, affine, linear
from lowering.text.printer import show
from lowering.thresholds import ENOUGH_ITEMS, WORTH_A_WORKER

CheckedIndex = tuple[Node, int]
"""A load or a take, and one of its axes. If that has a dynamic length, the site `~axis` follows, and reports it."""
_LENGTH_IS = ", whose length is "


@dataclass(frozen=True)
class IndexCheck:
    program: Program
    """Its first output holds a code for each site, which is 0 if all is well. Its notes say what each site reads."""
    positions: tuple[int, ...]
    """Of its inputs, among those of the program that it tests."""
    sources: Sequence[Source | None] = ()

    def error(self, site: int, codes: Sequence[int]) -> IntentError:
        code, what = codes[site], self.program.notes[site]
        what += str(codes[site + 1] - 1) if what.endswith(_LENGTH_IS) else ""
        index = code - 1 if code <= I32.limits[1] else code - (1 << 32)
        beyond = " or beyond" * (index in (I32.limits[0], I32.limits[1] - 1))
        source = self.sources[site] if self.sources else None
        return IntentError(f"index {index}{beyond} is out of bounds for {what}", source)

    def __str__(self) -> str:
        return show(dataclasses.replace(self.program, settings={"inputs": " ".join(map(str, self.positions))}))

    @staticmethod
    def parse(text: str, shapes: Sequence[Shape], name: str) -> IndexCheck:
        """`shapes` are those of the inputs of the program that it tests."""
        from lowering.text.parser import parse

        program, known = parse(text, f"<the setting indices of {name}>"), {str(k): x for k, x in enumerate(shapes)}
        positions = str(program.settings.get("inputs", "")).split()
        has_codes = [(x.dtype, x.shape) for x in program.outputs[:1]] == [(U32, (len(program.notes),))]
        if not has_codes or [known.get(k) for k in positions] != [x.shape for x in program.inputs]:
            raise IntentError(f"{name}: the setting indices does not fit this plan's arguments: delete it")
        return IndexCheck(dataclasses.replace(program, settings={}), tuple(map(int, positions)))


def _is_dynamic(read: Node, axis: int) -> bool:
    return isinstance(length := indexed_shape(read)[axis], Node) and is_fixed(length)


def _described(read: Node, axis: int) -> str:
    if axis < 0:
        return "that length"
    what = f"'{buffer_of(read).name}'" if isinstance(read.op, ops.Load) else "this value"
    length = indexed_shape(read)[axis]
    known = f"{_LENGTH_IS}{length}" if isinstance(length, int) else _LENGTH_IS * _is_dynamic(read, axis)
    return f"axis {axis} of {what}{known}"


def _code(index: Node) -> Node:
    clamped = build.minimum(build.maximum(index, I32.limits[0]), I32.limits[1] - 1)
    return build.cast(build.cast(build.select(index < 0, clamped, clamped + 1), I32), U32)


def _doubtful_axes(node: Node) -> list[int]:
    is_read = isinstance(node.op, ops.Load) or (isinstance(node.op, ops.Take) and not node.op.inside)
    if not is_read or node.dtype.is_float:
        return []
    pairs = enumerate(zip(access(node)[1], indexed_shape(node)))
    return [axis for axis, (index, length) in pairs if lower(index) < 0 or upper(index) >= lower(length)]


def _extremes(index: Node) -> list[Node]:
    """The first and the last place of an index that moves evenly; any other as it is."""
    if (pattern := affine(index)) is None:
        return [index]
    ends = [pattern.base, pattern.base]
    for axis, step in pattern.steps.items():
        ends[step > 0] += (linear(build.index(index.shape[axis])) - Linear(1)) * step
    return list(dict.fromkeys(end.node() for end in ends))


def _entering(op: ops.Op, head: Sequence[Node], position: int, params: Sequence[Node]) -> list[Linear]:
    """What is not negative inside one region of some control flow."""
    if isinstance(op, ops.If):
        return implied(head[0], position == 0)
    if isinstance(op, ops.Loop):
        return implied((head[0] <= params[0]) & (params[0] < head[1]))
    return implied(params[0] + params[1] <= head[0]) if isinstance(op, ops.Chunked) else []


class _IndexTester(Rewriter):
    def __init__(self, sites: Sequence[CheckedIndex], found: Buffer, kept: Collection[Buffer]) -> None:
        super().__init__()
        self.slots, self.found, self.kept = {site: k for k, site in enumerate(sites)}, found, kept
        self.is_checking = True
        """Not while a value is rebuilt for its own sake: it may be computed anywhere, so it can have no effect."""
        self.reached: frozenset[Node] = frozenset()
        """What the regions around this one compute whenever they run."""
        self.facts: list[Linear] = []
        self.loop: tuple[Sequence[Node], Sequence[Node]] | None = None
        """If the region is a loop's: its parameters, and the first and the last value of its counter."""

    def visit(self, node: Node) -> Node:
        if not node.effect or (isinstance(node.op, ops.Memory) and node.op.buffer in self.kept):
            return super().visit(node)
        if not isinstance(node.op, ops.Load):
            return node
        return build.emit(node.op.moved_to(node.op.buffer.finished()), *self.all(node.args))  # goes, unless it is used

    def control(self, node: Node) -> Sequence[Node]:
        if node.effect and self.is_checking:
            return self.checked(node)
        return build.control(node.op, self.all(node.args), [self.unchecked(region) for region in node.regions])

    def unchecked(self, region: Region) -> build.Body:
        def body(*args: Node) -> list[Node]:
            saved, self.is_checking = self.is_checking, False
            results = self.inline(region, args)
            self.is_checking = saved
            return results

        return body

    def checked(self, node: Node) -> Sequence[Node]:
        op, args, regions = node.op, self.all(node.args), node.regions

        def body(position: int, *params: Node) -> list[Node]:
            loop = (params, (args[0], args[1] - 1)) if isinstance(op, ops.Loop) else None
            with assigned(self, facts=self.facts + _entering(op, args, position, params), loop=loop):
                return self.inline(regions[position], params)

        def chunk(start: Node, size: Node, *earlier: Node) -> list[Node]:
            return self.inline(regions[1], [*earlier, *body(0, start, size)])

        def step(*carried: Node) -> list[Node]:
            following = body(1, *carried)
            body(0, *following)
            return following

        # Neither a fold nor the test of a loop may store.
        if isinstance(op, ops.Fold):
            return build.control(op.as_sweep(), args, [chunk])
        if isinstance(op, ops.While):
            body(0, *args)
            return build.control(op, args, [self.unchecked(regions[0]), step])
        return build.control(op, args, [functools.partial(body, position) for position in range(len(regions))])

    def effects(self, region: Region) -> None:
        if not self.is_checking:
            return super().effects(region)
        outer = self.reached
        own = list(postorder(region.roots, lambda node: node.operands, lambda node: node not in outer))
        self.reached = outer.union(own)
        super().effects(region)
        for node in own:
            for axis in _doubtful_axes(node):
                self.check(node, axis)
            if node.regions and not node.effect and any(map(_doubtful_axes, postorder([node]))):
                self.checked(node)
        self.reached = outer

    def at_the_ends(self, index: Node, length: Dim, is_made: Node) -> list[Node]:
        """An index that moves evenly with the loop around it is tested at its first and last values, in each step."""
        if self.loop is None:
            return [index]
        params, ends = self.loop
        others = [is_made, build.index(length), *(atom for atom in linear(index).terms if atom is not params[0])]
        if any(own.effect or own in params for other in others for own in other.free):
            return [index]
        return list(dict.fromkeys(substitute([index], {params[0]: end})[0] for end in ends))

    def check(self, read: Node, axis: int) -> None:
        valid, index = self(access(read)[0]), self(access(read)[1][axis])
        length = self.shape(indexed_shape(read))[axis]
        if is_inside(index, length, self.facts + implied(valid)):
            return
        is_made = functools.reduce(operator.and_, (build.index(n) > 0 for n in self.shape(read.shape)), valid)
        places = _extremes(index) if not valid.rank or constant(valid) else [index]
        for place in (end for own in places for end in self.at_the_ends(own, length, is_made)):
            codes = build.select(is_made & ((place < 0) | (place >= length)), _code(place), 0)
            worst = build.reduce(codes, ops.MAXIMUM, range(codes.rank))
            if constant(worst) != 0:
                build.store(self.found, [build.index(self.slots[read, axis])], worst, combine=ops.MAXIMUM)
                if (slot := self.slots.get((read, ~axis))) is not None:
                    code = build.select(worst > 0, _code(build.index(length)), 0)
                    build.store(self.found, [build.index(slot)], code, combine=ops.MAXIMUM)


class _Shortener(Rewriter):
    """Makes one step of a loop whose steps all store the same codes."""

    def __init__(self, found: Buffer) -> None:
        super().__init__()
        self.found = found

    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Loop) or node.types:
            return super().control(node)
        begin, end = self.all(node.args)
        body = build.region([control.counter(begin, end)], self.body(node.regions[0]))
        is_code = (isinstance(x.op, ops.Store) and x.op.buffer is self.found for x in body.effects)
        if not all(is_code) or any(body.params[0] in x.free or any(map(may_not_end, x.args)) for x in body.effects):
            return build.control(node.op, [begin, end], [lambda counter: inline(body, [counter])])
        for store in body.effects:
            code, *place = store.args
            build.restate(store, [build.select(begin < end, code, 0), *place])
        return ()


class _Spreader(Rewriter):
    """Cuts a parallel loop into parts with codes of their own, so that workers share no memory."""

    def __init__(self, body: Region, found: Buffer) -> None:
        super().__init__()
        self.top, self.found = body, found
        self.own: tuple[Buffer, Node] | None = None

    def control(self, node: Node) -> Sequence[Node]:
        if node not in self.top.effects or not isinstance(node.op, ops.Loop) or not node.op.parallel:
            return super().control(node)
        count = constant(control.length(node)) or 0
        if (parts := min(count, ENOUGH_ITEMS, int(Work([node]).total) // WORTH_A_WORKER)) < 2:
            return super().control(node)
        codes = Buffer(f"codes_{self.top.effects.index(node)}", U32, (parts, self.found.size), writable=True)
        (begin, end), each = self.all(node.args), -(-count // parts)

        def part(number: Node) -> None:
            first = begin + number * each
            with assigned(self, own=(codes, number)):
                build.parallel(first, build.minimum(first + each, end), self.body(node.regions[0]))

        build.parallel(0, parts, part)
        worst = build.reduce(build.load(codes.finished(), build.coordinates(codes.shape)), ops.MAXIMUM, [0])
        build.store(self.found, build.coordinates(self.found.shape), worst, combine=ops.MAXIMUM)
        return ()

    def visit(self, node: Node) -> Node:
        if self.own is None or not isinstance(node.op, ops.Store) or node.op.buffer is not self.found:
            return super().visit(node)
        (codes, row), (value, valid, site) = self.own, self.all(node.args)
        return build.restate(node, [value, valid, row, site], node.op.moved_to(codes))


def index_check(program: Program) -> IndexCheck | None:
    """None if every such read is proved to be in bounds."""
    doubtful = ((node, axis) for node in program.body.reached for axis in _doubtful_axes(node))
    sites = [(node, own) for node, axis in doubtful for own in (axis, ~axis)[: 1 + _is_dynamic(node, axis)]]
    found, kept = Buffer("out_of_bounds", U32, (len(sites),), writable=True), set[Buffer]()
    while sites:
        with build.setting(simplifying=True):
            body = build.region((), _IndexTester(sites, found, kept).body(program.body))
            body = build.region((), Pruner(body).body(body))
            body = build.region((), _Shortener(found).body(body))
        used = {buffer.home for buffer in buffers(body.roots) if buffer.home.writable}
        if found not in used:
            break
        if used <= {found, *kept}:
            outputs = found, *(buffer for buffer in program.outputs if buffer in used)
            read = {*buffers(body.roots), *(buffer.initial for buffer in outputs)}
            inputs = {k: buffer for k, buffer in enumerate(program.inputs) if buffer in read or buffer.symbols}
            notes = tuple(_described(*site) for site in sites)
            check = Program(program.name + "_indices", tuple(inputs.values()), outputs, body, notes)
            check = _Spreader(body, found).program(check, notes=notes)  # notes may repeat
            return IndexCheck(check, tuple(inputs), [node.source for node, _ in sites])
        kept |= used  # an index comes from memory that the kernel writes
    return None
