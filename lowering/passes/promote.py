"""Promote the bf16 operand of a product to f32, where the other one holds digits that the caller gave in f32.

    contract(x * 2, w: bf16)      ->      contract(x * 2, stop_gradient(f32(w)))

A matrix unit would otherwise round that other operand to bf16. Now it takes both in TF32, as JAX has it do. Widening
changes no value. Nor does `stop_gradient`, since no plan is differentiated, but no later pass sees through it.

This is decided first, while a load still shows whether it reads an argument or what an earlier stage computed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from lowering import build, ops
from lowering.analysis.rounding import narrowest
from lowering.ir.nodes import Node, Program, buffer_of, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, BOOL, F32, F64, INDEX, Buffer
from lowering.ops import control
from lowering.schedule.scheduler import Scheduler


def _is_narrow_product(x: Node) -> bool:
    return isinstance(x.op, ops.Contract) and any(narrowest(arg).is_narrow for arg in x.args[:2])


def _without_scales(product: Node) -> Sequence[Node]:
    """A scale is the same along the rows, or along the columns, of another factor."""
    axes = set(varying(product.shape)[-2:])
    return [x for x in product.args if axes <= set(varying(x.shape))] or product.args


def _carried_values(owner: Node, position: int) -> list[Node]:
    return [*control.initial(owner)[position:][:1], *(own.results[position] for own in control.yielding(owner))]


class _Sources:
    """Follows the digits of a value back, through memory and loops too."""

    def __init__(self, program: Program) -> None:
        self.inputs = set(program.inputs)
        self.stored: dict[Buffer, list[Node]] = defaultdict(list)
        self.carried: dict[Node, list[Node]] = {}
        for node in postorder(program.body.roots):
            if isinstance(node.op, ops.Store):
                self.stored[buffer_of(node)].append(node.args[0])
            for position, params in enumerate(control.carried(node)) if node.regions else ():
                self.carried |= dict.fromkeys(params, _carried_values(node, position))

    def operands(self, x: Node) -> Sequence[Node]:
        """None for a narrow value, which has no digits to lose."""
        if x.dtype.is_narrow or _is_narrow_product(x):
            return ()
        match x.op:
            case ops.Load():
                return self.stored[buffer_of(x).home]
            case ops.Result():
                return _carried_values(x.args[0], x.op.index)
            case ops.Param():
                return self.carried.get(x, ())
        return [arg for arg in x.args if arg.dtype is not BOOL and arg.dtype is not INDEX]

    def elementwise(self, x: Node) -> Sequence[Node]:
        if x.op in (ops.MUL, ops.DIV) and not x.dtype.is_narrow:
            return _without_scales(x)
        return () if isinstance(x.op, ops.Reduce | ops.Cumulate) else self.operands(x)

    def is_wide_argument(self, x: Node) -> bool:
        if not isinstance(x.op, ops.Load) or x.dtype.is_narrow:
            return False
        return not self.inputs.isdisjoint((buffer_of(x), buffer_of(x).home.initial))

    def keeps_digits(self, x: Node) -> bool:
        """Whether it comes from wide arguments. A narrow value that they only scale does not, nor does a function of a
        product with a narrow operand, such as the weights of attention with a bias."""
        near = list(postorder([x], self.elementwise))
        if any(map(_is_narrow_product, near)):
            return False
        far = list(postorder([x], self.operands))
        has_narrow = any(part.dtype.is_narrow or _is_narrow_product(part) for part in far)
        return any(map(self.is_wide_argument, near if has_narrow else far))

    def may_be_bf16(self, x: Node) -> bool:
        """Now, or once its scales have been moved across the product."""
        return any(part.dtype is BF16 for part in postorder([x], self.elementwise))


class _Promoter(Rewriter):
    def __init__(self, promoted: Collection[tuple[Node, int]]) -> None:
        super().__init__()
        self.promoted = promoted

    def visit(self, node: Node) -> Node:
        if not isinstance(node.op, ops.Contract):
            return super().visit(node)
        args = self.all(node.args)
        for side in (side for side in (0, 1) if (node, side) in self.promoted):
            args[side] = ops.STOP_GRADIENT(build.cast(args[side], F32))
        return self.remake(node, args)


def promote(program: Program, scheduler: Scheduler) -> Program:
    if not scheduler.target.multiplies_tf32:
        return program
    sources = _Sources(program)
    promoted = {
        (node, side)
        for node in postorder(program.body.roots)
        if isinstance(node.op, ops.Contract) and node.dtype is not F64
        for side in (0, 1)
        if sources.may_be_bf16(node.args[side]) and sources.keeps_digits(node.args[1 - side])
    }
    return _Promoter(promoted).program(program) if promoted else program
