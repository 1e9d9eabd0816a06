"""Writing one stage of a plan as a Triton kernel, in which values have the names that the plan shows."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from lowering import ops
from lowering.analysis.matrices import is_thin
from lowering.analysis.placement import Step
from lowering.analysis.work import is_light
from lowering.backends.accelerator.arrays import squeezed
from lowering.backends.accelerator.kernel import StageKernel, unfused_products
from lowering.backends.accelerator.memory import Indexable
from lowering.backends.accelerator.stages import Launch
from lowering.backends.gpu.order import coordinates
from lowering.backends.gpu.resources import UNIT, lookups, resources
from lowering.backends.gpu.triton import library
from lowering.backends.gpu.triton.arithmetic import Arithmetic
from lowering.backends.gpu.triton.code import Code, Expr, Kind
from lowering.backends.gpu.triton.compiler import TritonSource
from lowering.backends.gpu.triton.memory import Gathered, Global, LookedUp, ordered, stored_as
from lowering.backends.gpu.triton.values import TritonValue
from lowering.devices import HOPPER, Gpu
from lowering.ir.intervals import lower
from lowering.ir.nodes import Node, buffer_of, constant, postorder
from lowering.ir.types import F32, Buffer
from lowering.ops import control
from lowering.text.printer import author_name, carried_names


def _blocks_in(node: Node) -> int:
    """The products and running sums of whole blocks that lead to a value."""
    parts = postorder([node], lambda own: () if own.regions else own.args)
    return sum(isinstance(own.op, ops.Contract | ops.Cumulate) and not is_thin(own) for own in parts)


def _name(x: TritonValue, name: str) -> TritonValue:
    x.term.name = x.term.name or name
    return x


def _laid_out_anew(x: TritonValue) -> TritonValue:
    """Triton lays a sum's terms out like those of any sum that it meets. A tree's last two would suit no long one."""
    lengths = list(squeezed(x.shape))
    return x.alone(f"tl.reshape({{:9}}[{':, ' * len(lengths)}None], {lengths})") if lengths else x


class _Writer(StageKernel):
    arrays: Arithmetic
    held_as = Gathered

    def __init__(self, launch: Launch, code: Code, pointers: Mapping[Buffer, Expr], gpu: Gpu) -> None:
        is_nvidia = gpu.capability > 0
        self.approximates = is_nvidia and launch.may_approximate
        super().__init__(Arithmetic(code, self.approximates, has_tf32=is_nvidia), UNIT, launch)
        self.pointers, self.ordered, self.lookups = pointers, ordered(launch), lookups(launch, gpu)
        self.unfused_products = unfused_products(launch.nodes, on_xla=False)
        self.overlaps_products = gpu.capability >= HOPPER

    def memory(self, node: Node) -> Indexable:
        buffer = buffer_of(node).home
        kind = LookedUp if node in self.lookups else Global
        return kind(self.arrays, buffer, self.pointers[buffer], buffer in self.ordered)

    def compute(self, node: Node) -> TritonValue:
        found = super().compute(node)
        if node in self.in_order:
            found = _laid_out_anew(found)
        loaded = buffer_of(node).name + "_block" if isinstance(node.op, ops.Load) else ""
        return found and _name(found, author_name(node) or loaded)

    def received(self, node: Node, x: TritonValue) -> TritonValue:
        return super().received(node, _name(x, author_name(node)))

    def elementwise(self, node: Node) -> TritonValue:
        """Triton is told to fuse no multiplication by itself. A sum with a contraction is the tensor cores' to add."""
        blocks = [arg for arg in node.args if not is_thin(arg) and not is_light(arg)]
        if self.approximates and len(blocks) > 1:
            self.value(max(blocks, key=_blocks_in))  # or the other would wait in registers all that time
        if self.approximates and node.op is ops.ADD and node.dtype is F32 and not is_thin(node):
            for product, other in (node.args, node.args[::-1]):
                is_free = product.op is ops.MUL and product not in self.unfused_products
                if is_free and not isinstance(other.op, ops.Contract):
                    return self.arrays.apply(ops.FMA, F32, *map(self.value, (*product.args, other)))
        if node.op in (ops.FLOORDIV, ops.MOD) and node.dtype.is_integer and self.is_plain_division(*node.args):
            a, b = map(self.value, node.args)
            return (a // b.astype(a.dtype) if node.op is ops.FLOORDIV else a % b.astype(a.dtype)).stretched(node.shape)  # type: ignore[arg-type]
        return super().elementwise(node)

    def is_plain_division(self, a: Node, b: Node) -> bool:
        """Whether Triton's, which rounds towards zero, will do. A power of two is a shift."""
        divisor = constant(b) or 0
        return lower(a) >= 0 and 0 < divisor < 1 << 31 and bool(divisor & divisor - 1)

    def control(self, step: Step) -> list[TritonValue]:
        results = super().control(step)
        return [_name(x, name) for x, name in zip(results, carried_names(step.node))]

    def loop(self, step: Step, initial: list[TritonValue]) -> list[TritonValue]:
        """A loop's last product may still run as it ends. If other ways lead there too, ptxas serialises them all.

        So a loop that may be empty stands in a branch, and one of two steps is written out. With several sums the
        products have all ended by then, and the branch would only cost registers.
        """
        (body,), trips = step.blocks, constant(control.length(step.node))
        has_products = any(isinstance(inner.node.op, ops.Contract) for inner in body.steps)
        has_one_sum = sum(not is_thin(x) for x in control.initial(step.node)) == 1
        is_written_out = trips == 2 and self.overlaps_products
        if not (self.approximates and has_products and has_one_sum) or not (trips is None or is_written_out):
            return self.named_loop(step, initial)
        first, last, counter = self.counted(step.node)
        if trips is None:
            return self.arrays.branch(first < last, functools.partial(self.named_loop, step, initial), lambda: initial)
        return self.run(body, [counter(first + 1), *self.run(body, [counter(first), *initial])])

    def named_loop(self, step: Step, initial: list[TritonValue]) -> list[TritonValue]:
        return [_name(x, name) for x, name in zip(super().loop(step, initial), carried_names(step.node))]


def written(launch: Launch, gpu: Gpu) -> TritonSource:
    """A buffer that is both given and written is two parameters, as XLA passes it."""
    code, buffers = Code(), (*launch.needed, *launch.written)
    names = [own.name + "_before" * (own in launch.written) for own in launch.needed]
    pointers = [Expr(Kind.VARIABLE, name=name) for name in (*names, *(own.name for own in launch.written))]
    writer = _Writer(launch, code, dict(zip(buffers, pointers)), gpu)
    item, place_of_item = coordinates(launch.stage, gpu)
    number = code.term(Kind.STATED, "tl.program_id(0)")
    writer.values[item] = _name(TritonValue(code, number, writer.arrays.number(0).dtype, ()), "item")
    for coordinate, own in place_of_item.items():
        writer.values[coordinate] = _name(writer.value(own), author_name(coordinate) or "i")
    writer.run(launch.block, ())
    kernel, needs = code.function(launch.name, pointers), resources(launch, gpu)
    text = "\n\n".join(f"@triton.jit\n{function}" for function in (*library.needed_by(kernel), kernel))
    dtypes = tuple(stored_as(buffer.dtype).numpy.name for buffer in buffers)
    return TritonSource(launch.name, text, dtypes, math.prod(launch.stage.grid), needs.warps, needs.stages)
