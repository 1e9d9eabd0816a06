"""Turn a parallel loop into a tensor axis, where its iterations are tiny or read the same memory.

    for h in parallel(32):                    for g in parallel(8):
      s = q[h, :] . k[h // 4, :, :]     ->      s = q[4 * g : 4 * g + 4, :] . k[g, :, :]

Iterations of a parallel loop are independent, so running them side by side changes nothing.
"""

from __future__ import annotations

import string
from collections.abc import Sequence

from lowering.analysis.placement import may_not_end
from lowering.analysis.work import Work, estimate
from lowering.ir import build, control
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, Region, constant, postorder
from lowering.ir.rewrite import Rewriter, inline
from lowering.ir.shapes import access, access_shape, labels
from lowering.ir.table import Kind
from lowering.ir.types import BOOL, Shape

_TINY = 128
_LITTLE_REUSE = 24
_MOST_IDLE_STEPS = 1 << 20


class _Divergent(Exception):
    """Iterations take different paths, or have values of different shapes."""


class _Batcher(Rewriter):
    """A value that depends on the loop gains a leading dimension."""

    def __init__(self, counter: Node, positions: Node) -> None:
        super().__init__({counter: positions})
        self.moving, self.size = {counter}, positions.shape[0]
        self.mask = build.const(True, BOOL)

    def varies(self, node: Node) -> bool:
        return not node.free.isdisjoint(self.moving)

    def lifted(self, node: Node, rank: int | None = None) -> Node:
        """At one more than `rank`, unless it is a scalar that does not vary."""
        new, rank = self(node), node.rank if rank is None else rank
        if not new.rank:
            return new
        return build.view(new, (0 if self.varies(node) else None, *self._rest(node, rank)))

    def _rest(self, node: Node, rank: int) -> list[int | None]:
        return [k + self.varies(node) for k in range(rank)] if node.rank else [None] * rank

    def whole(self, node: Node, shape: Shape | None = None) -> Node:
        shape = node.shape if shape is None else shape
        return build.broadcast(self.lifted(node, len(shape)), (self.size, *self.shape(shape)))

    def shape(self, shape: Shape) -> Shape:
        if any(isinstance(d, Node) and self.varies(d) for d in shape):
            raise _Divergent
        return super().shape(shape)

    def visit(self, node: Node) -> Node:
        if node.op == "store":
            if node.attrs["combine"] == "ordered":
                raise _Divergent
            shape = access_shape(node)
            valid, *indices = (self.lifted(arg, len(shape)) for arg in node.args[1:])
            mask = build.along(self.mask, 0, len(shape) + 1) if self.mask.rank else self.mask
            return self.remake(node, [self.whole(node.args[0], shape), valid & mask, *indices])
        if node.op in ("param", "result") or not self.varies(node):
            return super().visit(node)
        x, attrs = node.args[0], node.attrs
        if node.kind is Kind.ELEMENTWISE or node.op == "load":
            return self.remake(node, [self.lifted(arg, node.rank) for arg in node.args])
        match node.op:
            case "span":
                return self.lifted(x, 1) + build.view(build.span(0, self.shape(node.shape)[0]), (None, 0))
            case "view":
                return build.view(self(x), (0, *(None if k is None else k + 1 for k in attrs["dims"])))
            case "broadcast":
                return self.whole(x, node.shape)
            case "reshape":
                return self.remake(node, [self.whole(x)], shape=(self.size, *self.shape(node.shape)))
            case "reduce":
                return self.remake(node, [self(x)], axes=tuple(k + 1 for k in attrs["axes"]))
            case "cumulate":
                return self.remake(node, [self(x)], axis=attrs["axis"] + 1)
            case "contract":
                return self.contract(node)
        count, rank = len(access(node)[1]), len(access_shape(node))
        rest = [self.lifted(arg, rank) for arg in node.args[1:]]
        varies = node.op == "put" or self.varies(x)
        own: list[int | None] = [k + varies for k in range(x.rank)]
        dims = (*own[:count], 0 if varies else None, *(own[count:] or [None] * rank))
        if node.op == "take":
            return self.remake(node, [build.view(self(x), dims), *rest])
        rest[0] = self.whole(node.args[1], access_shape(node))
        grown = self.remake(node, [build.view(self.whole(x), dims), *rest])
        return build.view(grown, (dims.index(k) for k in range(x.rank + 1)))

    def contract(self, node: Node) -> Node:
        *own, out = labels(node)
        label = next(letter for letter in string.ascii_letters if letter not in node.attrs["spec"])
        args = list(node.args)
        for side in (0, 1):
            operand, live = node.args[side::2]
            if self.varies(operand) or self.varies(live):
                own[side] = label + own[side]
                args[side::2] = self.whole(operand), self.lifted(live, operand.rank)
            else:
                args[side::2] = self.all((operand, live))
        return self.remake(node, args, spec=f"{own[0]},{own[1]}->{label}{out}")

    def control(self, node: Node) -> Sequence[Node]:
        head = node.args[: control.HEAD[node.op]]
        if not self.varies(node):
            return super().control(node)
        if node.op == "if" and self.varies(head[0]):
            return self.both_branches(node)
        if node.op == "while" or any(map(self.varies, head)):
            raise _Divergent
        self.moving.update(param for params in control.carried(node) for param in params)
        bodies = [lambda *args, region=region: self.batched(region, args) for region in node.regions]
        return build.control(node.op, [*self.all(head), *map(self.whole, control.initial(node))], bodies, **node.attrs)

    def batched(self, region: Region, args: Sequence[Node]) -> list[Node]:
        self.memo.update(zip(region.params, args))
        self.effects(region)
        return [self.whole(result) for result in region.results]

    def both_branches(self, node: Node) -> list[Node]:
        # The branch may be what keeps a loop short, or makes it end.
        loops = [part.args[1] - part.args[0] for part in postorder([node]) if part.op == "loop"]
        if may_not_end(node) or any(upper(steps) > _MOST_IDLE_STEPS for steps in loops):
            raise _Divergent
        condition, outer, sides = self(node.args[0]), self.mask, []
        for region, own in zip(node.regions, (condition, ~condition)):
            self.mask = outer & own
            sides.append(self.batched(region, ()))
        self.mask = outer
        return [build.select(build.along(condition, 0, a.rank), a, b) for a, b in zip(*sides)]


def group_size(loop: Node) -> int | None:
    """The `c` of a `counter // c` that indexes memory, if it divides the loop evenly."""
    counter, (begin, end) = loop.regions[0].params[0], map(constant, loop.args[:2])
    for node in postorder(loop.regions[0].effects):
        for index in access(node)[1] if node.op in ("load", "store") else ():
            divisor = constant(index.args[1]) if index.op == "floordiv" and index.args[0] is counter else None
            if divisor and begin == 0 and end and 1 < divisor < end and end % divisor == 0:
                return int(divisor)
    return None


def _is_worthwhile(region: Region) -> bool:
    work = Work(region.effects)
    loads = [node for node in work.nodes if node.op == "load" and node.rank and node.dtype.is_float]
    read = {node: work.elements(node.shape) * work.repeats(node) for node in loads}
    shared = sum(count for node, count in read.items() if region.params[0] not in node.free)
    arithmetic = sum(work.of(node) for node in work.nodes if node.kind in (Kind.CONTRACT, Kind.REDUCE))
    largest = max((work.elements(node.shape) for node in work.nodes if node.types and not node.regions), default=1)
    return largest < _TINY or (2 * shared >= sum(read.values()) and 0 < arithmetic < _LITTLE_REUSE * shared)


class _Vectorizer(Rewriter):
    def control(self, node: Node) -> Sequence[Node]:
        if node.op != "loop" or not node.attrs.get("parallel"):
            return super().control(node)
        begin, end = self.all(node.args)
        inner = build.region([control.counter(begin, end)], self.body(node.regions[0]))
        if group := group_size(node):

            def each_group(outer: Node) -> None:
                outer.name = "group"
                counter = control.counter(build.index(0), build.index(group))
                counter.name = inner.params[0].name
                self.loop(
                    build.index(0),
                    build.index(group),
                    build.region([counter], lambda i: inline(inner, [outer * group + i])),
                )

            return build.loop(0, end // group, (), each_group, parallel=True)
        self.loop(begin, end, inner)
        return ()

    def loop(self, begin: Node, end: Node, region: Region) -> None:
        length = build.maximum(end - begin, 0)
        if constant(length) == 1:
            inline(region, [begin])
        elif not (estimate(length) > 1 and _is_worthwhile(region) and self.vectorized(begin, length, region)):
            build.loop(begin, end, (), lambda i: inline(region, [i]), parallel=True)

    def vectorized(self, begin: Node, length: Node, region: Region) -> bool:
        def body(start: Node, size: Node) -> None:
            start.name, size.name = region.params[0].name or "tile_start", "tile"
            batcher = _Batcher(region.params[0], build.span(begin + start, size))
            batcher.leave_captures(region)
            batcher.effects(region)

        try:
            build.sweep(length, (), body, parallel=True, role="tile")
        except _Divergent:
            return False
        return True


def vectorize(program: Program, *_: object) -> Program:
    return _Vectorizer().program(program)
