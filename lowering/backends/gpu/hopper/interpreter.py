"""Interpreting a plan that has Mosaic GPU kernels, in a process of its own.

That interpreter gives each warpgroup a thread, which waits at barriers inside XLA's pool. With as few threads as a
small machine gets they wait for ever, and the pool's size is fixed when JAX starts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from lowering.backends.host import on_host
from lowering.ir.nodes import Program
from lowering.ir.op import Array
from lowering.limits import deep_recursion
from lowering.text.printer import show

ENVIRONMENT = {"PJRT_NPROC": "16", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}
_IDLE_SECONDS = 60
Run = Callable[[Program, Sequence[Array]], list[Array]]


@functools.cache
def _worker() -> Any:
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(1, timeout=_IDLE_SECONDS, env=ENVIRONMENT)


@functools.lru_cache(maxsize=8)
def _compiled(run: Run, text: str) -> Callable[..., list[Array]]:
    from lowering.text.parser import parse

    return jax.jit(functools.partial(run, parse(text, "plan")))


def _in_the_worker(run: Run, text: str, arrays: Sequence[Array]) -> list[Array]:
    with deep_recursion():
        return jax.device_get(_compiled(run, text)(arrays))


def interpreted(run: Run, plan: Program, arrays: Sequence[Array]) -> list[Array]:
    text = show(plan)

    def callback(*values: Array) -> list[Array]:
        return _worker().submit(_in_the_worker, run, text, values).result()

    return on_host(callback, plan.inputs, plan.outputs, arrays)
