"""Run the iterations of a loop that has no order side by side, as one more axis of every value in it.

    for h in grid(0, 16):                       for group in range(0, 2):
      y[h, :] = f(x[h, :])            ->          y[8 * group :+ 8, :] = f(x[8 * group :+ 8, :])

Each operation of XLA's is a launch on a GPU or a TPU, so it should serve as many iterations as memory allows. Memory
stays shared: each iteration reads only its own part. Where the iterations disagree on a branch or on the length of a
loop, they go on in lockstep, and a mask says which of them are *live*. The others compute too, but store nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lowering import build, ops
from lowering.analysis.placement import Block, Step, certain, holds_stages, place
from lowering.backends.xla.waits import Unroller, early_test, is_likely
from lowering.backends.xla.widths import choose_widths
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Region, constant, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import BOOL, Type, accumulator
from lowering.ops import control
from lowering.ops.access import access, access_shape
from lowering.ops.contraction import labels
from lowering.ops.functions import neutral
from lowering.ops.movement import aligned
from lowering.ops.reductions import reduces_by
from lowering.rewriting.batching import Batcher
from lowering.scoping import assigned


def _contracted(node: Node) -> Node:
    """One contraction for a sum of them, such as the outer products that rows add to a shared weight's gradient.

    XLA would compute every product, and without its matrix unit. A plan's contractions have no masks.
    """
    if not reduces_by(node, ops.ADD) or not isinstance(node.args[0].op, ops.Contract):
        return node
    (left, right, out), axes = labels(node.args[0]), node.op_as(ops.Reduce).axes
    if not all(out[axis] in left and out[axis] in right for axis in axes):
        return node
    kept = "".join(label for axis, label in enumerate(out) if axis not in axes)
    return build.contract(f"{left},{right}->{kept}", node.args[0].args[0], node.args[0].args[1], node.dtype)


class _Sums(Rewriter):
    def visit(self, node: Node) -> Node:
        return _contracted(super().visit(node))


class _Lockstep(Batcher):
    """A batch that may diverge. Its `mask` has the live iterations, of which there is always one."""

    def __init__(self, counter: Node, values: Node, mask: Node, is_rare: bool) -> None:
        super().__init__({counter: values}, values.shape, None if constant(mask) is True else mask)
        self.is_rare = is_rare
        """Whether this code seldom runs, and so is not worth a second copy for when all agree."""

    def run(self, block: Block, args: Sequence[Node], live: Node | None = None) -> list[Node]:
        """A loop's results hold only for those that are live, so each is built where `place` has put it."""
        region, mask = block.region, self.mask if live is None else live
        self.entered.update(region.effects)
        with assigned(self, memo=self.memo | dict(zip(region.params, args)), mask=mask):
            for step in block.steps:
                if step.blocks and (step.node.effect or self.varies(step.node)):
                    self.memo[step.node] = self.flow(step)
                else:
                    self.lookup(step.node)
            return list(map(self.whole, region.results))

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Store):
            return self.store(node, node.op)
        if not isinstance(node.op, ops.Access) or not self.varies(node):
            return super().visit(node)
        return node.op.batched([self.lifted(arg) for arg in node.args], self.batch, access_shape(node))

    def store(self, node: Node, op: ops.Store) -> Node:
        shape, indices = access_shape(node), access(node)[1]
        value, valid = (aligned(self.lifted(x), self.batch, len(shape)) for x in node.args[:2])
        valid = valid & aligned(self.mask, self.batch, len(shape))
        if op.function is None or value.dtype is BOOL or any(map(self.varies, indices)):
            return op.batched([value, valid, *map(self.lifted, indices)], self.batch, shape)
        # All add into one place, so one reduction takes the place of a scatter that collides at every element.
        terms = build.select(valid, value, build.const(neutral(op.function, value.dtype), value.dtype))
        terms = build.cast(terms, accumulator(value.dtype)) if value.dtype.is_float else terms
        total = _contracted(build.reduce(build.broadcast(terms, (*self.batch, *shape)), op.function, [0]))
        return build.store(op.buffer, self.all(indices), build.cast(total, value.dtype), combine=op.combine)

    def chosen(self, condition: Node, taken: Sequence[Node], otherwise: Sequence[Node]) -> list[Node]:
        return [build.select(aligned(condition, self.batch, a.rank - 1), a, b) for a, b in zip(taken, otherwise)]

    def flow(self, step: Step) -> Sequence[Node]:
        node = step.node
        if not self.varies(node):
            return super().control(node)
        self.moving.update(param for params in control.carried(node) for param in params)
        if isinstance(node.op, ops.If):
            return self.branch(node, *step.blocks)
        initial = list(map(self.whole, control.initial(node)))
        if isinstance(node.op, ops.While):
            return self.repeat(initial, *step.blocks)
        return self.loop(node, initial, *step.blocks)

    def branch(self, node: Node, taken: Block, otherwise: Block) -> Sequence[Node]:
        condition = self(node.args[0])
        if not condition.rank:
            sides = [lambda: self.run(taken, ()), lambda: self.run(otherwise, ())]
            return build.control(node.op, [condition], sides)
        condition = self.whole(node.args[0])

        def both() -> list[Node]:
            return self.chosen(condition, self.side(taken, condition), self.side(otherwise, ~condition))

        def rarely() -> list[Node]:
            with assigned(self, is_rare=True):
                return both()

        if self.is_rare or not is_likely(node):
            return both()
        agree = build.reduce(condition | ~self.mask, ops.AND)
        return build.branch(agree, lambda: self.run(taken, ()), rarely, ops.If(likely=True))

    def side(self, block: Block, condition: Node) -> Sequence[Node]:
        """If none takes it, its products are wasted, and its loops may never end."""
        live = self.mask & condition
        if not any(step.blocks or isinstance(step.node.op, ops.Contract | ops.Argsort) for step in block.steps):
            return self.run(block, (), live)
        zeros = [build.full(Type(x.dtype, (*self.batch, *x.shape)), 0) for x in block.region.results]
        return build.branch(build.reduce(live, ops.OR), lambda: self.run(block, (), live), lambda: zeros)

    def loop(self, node: Node, initial: Sequence[Node], body: Block) -> Sequence[Node]:
        counter, begin, length = body.region.params[0], self(node.args[0]), self(control.length(node))
        if begin.rank:
            self.moving.add(counter)

        def step(count: Node, *carried: Node) -> list[Node]:
            args = [build.minimum(begin + count, upper(counter)), *carried]
            if not length.rank:
                return self.run(body, args)
            live = build.broadcast(self.mask & (count < length), self.batch)
            return self.chosen(live, self.run(body, args, live), carried)

        longest = build.reduce(build.select(self.mask, length, 0), ops.MAXIMUM) if length.rank else length
        return build.loop(0, longest, initial, step)

    def repeat(self, initial: Sequence[Node], test: Block, body: Block) -> Sequence[Node]:
        def step(live: Node, *carried: Node) -> list[Node]:
            following = self.chosen(live, self.run(body, carried, live), carried)
            return [live & self.run(test, following, live)[0], *following]

        first = self.mask & self.run(test, initial)[0]
        return build.control(ops.While(), [first, *initial], [lambda live, *_: [build.reduce(live, ops.OR)], step])[1:]


def _is_light(branch: Node) -> bool:
    """Whether computing both sides adds no launch. A real branch would make the host wait for the device."""
    taken, otherwise = (certain(region).keys() for region in branch.regions)
    own = (taken ^ otherwise) - set(postorder(branch.args))
    return not branch.effect and not any(node.regions or node.op.is_heavy for node in own)


class _Batches(Rewriter):
    def __init__(self, widths: Mapping[Node, int], is_rare: bool) -> None:
        super().__init__()
        self.widths, self.is_rare = widths, is_rare

    def control(self, node: Node) -> Sequence[Node]:
        if isinstance(node.op, ops.If) and _is_light(node):
            sides = (self.inline(region, ()) for region in node.regions)
            return [build.select(self(node.args[0]), a, b) for a, b in zip(*sides)]
        if not isinstance(node.op, ops.Loop):
            return super().control(node)
        (begin, end, *carried), width = self.all(node.args), self.widths.get(node, 1)
        if width == 1:
            return build.loop(begin, end, carried, self.body(node.regions[0]))
        body = build.region([control.counter(begin, end)], self.body(node.regions[0]))

        def group(number: Node) -> None:
            counters = build.span(begin + number * width, width)
            batch = _Lockstep(body.params[0], counters, counters < end, self.is_rare)
            batch.leave_captures(body)
            batch.run(place(body, body.free), [counters])

        return build.loop(0, build.ceil_div(end - begin, width), (), group)


def _emit(stage: Node) -> None:
    def given(known: Mapping[Node, Node]) -> Region:
        return build.region((), lambda: _Sums(known).inline(Region((), (stage,), ()), ()))

    def emit(body: Region, is_rare: bool) -> None:
        batches = _Batches(choose_widths(body, is_rare), is_rare)
        if is_rare or holds_stages(stage):  # only its counter keeps a load in the step that stored the values
            batches.inline(body, ())
        else:
            Unroller().inline(build.region((), batches.body(body)), ())

    test, known = early_test(stage)
    usual = given(known)
    if any(map(is_likely, postorder(usual.roots))):
        emit(given({}), False)
    else:
        build.branch(test, lambda: emit(usual, False), lambda: emit(given({}), True), ops.If(likely=True))


def batched(stages: Sequence[Node]) -> Region:
    """Some stages of a plan, with no grid left."""

    def body() -> None:
        for stage in stages:
            _emit(stage)

    return build.region((), body)
