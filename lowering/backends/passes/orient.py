"""The layouts of blocks. No value changes.

`squeeze` makes plain matrices, which is the form that the passes for a matrix unit know. A tile of one sequence and one
head leaves dimensions of 1 behind.

    p: f32[1, 1, 128, 64] = exp(s[None, None, :, :])      ->      p: f32[128, 64] = exp(s)

`orient` lays each block so that a computed operand of a product stands on the left, and is not transposed.

    p  = exp(contract("md,nd->mn", q, k))                 p  = exp(contract("nd,md->nm", k, q))
    dv = contract("mk,mn->nk", do, p)           ->        dv = contract("nm,mk->nk", p, do)

A matrix unit takes that operand straight from the registers in which the last product left it. One that is loaded can
be read in either order. Blocks that elementwise ops connect are transposed together, so nothing is computed twice.

`orient_reductions` is for a GPU's stages without large products. There the last axis lies across the threads, so a
block that is made from vectors, and reduced along its rows, is transposed: each thread then reduces mostly its own.

    top = max(f(x[:, None], y[None, :]), axes=(1,))       ->      top = max(f(x[None, :], y[:, None]), axes=(0,))
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from lowering import build, ops
from lowering.analysis.matrices import has_large_product, is_thin
from lowering.analysis.placement import Stage
from lowering.analysis.work import is_light
from lowering.ir.nodes import Node, Program, cached, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ops.contraction import labels
from lowering.rewriting.layouts import PlainLayouts
from lowering.rewriting.stages import Known, StageRewriter
from lowering.schedule.sites import Scheduler

_SWAPPED = (1, 0)


class _Squeezer(StageRewriter):
    def rewrite(self, stage: Stage) -> None:
        if not has_large_product(stage.body.roots, self.side):
            return self.keep(stage)
        self.launch(stage.coordinates, lambda known: PlainLayouts(known).effects(stage.body))


def squeeze(program: Program, scheduler: Scheduler) -> Program:
    return _Squeezer(program, scheduler.machine.matrix_rows).run()


def _is_matrix(node: Node) -> bool:
    return len(node.types) == 1 and not node.regions and node.rank == 2 and not is_thin(node)


def _neighbours(pairs: Iterable[tuple[Node, Node]]) -> Callable[[Node], list[Node]]:
    found: dict[Node, list[Node]] = defaultdict(list)
    for a, b in pairs:
        found[a].append(b)
        found[b].append(a)
    return found.__getitem__


def _families(nodes: list[Node]) -> Iterator[list[Node]]:
    """The matrices that elementwise ops and running sums connect. A mask of coordinates joins nothing."""
    joining = (node for node in nodes if _is_matrix(node) and isinstance(node.op, ops.Elementwise | ops.Cumulate))
    neighbours = _neighbours((node, x) for node in joining for x in node.args if _is_matrix(x) and not is_light(x))
    seen: set[Node] = set()
    for node in filter(_is_matrix, nodes):
        if node not in seen and not is_light(node):
            family = list(postorder([node], neighbours))
            seen.update(family)
            yield family


def _transposed_blocks(stage: Stage) -> set[Node]:
    nodes = list(postorder(stage.body.roots))
    votes: dict[Node, int] = defaultdict(int)
    for product in (node for node in nodes if isinstance(node.op, ops.Contract) and _is_matrix(node)):
        *own, out = labels(product)
        for operand, names in zip(product.args, own):
            if _is_matrix(operand) and out[0] in names:
                votes[operand] += 1 if names[1] == out[0] else -1
    found: set[Node] = set()
    for family in _families(nodes):
        can_turn = all(isinstance(node.op, ops.Elementwise | ops.Cumulate | ops.Contract) for node in family)
        if can_turn and sum(votes[node] for node in family) > 0:
            found.update(family)
    return found


@cached
def _turned(x: Node) -> Node:
    """The transpose, taken at the loads and coordinates where it can be."""
    if _is_turned(x):
        return x.args[0]
    if x.rank and is_light(x) and isinstance(x.op, ops.Elementwise | ops.Load):
        return build.emit(x.op, *map(_turned, x.args))
    return build.view(x, _SWAPPED) if x.rank else x


def _is_turned(x: Node) -> bool:
    return isinstance(x.op, ops.View) and x.op.dims == _SWAPPED and x.args[0].rank == 2 and not is_thin(x)


class _Orienter(Rewriter):
    """A transposed block stands behind a view that turns it back, which its consumers take off again."""

    def __init__(self, known: Known, chosen: set[Node]) -> None:
        super().__init__(known)
        self.chosen = chosen

    def visit(self, node: Node) -> Node:
        op = node.op
        if isinstance(op, ops.Contract):
            return self.product(node)
        if isinstance(op, ops.Reduce) and _is_turned(x := self(node.args[0])):
            return build.reduce(x.args[0], op.combine, [1 - axis for axis in op.axes])
        if node not in self.chosen:
            return super().visit(node)
        op = ops.Cumulate(op.combine, 1 - op.axis, op.reverse) if isinstance(op, ops.Cumulate) else op
        turned = build.emit(op, *map(_turned, self.all(node.args)))
        turned.name = turned.name or node.name
        return build.view(turned, _SWAPPED)

    def product(self, node: Node) -> Node:
        *own, out = labels(node)
        out = out[::-1] if node in self.chosen else out
        pairs = zip(self.all(node.args), own)
        operands = [(x.args[0], names[::-1]) if _is_turned(x) else (x, names) for x, names in pairs]
        if out and out[0] not in operands[0][1]:
            operands.reverse()
        (a, left), (b, right) = operands
        product = build.contract(f"{left},{right}->{out}", a, b, node.dtype)
        return build.view(product, _SWAPPED) if node in self.chosen else product


class _Orientation(StageRewriter):
    def rewrite(self, stage: Stage) -> None:
        if not has_large_product(stage.body.roots, 1 if stage.is_cold else self.side):
            return self.keep(stage)
        chosen = _transposed_blocks(stage)
        self.launch(stage.coordinates, lambda known: _Orienter(known, chosen).effects(stage.body), stage.is_cold)


def orient(program: Program, scheduler: Scheduler) -> Program:
    return _Orientation(program, scheduler.machine.matrix_rows).run()


def _reduces_rows(node: Node, x: Node) -> bool:
    if not isinstance(node.op, ops.Reduction) or node.rank != 1:
        return False
    return [own.axes[node.args.index(x)] for own in node.op.reduced(node)] == [1]


def _blocks_reduced_along_rows(stage: Stage) -> set[Node]:
    """Those that are made from vectors alone, and that have no other use. Triton lays out what it loads by itself."""
    nodes = list(postorder(stage.body.roots))
    fixed = {x for node in nodes for region in node.regions for x in region.results}
    for node in nodes:
        if not isinstance(node.op, ops.Elementwise):
            fixed.update(x for x in node.args if _is_matrix(x) and not _reduces_rows(node, x))
            fixed.add(node)
    matrices = [node for node in nodes if _is_matrix(node)]
    neighbours = _neighbours((node, x) for node in matrices for x in node.args if _is_matrix(x))
    return set(matrices).difference(postorder(fixed.intersection(matrices), neighbours))


class _Columns(StageRewriter):
    def rewrite(self, stage: Stage) -> None:
        if has_large_product(stage.body.roots, self.side) or not (chosen := _blocks_reduced_along_rows(stage)):
            return self.keep(stage)
        self.launch(stage.coordinates, lambda known: _Orienter(known, chosen).effects(stage.body), stage.is_cold)


def orient_reductions(program: Program, scheduler: Scheduler) -> Program:
    return _Columns(program, scheduler.blocking.alignment).run()
