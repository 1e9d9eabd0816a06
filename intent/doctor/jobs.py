"""What `intent doctor` does in each of its processes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from intent.doctor.workloads import Options, Workload, difference, workloads
from intent.tuning.stopwatch import repeat
from lowering.backends import dispatch
from lowering.backends.accelerator.stages import MOSAIC, TRITON
from lowering.backends.gpu import emitters
from lowering.backends.gpu.hopper import trust
from lowering.backends.gpu.triton import compiler
from lowering.devices import GPUS, gpu_described
from lowering.errors import Unavailable, Unsupported

Size = tuple[int, int, int, str]
"""Tokens, width, heads and dtype."""
SECONDS = 0.2
_SAMPLES = 1 << 14


@dataclass(frozen=True)
class Machine:
    platform: str
    description: str
    ways: Mapping[str, Options]
    """Each back end or emitter that can run here, with XLA last."""
    notes: Sequence[str]


@dataclass(frozen=True)
class Skipped:
    """There was nothing to try."""

    reason: str


@dataclass(frozen=True)
class Timing:
    seconds: Sequence[float]
    """Forward, and with gradients."""
    samples: Sequence[np.ndarray[Any, Any]] = ()
    """Of the result and the gradients, which are too large for the reference."""


def _gpu_ways() -> tuple[dict[str, Options], list[str]]:
    try:
        gpu = GPUS[gpu_described(jax.devices()[0])]
    except Unavailable as error:
        return {}, [f"The gpu back end is not tried: {error}."]
    reasons = {MOSAIC: emitters.why_no_mosaic(gpu), TRITON: compiler.why_missing()}
    ways: dict[str, Options] = {name: {"backend": "gpu", "emitter": name} for name in reasons if not reasons[name]}
    return ways, [f"The emitter {name} is not tried: {reason}." for name, reason in reasons.items() if reason]


def survey() -> Callable[[], Machine]:
    platform, devices = jax.default_backend(), jax.devices()
    ways: dict[str, Options] = {name: {"backend": name} for name in dispatch.compiled_backends(platform)}
    notes = ["JAX sees no GPU or TPU, so those back ends are not tried."] if platform == "cpu" else []
    if platform == "gpu":
        own, notes = _gpu_ways()
        ways = {**own, "xla": ways["xla"]}
    return lambda: Machine(platform, f"{len(devices)} x {devices[0].device_kind}", ways, notes)


def record_mosaic(has_passed: bool) -> Callable[[], None]:
    return functools.partial(trust.record, has_passed)


def _why_pointless(workload: Workload, options: Options) -> Skipped | None:
    try:
        plans = workload.plans(options, gradients=True)
    except Unsupported as refusal:
        return Skipped(f"runs on XLA: {refusal.message}")
    has_mosaic = any(MOSAIC in str(plan.settings.get("emitters")) for plan in plans)
    return Skipped("has no such kernel") if options.get("emitter") == MOSAIC and not has_mosaic else None


def check(name: str, size: Size, options: Options) -> Callable[[], float | Skipped]:
    workload = workloads(*size)[name]

    def results(options: Options) -> list[Any]:
        return jax.jit(workload.function(options, gradients=True))(*workload.arrays())

    return lambda: _why_pointless(workload, options) or difference(results(options), results({"backend": "reference"}))


def timed(workload: Workload, options: Options) -> Callable[[], Timing]:
    compiled = [jax.jit(workload.function(options, way)).lower(*workload.shapes()).compile() for way in (False, True)]
    drawn = workload.arrays()

    def work() -> Timing:
        arrays = jax.device_put(drawn)
        seconds = [min(repeat(functools.partial(own, *arrays), SECONDS)) for own in compiled]
        # An odd stride meets every row of a tile.
        return Timing(seconds, [np.asarray(x).ravel()[:: x.size // _SAMPLES | 1] for x in compiled[1](*arrays)])

    return work


def time_workload(name: str, size: Size, options: Options) -> Callable[[], Timing | Skipped]:
    workload = workloads(*size)[name]
    skipped = _why_pointless(workload, options)
    return (lambda: skipped) if skipped else timed(workload, options)
