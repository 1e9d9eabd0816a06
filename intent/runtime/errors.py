"""The errors that show only when a call runs: an index out of bounds, and a NaN that the user asked to stop at."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lowering.ir.nodes import Program
from lowering.jax_internals import Tracer
from lowering.transforms.index_checks import IndexCheck


def raise_out_of_bounds(check: IndexCheck, codes: jax.Array) -> None:
    """At once, or if the codes are traced, when they are known."""

    def report(known: Any) -> None:
        known = np.asarray(jax.device_get(known))
        if known.any():
            position = int(np.flatnonzero(known)[0])
            raise check.error(position, int(known[position]))

    if isinstance(codes, Tracer):
        jax.lax.cond(codes.any(), lambda: jax.debug.callback(report, codes), lambda: None)
    else:
        report(codes)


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
