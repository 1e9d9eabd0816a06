"""What a peer is given, and the peers that need no more than JAX and NumPy."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from benchmarks.harness import Run, Settings, jitted
from lowering.cpus import host

Function: TypeAlias = Callable[..., Any]
_CACHE_LINE = 64


def required(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SystemExit(f"the benchmarks need {error.name}: pip install -e '.[benchmarks]'") from error


def empty(like: Any) -> np.ndarray[Any, Any]:
    """Aligned to a cache line, as JAX's and PyTorch's arrays are."""
    size = math.prod(like.shape) * like.dtype.itemsize
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(like.shape, like.dtype, raw, -raw.ctypes.data % _CACHE_LINE)


def copy(array: Any) -> np.ndarray[Any, Any]:
    own = empty(array)
    own[...] = array
    return own


@dataclass(frozen=True)
class Problem:
    arrays: Sequence[Any]
    """With gradients, the last is the cotangent."""
    results: Sequence[Any]
    """Their shapes and dtypes. The gradients follow the function's own result."""
    settings: Settings
    gradients: int = 0
    """For so many leading arrays."""

    def copies(self) -> list[np.ndarray[Any, Any]]:
        return [copy(x) for x in self.arrays]

    def new_results(self) -> list[np.ndarray[Any, Any]]:
        return [empty(x) for x in self.results]

    def runs(self, peers: Peers) -> dict[str, Run]:
        wanted = peers.items() if self.settings.with_peers else ()
        return {name: run for name, prepare in wanted if (run := prepare(self))}


Peers: TypeAlias = dict[str, Callable[[Problem], Run | None]]
"""A peer gives None if the user's options leave it out."""


def jax_gradients(function: Function, count: int) -> Function:
    """The function's result, and the gradients for its first `count` arguments under the cotangent that comes last."""

    def run(*arguments: jax.Array) -> Any:
        result, pull_back = jax.vjp(lambda *inputs: function(*inputs, *arguments[count:-1]), *arguments[:count])
        return result, pull_back(arguments[-1])

    return run


def in_jax(function: Function, name: str = "JAX") -> Peers:
    return {name: lambda p: jitted(jax_gradients(function, p.gradients) if p.gradients else function, *p.arrays)}


def prepared(name: str, prepare: Callable[..., Run]) -> Peers:
    """`prepare` takes NumPy arrays."""
    return {name: lambda p: prepare(*p.copies())}


def in_numpy(function: Function, name: str = "NumPy") -> Peers:
    return prepared(name, lambda *arrays: functools.partial(function, *arrays))


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(host().cores)


def in_numpy_by_rows(function: Function, name: str = "NumPy") -> Peers:
    """Each core takes some rows. `function` gets those of every array, and then of the result, which it fills."""

    def run(problem: Problem, arrays: list[Any]) -> Any:
        results = problem.new_results()
        list(_threads().map(function, *(np.array_split(x, host().cores) for x in (*arrays, *results))))
        return results

    return {name: lambda p: functools.partial(run, p, p.copies())}
