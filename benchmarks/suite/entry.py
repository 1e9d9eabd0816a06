"""One program of the suite, its peers, and the races that it makes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax

from benchmarks.harness import INTENT, WITH_GRADIENTS, Race, Rows, Settings, jitted, normal
from benchmarks.peers.problem import Function, Peers, Problem, jax_gradients

LEAST_RATIO, BANDWIDTH_GOAL = 0.9, 0.75


@dataclass(frozen=True)
class Entry:
    name: str
    kernel: Function
    arrays: Callable[[], Sequence[jax.Array]]
    peers: Peers = field(default_factory=dict)
    """Without any, there is only the row with gradients."""
    gradients: int = 0
    """If not 0, a second row also takes the gradients for so many leading arguments."""
    gradient_peers: Peers = field(default_factory=dict)
    flops: float = 0
    """Of the forward row, with a multiply-add as two. The gradients of products take twice as many more."""
    products: str = "f32"
    steps: float = 0
    is_memory_bound: bool = False
    """Whether it should cost little more than to move each argument and result once."""
    tolerance: float = 1e-3

    def race(self, settings: Settings, with_gradients: bool) -> Race:
        arrays, ours, gradients = list(self.arrays()), self.kernel, self.gradients * with_gradients
        results = jax.tree.leaves(jax.eval_shape(ours, *arrays))
        if gradients:
            arrays += normal(results[0].shape, dtype=results[0].dtype, seed=1)
            results += arrays[:gradients]
            ours = jax_gradients(ours, gradients)
        peers = Problem(arrays, results, settings, gradients).runs(self.gradient_peers if gradients else self.peers)
        return Race(
            {INTENT: jitted(ours, *arrays), **peers},
            flops=self.flops * (3 if gradients else 1),
            traffic=sum(math.prod(x.shape) * x.dtype.itemsize for x in (*arrays, *results)),
            tolerance=self.tolerance,
            goal=LEAST_RATIO,
            products=self.products,
            share_goal=BANDWIDTH_GOAL if self.is_memory_bound else None,
            steps=self.steps,
        )

    def rows(self, settings: Settings) -> Rows:
        if self.peers:
            yield self.name, partial(self.race, settings, False)
        if self.gradients:
            yield self.name + WITH_GRADIENTS, partial(self.race, settings, True)
