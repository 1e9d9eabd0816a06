"""Peers in Numba and Halide."""

from __future__ import annotations

import functools
from typing import Any

from benchmarks.harness import Run
from benchmarks.peers.problem import Function, Peers, Problem, required
from lowering.cpus import host

numba, halide = required("numba"), required("halide")
numba.config.THREADING_LAYER = "omp"  # the one whose threads wake soonest


def _filling(function: Function, problem: Problem) -> Run:
    arrays = problem.copies()

    def run() -> Any:
        results = problem.new_results()
        function(*arrays, *results)
        return results

    return run


def in_numba(function: Function) -> Peers:
    """`function` takes the arrays, and then the results to fill."""
    compiled = numba.njit(function, parallel=True, fastmath=True, error_model="numpy")
    return {"Numba": functools.partial(_filling, compiled)}


def halide_function(result: Any, *parameters: Any) -> Function:
    target = halide.get_host_target().with_feature(halide.TargetFeature.NoAsserts)
    if not host().has("avx512f") and not host().is_arm:
        target = halide.Target(f"{'-'.join(str(target).split('-')[:3])}-sse41-avx-avx2-fma-f16c-no_asserts")
    return result.compile_to_callable(list(parameters), target)


def in_halide(build: Function) -> Peers:
    """`build` takes the arrays' shapes, and gives a function like those of `in_numba`."""
    return {"Halide": lambda p: _filling(build(*(x.shape for x in p.arrays)), p)}
