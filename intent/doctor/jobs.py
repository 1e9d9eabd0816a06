"""What `intent doctor` does in each of its processes. One of them takes one workload, in every way."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from intent.doctor.peers import in_jax
from intent.doctor.processes import JobFailure
from intent.doctor.racing import Contestant, Timing, race
from intent.doctor.workloads import Settings, Size, Workload, cotangent, difference, everything
from lowering.backends import dispatch
from lowering.backends.accelerator.stages import MOSAIC, TRITON
from lowering.backends.gpu import backend as gpu_backend
from lowering.backends.gpu import emitters
from lowering.backends.gpu.hopper import trust
from lowering.devices import GPUS, gpu_described
from lowering.errors import Unavailable, Unsupported

T = TypeVar("T")
DEFAULT = "default"
_SAMPLES = 1 << 14
_UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""XLA would time its own kernels as it compiles, on a GPU that other processes are using."""


@dataclass(frozen=True)
class Platform:
    platform: str
    description: str
    ways: Mapping[str, Settings]
    """Each back end or emitter that can run here, with XLA last."""
    notes: Sequence[str]


@dataclass(frozen=True)
class Skipped:
    """There was nothing to try."""

    reason: str


@dataclass(frozen=True)
class Checked:
    error: float
    fallback: str = ""
    """Why some of it ran on XLA, if it was not asked to."""


def _gpu_ways() -> tuple[dict[str, Settings], list[str]]:
    """No back end is named, so that each takes the route of a user's call."""
    try:
        gpu = GPUS[gpu_described(jax.devices()[0])]
        gpu_backend.check_available(gpu)
    except Unavailable as error:
        return {}, [f"The gpu back end is not tried: {error}."]
    if reason := emitters.why_no_mosaic(gpu):
        return {TRITON: {"emitter": TRITON}}, [f"The emitter {MOSAIC} is not tried: {reason}."]
    return {name: {"emitter": name} for name in (MOSAIC, TRITON)}, []


def survey() -> Callable[[], Platform]:
    platform, devices = jax.default_backend(), jax.devices()
    ways: dict[str, Settings] = {name: {"backend": name} for name in dispatch.compiled_backends(platform)}
    notes = ["JAX sees no GPU or TPU, so those back ends are not tried."] if platform == "cpu" else []
    if platform == "gpu":
        own, notes = _gpu_ways()
        ways = {**own, "xla": ways["xla"]}
    return lambda: Platform(platform, f"{len(devices)} x {devices[0].device_kind}", ways, notes)


def record_mosaic(has_passed: bool) -> Callable[[], None]:
    return functools.partial(trust.record, has_passed)


def _attempted(work: Callable[[], T]) -> T | JobFailure:
    try:
        return work()
    except Exception as error:  # finding these is the purpose
        return JobFailure.of(error)


def _outcome(workload: Workload, options: Settings) -> Skipped | str:
    """Why there is nothing to try, or else why a plan falls back, if one does."""
    try:
        plans = workload.plans(options, gradients=True)
    except Unsupported as refusal:
        return Skipped(f"runs on XLA: {refusal.message}")
    if options.get("emitter") == MOSAIC and not any(MOSAIC in str(plan.settings.get("emitters")) for plan in plans):
        return Skipped("has no such kernel")
    return next((note for plan in plans for note in plan.notes if note.startswith("fallback")), "")


def _compiled(workload: Workload, options: Settings, gradients: bool, tunes: bool = False, **shapes: Any) -> Any:
    lowered = jax.jit(workload.function(options, gradients)).lower(*workload.shapes(), **shapes)
    return lowered.compile(_UNTUNED if jax.default_backend() == "gpu" and not tunes else None)


def check(
    name: str, size: Size, ways: Mapping[str, Settings]
) -> Callable[[], dict[str, Checked | Skipped | JobFailure]]:
    workload = everything(*size)[name]
    expected = _compiled(workload, {"backend": "reference"}, True)(*workload.arrays())

    def checked(options: Settings) -> Checked | Skipped:
        if isinstance(outcome := _outcome(workload, options), Skipped):
            return outcome
        return Checked(difference(_compiled(workload, options, True)(*workload.arrays()), expected), outcome)

    return lambda: {way: _attempted(functools.partial(checked, options)) for way, options in ways.items()}


def check_from_torch(name: str, size: Size) -> Callable[[], dict[str, Checked]]:
    """With default options, on tensors of the device that JAX has."""
    torch, workload = importlib.import_module("torch"), everything(*size)[name]
    wrapped = importlib.import_module("intent.torch").wrap(functools.partial(workload.call, {}))
    device, dtype = "cuda" if jax.default_backend() == "gpu" else "cpu", getattr(torch, size[3])
    inputs = [torch.tensor(x.astype(np.float32)).to(device, dtype).requires_grad_() for x in workload.arrays()]
    value = wrapped(*inputs)
    weights = torch.arange(value.numel(), dtype=torch.float32).cos().reshape(value.shape).to(device, dtype)
    found = [x.detach().float().cpu().numpy() for x in (value, *torch.autograd.grad(value, inputs, weights))]
    expected = _compiled(workload, {"backend": "reference"}, True)(*workload.arrays())
    return lambda: {DEFAULT: Checked(difference(found, expected))}


class _Entry(NamedTuple):
    """Compiled for a race. The cotangent is an argument, so that making it is not timed."""

    forward: Any
    with_gradients: Any
    fallback: str


def _entry(workload: Workload, options: Settings, tunes: bool) -> _Entry | Skipped:
    if isinstance(outcome := _outcome(workload, options), Skipped):
        return outcome
    forward = _compiled(workload, options, False, tunes)
    return _Entry(forward, _compiled(workload, options, True, tunes, weights=forward.out_info[0]), outcome)


def _contestant(entry: _Entry, arrays: Sequence[Any]) -> Contestant:
    (value,) = entry.forward.out_info
    calls = (
        functools.partial(entry.forward, *arrays),
        functools.partial(entry.with_gradients, *arrays, weights=cotangent(value)),
    )
    # An odd stride meets every row of a tile.
    samples = [np.asarray(x.ravel()[:: x.size // _SAMPLES | 1]) for x in calls[1]()]
    memory = getattr(entry.with_gradients.memory_analysis(), "temp_size_in_bytes", None)
    return Contestant(calls, jax.block_until_ready, memory, samples, entry.fallback)


def time_workload(
    name: str, size: Size, ways: Mapping[str, Settings]
) -> Callable[[], dict[str, Timing | Skipped | JobFailure]]:
    """Beside its peers in JAX. Those are compiled once this process has the device to itself, so that XLA can tune."""
    workload = everything(*size)[name]
    found: dict[str, Any] = {way: _attempted(functools.partial(_entry, workload, ways[way], False)) for way in ways}
    drawn = workload.arrays()

    def work() -> dict[str, Timing | Skipped | JobFailure]:
        for label, peer in in_jax(workload, jax.default_backend()).items():
            found[label] = _attempted(functools.partial(_entry, peer, {}, True))
        arrays = jax.device_put(drawn)
        for label in [label for label, own in found.items() if isinstance(own, _Entry)]:
            found[label] = _attempted(functools.partial(_contestant, found[label], arrays))
        return found | race({label: own for label, own in found.items() if isinstance(own, Contestant)})

    return work
