"""Choosing a back end for a program, and running its plan."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import jax

from lowering.analysis.verifier import verify_plan
from lowering.backends import dynamic, float8
from lowering.backends.ladder import with_decision
from lowering.devices import PLATFORMS, gpu_named
from lowering.errors import IntentError, TooLarge, Unavailable, Unsupported, require
from lowering.ir.nodes import Node, Program, postorder
from lowering.limits import deep_recursion, no_collection
from lowering.machine import Machine
from lowering.options import Options
from lowering.rewriting.ranks import without_least, without_sorts
from lowering.schedule import cost
from lowering.schedule.remarks import remarks
from lowering.thresholds import MOST_COUNTED
from lowering.transforms.float8 import as_bytes
from lowering.transforms.monoids.derive import derived


class Backend(Protocol):
    """What a back end's module offers."""

    def supports(self, node: Node) -> bool:
        """Whether it has a rule for the node's op."""

    def plan(self, program: Program, options: Options, device: str, after: str | None) -> Program:
        """`device` is a platform or a named device. Raises `Unsupported` for a program that it cannot run."""

    def run(self, plan: Program, arrays: Sequence[Any]) -> list[Any]:
        """Traceable; called with 64-bit types enabled."""

    def check(self, plan: Program) -> None:
        """Of a platform's own back end: raises `Unsupported` if the plan would fail on the device that is here."""

    def scratch_bytes(self, plan: Program) -> int:
        """What one worker needs beside the buffers."""

    def estimates(self, plan: Program) -> Sequence[cost.Estimate]:
        """Of a compiled back end: the cost model's view of each stage."""


_MODULES = {
    "reference": "lowering.backends.host",
    "xla": "lowering.backends.xla.backend",
    "native": "lowering.backends.native.backend",
    "gpu": "lowering.backends.gpu.backend",
    "tpu": "lowering.backends.tpu.backend",
}
BACKENDS = tuple(_MODULES)
_FASTEST = {"cpu": "native", "gpu": "gpu", "tpu": "tpu"}
_PLATFORMS = {"cuda": "gpu", "rocm": "gpu"}
_MOST_RETRIES = 4
_AS_A_FALLBACK = " as a fallback"
_SHORT, _LONG = "short chunks", "long chunks"


class _Passing(str):
    """A note on something that may be mended, and of which the user is warned."""


def backend(name: str) -> Backend:
    try:
        return cast(Backend, importlib.import_module(_MODULES[name]))
    except ImportError as error:
        raise Unavailable(f"the {name} back end cannot be loaded: {error}") from None


def _gpu() -> Any:
    return backend("gpu")


def _native() -> Any:
    return backend("native")


def compiled_backends(platform: str) -> tuple[str, ...]:
    """Those that compile for a platform, the fastest first."""
    return (_FASTEST[platform], "xla") if platform in _FASTEST else ("xla",)


def device_for(platform: str) -> str:
    """What is known of the device for which JAX is lowering. An abstract mesh may name a GPU that is not here."""
    absent = jax.sharding.get_abstract_mesh().abstract_device
    if platform == "cuda" and absent is not None and jax.default_backend() != "gpu":
        return gpu_named(absent.device_kind)
    return "gpu" if platform == "cuda" else platform


def _fallback(name: str, error: Unsupported) -> str:
    note = f"fallback: the {name} back end cannot run this: {' '.join(str(error).split())}"
    if not isinstance(error, Unavailable):
        return note
    _warn_once(f"Intent falls back to XLA, since its {name} back end fails here: {error}")
    return _Passing(note)


def _check_ops(program: Program, name: str) -> None:
    for node in itertools.filterfalse(backend(name).supports, postorder(program.body.roots)):
        raise Unsupported(f"the {name} back end has no rule for {node.op} of {node.args[-1].dtype}", node.source)


@no_collection()
def _plan(program: Program, options: Options, platform: str, after: str | None) -> Program:
    device = options.target or device_for(platform)
    if options.target and device not in PLATFORMS:
        raise IntentError(f"there is no target '{device}'; there are: {', '.join(PLATFORMS)}")
    fastest = _FASTEST.get(PLATFORMS.get(device, ""), "xla")
    if options.backend == "native" and fastest != "native":
        raise Unsupported(f"the native back end runs on a CPU, not on '{device}'")
    if options.backend in ("gpu", "tpu") and options.backend != fastest:
        device = options.backend
    options = options.on(PLATFORMS.get(device, device))
    fallbacks: list[str] = []

    def planned(name: str, options: Options) -> Program:
        lowered, settings = (folded, {}) if name == "reference" else as_bytes(folded)
        if name not in ("reference", "native"):
            longest = math.inf if options.backend in ("gpu", "tpu") else MOST_COUNTED
            lowered = without_sorts(without_least(lowered), longest)
        _check_ops(lowered, name)
        plan = backend(name).plan(lowered, options, device, after)
        slow = remarks(lowered, plan, backend(name).estimates) if after is None and name != "reference" else []
        return dataclasses.replace(plan, notes=(*fallbacks, *plan.notes, *slow), settings={**plan.settings, **settings})

    *first, last = names = [options.backend] if options.backend else list(dict.fromkeys([fastest, "xla", "reference"]))
    wanted = str(dict(options.schedule).get("backend"))
    with deep_recursion():
        folded = derived(program, options)
        for position, name in enumerate(first):
            is_passed_over = wanted.removesuffix(_AS_A_FALLBACK) in names[position + 1 :]
            try:
                # To replay a fallback is to be refused again, since a note gives the reason.
                if not is_passed_over or wanted.endswith(_AS_A_FALLBACK):
                    plan = planned(name, options.unscheduled() if is_passed_over else options)
                    if name == fastest != "xla" and after is None and not (options.target or options.interpret):
                        backend(name).check(plan)
            except Unsupported as error:
                fallbacks.append(_fallback(name, error))
                continue
            if not is_passed_over:
                choice = name + _AS_A_FALLBACK * (bool(fallbacks) and wanted != name)
                return with_decision(plan, "backend", "the whole program", choice, (x for x in first if x != name))
            fallbacks.append(f"fallback: the schedule passes over the {name} back end")
        return planned(last, options)


def _plan_in_chunks(
    program: Program, with_long_chunks: Callable[[], Program] | None, options: Options, platform: str, after: str | None
) -> Program:
    """The site `gradient`. A backward pass has its chunks built in, and a GPU may run longer ones faster."""
    if with_long_chunks is None:
        return _plan(program, options, platform, after)

    def planned(way: str) -> Program:
        with deep_recursion():
            plan = _plan(with_long_chunks() if way == _LONG else program, options, platform, after)
        others = {_SHORT, _LONG} - {way} if plan.settings["backend"] == "gpu" else ()
        return with_decision(plan, "gradient", "the scans of a backward pass", way, others)

    plan = planned(_LONG if ("gradient", _LONG) in options.schedule else _SHORT)
    if plan.settings["backend"] == "gpu" and not (options.schedule or options.is_strict):
        with contextlib.suppress(Unsupported), deep_recursion():
            if (rival := planned(_LONG)).settings["backend"] == "gpu":
                return min(plan, rival, key=_gpu().seconds)
    return plan


def make_plan(
    program: Program,
    options: Options,
    platform: str | None = None,
    after: str | None = None,
    with_long_chunks: Callable[[], Program] | None = None,
) -> Program:
    """The plan of the named back end, or of the fastest that can run the program on the platform."""
    platform = platform or jax.default_backend()
    plan = _plan_in_chunks(program, with_long_chunks, options, platform, after)
    taken = [("backend", f"{plan.settings['backend']}{how}") for how in ("", _AS_A_FALLBACK)]
    wanted = tuple(entry for entry in options.schedule if entry not in taken)
    misfit = plan.schedule.misfit(wanted) if options.is_strict and after is None else None
    if options.record is None:
        require(misfit is None, f"{program.name}: the schedule does not fit, since {misfit}")
        return plan
    sizes = ", ".join(f"{name} {getattr(options, name) or 'left to the compiler'}" for name in ("tile", "chunk"))
    note = f"tuned: {sizes}{', and the schedule' * bool(options.schedule)}, from the tuning record {options.record}"
    if misfit:
        plan = _plan_in_chunks(program, with_long_chunks, options.unscheduled(), platform, after)
        note = _Passing(f"stale: the schedule of the tuning record {options.record} is not used, since {misfit}")
        warnings.warn(f"{program.name}: {note}; run `intent tune` again", stacklevel=1)
    return dataclasses.replace(plan, notes=(*plan.notes, note))


def is_passing(plan: Program) -> bool:
    """Whether another process should plan again, and so warn again or find the fault mended."""
    return any(isinstance(note, _Passing) for note in plan.notes)


def code(plan: Program) -> Any:
    """What a back end wrote while it planned, and keeps beside the plan."""
    return _native().code(plan) if plan.settings["backend"] == "native" else None


def with_code(plan: Program, written: Any) -> Program:
    if written is not None:
        _native().adopt(plan, written)
    return plan


def compilable(plan: Program, plan_with: Callable[[Options], Program], options: Options) -> Program:
    """The plan if Triton compiles its kernels and they fit the GPU. Otherwise one with smaller blocks, or XLA's."""
    if plan.settings["backend"] != "gpu" or plan.settings.get("interpret"):
        return plan
    try:
        with deep_recursion():
            _gpu().compile_kernels(plan)
        return plan
    except Unavailable as error:
        if isinstance(error, TooLarge) and options.too_large < _MOST_RETRIES:
            options = dataclasses.replace(options, too_large=options.too_large + 1)
            return compilable(plan_with(options), plan_with, options)
        if options.backend:
            raise
        other = plan_with(dataclasses.replace(options.unscheduled(), backend="xla", record=None))
        return dataclasses.replace(other, notes=(_fallback("gpu", error), *other.notes))


def verify(plan: Program) -> None:
    """Of a plan that was read from a text: its form, and on a GPU that device's own rules."""
    if plan.settings["backend"] != "reference":
        verify_plan(plan)
        _check_ops(plan, str(plan.settings["backend"]))
    if plan.settings["backend"] == "gpu":
        with deep_recursion():
            _gpu().verify(plan)


def source(plan: Program) -> str:
    if plan.settings["backend"] != "gpu":
        why = "".join(f" ({note})" for note in plan.notes[:1] if note.startswith("fallback"))
        raise IntentError(
            f"{plan.name}: only a GPU's kernels have source, and this plan is for the {plan.settings['backend']} "
            f"back end{why or ': give a GPU as the target, such as h100, and no other back end'}"
        )
    with deep_recursion():
        return _gpu().source(plan)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _run(plan: Program, *arrays: Any) -> list[Any]:
    with (
        deep_recursion(),
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),  # a user's strictness is meant for the user's own code
        jax.numpy_dtype_promotion("standard"),
        jax.named_scope(plan.name),
    ):
        outputs = dynamic.run(plan, float8.packed_inputs(plan, arrays), backend(str(plan.settings["backend"])).run)
        return float8.unpacked_outputs(plan, outputs)


def executable(plan: Program, platform: str) -> Callable[..., list[Any]]:
    name, platform = plan.settings["backend"], _PLATFORMS.get(platform, platform)
    if name in ("gpu", "tpu") and name != platform and not plan.settings.get("interpret"):
        raise IntentError(
            f"{plan.name}: the {name} back end needs a {str(name).upper()}, but JAX is compiling for '{platform}'; "
            "pass interpret=True to run the kernel in an interpreter"
        )
    return functools.partial(_run, plan)


def expected(plan: Program) -> tuple[float | None, Machine | None]:
    """The cost model's seconds for a call, and its machine. None for the reference, whose time is that of Python."""
    if plan.settings["backend"] == "reference":
        return None, None
    with deep_recursion():
        stages = backend(str(plan.settings["backend"])).estimates(plan)
        return (cost.seconds(plan, stages[0].machine, stages), stages[0].machine) if stages else (0.0, None)


def seconds(plan: Program) -> float | None:
    return expected(plan)[0]


def scratch_bytes(plan: Program) -> int:
    """One worker's scratch, and the temporaries that pass between stages."""
    with deep_recursion():
        own = backend(str(plan.settings["backend"])).scratch_bytes(plan)
    return own + sum(buffer.bytes for buffer in plan.temporaries if buffer.writable)
