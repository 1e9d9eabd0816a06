"""A fold as the steps of a loop, arranged so that undoing them computes little again.

    stick = combine(earlier, later) = (earlier.sum * exp(later.log) + later.sum, earlier.log + later.log)

The derivative of that `combine` reads `earlier.sum` and `later.log`. It is associative, so the chunks may as well be
taken last first, with the later side carried. The tape then holds only `log`, and recording it needs no weighted sum.

The factor's derivative would still need the chunk's own sum, `w @ v`. As `(w * factor) @ v` it needs only `w`.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.predicates import candidates
from lowering.analysis.work import elements
from lowering.ir.nodes import Node, Region, constant, count_uses, postorder
from lowering.ir.rewrite import inline, substitute
from lowering.ir.shapes import varying
from lowering.ops import control
from lowering.ops.contraction import labels, relabelled
from lowering.passes.blocks.folds import fold_guards, guarded
from lowering.transforms.gradients.extremes import reduction_under


def _taped(fold: Node, side: int) -> int:
    """The elements that each step records, if that side of `combine` is carried."""
    combine = fold.regions[1]
    results = {own[side]: result for own, result in zip(control.carried(fold), combine.results)}

    def is_read(node: Node) -> bool:
        return bool(node.args) and not node.op.is_linear([not x.free.isdisjoint(combine.params) for x in node.args])

    read = [param for node in filter(is_read, combine.nodes) for param in results if param in node.free]
    needed = postorder(read, lambda param: [own for own in results if own in results[param].free])
    return sum(elements(param.shape) for param in needed)


def goes_last_first(fold: Node) -> bool:
    """Not with an extreme, whose ties are shared according to the order."""
    has_ties = any(reduction_under(field) is not None for field in fold.regions[0].results)
    is_plain = not fold.effect and not has_ties and None not in map(constant, control.initial(fold))
    return is_plain and _taped(fold, 1) < _taped(fold, 0)


def _scaled_inside(product: Node, factor: Node) -> Node | None:
    """`product * factor` as a product, if the factor changes only along axes that one operand has."""
    *sides, out = labels(product)
    along = "".join(out[axis] for axis in varying(factor.shape))
    side = next((k for k in (0, 1) if set(along) <= set(sides[k])), None)
    if side is None:
        return None
    args, scale = list(product.args), relabelled(build.view(factor, varying(factor.shape)), along, sides[side])
    args[side] = build.select(args[2 + side], build.cast(args[side], product.dtype) * scale, 0)
    return build.emit(product.op, *args)


def _with_factors_inside(step: Region, carried: Sequence[Node]) -> Sequence[Node]:
    """Its results, where a chunk's product is only scaled by something carried."""
    uses, moved = count_uses(step), {}
    for node in (node for node in postorder(step.results) if node.op is ops.MUL and node.dtype.is_float):
        for product, factor in (node.args, node.args[::-1]):
            is_alone = isinstance(product.op, ops.Contract) and uses[product] == 1 and product.type == node.type
            is_scaled = is_alone and product.free.isdisjoint(carried) and not factor.free.isdisjoint(carried)
            if is_scaled and not node.dtype.is_narrow and (inside := _scaled_inside(product, factor)) is not None:
                moved[node] = inside
    return substitute(step.results, moved)


def as_loop(fold: Node, skips: bool, last_first: bool = False) -> Node:
    """The sweep that a fold stands for, with the blocks that are the identity left out.

    With `last_first`, whoever runs it must give it the chunks in that order.
    """
    summarize, combine = fold.regions
    carried = [build.param(type, name=name.replace(".", "_")) for type, name in zip(fold.types, control.fields(fold))]
    predicates = fold_guards(fold, candidates(summarize), []) if skips else []

    def step() -> Sequence[Node]:
        sides = [*summarize.results, *carried] if last_first else [*carried, *summarize.results]
        return _with_factors_inside(Region((), (), tuple(inline(combine, sides))), carried)

    region = build.region([*summarize.params, *carried], lambda *_: guarded(predicates, step, carried))
    return build.assemble(fold.op_as(ops.Fold).as_sweep(), fold.args, [region])
