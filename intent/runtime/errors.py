"""The error for a NaN that the user asked to stop at."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lowering.ir.nodes import Program
from lowering.jax_internals import Tracer


def is_debugging() -> bool:
    return bool(jax.debug_nans.value or jax.debug_infs.value)


def debugged(program: Program, run: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> Sequence[Any]:
    """JAX would look for the cause by running the call again, step by step. But the call is its only step."""
    searches = ("nan", jax.debug_nans.value, jnp.isnan), ("inf", jax.debug_infs.value, jnp.isinf)
    with jax.debug_nans(False), jax.debug_infs(False):
        outputs = run(*arrays)
    for kind, is_wanted, find in searches:
        for buffer, x in zip(program.outputs, outputs):
            if is_wanted and not isinstance(x, Tracer) and find(x).any():
                raise FloatingPointError(f"invalid value ({kind}) encountered in '{buffer.name}' of {program.name}")
    return outputs
