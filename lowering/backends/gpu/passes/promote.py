"""Promote the 16-bit operand of a product to f32, where the caller gave the other's digits in f32, or will see them.

    contract(x * 2, w: bf16)      ->      contract(x * 2, stop_gradient(f32(w)))

A matrix unit would otherwise round that other operand to 16 bits. Now it takes both in TF32, as JAX has it do. Widening
changes no value. Nor does `stop_gradient`, since no plan is differentiated, but no later pass sees through it.

This is decided first, while a load still shows whether it reads an argument or what an earlier stage computed. Only an
operand that is a scaled 16-bit value waits until after `speculate`, which may move the scale and so round nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from lowering import build, ops
from lowering.analysis.digits import Origins, Unseen, seen_in_full
from lowering.analysis.rounding import narrowest
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Program, buffer_of, buffers, constant, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, BOOL, F16, F32, F64, INDEX, DType

_HALVES = BF16, F16
_EXACT_INTEGERS = 256
_Operands = Collection[tuple[Node, int]]
"""Products, each with one of its sides."""


def _is_narrow_product(x: Node) -> bool:
    return isinstance(x.op, ops.Contract) and any(narrowest(arg).is_narrow for arg in x.args[:2])


def _without_scales(product: Node) -> Sequence[Node]:
    """A scale is the same along the rows, or along the columns, of another factor."""
    axes = set(varying(product.shape)[-2:])
    return [x for x in product.args if axes <= set(varying(x.shape))] or product.args


def _is_exact_in(x: Node, half: DType, but_for_scales: bool = False) -> bool:
    """Whether it was only widened from that type, or is made of numbers that it holds."""
    if (number := constant(x)) is not None:
        return half.convert(number) == number
    if x.op is ops.SELECT:
        return all(_is_exact_in(arg, half, but_for_scales) for arg in x.args[1:])
    if isinstance(x.op, ops.Movement) or (isinstance(x.op, ops.Cast) and x.dtype is F32):
        return _is_exact_in(x.args[0], half, but_for_scales)
    if but_for_scales and x.op in (ops.MUL, ops.DIV) and x.dtype is F32 and len(blocks := _without_scales(x)) == 1:
        return _is_exact_in(blocks[0], half, but_for_scales)
    return x.dtype is half if x.dtype.is_float else max(map(abs, bounds(x))) <= _EXACT_INTEGERS


def _is_cotangent(x: Node) -> bool:
    """Of a result of 16 bits. JAX too rounds such a cotangent again after it is scaled."""
    return any(isinstance(buffer, Unseen) and buffer.dtype.is_narrow for buffer in buffers([x]))


class _Digits:
    """Follows the digits of a value back, through memory and loops too."""

    def __init__(self, program: Program) -> None:
        self.inputs = set(program.inputs)
        self.origins, self.seen = Origins(program), seen_in_full(program)

    def operands(self, x: Node) -> Sequence[Node]:
        """None for a narrow value, which has no digits to lose."""
        if x.dtype.is_narrow or _is_narrow_product(x):
            return ()
        return [arg for arg in self.origins(x) if arg.dtype is not BOOL and arg.dtype is not INDEX]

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

    def may_be(self, x: Node, half: DType) -> bool:
        """Now, or once its scales have been moved across the product."""
        return any(part.dtype is half for part in postorder([x], self.elementwise))

    def is_given(self, product: Node, side: int) -> bool:
        return self.may_be(product.args[side], BF16) and self.keeps_digits(product.args[1 - side])

    def must_widen(self, product: Node, side: int) -> bool:
        own, other = product.args[side], product.args[1 - side]
        rounds = (self.may_be(own, half) and not _is_exact_in(other, half, but_for_scales=True) for half in _HALVES)
        return (product in self.seen and any(rounds)) or self.is_given(product, side)


class _Promoter(Rewriter):
    def __init__(self, promoted: _Operands, known: Mapping[Node, Node] | None = None) -> None:
        super().__init__(known)
        self.promoted = promoted
        self.apart: dict[Node, _Operands] = {}
        """The stores that compute their values for themselves, with only these operands promoted."""

    def visit(self, node: Node) -> Node:
        if node in self.apart:
            value, *place = node.args
            own = _Promoter(self.apart[node], {x: self.lookup(x) for x in value.free})
            return self.remake(node, [own(value), *self.all(place)])
        if not isinstance(node.op, ops.Contract):
            return super().visit(node)
        args = self.all(node.args)
        for side in (side for side in (0, 1) if (node, side) in self.promoted):
            args[side] = ops.STOP_GRADIENT(build.cast(args[side], F32))
        return self.remake(node, args)


def _operands(roots: Iterable[Node], must_widen: Callable[[Node, int], bool]) -> set[tuple[Node, int]]:
    products = (node for node in postorder(roots) if isinstance(node.op, ops.Contract))
    floats = (node for node in products if node.dtype.is_float and node.dtype is not F64)
    return {(node, side) for node in floats for side in (0, 1) if must_widen(node, side)}


def _narrow_outputs(program: Program) -> Iterator[Node]:
    """The stores of 16 bits in scans. They get a stage of their own, which need not be as exact as the state."""
    scans = (node for node in postorder(program.body.roots) if isinstance(node.op, ops.Iteration) and node.types)
    stores = (own for scan in scans for own in scan.regions[0].effects if isinstance(own.op, ops.Store))
    return (store for store in stores if store.args[0].dtype.is_narrow_float)


def promote(program: Program) -> Program:
    sources = _Digits(program)
    promoter = _Promoter(_operands(program.body.roots, sources.must_widen))
    for store in _narrow_outputs(program):
        if (given := _operands(store.args[:1], sources.is_given)) != _operands(store.args[:1], sources.must_widen):
            promoter.apart[store] = given
    return promoter.program(program) if promoter.promoted else program


def promote_scaled(program: Program) -> Program:
    seen = seen_in_full(program)

    def must_widen(product: Node, side: int) -> bool:
        half, other = narrowest(product.args[side]), product.args[1 - side]
        return product in seen and half in _HALVES and not _is_exact_in(other, half, _is_cotangent(other))

    promoted = _operands(program.body.roots, must_widen)
    return _Promoter(promoted).program(program) if promoted else program
