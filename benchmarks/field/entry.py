"""One program of the field, its peers, and the races that it makes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import peers
from benchmarks.harness import INTENT, WITH_GRADIENTS, Race, Rows, Settings, jitted, normal

Function = Callable[..., Any]


def integers(high: int, *shape: int, dtype: Any = np.int32, low: int = 0) -> jax.Array:
    return jax.numpy.asarray(np.random.default_rng(1).integers(low, high, shape).astype(dtype))


def _with_gradients(function: Function, count: int) -> Function:
    def run(*arguments: Any) -> Any:
        result, pull_back = jax.vjp(lambda *moving: function(*moving, *arguments[count:-1]), *arguments[:count])
        return result, pull_back(arguments[-1])

    return run


@dataclass(frozen=True)
class Entry:
    name: str
    kernel: Function
    arrays: Callable[[], Sequence[jax.Array]]
    in_jax: Function
    in_torch: Function
    others: Mapping[str, Callable[..., Callable[[], Any]]] = field(default_factory=dict)
    """More peers for the forward row. Each prepares itself from the arrays, outside its time."""
    gradients: int = 0
    """If not 0, a second row also takes the gradients for so many leading arguments."""
    has_forward_row: bool = True
    is_memory_bound: bool = False
    """Whether the least that it can cost is to move each argument and result once."""
    compiles: bool = True
    """Whether `torch.compile` can take it in reasonable time."""
    tolerance: float = 1e-3

    def race(self, settings: Settings, with_gradients: bool) -> Race:
        arrays, ours, in_jax = list(self.arrays()), self.kernel, self.in_jax
        results = jax.tree.leaves(jax.eval_shape(ours, *arrays))
        if with_gradients:
            arrays += normal(results[0].shape, dtype=results[0].dtype, seed=1)
            results += arrays[: self.gradients]
            ours, in_jax = (_with_gradients(function, self.gradients) for function in (ours, in_jax))
        whole = partial(peers.with_gradients, count=self.gradients) if with_gradients else lambda function: function
        contestants = {
            INTENT: jitted(ours, *arrays),
            "JAX": jitted(in_jax, *arrays),
            "PyTorch": peers.eager(whole(self.in_torch), *arrays),
            **{name: prepare(*arrays) for name, prepare in self.others.items() if not with_gradients},
        }
        if self.compiles and settings.compile_peers:
            contestants["torch.compile"] = peers.eager(whole(peers.compile_afresh(self.in_torch)), *arrays)
        traffic = sum(math.prod(x.shape) * x.dtype.itemsize for x in (*arrays, *results))
        return Race(contestants, traffic=traffic * self.is_memory_bound, tolerance=self.tolerance, goal=0.9)

    def rows(self, settings: Settings) -> Rows:
        if self.has_forward_row:
            yield self.name, partial(self.race, settings, False)
        if self.gradients:
            yield self.name + WITH_GRADIENTS, partial(self.race, settings, True)
