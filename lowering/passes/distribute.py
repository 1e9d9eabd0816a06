"""Make every top-level statement a stage, and put on its grid the parallel loops whose iterations share no memory.

    sweep queries, parallel:                  grid head:
      sweep keys, parallel:           ->        sweep queries:
        dq[queries] += ...                        sweep keys:
        dk[keys] += ...                             ...

Parallel loops may be reordered and split apart. Where too few are free of conflicts, the buffers in conflict get a
private copy for each worker, summed by a later stage; the copies are fixed, so the bits are the same on every run.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from lowering.ir import build
from lowering.ir.linear import linear
from lowering.ir.nodes import Node, Program, Region, buffers, postorder
from lowering.ir.rewrite import Substitution
from lowering.ir.shapes import access
from lowering.ir.types import Buffer
from lowering.options import Options
from lowering.passes.separate import linked_runs, reads_too_early
from lowering.passes.whole import add_whole
from lowering.rewriting.nests import Level, NestRewriter, reopen
from lowering.targets import Target

_SMALL = 1 << 20
_MOST_PRIVATE = 1 << 28


def separates(level: Level, index: Node, inner: frozenset[Node]) -> bool:
    """Whether different iterations give different values of an index."""
    form = linear(index)
    own, rest = form.split(lambda atom: atom is level.params[0])
    if not own.terms:
        return False
    factor = abs(own.terms[level.params[0]])
    moving, _ = rest.split(lambda atom: atom.rank > 0 or not atom.free.isdisjoint(inner))
    if level.op == "sweep":
        along, moving = moving.split(
            lambda atom: atom.shape.count(level.params[1]) == 1 and atom.free == {level.params[1]}
        )
        if [abs(k) for k in along.terms.values()] != [factor]:
            return False
    low, high = moving.bounds
    return high - low < factor


def _conflicts(level: Level, nest: Sequence[Level], effects: Sequence[Node]) -> set[Buffer]:
    """The buffers that two iterations of one loop of the nest may both update."""
    nodes = list(postorder(effects))
    inner = (
        {p for own in nest for p in own.params} | {p for n in nodes for r in n.regions for p in r.bound} | {*effects}
    )
    found = set()
    for buffer in {node.attrs["buffer"] for node in nodes if node.op == "store" and node.attrs["combine"]}:
        touches = [access(node)[1] for node in nodes if node.op in ("load", "store") and node.attrs["buffer"] is buffer]
        owned = (
            len({frozenset(linear(x).split(lambda atom: not atom.rank)[0].terms.items()) for x in column}) == 1
            and len({linear(x).offset for x in column}) == 1
            and all(separates(level, x, frozenset(inner)) for x in column)
            for column in zip(*touches)
        )
        if level.steps > 1 and not any(owned):
            found.add(buffer)
    return found


class _Redirect(Substitution):
    """Sends some buffers' stores to private copies, and drops those of others."""

    def __init__(
        self, known: dict[Node, Node], private: dict[Buffer, tuple[Buffer, list[Node]]], dropped: set[Buffer]
    ) -> None:
        super().__init__(known)
        self.private, self.dropped = private, dropped

    def visit(self, node: Node) -> Node:
        buffer = node.attrs.get("buffer") if node.op == "store" else None
        if buffer in self.dropped:
            return node
        if buffer not in self.private:
            return super().visit(node)
        (copy, place), (value, valid, *indices) = self.private[buffer], self.all(node.args)
        return build.restate(node, [value, valid, *place, *indices], buffer=copy)


class _Distributor(NestRewriter):
    def __init__(self, target: Target, options: Options) -> None:
        super().__init__()
        self.target, self.options = target, options

    def effects(self, region: Region) -> None:
        self.statements([], region.effects)

    def statements(self, nest: list[Level], effects: Sequence[Node]) -> None:
        """Each parallel loop is spread on its own. What stands between them shares a stage, as far as it can."""
        runs = linked_runs(effects)
        if nest and any(len(run) > 1 for run in runs):
            return self.launch(nest, effects)
        waiting: list[Node] = []
        for run in runs:
            is_parallel = len(run) == 1 and run[0].attrs.get("parallel")
            if waiting and (is_parallel or reads_too_early(waiting + run)):
                self.launch(nest, waiting)
                waiting = []
            if is_parallel:
                self.statements([*nest, Level.of(run[0])], run[0].regions[0].effects)
            else:
                waiting += run
        if waiting:
            self.launch(nest, waiting)

    def launch(self, nest: list[Level], effects: Sequence[Node], dropped: frozenset[Buffer] = frozenset()) -> None:
        target = self.target
        movable = [level for level in nest if level.is_static and not level.attrs.get("serial")]
        conflicts = [_conflicts(level, nest, effects) - dropped for level in movable]
        accesses = [node for node in postorder(effects) if node.op in ("load", "store") and node.effect]
        summed = (
            set(buffers(effects, "store"))
            - dropped
            - {n.attrs["buffer"] for n in accesses if n.attrs.get("combine") != "add"}
        )

        def copies(buffer: Buffer) -> int:
            return math.prod(level.steps for level, own in zip(movable, conflicts) if buffer in own)

        small = {
            b
            for b in summed
            if target.workers > 1 and b.size <= 1 << 13 and b.size * copies(b) <= _SMALL and b.size < 8 * copies(b)
        }
        groups: dict[tuple[bool, ...], set[Buffer]] = {}
        for buffer in summed - small:
            groups.setdefault(tuple(buffer in own for own in conflicts), set()).add(buffer)
        if (
            not target.shares_accumulators
            and len(groups) > 1
            and all(n.attrs.get("combine") == "add" for n in accesses)
        ):
            ordered = sorted(groups.values(), key=lambda group: min(buffer.name for buffer in group))
            for group in [ordered[0] | small, *ordered[1:]]:
                self.launch(nest, effects, frozenset(dropped | summed - group))
            return

        grid = [level for level, own in zip(movable, conflicts) if own <= small]
        shared = {b: [level for level, own in zip(movable, conflicts) if b in own and level in grid] for b in small}
        items = math.prod(level.steps for level in grid)
        serial = [level for level in nest if level not in grid]
        strided, parts = None, -(-target.workers // items)
        if items % target.workers and items < 2 * target.workers:
            parts = target.workers // math.gcd(items, target.workers)
            choices = []
            for level in serial:
                own = _conflicts(level, nest, effects) - dropped
                fixed_outside = all(arg.free.isdisjoint(other.params) for arg in level.args for other in serial)
                cost = sum(buffer.size for buffer in own)
                if (
                    fixed_outside
                    and level.steps >= 2 * parts
                    and own <= summed
                    and cost * parts < _MOST_PRIVATE
                    and not level.attrs.get("serial")
                ):
                    choices.append((cost, level, own))
            if choices and target.shares_accumulators:
                _, strided, own = min(choices, key=lambda choice: choice[0])
                serial.remove(strided)
                part = Level("loop", (build.index(0), build.index(parts)), (build.param(strided.params[0].type),), {})
                part.params[0].name = "part"
                grid.append(part)
                shared = {b: [*shared.get(b, ()), *([part] if b in own else ())] for b in small | own}
        shared = {buffer: levels for buffer, levels in sorted(shared.items(), key=lambda x: x[0].name) if levels}
        homes = {
            b: self.temporary(b.name, b.dtype, (*(x.steps for x in levels), *b.shape)) for b, levels in shared.items()
        }
        self.emit(grid, strided, serial, effects, {b: (homes[b], shared[b]) for b in shared}, dropped)
        for buffer, home in homes.items():
            self.statements([], add_whole(buffer, home, target))

    def emit(
        self,
        grid: list[Level],
        strided: Level | None,
        serial: list[Level],
        effects: Sequence[Node],
        shared: dict[Buffer, tuple[Buffer, list[Level]]],
        dropped: frozenset[Buffer],
    ) -> None:
        def number(level: Level) -> Node:
            return level.params[0] // level.attrs["step"] if level.op == "sweep" else level.params[0] - level.args[0]

        def inside(outer: Substitution, _: list[Level]) -> None:
            known = {param: outer(param) for level in grid for param in level.params}
            private = {b: (home, outer.all(map(number, levels))) for b, (home, levels) in shared.items()}

            def innermost(known: dict[Node, Node]) -> None:
                levels = [
                    dataclasses.replace(level, args=tuple(Substitution(known).all(level.args))) for level in serial
                ]

                def body(mapped: Substitution, _: list[Level]) -> None:
                    both = known | {param: mapped(param) for level in serial for param in level.params}
                    _Redirect(both, private, set(dropped)).inline(Region((), tuple(effects), ()), ())

                reopen(levels, body, parallel=False)

            if strided is None:
                return innermost(known)
            parts, part = grid[-1].steps, known[grid[-1].params[0]]
            args, step = outer.all(strided.args), strided.attrs.get("step", 1)
            count = build.ceil_div(outer(strided.length), step)

            def each(k: Node) -> None:
                block = k * parts + part
                own = [args[0] + block] if strided.op == "loop" else chunk_of(block, step, args[0])
                innermost(known | dict(zip(strided.params, own)))

            build.loop(0, build.ceil_div(count - part, parts), (), each)

        unit = Level("loop", (build.index(0), build.index(1)), (build.param(build.index(0).type),), {})
        grid = grid or [unit]
        reopen(grid, inside, parallel=True, grid=True)


def chunk_of(block: Node, step: int, length: Node) -> list[Node]:
    """The start and the size of one block of a sweep."""
    return [block * step, build.emit("extent", length - block * step, capacity=step)]


def distribute(program: Program, target: Target, options: Options) -> Program:
    return _Distributor(target, options).program(program)
