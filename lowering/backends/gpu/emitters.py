"""Which *emitter* turns a stage of a GPU's plan into code: Mosaic GPU, Triton, or XLA."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax

from lowering.backends.accelerator import mapped
from lowering.backends.accelerator.stages import MOSAIC, TRITON, XLA, Launch, emitters_of, in_a_thread
from lowering.backends.evaluator import Array
from lowering.backends.gpu.hopper.design import Design
from lowering.backends.gpu.hopper.trust import has_passed_here
from lowering.devices import Gpu
from lowering.errors import Unavailable, Unsupported
from lowering.ir.nodes import Program
from lowering.ir.types import Buffer
from lowering.limits import deep_recursion
from lowering.options import Options

_MODULES = {MOSAIC: "lowering.backends.gpu.hopper.launch", TRITON: "lowering.backends.gpu.triton"}
_HOPPER, _FIRST_JAX = 90, (0, 11)


def why_no_triton() -> str | None:
    try:
        importlib.import_module(_MODULES[TRITON])
    except ImportError as error:
        return f"Pallas on Triton cannot be loaded: {error}"
    return None


def why_no_mosaic(gpu: Gpu) -> str | None:
    if gpu.capability != _HOPPER:
        return "its products need compute capability 9.0"
    return "it needs JAX 0.11 or later" if jax.__version_info__ < _FIRST_JAX else None


def why_not_tried(options: Options, gpu: Gpu) -> str | None:
    """Why no stage of a plan goes to Mosaic GPU."""
    if (reason := why_no_mosaic(gpu)) or options.emitter == MOSAIC or why_no_triton():
        return reason
    if options.emitter == TRITON:
        return "the options prefer Triton"
    return None if has_passed_here() else "`intent doctor` has not passed it on this machine"


@dataclass(frozen=True)
class Choice:
    emitter: str
    reason: str | None = None
    """Why it is XLA, or else why it is not Mosaic GPU."""
    design: Design | None = None


def without_mosaic(launch: Launch, reason: str) -> Choice:
    missing = why_no_triton()
    if missing and not mapped.suits(launch):
        raise Unavailable(missing)
    return Choice(XLA, "XLA, since this JAX has no Triton") if missing else Choice(TRITON, reason)


def choose(launch: Launch, gpu: Gpu, options: Options) -> Choice:
    if reason := why_not_tried(options, gpu):
        return without_mosaic(launch, reason)
    try:
        return Choice(MOSAIC, design=Design(launch, gpu))
    except Unsupported as refusal:
        return without_mosaic(launch, refusal.message + (f" ({refusal.source})" if refusal.source else ""))


def confirmed(choice: Choice, launch: Launch, gpu: Gpu) -> Choice:
    """Mosaic GPU infers the layouts of values, and only trying shows whether it can."""
    if choice.emitter != MOSAIC or launch.interpret:
        return choice
    buffers = launch.needed

    def function(*arrays: Array) -> Sequence[Array]:
        return call(MOSAIC, launch, dict(zip(buffers, arrays)), gpu)

    def attempt() -> None:
        shapes = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype.numpy) for buffer in buffers]
        with deep_recursion(), jax.enable_x64(True):
            jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",))

    error = in_a_thread(attempt).exception()
    return without_mosaic(launch, f"it rejects the kernel: {' '.join(str(error).split())[:200]}") if error else choice


def of_plan(plan: Program) -> dict[str, str]:
    return emitters_of(plan, (TRITON, MOSAIC, XLA))


def call(emitter: str, launch: Launch, contents: Mapping[Buffer, Array], gpu: Gpu) -> Sequence[Array]:
    if emitter == XLA:
        return mapped.call(launch, contents)
    if reason := why_no_mosaic(gpu) if emitter == MOSAIC else why_no_triton():
        raise Unavailable(f"{launch.name} is planned for the emitter '{emitter}', but {reason}")
    return importlib.import_module(_MODULES[emitter]).call(launch, contents, gpu)
