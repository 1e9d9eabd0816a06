"""The reference as a back end: the logical program is its own plan, and runs on the host through a callback."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lowering.backends import reference
from lowering.ir.nodes import Program
from lowering.limits import deep_recursion
from lowering.options import Options

_CHUNK = 128


def plan(program: Program, options: Options, device: str, after: str | None) -> Program:
    return dataclasses.replace(
        program, settings={"backend": "reference", "target": device, "chunk": options.chunk or _CHUNK}
    )


def run_now(plan: Program, *arrays: Any) -> list[np.ndarray[Any, Any]]:
    cutter = reference.every(int(plan.settings.get("chunk", _CHUNK)))
    with deep_recursion():
        return reference.run(plan, arrays, cutter, stop_at_nan=jax.debug_nans.value)


def run(plan: Program, arrays: Sequence[Any]) -> list[Any]:
    return jax.pure_callback(
        lambda *values: run_now(plan, *values),
        [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype.numpy) for buffer in plan.outputs],
        *arrays,
    )


def scratch_bytes(plan: Program) -> int:
    return 0
