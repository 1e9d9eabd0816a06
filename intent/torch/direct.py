"""A family that is one kernel with dynamic lengths. On a CPU it and its first derivatives run with no XLA."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from intent.runtime.call import Call
from intent.torch import threads
from intent.torch.exchange import TensorSpec, jax_dtype, torch_dtype
from intent.torch.families import Family, Forms, forms_of, resized
from intent.torch.forks import refuse_if_forked
from intent.torch.programs import MOST_KEPT, NamedInput, Positions, Recording, Tensors
from intent.tracing.tracebacks import user_frames
from lowering.backends.native import direct
from lowering.errors import Unsupported
from lowering.ir.nodes import Program
from lowering.ir.types import Buffer
from lowering.jax_internals import register_backend_cache


class Bucket(NamedTuple):
    """The kernel for some inputs. It takes `numbers` before them."""

    call: Call
    x64: bool
    lengths: Mapping[str, int]
    numbers: Sequence[int]


class _Way(NamedTuple):
    """The kernel itself, or a derivative for the active inputs and the used results."""

    kind: str
    active: Positions = ()
    used: Positions = ()


_PLAIN = _Way("plain")


@functools.lru_cache(MOST_KEPT)
def _calls(call: Call, x64: bool, way: _Way) -> tuple[Call, ...]:
    if way == _PLAIN:
        return (call,)
    with user_frames, jax.enable_x64(x64):
        derivative = call.derivative(tuple(k - 1 in way.active for k in range(len(call.program.inputs))))
        if way.kind in ("forward", "jvp"):
            return (derivative.forward if way.kind == "forward" else derivative.tangent,)
        backward = derivative.backward(tuple(k in way.used for k in range(len(call.program.outputs))))
    return (backward,) if way.kind == "backward" else (derivative.forward, backward)


def _chained(calls: Sequence[Call], run: Callable[[Call, list[Any]], Sequence[Any]], values: list[Any]) -> list[Any]:
    """Of two calls, the first makes the residuals of the second."""
    for call in calls[:-1]:
        count = len(call.program.inputs)
        values = [*values[:count], *run(call, values[:count])[call.result_count :], *values[count:]]
    return list(run(calls[-1], values))


def _forms(buffers: Sequence[Buffer], lengths: Mapping[str, int]) -> Forms:
    return tuple([TensorSpec(own.shape_at(lengths), torch_dtype(own.dtype.numpy)) for own in buffers])


def _taken(calls: Sequence[Call], lengths: Mapping[str, int], count: int) -> Forms:
    """The forms in which these calls take `count` tensors."""
    first, last = calls[0].program.inputs[1:], calls[-1].program.inputs
    return _forms([*first, *last[len(last) - count + len(first) :]], lengths)


@functools.lru_cache(MOST_KEPT)
def _recorded(calls: tuple[Call, ...], x64: bool, inputs: tuple[NamedInput, ...], numbers: int) -> Recording:
    def function(*arrays: Any) -> list[Any]:
        return _chained(calls, lambda call, own: call(*own), list(arrays))

    types = [jax.ShapeDtypeStruct(form.shape, jax_dtype(name, form.dtype)) for name, form in inputs]
    with user_frames, jax.enable_x64(x64):
        return Recording.traced(function, [jax.ShapeDtypeStruct((numbers,), np.int32), *types], inputs)


@functools.lru_cache(MOST_KEPT)
def _launches(call: Call, x64: bool) -> tuple[Program, list[direct.Launch]]:
    with user_frames, jax.enable_x64(x64):
        plan = call.plan_for("cpu")
    return plan, direct.launches(plan)


for _cache in _calls, _recorded, _launches:
    register_backend_cache(_cache, "kernels of intent.torch")


def _launched(bucket: Bucket, call: Call, tensors: Tensors) -> list[torch.Tensor]:
    plan, launches = _launches(call, bucket.x64)
    memory, count = dict(zip(plan.inputs, tensors, strict=True)), torch.get_num_threads()
    lengths = array.array("q", [bucket.lengths[symbol] for symbol in plan.buckets])
    scalars = [lengths.buffer_info()[0] + 8 * k for k in range(len(lengths))]
    scratch = tensors[0].new_empty(max([0, *[own.scratch_bytes(count) for own in launches]]), dtype=torch.uint8)

    def contents(buffer: Buffer, is_written: bool = False) -> torch.Tensor:
        if buffer not in memory and buffer.initial:
            if not is_written:
                return memory[buffer.initial]
            memory[buffer] = memory[buffer.initial].clone()
        elif buffer not in memory:
            make = scratch.new_empty if is_written and buffer in plan.filled else scratch.new_zeros
            memory[buffer] = make(buffer.shape_at(bucket.lengths), dtype=torch_dtype(buffer.dtype.numpy))
        return memory[buffer]

    for launch in launches:
        used = [*map(contents, launch.code.reads), *[contents(buffer, True) for buffer in launch.code.writes]]
        job = launch.job(count, scratch.data_ptr(), [*scalars, *[own.data_ptr() for own in used]])
        threads.run(job, count if launch.items > 1 else 1, (used, scratch, lengths))
    return list(map(contents, plan.outputs))


class KernelFamily(Family):
    """`bucket` must refuse the forms for which the kernel would read out of bounds, since no index is checked.

    Its other transforms go through JAX, which compiles a call of the bucket's machine code for each shape.
    """

    def __init__(
        self,
        names: Sequence[str],
        bucket: Callable[[Forms], Bucket],
        results: Callable[[Forms], list[TensorSpec]],
        way: _Way = _PLAIN,
    ) -> None:
        super().__init__(names, self._member, results, way != _PLAIN)
        self._bucket, self._way = bucket, way

    def _found(self, forms: Forms, way: _Way) -> tuple[Bucket, tuple[Call, ...]]:
        refuse_if_forked()
        bucket = self._bucket(forms[: len(self.names)])
        return bucket, _calls(bucket.call, bucket.x64, way)

    def _member(self, forms: Forms) -> Recording:
        bucket, calls = self._found(forms, self._way)
        names = [*self.names, *["a derivative"] * len(forms)]
        inputs = tuple(map(NamedInput, names, _taken(calls, bucket.lengths, len(forms))))
        return _recorded(calls, bucket.x64, inputs, len(bucket.numbers)).capturing([np.array(bucket.numbers, np.int32)])

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        device, forms = self.device_of(tensors), forms_of(tensors)
        if device.type != "cpu" or not all(own.is_cpu for own in tensors):
            return super().run(tensors)
        bucket, calls = self._found(forms, self._way)
        taken = zip(tensors, _taken(calls, bucket.lengths, len(forms)), strict=True)
        inputs = [resized(tensor, shape).to(dtype).contiguous() for tensor, (shape, dtype) in taken]
        numbers = torch.tensor(bucket.numbers, dtype=torch.int32, device=device)
        try:
            results = _chained(calls, functools.partial(_launched, bucket), [numbers, *inputs])
        except Unsupported:
            return super().run(tensors)
        return [resized(own, shape).to(dtype) for own, (shape, dtype) in zip(results, self.results(forms), strict=True)]

    def _derivative(self, key: Any, member: Any, results: Callable[[Forms], list[TensorSpec]]) -> Family:
        if self.is_derivative:
            return super()._derivative(key, member, results)

        def with_residuals(forms: Forms) -> list[TensorSpec]:
            bucket, (call,) = self._found(forms, _Way(*key))
            return [*self.results(forms), *_forms(call.program.outputs[call.result_count :], bucket.lengths)]

        if key not in self._derived:
            own = with_residuals if key[0] == "forward" else results
            self._derived[key] = KernelFamily(self.names, self._bucket, own, _Way(*key))
        return self._derived[key]
