"""`intent.check`: does a kernel keep the promises that the compiler relies on?"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from intent.checking.agreement import Expected, check_gradients, rounding
from intent.checking.exact import Exact
from intent.checking.laws import Laws, differing, element, first_place
from intent.checking.report import Failure, Report
from intent.checking.samples import FLOATS, ORDINARY, Sample, candidates
from intent.kernels import Kernel
from intent.runtime.call import Call
from intent.runtime.records import tuned
from intent.runtime.signature import is_shape
from lowering import ops
from lowering.backends import dispatch
from lowering.backends.reference import CHUNK, at_random
from lowering.errors import IntentError, Unsupported
from lowering.ir.nodes import Program
from lowering.ir.types import NumpyArray
from lowering.jax_internals import Tracer
from lowering.limits import deep_recursion
from lowering.ops.dynamic import lengths_in
from lowering.options import Options
from lowering.rewriting.dynamic import at_lengths

_RANDOM_CHUNKS = 16


def _first_that_runs(laws: Laws, given: Sequence[Any], kind: str) -> tuple[Sample, list[NumpyArray]]:
    errors = []
    for sample in candidates(laws.program, given, kind):
        try:
            return sample, laws.test(sample)
        except IntentError as error:
            errors.append(error)
    raise errors[0]


def _longest(program: Program) -> int:
    return max((length for buffer in program.inputs + program.outputs for length in buffer.shape), default=0)


def _chunking(laws: Laws, sample: Sample, outputs: list[NumpyArray]) -> list[Failure]:
    """What all the laws are for. It finds whatever the few chunks that they were tried on have missed."""
    program = laws.program
    cutter = at_random(0, max(4, _longest(program) // _RANDOM_CHUNKS))
    for buffer, a, b in zip(program.outputs, Exact(program, sample.arrays, cutter).outputs(), outputs):
        wrong = differing(a, b, laws.tolerance, sample.awkward)
        if wrong.any():
            place = first_place(wrong)
            line = f"{buffer.name}{list(place)} is {element(a, place)} or {element(b, place)}, on {sample.name}"
            source = laws.monoids[0].node.source if len(laws.monoids) == 1 else None
            return [Failure("chunking", "the result depends on where the chunks are cut", buffer.name, source, (line,))]
    return []


def _check_laws(program: Program, given: Sequence[Any], report: Report) -> tuple[Sample, list[NumpyArray]] | None:
    """Returns the ordinary sample and its exact outputs, unless the kernel cannot run."""
    laws = Laws(program)
    generated = [buffer for buffer, value in zip(program.inputs, given) if is_shape(value)]
    try:
        runs = [_first_that_runs(laws, given, ORDINARY)]
    except IntentError as error:
        advice = ("on generated arrays: pass real ones if the kernel needs particular values",) if generated else ()
        report.failures.append(Failure("execution", error.message, "", error.source, advice))
        return None
    for kind in list(FLOATS)[1:] if generated and laws.monoids else ():
        try:
            runs.append(_first_that_runs(laws, given, kind))
        except IntentError as error:
            report.skipped.append(f"{kind}, on which {error.message}")
    report.failures += [failure for found in laws.failures.values() for failure in found]
    for monoid in laws.monoids:
        tried = [law for law in monoid.laws if (monoid.node, law) in laws.tried]
        if held := [law for law in tried if (monoid.node, law) not in laws.failures]:
            report.passed.append(f"{monoid}: {', '.join(held)}")
        if untried := [law for law in monoid.laws if law not in tried]:
            report.skipped.append(f"{', '.join(untried)} of {monoid}, whose source is too short or never read")
    if any(not isinstance(monoid.node.op, ops.Loop) for monoid in laws.monoids):
        for sample, outputs in runs:
            report.failures += _chunking(laws, sample, outputs) if report.ok else []
        report.passed += ["chunking: random cuts give one result"] if report.ok else []
    return runs[0]


def _check_compiled(
    compiled: Program, program: Program, options: Options, sample: Sample, exact: list[NumpyArray], report: Report
) -> None:
    """`program` is the `compiled` one, with numbers for its dynamic lengths."""
    platform = jax.default_backend()
    has_matrix_unit = platform != "cpu" or options.backend in ("gpu", "tpu")  # an interpreter rounds as its device does
    share = rounding(program, has_matrix_unit and options.on(platform).precision != "highest")
    expected = Expected(program, sample, exact, (options.chunk or CHUNK, max(4, _longest(program) // _RANDOM_CHUNKS)))
    for backend in [options.backend] if options.backend else dispatch.compiled_backends(platform)[::-1]:
        try:
            is_scheduled = backend == (options.backend or dict(options.schedule).get("backend"))
            own = dataclasses.replace(options if is_scheduled else options.unscheduled(), backend=backend)
            outputs = Call(compiled, own)(*sample.arrays)
        except Unsupported as error:
            report.skipped.append(f"the {backend} back end: {error.message}")
            continue
        except IntentError as error:
            claim = f"the {backend} back end refuses what the reference runs: {error.message}"
            report.failures.append(Failure("back end", claim, "", error.source))
            continue
        failures = expected.failures(f"the {backend} back end", outputs, share)
        report.failures += failures
        report.passed += [] if failures else [f"the {backend} back end against the reference"]
    check_gradients(expected, Call(compiled, options), share, report)


def check(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Report:
    """Tests the laws of a kernel's folds and scans, then its back ends and gradients against the reference.

    Takes the kernel's own arguments. For each `jax.ShapeDtypeStruct` it generates arrays, with awkward values.
    """
    if not isinstance(kernel, Kernel):
        raise IntentError(f"intent.check takes a function marked @intent.kernel, not {type(kernel).__name__}")
    call, given = kernel._prepare(args, kwargs)
    if any(isinstance(value, Tracer) for value in given):
        raise IntentError("intent.check needs real arrays or shapes: call it outside jax.jit and other transforms")
    report = Report(call.program.name)
    with deep_recursion():
        program = at_lengths(call.program, lengths_in(call.program.inputs, given))
        run = _check_laws(program, given, report)
        if run is not None and report.ok:
            _check_compiled(call.program, program, tuned(call.program, kernel._options), *run, report)
        elif run is not None:
            report.skipped.append("back ends and gradients, which mean nothing until the laws hold")
    return report
