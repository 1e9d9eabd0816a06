"""Rebuilding a graph so that it computes only one device's window of an axis.

The window starts at a store, a loop or a fold, and is pushed back through the graph by use, never by size:

    store out[0:8, :] = exp(x[0:8, :]) @ w      ->      store out[2s:2s+2, :] = exp(x[2s:2s+2, :]) @ w

Where an op mixes the elements of the axis, the whole value is computed and the window taken from it. So the rewrite is
always sound, and what it could not narrow shows as an access outside the window.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from lowering import build, ops
from lowering.ir.nodes import Node, Region, buffer_of
from lowering.ir.op import AxisFlow
from lowering.ir.shapes import operand_axes
from lowering.ir.types import Buffer, Dim
from lowering.ops import control
from lowering.ops.access import access
from lowering.ops.movement import unviewed

WindowAxis: TypeAlias = int | None
"""The dimension of a value that is narrowed to the window; None for the whole value."""
TERM = -1
"""As an axis: the value is a sum along the windowed axis, and only the window's term of it is wanted."""
Demand: TypeAlias = tuple[Node, WindowAxis]
Locator: TypeAlias = Callable[[Node, Sequence[Node], Node | None], tuple[Buffer, Sequence[Node]]]
"""From an old access, its new indices and the open chunk of the window, to the buffer and indices to use."""


class Windows:
    """`stores` gives the axis to narrow in some stores; `loops` and `fold` run over their window only.
    Where that axis is `TERM`, `sums` holds the sum that the store's value comes from, and its arguments' axes.

    A window is one `count`-th of its axis, or `step` long where that is given.
    """

    def __init__(
        self,
        shard: Node,
        count: int,
        place: Locator,
        *,
        stores: Mapping[Node, int] | None = None,
        sums: Mapping[Node, Sequence[WindowAxis]] | None = None,
        loops: Iterable[Node] = (),
        fold: Node | None = None,
        step: int | None = None,
    ) -> None:
        self.shard, self.count, self.place, self.step = shard, count, place, step
        self.stores, self.sums, self.loops, self.fold = stores or {}, sums or {}, frozenset(loops), fold
        self.whole: set[Node] = set()
        """Control flow that is asked for one carried value in two ways, and so narrows none."""
        self.demands: dict[Demand, None] = {}
        self.fields: dict[Node, dict[int, WindowAxis]] = {}
        self.memo: dict[Demand, Node] = {}
        self.results: dict[Node, dict[int, Node]] = {}
        self.chunk: Node | None = None

    @classmethod
    def reach(cls, demands: Iterable[Demand]) -> Iterable[Demand]:
        """What narrowing some values would ask for."""
        windows = cls(build.index(0), 1, lambda node, indices, _: (buffer_of(node), indices))
        windows.ask(demands)
        return windows.demands

    def ask(self, demands: Iterable[Demand]) -> None:
        """Names everything that will be wanted of `value`."""
        roots = list(demands)
        while conflicts := self._propagate(roots):
            self.whole |= conflicts

    def effects(self, region: Region) -> list[Demand]:
        return [(effect, self.stores.get(effect)) for effect in region.effects if not isinstance(effect.op, ops.Load)]

    def _window(self, length: Dim) -> tuple[Node, Dim]:
        step = self.step
        if step is None:
            assert isinstance(length, int)
            step = length // self.count
        offset = self.shard * step
        if length == step * self.count:
            return offset, step
        return offset, build.minimum(build.maximum(build.index(length) - offset, 0), step)

    def _is_chunk(self, node: Node) -> bool:
        """Whether the node cuts a chunk from a source of the narrowed fold."""
        if self.fold is None or not isinstance(node.op, ops.Take) or len(node.args) != 3:
            return False
        index = unviewed(node.args[2])
        return isinstance(index.op, ops.Span) and index.args[0] is self.fold.regions[0].params[0]

    def _axes(self, node: Node, axis: WindowAxis) -> AxisFlow:
        """The axes of the arguments that give this axis of the result, or None if it cannot be narrowed."""
        if axis == TERM:
            return self.sums.get(node) or [TERM, *[None] * (len(node.args) - 1)]
        if self._is_chunk(node):
            return [0, None, None]
        return [None] * len(node.args) if axis is None else operand_axes(node, axis)

    def _propagate(self, roots: Sequence[Demand]) -> set[Node]:
        """Finds which axis of each carried value is narrowed, and returns the control flow where that is ambiguous."""
        self.demands, self.fields = {}, {}
        carriers: dict[Node, control.Field] = {}
        pending, conflicts = list(roots), set()
        while pending:
            node, axis = demand = pending.pop()
            if demand in self.demands:
                continue
            self.demands[demand] = None
            if node.regions:
                self.fields.setdefault(node, {})
                carriers |= control.carriers([node])
                pending += [(x, None) for x in control.steering(node)]
                pending += [effect for region in node.regions for effect in self.effects(region)]
            elif field := control.field_of(node, carriers):
                owner, k = field
                if axis is not None and owner in self.whole:
                    pending.append((node, None))
                    continue
                if self.fields.setdefault(owner, {}).setdefault(k, axis) != axis:
                    conflicts.add(owner)
                # The owner goes on top, so that its parameters are known before they are reached.
                pending += [*((x, axis) for x in control.sources(owner, k)), (owner, None)]
            else:
                axes = self._axes(node, axis)
                pending += [(node, None)] if axes is None else zip(node.args, axes)
                pending += [(length, None) for length in node.lengths]
        return conflicts

    def value(self, node: Node, axis: WindowAxis = None) -> Node:
        if (node, axis) not in self.memo:
            with build.setting(source=node.source):
                new = self.memo[node, axis] = self._rebuilt(node, axis)
            if not new.name and not isinstance(new.op, ops.Const):
                new.name = node.name
        return self.memo[node, axis]

    def _length(self, length: Dim) -> Dim:
        return length if isinstance(length, int) else build.dim(self.value(length))

    def _rebuilt(self, node: Node, axis: WindowAxis) -> Node:
        if node.regions:
            self._control(node)
            return node
        if isinstance(node.op, ops.Result) and self.fields[node.args[0]][node.op.index] == axis:
            self.value(node.args[0])
            return self.results[node.args[0]][node.op.index]
        if isinstance(node.op, ops.Param) and axis is None:
            return node
        if (axes := self._axes(node, axis)) is None:
            assert axis is not None
            return build.take_along(self.value(node), axis, build.span(*self._window(self._length(node.shape[axis]))))
        return self.remade(node, axes, axis)

    def remade(self, node: Node, axes: Sequence[WindowAxis], axis: WindowAxis = None) -> Node:
        args, op = [self.value(*demand) for demand in zip(node.args, axes)], node.op
        if isinstance(op, ops.Shaped):
            shape = [*map(self._length, op.shape)]
            if axis is not None and axis != TERM:
                offset, shape[axis] = self._window(shape[axis])
                args = [args[0] + offset] if isinstance(op, ops.Span) else args
            op = op.with_shape(shape)
        if self._is_chunk(node):
            assert self.chunk is not None
            index = node.args[2]
            args[2] = build.view(self.chunk, index.op.dims) if isinstance(index.op, ops.View) else self.chunk
        if isinstance(op, ops.Memory):
            first = len(args) - len(access(node)[1])
            buffer, args[first:] = self.place(node, args[first:], self.chunk)
            op = op.moved_to(buffer)
        return build.emit(op, *args)

    def _control(self, node: Node) -> None:
        """Carried values that nothing asks for are dropped."""
        live = sorted(self.fields[node].items())
        head = [self.value(arg) for arg in control.head(node)]
        offset = None
        if node in self.loops or node is self.fold:
            offset, length = self._window(build.dim(head[-1]))
            head[-1] = build.index(length)

        def body(region: Region) -> build.Body:
            position = {param: k for param, (_, k) in control.carriers([node]).items()}
            kept = [param for param in region.params if param not in position or position[param] in dict(live)]

            def rebuilt(*params: Node) -> list[Node]:
                for old, new in zip(kept, params, strict=True):
                    self.memo[old, dict(live).get(position.get(old, -1))] = new
                    new.name = old.name
                if offset is not None and region is node.regions[0]:
                    self.memo[kept[0], None] = params[0] + offset
                    if not isinstance(node.op, ops.Loop):
                        self.chunk = build.span(*params)
                self.run(region)
                if region not in control.yielding(node):
                    return [self.value(test) for test in region.results]
                return [self.value(region.results[k], axis) for k, axis in live]

            return rebuilt

        initial = [self.value(control.initial(node)[k], axis) for k, axis in live if not isinstance(node.op, ops.If)]
        op = node.op_as(ops.Control).keeping([k for k, _ in live])
        results = build.control(op, [*head, *initial], [*map(body, node.regions)])
        self.results[node] = {k: result for (k, _), result in zip(live, results)}

    def run(self, region: Region) -> None:
        """A load of written memory is made where it stood, in each form that is asked of it."""
        for effect in region.effects:
            for axis in (None, TERM, *range(max((x.rank for x in effect.args), default=0))):
                if (effect, axis) in self.demands:
                    self.value(effect, axis)
