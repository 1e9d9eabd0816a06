"""A plan holds 8-bit floats as bytes (`transforms/float8.py`). Its caller sees their true types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lowering.errors import IntentError
from lowering.ir.nodes import Program
from lowering.ir.types import DTYPES, U8, Buffer, DType


def true_types(plan: Program) -> dict[Buffer, DType]:
    """For each input and output, the type that the caller sees."""
    types = {buffer: buffer.dtype for buffer in (*plan.inputs, *plan.outputs)}
    for entry in str(plan.settings.get("float8", "")).split():
        name, _, spelt = entry.rpartition(":")
        named = [buffer for buffer in types if buffer.name == name and buffer.dtype is U8]
        if not named or spelt not in DTYPES or not DTYPES[spelt].is_float8:
            raise IntentError(f"{plan.name}: the setting float8 must pair u8 arrays with 8-bit floats, not '{entry}'")
        types.update(dict.fromkeys(named, DTYPES[spelt]))
    return types


def _viewed(array: Any, source: DType, target: DType) -> Any:
    if source is target:
        return array
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, target.numpy)
    return jax.lax.bitcast_convert_type(jnp.asarray(array, source.numpy), target.numpy)


def packed_inputs(plan: Program, arrays: Sequence[Any]) -> list[Any]:
    types = true_types(plan)
    return [_viewed(x, types[buffer], buffer.dtype) for buffer, x in zip(plan.inputs, arrays)]


def unpacked_outputs(plan: Program, arrays: Sequence[Any]) -> list[Any]:
    types = true_types(plan)
    return [_viewed(x, buffer.dtype, types[buffer]) for buffer, x in zip(plan.outputs, arrays)]
