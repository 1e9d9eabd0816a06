"""The reference as a back end: the logical program is its own plan, and runs on the host through a callback."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from lowering.backends import reference
from lowering.errors import require
from lowering.ir.nodes import Node, Program
from lowering.ir.types import Buffer
from lowering.limits import deep_recursion
from lowering.ops.dynamic import lengths_in
from lowering.options import Options
from lowering.rewriting.dynamic import at_lengths


def supports(node: Node) -> bool:
    """Every op has its own `evaluate`."""
    return True


def plan(program: Program, options: Options, device: str, after: str | None) -> Program:
    require(after is None, f"there is no stage '{after}' on the reference back end, which runs no passes")
    return dataclasses.replace(
        program, settings={"backend": "reference", "target": device, "chunk": options.chunk or reference.CHUNK}
    )


def run_now(plan: Program, *arrays: Any) -> list[np.ndarray[Any, Any]]:
    cutter = reference.every(int(plan.settings.get("chunk", reference.CHUNK)))
    with deep_recursion():
        plan = at_lengths(plan, lengths_in(plan.inputs, arrays))
        return reference.run(plan, arrays, cutter, stop_at_nan=jax.debug_nans.value)


def run(plan: Program, arrays: Sequence[Any]) -> list[Any]:
    return on_host(functools.partial(run_now, plan), plan.inputs, plan.outputs, arrays)


def on_host(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Buffer], outputs: Sequence[Buffer], arrays: Sequence[Any]
) -> list[Any]:
    """A callback may run on a thread that is not in x64 mode, so 64-bit numbers pass as pairs of words."""

    def callback(*given: Any) -> list[Any]:
        pairs = zip(map(np.ascontiguousarray, given), inputs)
        results = function(*(x.reshape(-1).view(own.dtype.numpy).reshape(own.shape) for x, own in pairs))
        return [np.ascontiguousarray(x).view(own.dtype).reshape(own.shape) for x, own in zip(results, passed)]

    passed = [_in_words(buffer) for buffer in outputs]
    given = (_as(x, _in_words(buffer).dtype) for x, buffer in zip(arrays, inputs))
    return [_as(x, own.dtype.numpy) for x, own in zip(jax.pure_callback(callback, passed, *given), outputs)]


def _in_words(buffer: Buffer) -> jax.ShapeDtypeStruct:
    if buffer.dtype.bits == 64:
        return jax.ShapeDtypeStruct((*buffer.shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(buffer.shape, buffer.dtype.numpy)


def _as(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else jax.lax.bitcast_convert_type(x, dtype)


def scratch_bytes(plan: Program) -> int:
    return 0
