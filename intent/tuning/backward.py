"""The backward program that `jax.grad` would run, with arguments to time it on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from intent.runtime import records
from intent.runtime.call import Call
from lowering.errors import IntentError
from lowering.ir.nodes import Program
from lowering.options import Options


def backward_call(
    program: Program, options: Options, arrays: Sequence[Any], wrt: Sequence[str]
) -> tuple[Call, list[Any]]:
    """For the arguments named in `wrt`, or else for every float array."""
    floats = [buffer.name for buffer in program.inputs if buffer.dtype.is_float]
    for name in wrt:
        if name not in floats:
            raise IntentError(f"{program.name} has no float argument '{name}'; it has: {', '.join(floats) or 'none'}")
    wanted = wrt or [buffer.name for buffer in program.inputs if buffer.dtype.is_float and buffer.shape]
    given = tuple(buffer.dtype.is_float for buffer in program.outputs)
    if not wanted or not any(given):
        raise IntentError(f"{program.name} has no gradient to tune: it needs a float array and a float result")

    active = tuple(buffer.name in wanted for buffer in program.inputs)
    derivative = Call(program, records.tuned(program, options)).derivative(active)
    results, random = derivative.forward(*arrays), np.random.default_rng(0)
    residuals = results[len(given) :]
    cotangents = [random.standard_normal(x.shape).astype(x.dtype) for x, is_float in zip(results, given) if is_float]
    return derivative.backward(given), [*arrays, *residuals, *cotangents]
