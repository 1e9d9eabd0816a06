"""Checking and timing contestants against each other, here or in a process of their own."""

from __future__ import annotations

import functools
import math
import os
import pathlib
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import numpy as np

INTENT = "Intent"
WITH_GRADIENTS = ", with gradients"
ROUNDED = "*"
"""Ends the name of a peer that rounds activations to int8. It is shown, but does not count."""
Run: TypeAlias = Callable[[], Any]
_ROUNDS, _ROW_SECONDS, _TURN_SECONDS = 7, 2.0, 0.02
_GLANCE_SECONDS, _PATIENCE_SECONDS = 0.012, 2.0
_ROUNDED_TOLERANCE = 0.05


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    compile_peers: bool = True
    with_peers: bool = True
    growth: int = 1
    """About how many times its usual work each row of the suite does."""

    def size(self, full: int, power: int = 1) -> int:
        """The row's work grows as that `power` of the size."""
        size = max(full // 64, min(full, 16)) if self.quick else full
        step = math.gcd(size, 64)
        return round(size * self.growth ** (1 / power) / step) * step


@dataclass(frozen=True)
class Race:
    """Ways to do one piece of work. Each returns the same arrays, from JAX or from PyTorch."""

    contestants: Mapping[str, Run]
    flops: float = 0
    """The useful ones: masked pairs do not count."""
    traffic: float = 0
    """The bytes that must move."""
    tolerance: float = 1e-3
    goal: float = 1.0
    products: str = "f32"
    """The type whose limit binds the `flops`: f32, bf16 or int8."""
    share_goal: float | None = None
    steps: float = 0
    """What the work is proportional to, if neither to the `flops` nor to the `traffic`."""

    @property
    def work(self) -> float:
        return self.steps or self.flops or self.traffic


def _counts(name: str) -> bool:
    return name != INTENT and not name.endswith(ROUNDED)


@dataclass(frozen=True)
class Timing:
    seconds: Mapping[str, float]
    flops: float
    traffic: float
    goal: float
    products: str
    share_goal: float | None

    @property
    def ratio(self) -> float:
        """How many times as fast as the best peer."""
        return min(own for name, own in self.seconds.items() if _counts(name)) / self.seconds[INTENT]


@dataclass(frozen=True)
class Figure:
    """A measurement that is no race."""

    value: float
    unit: str
    least: float | None = None
    most: float | None = None
    details: Mapping[str, float] = field(default_factory=dict)

    @property
    def met(self) -> bool:
        return bool((self.least is None or self.value >= self.least) and (self.most is None or self.value <= self.most))


Rows: TypeAlias = Iterator[tuple[str, Callable[[], Race | Timing | Figure]]]
"""Names, each with the function that sets its row up. Nothing is allocated for a row that is not chosen."""


def normal(*shapes: tuple[int, ...], dtype: Any = np.float32, seed: int = 0) -> list[jax.Array]:
    generator = np.random.default_rng(seed)
    return [jax.numpy.asarray(generator.standard_normal(shape, np.float32).astype(dtype)) for shape in shapes]


def integers(high: int, *shape: int, dtype: Any = np.int32, low: int = 0) -> jax.Array:
    return jax.numpy.asarray(np.random.default_rng(1).integers(low, high, shape).astype(dtype))


def jitted(function: Callable[..., Any], *arrays: Any) -> Run:
    return functools.partial(jax.jit(function), *arrays)


def _as_arrays(result: Any) -> list[np.ndarray[Any, Any]]:
    leaves = jax.tree.leaves(result)
    return [np.asarray(x.detach().float() if hasattr(x, "detach") else x, np.float32) for x in leaves]


def check(race: Race) -> None:
    """Runs everyone once, which also compiles them, and compares each peer's result with Intent's."""
    own = _as_arrays(race.contestants[INTENT]())
    for name, run in race.contestants.items():
        for found, expected in zip(own, _as_arrays(run()), strict=True) if name != INTENT else ():
            error = np.abs(found - expected).max() / np.abs(expected).max() if found.shape == expected.shape else np.inf
            if not error <= (_ROUNDED_TOLERANCE if name.endswith(ROUNDED) else race.tolerance):
                raise AssertionError(f"Intent and {name} differ by {error:.1e} of the largest element")


def _wait_until_idle() -> None:
    """A thread pool spins for a while after its work, and would take cores from the next contestant."""
    begun = time.perf_counter()
    while time.perf_counter() - begun < _PATIENCE_SECONDS:
        used = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - used < _GLANCE_SECONDS / 10:
            return
    raise RuntimeError("some thread keeps spinning, so no time would be fair; is OMP_WAIT_POLICY set?")


def best_times(contestants: Mapping[str, Run], settings: Settings) -> dict[str, float]:
    """Each one's best time. They take turns, so that a slow spell of the machine touches all alike."""
    best = dict.fromkeys(contestants, float("inf"))
    begun = time.perf_counter()
    for finished in range(1 if settings.quick else _ROUNDS):
        if finished >= 2 and time.perf_counter() - begun > _ROW_SECONDS:
            break
        runner_up = sorted(best.values())[min(1, len(best) - 1)]
        for name, run in contestants.items():
            if name != INTENT and best[name] > max(2 * runner_up, 0.2):
                continue  # slow, and out of the running
            if not settings.quick:
                _wait_until_idle()
            turn = now = time.perf_counter()
            while now - turn < _TURN_SECONDS:
                start = time.perf_counter()
                jax.block_until_ready(run())
                now = time.perf_counter()
                best[name] = min(best[name], now - start)
    return best


def warm_times(contestants: Mapping[str, Run], settings: Settings) -> dict[str, float]:
    """For runs that do different work, and so cannot be checked against each other."""
    for run in contestants.values():
        jax.block_until_ready(run())
    return best_times(contestants, settings)


def timed(race: Race, settings: Settings) -> Timing:
    check(race)
    seconds = best_times(race.contestants, settings)
    return Timing(seconds, race.flops, race.traffic, race.goal, race.products, race.share_goal)


def temporary_megabytes(compiled: jax.stages.Compiled) -> float:
    """What XLA sets aside beyond arguments and results."""
    analysis = compiled.memory_analysis()
    assert analysis is not None
    return analysis.temp_size_in_bytes / 1e6


def scratch_megabytes(function: Callable[..., Any], *arrays: Any) -> float:
    """Nothing runs, so shapes will do."""
    return temporary_megabytes(jax.jit(function).lower(*arrays).compile())


_CHILD = """
import os, pathlib, pickle, sys
path, cores = pathlib.Path(sys.argv[1]), int(sys.argv[2])
if cores:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
import benchmarks.mkl
path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes())()))
"""


def in_child(
    function: Callable[..., Any], *args: Any, cores: int = 0, environment: Mapping[str, str] | None = None
) -> Any:
    """For what a process fixes as it starts: its cores, its devices, its instruction set, its cold caches."""
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "call")
        path.write_bytes(pickle.dumps(functools.partial(function, *args)))
        command, root = [sys.executable, "-c", _CHILD, str(path), str(cores)], pathlib.Path(__file__).parents[1]
        subprocess.run(command, cwd=root, env={**os.environ, **(environment or {})}, check=True)
        return pickle.loads(path.read_bytes())
