"""How the cotangent of one value reaches its operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lowering.ir import build, strong
from lowering.ir.nodes import Node
from lowering.ir.shapes import access_shape, labels
from lowering.ir.types import Shape, accumulator
from lowering.transforms.gradients import rules
from lowering.transforms.gradients.activity import partials
from lowering.transforms.gradients.rules import widened


def transposed(
    node: Node, cotangent: Node, wanted: list[bool], primal: Callable[[Node], Node], shape: Callable[[Shape], Shape]
) -> Iterator[tuple[Node, Node]]:
    """Pairs of an operand and its share, for the `wanted` operands. `primal` gives a value of the forward program."""
    x, attrs, combine = node.args[0], node.attrs, node.attrs.get("combine", "add")
    match node.op:
        case "view":
            yield (
                x,
                build.view(cotangent, (attrs["dims"].index(k) if k in attrs["dims"] else None for k in range(x.rank))),
            )
        case "broadcast":
            yield x, rules.summed_to(cotangent, cotangent.shape, shape(x.shape))
        case "reshape":
            yield x, build.emit("reshape", cotangent, shape=shape(x.shape))
        case "take":
            empty = build.broadcast(build.const(0, cotangent.dtype), shape(x.shape))
            yield x, build.emit("put", empty, cotangent, *map(primal, node.args[1:]), **attrs)
        case "put":
            if wanted[0]:
                yield x, cotangent
            if wanted[1]:
                taken = build.emit("take", cotangent, *map(primal, node.args[2:]), **attrs)
                yield node.args[1], rules.summed_to(taken, shape(access_shape(node)), shape(node.args[1].shape))
        case "reduce":
            spread = build.unreduce(cotangent, attrs["axes"])
            yield (
                x,
                spread
                if combine == "add"
                else strong.multiply(spread, rules.weights(node, widened(primal(x)), widened(primal(node)))),
            )
        case "cumulate" if combine == "add":
            yield x, rules.cumulated(cotangent, node, backwards=True)
        case "cumulate" if combine == "mul":
            yield x, rules.running_product(node, widened(primal(x)), cotangent, transposed=True)
        case "cumulate":
            empty = build.leading(build.full(cotangent.type, 0), attrs["axis"])
            yield (
                x,
                build.unleading(
                    build.put(empty, [rules.leaders(node, primal(x), primal(node))], cotangent), attrs["axis"]
                ),
            )
        case "contract":
            *own, out = labels(node)
            for side in (k for k in (0, 1) if wanted[k]):
                other, live, dtype = primal(node.args[1 - side]), primal(node.args[3 - side]), cotangent.dtype
                share = build.contract(
                    f"{out},{own[1 - side]}->{own[side]}", cotangent, other, dtype, strong.live(cotangent), live
                )
                share = build.select(primal(node.args[2 + side]), share, 0)
                yield node.args[side], build.cast(share, accumulator(node.args[side].dtype))
        case "cast":
            yield x, build.cast(cotangent, accumulator(x.dtype))
        case _:
            factors = partials(node, widened(primal(node)), [widened(primal(arg)) for arg in node.args])
            for arg, factor, is_wanted in zip(node.args, factors, wanted):
                if is_wanted and (part := rules.scaled(cotangent, factor)) is not None:
                    yield arg, rules.summed_to(part, cotangent.shape, shape(arg.shape))
