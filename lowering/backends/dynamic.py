"""Running a plan whose lengths are dynamic.

Native code takes the arrays as they are. XLA compiles for each shape anyway, so it and the reference get the plan with
numbers for its lengths. A GPU's or a TPU's kernel gets arrays of the bucket's shape, and the lengths as scalars.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lowering.buckets import bucket
from lowering.errors import require
from lowering.ir.nodes import Program
from lowering.ir.types import Buffer
from lowering.ops.dynamic import lengths_in
from lowering.rewriting.dynamic import at_lengths


def passed(plan: Program) -> tuple[Buffer, ...]:
    """The inputs that a caller gives."""
    scalars = len(plan.buckets) * (plan.settings["backend"] in ("gpu", "tpu"))
    return plan.inputs[: len(plan.inputs) - scalars]


def lengths_of_call(plan: Program, arrays: Sequence[Any]) -> dict[str, int]:
    lengths = lengths_in(plan.inputs, arrays)
    for symbol, most in plan.buckets.items():
        served = f"this plan serves {symbol} from {most // 2 + 1} to {most}"
        require(bucket(lengths[symbol]) == most, f"{plan.name}: {served}, but got {symbol} = {lengths[symbol]}")
    return lengths


def scalars_for(plan: Program, lengths: Mapping[str, int]) -> list[Any]:
    """The inputs that follow those that are `passed`."""
    scalars = zip(plan.inputs[len(passed(plan)) :], plan.buckets)
    return [np.asarray(lengths[symbol], own.dtype.numpy) for own, symbol in scalars]


def padded(x: Any, buffer: Buffer) -> Any:
    """With what a read out of bounds gives."""
    if x.shape == buffer.shape:
        return x
    widths = [(0, most - length, 0) for most, length in zip(buffer.shape, x.shape)]
    return jax.lax.pad(x, np.asarray(np.nan if buffer.dtype.is_float else 0, x.dtype), widths)


def run(plan: Program, arrays: Sequence[Any], launch: Callable[[Program, Sequence[Any]], list[Any]]) -> list[Any]:
    lengths = lengths_of_call(plan, arrays)
    if not lengths or plan.settings["backend"] == "native":
        return launch(plan, arrays)
    if passed(plan) == plan.inputs:
        return launch(at_lengths(plan, lengths), arrays)
    outputs = launch(plan, [*map(padded, map(jnp.asarray, arrays), plan.inputs), *scalars_for(plan, lengths)])
    return [jax.lax.slice(x, (0,) * x.ndim, own.shape_at(lengths)) for x, own in zip(outputs, plan.outputs)]
