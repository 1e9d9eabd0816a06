"""Everything that is particular to Pallas on Triton: its arithmetic, its masked accesses and its launch."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from lowering import ops
from lowering.analysis.matrices import has_large_product, is_thin
from lowering.analysis.placement import Step, place
from lowering.analysis.work import is_light
from lowering.backends.accelerator import functions
from lowering.backends.accelerator.places import Place
from lowering.backends.accelerator.stages import Launch, described
from lowering.backends.evaluator import Array
from lowering.backends.gpu.order import coordinates
from lowering.backends.gpu.resources import SHORTEST_SIDE, UNIT, resources
from lowering.backends.tpu.arrays import Arrays, iota
from lowering.backends.tpu.kernel import StageKernel
from lowering.backends.tpu.memory import Memory
from lowering.devices import MATRIX_ROWS, Gpu
from lowering.ir.nodes import Node, buffer_of, constant, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, BOOL, F32, I32, I64, INDEX, U64, Buffer, DType
from lowering.ops import control

_LONGEST_TRIANGLE = 128
"""A running sum of so short a vector is the sums of a triangle's rows."""


def _computed(x: Array) -> Array:
    """A scalar that is no literal, which the lowering cannot bitcast, or yield from a branch or a loop."""
    return x if x.shape else lax.select(np.True_, x, x)


def _is_nan(x: Array) -> Array:
    return ~(x == x)


def _extreme(pick: Any, a: Array, b: Array) -> Array:
    """Triton's own maximum and minimum drop a NaN."""
    return jnp.where(_is_nan(a) | _is_nan(b), a + b, pick(a, b))


def _summed_bits(x: Array, axes: Sequence[int]) -> Array:
    bits = (
        x.astype(np.int32) if x.dtype == bool else lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
    )
    for axis in reversed(axes):
        bits = jnp.sum(bits, axis, bits.dtype)
    return bits != 0 if x.dtype == bool else lax.bitcast_convert_type(bits, x.dtype)


def _instruction(name: str, *args: Array) -> Array:
    """One of NVIDIA's own, on tensors of f32."""
    args = tuple(jnp.broadcast_arrays(*args))
    operands = ", ".join(f"${k}" for k in range(len(args) + 1))
    (found,) = triton.elementwise_inline_asm(
        f"{name} {operands};",
        args=args,
        constraints="=f" + ",f" * len(args),
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(args[0].shape, np.float32)],
    )
    return found


_exp2 = functools.partial(_instruction, "ex2.approx.ftz.f32")
_reciprocal = functools.partial(_instruction, "rcp.approx.ftz.f32")
_APPROXIMATIONS: dict[ops.Op, Any] = {
    ops.FMA: functools.partial(_instruction, "fma.rn.f32"),
    ops.EXP2: _exp2,
    ops.EXP: lambda x: _exp2(x * math.log2(math.e)),
    ops.SIGMOID: lambda x: _reciprocal(1 + _exp2(x * -math.log2(math.e))),
    ops.TANH: lambda x: functions.tanh(x, _exp2, _reciprocal),
    ops.MAXIMUM: functools.partial(_instruction, "max.NaN.f32"),
    ops.MINIMUM: functools.partial(_instruction, "min.NaN.f32"),
}
"""For a stage whose speed is the tensor cores'. They are within 1e-5, and flush denormal results."""
_OF_FLOATS: dict[ops.Op, Any] = {
    ops.MAXIMUM: functools.partial(_extreme, jnp.maximum),
    ops.MINIMUM: functools.partial(_extreme, jnp.minimum),
    ops.NEG: lambda a: a * -1.0,  # Triton subtracts from zero, which loses the sign of a zero
    ops.MOD: functions.remainder,
    ops.ERF: functions.erf,
    ops.ROUND: functions.round_to_even,
}
_OF_INTEGERS: dict[ops.Op, Any] = {
    ops.FLOORDIV: lambda a, b: functions.divide(a, b)[0],
    ops.MOD: lambda a, b: functions.divide(a, b)[1],
    ops.ABS: lambda a: jnp.where(a < 0, -a, a),
}


class _Arrays(Arrays):
    """Every dtype is held as itself."""

    def __init__(self, interpret: bool, approximates: bool) -> None:
        super().__init__(interpret)
        self.approximates = approximates

    def unfused_product(self, dtype: DType, a: Array, b: Array) -> Array:
        if self.approximates and dtype is F32 and (a.shape or b.shape):
            return _instruction("mul.rn.f32", a, b)
        return super().unfused_product(dtype, a, b)

    def constant(self, value: Any, dtype: DType, wide: bool = False) -> Array:
        if dtype is U64 and dtype.convert(value) >= 1 << 63:  # the lowering takes only signed constants
            return self.bitcast(self.constant(value, I64), I64, U64)
        return jnp.full((), dtype.convert(value), np.int32 if dtype is INDEX and not wide else dtype.numpy)

    def packed(self, x: Array, dtype: DType) -> Array:
        return _computed(x)

    def is_wide(self, x: Array) -> bool:
        return bool(x.dtype == np.int64)

    def resized(self, index: Array, wide: bool) -> Array:
        return index.astype(np.int64 if wide else np.int32)

    def rounded(self, x: Array, dtype: DType) -> Array:
        if self.interpret and dtype is BF16 and x.dtype == np.float32:
            x = lax.reduce_precision(x, 8, 7)  # XLA, which runs the interpreter, may drop a round trip through bf16
        return x.astype(dtype.numpy)

    def cast(self, x: Array, source: DType, target: DType, wide: bool = True) -> Array:
        if source is target:
            return self.resized(x, wide) if target is INDEX else x
        x = x.astype(np.float32) if source.is_narrow_float else x
        if target is BOOL:
            return ~(x == 0)
        if source.is_float and target.is_integer:
            x = functions.saturate(x, *target.limits, target.numpy)
        return self.resized(x, wide) if target is INDEX else self.rounded(x, target)

    def bitcast(self, x: Array, source: DType, target: DType) -> Array:
        return lax.bitcast_convert_type(_computed(x.astype(source.numpy)), target.numpy)

    def apply(self, op: ops.Op, dtype: DType, *args: Array) -> Array:
        if dtype.is_narrow_float:
            found = self.apply(op, F32, *(x.astype(np.float32) for x in args))
            return found if found.dtype == bool else self.rounded(found, dtype)
        if self.approximates and dtype is F32 and op in _APPROXIMATIONS and any(x.shape for x in args):
            return _APPROXIMATIONS[op](*args)
        return (_OF_FLOATS if dtype.is_float else _OF_INTEGERS).get(op, functools.partial(op.evaluate, jnp))(*args)

    def view(self, x: Array, dims: Sequence[int | None]) -> Array:
        """Without a reshape, through which Triton cannot carry a layout. A sum over one element drops a dimension."""
        kept = sorted(k for k in dims if k is not None)
        if kept != [k for k in dims if k is not None] and len(varying(x.shape)) < 2:  # transposing it can abort Triton
            dims = [k if k in varying(x.shape) else None for k in dims]
            kept = varying(x.shape)
        if dropped := [k for k in range(x.ndim) if k not in kept]:
            x = _summed_bits(x, dropped)
        x = x.transpose([kept.index(k) for k in dims if k is not None])
        return jnp.expand_dims(x, [position for position, k in enumerate(dims) if k is None])

    def reduced(self, x: Array, combine: ops.Function, axes: Sequence[int], dtype: DType) -> Array:
        if combine is ops.MUL:
            return super().reduced(x, combine, axes, dtype)
        if dtype is BOOL:
            return self.reduced(x.astype(np.int32), ops.MAXIMUM if combine is ops.OR else ops.MINIMUM, axes, I32) > 0
        wide = x.astype(np.float32) if dtype.is_narrow_float else x
        for axis in sorted(axes, reverse=True):
            if combine is ops.ADD:
                wide = jnp.sum(wide, axis, wide.dtype)
                continue
            found = (jnp.max if combine is ops.MAXIMUM else jnp.min)(wide, axis)
            if dtype.is_float:
                # A sum of magnitudes is NaN just where an element is, and costs one addition an element.
                witness = jnp.sum(jnp.abs(wide), axis)
                found = jnp.where(_is_nan(witness), witness, found)
            wide = found
        return wide.astype(x.dtype)

    def total(self, x: Array, combine: ops.Function, axis: int, dtype: DType) -> Array:
        return jnp.expand_dims(self.reduced(x, combine, [axis], dtype), axis)

    def exchanged(self, x: Array, axis: int, distance: int) -> Array:
        """Element k is the one at `k ^ distance`: the sum of that pair's bits, less its own."""
        bits = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
        inner = distance * math.prod(x.shape[axis + 1 :])
        pairs = bits.reshape(-1, 2, inner)
        other = jnp.sum(pairs, 1, pairs.dtype, keepdims=True) - pairs
        return lax.bitcast_convert_type(other.reshape(x.shape), x.dtype)

    def cumulate(self, x: Array, combine: ops.Function, axis: int, reverse: bool, dtype: DType) -> Array:
        if combine is ops.ADD and not reverse and x.shape[axis] > 1:
            return lax.cumsum(x, axis)
        if varying(x.shape) == [axis] and x.shape[axis] <= _LONGEST_TRIANGLE and combine is not ops.MUL:
            # Triton fails where the reshapes below lead to an operand of a product.
            square = (x.shape[axis],) * 2
            before = iota(square, 1) >= iota(square, 0) if reverse else iota(square, 1) <= iota(square, 0)
            terms = jnp.where(before, self.view(x, [None, axis]), self.neutral(combine, x, dtype))
            return self.view(
                self.reduced(terms, combine, [1], dtype), [0 if k == axis else None for k in range(x.ndim)]
            )
        running = whole = x
        for level in range(x.shape[axis].bit_length() - 1):
            other, is_first = self.exchanged(whole, axis, 1 << level), iota(x.shape, axis) & 1 << level == 0
            running = jnp.where(is_first if reverse else ~is_first, self.apply(combine, dtype, running, other), running)
            whole = self.apply(combine, dtype, whole, other)
        return running

    def grown(self, x: Array, axis: int) -> Array:
        """A matrix with zeros after a side that is too short."""
        copies = SHORTEST_SIDE // x.shape[axis]
        if copies < 2:
            return x
        apart = (*x.shape[:axis], copies, *x.shape[axis:])
        padded = jnp.where(iota(apart, axis) == 0, jnp.expand_dims(x, axis), jnp.zeros((), x.dtype))
        return padded.reshape([SHORTEST_SIDE if k == axis else n for k, n in enumerate(x.shape)])

    def dot(self, a: Array, b: Array, axes: tuple[int, int], operands: DType, exact: bool) -> Array:
        lengths = a.shape[1 - axes[0]], b.shape[1 - axes[1]]
        a, b = (self.grown(self.grown(self.rounded(x, operands), 0), 1) for x in (a, b))
        if self.interpret:  # a CPU has no such product for every type
            a, b = a.astype(np.float32), b.astype(np.float32)
        precision = lax.Precision.HIGHEST if exact and operands is F32 else lax.Precision.DEFAULT
        found = lax.dot_general(a, b, (((axes[0],), (axes[1],)), ((), ())), precision, np.float32)
        for axis, length in enumerate(lengths):
            if length < SHORTEST_SIDE:
                apart = found.reshape(*found.shape[:axis], -1, length, *found.shape[axis + 1 :])
                found = self.pick(apart, axis, np.int32(0)).squeeze(axis)
        return found


class _Global(Memory):
    """A buffer in device memory, flattened. Triton finds the contiguous runs of an address and coalesces them."""

    def __init__(self, arrays: Arrays, buffer: Buffer, ref: Any, is_ordered: bool) -> None:
        super().__init__(arrays, buffer.dtype)
        self.buffer, self.ref, self.is_ordered = buffer, ref, is_ordered

    def obstacles(self, place: Place, combine: ops.Function | None) -> Iterator[int]:
        return place.colliding() if combine else iter(())

    def address(self, place: Place) -> Array:
        wide = np.int32 if self.buffer.size < 1 << 31 else np.int64
        total = jnp.zeros((), wide)
        for index, stride in zip(place.indices, self.buffer.strides):
            if index.multiple or index.steps:
                total = total + index.array(place.shape).astype(wide) * stride
        return jnp.broadcast_to(total, place.shape)

    def get(self, place: Place, live: Array | None) -> Array:
        at = self.ref.at[self.address(place)]
        if live is None:
            return triton.load(at)
        return triton.load(at, mask=jnp.broadcast_to(live, place.shape), other=self.zero())

    def barrier(self) -> None:
        """The threads of one program see each other's stores only across one."""
        if self.is_ordered and not self.arrays.interpret:
            triton.debug_barrier()

    def set(self, place: Place, value: Array, live: Array | None, combine: ops.Function | None, state: Any) -> None:
        if combine is not None:
            value = self.arrays.apply(combine, self.dtype, self.get(place, live), value)
        address, mask = self.address(place), None if live is None else jnp.broadcast_to(live, place.shape)
        if mask is not None and self.arrays.interpret:
            # The interpreter writes masked elements back, so they must not share an address with live ones.
            address = jnp.where(mask, address, self.buffer.size) if place.shape else address
        self.barrier()
        triton.store(self.ref.at[address], jnp.broadcast_to(value, place.shape), mask=mask)
        self.barrier()


_HOPPER = 90
"""The first compute capability whose products run beside the instructions that follow them."""


class _Kernel(StageKernel):
    def __init__(self, launch: Launch, refs: Mapping[Buffer, Any], device: Gpu) -> None:
        is_nvidia = device.capability > 0 and not launch.interpret
        self.approximates = is_nvidia and not launch.exact and has_large_product(launch.nodes, MATRIX_ROWS)
        super().__init__(_Arrays(launch.interpret, self.approximates), UNIT, launch)
        self.refs, self.ordered = refs, _ordered(launch)
        self.overlaps_products = device.capability >= _HOPPER

    def elementwise(self, node: Node) -> Array:
        """XLA lets Triton fuse no multiplication by itself. A sum with a contraction is the tensor cores' to add."""
        if (
            self.approximates
            and len(blocks := [arg for arg in node.args if not is_thin(arg) and not is_light(arg)]) > 1
        ):
            self.value(max(blocks, key=_blocks_in))  # or the other would wait in registers all that time
        if self.approximates and node.op is ops.DIV and node.dtype is F32 and constant(node.args[0]) == 1 and node.rank:
            return _reciprocal(self.value(node.args[1]))
        if self.approximates and node.op is ops.ADD and node.dtype is F32 and not is_thin(node):
            for product, other in (node.args, node.args[::-1]):
                is_free = product.op is ops.MUL and product not in self.unfused_products
                if is_free and not isinstance(other.op, ops.Contract):
                    return self.arrays.apply(ops.FMA, F32, *map(self.value, (*product.args, other)))
        return super().elementwise(node)

    def loop(self, step: Step, initial: list[Array]) -> list[Array]:
        """A loop's last product may still run as it ends. If other ways lead there too, ptxas serialises them all.

        So a loop that may be empty stands in a branch, and one of two steps is written out. With several sums the
        products have all ended by then, and the branch would only cost registers.
        """
        (body,), trips = step.blocks, constant(control.length(step.node))
        has_products = any(isinstance(inner.node.op, ops.Contract) for inner in body.steps)
        has_one_sum = sum(not is_thin(x) for x in control.initial(step.node)) == 1
        is_written_out = trips == 2 and self.overlaps_products
        if not (self.approximates and has_products and has_one_sum) or not (trips is None or is_written_out):
            return super().loop(step, initial)
        first, last, counter = self.counted(step.node)
        if trips is None:
            return lax.cond(first < last, functools.partial(super().loop, step, initial), lambda: initial)
        return self.run(body, [counter(first + 1), *self.run(body, [counter(first), *initial])])

    def memory(self, node: Node) -> Memory:
        buffer = buffer_of(node).home
        return _Global(self.arrays, buffer, self.refs[buffer], buffer in self.ordered)


def _blocks_in(node: Node) -> int:
    """The products and running sums of whole blocks that lead to a value."""
    parts = postorder([node], lambda own: () if own.regions else own.args)
    return sum(isinstance(own.op, ops.Contract | ops.Cumulate) and not is_thin(own) for own in parts)


def _ordered(launch: Launch) -> set[Buffer]:
    """The buffers in which one program may touch an element twice."""
    body = launch.stage.body
    touches = [node for node in postorder(body.roots) if isinstance(node.op, ops.Memory) and node.effect]
    counts = Counter(buffer_of(node) for node in touches)
    return {
        buffer_of(node)
        for node in touches
        if buffer_of(node) not in launch.filled
        and (
            counts[buffer_of(node)] > 1
            or (isinstance(node.op, ops.Store) and node.op.combine)
            or node not in body.effects
        )
    }


def call(launch: Launch, contents: Mapping[Buffer, Array], device: Gpu) -> Sequence[Array]:
    """Run one stage, and give the buffers that it writes."""
    given = [buffer for buffer in launch.read + launch.written if buffer in contents]
    own = resources(launch, device)

    def body(*refs: Any) -> None:
        kernel = _Kernel(launch, dict(zip((*given, *launch.written), refs)), device)
        kernel.values.update(zip(launch.stage.coordinates, coordinates(launch.stage, pl.program_id(0), device)))
        kernel.run(place(launch.body, frozenset(launch.stage.coordinates)), ())

    with described(launch, "gpu", device.kind):
        results = pl.pallas_call(
            body,
            [jax.ShapeDtypeStruct((buffer.size,), buffer.dtype.numpy) for buffer in launch.written],
            grid=(math.prod(launch.stage.grid),),
            input_output_aliases={given.index(b): k for k, b in enumerate(launch.written) if b in contents},
            compiler_params=triton.CompilerParams(num_warps=own.warps, num_stages=own.stages),
            interpret=launch.interpret,
            name=launch.name,
        )(*(contents[buffer].reshape(-1) for buffer in given))
    return [x.reshape(buffer.shape) for x, buffer in zip(results, launch.written)]
