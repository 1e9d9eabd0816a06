"""Whether compiled code agrees with the reference, in values and in gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np

from intent.checking.exact import Exact, Quiet
from intent.checking.laws import element, first_place
from intent.checking.report import Failure, Report
from intent.checking.samples import Sample
from lowering import ops
from lowering.backends.reference import CHUNK, every
from lowering.errors import IntentError
from lowering.ir.nodes import Program, postorder
from lowering.ir.types import BF16, NumpyArray

_STEP = 1e-6


def rounding(program: Program, matrix_unit: bool = False) -> float:
    """The share of an output's largest value by which two correct back ends may differ."""
    floats = {type.dtype for node in postorder(program.body.roots) for type in node.types if type.dtype.is_float}
    floats |= {BF16} if matrix_unit else set()
    return max([1e-4, *(4 * float(ml_dtypes.finfo(dtype.numpy).eps) for dtype in floats)])


def _largest(x: NumpyArray) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _same(a: NumpyArray, b: NumpyArray) -> NumpyArray:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))


def mismatch(found: Any, expected: NumpyArray, share: float, roundings: Sequence[NumpyArray] = ()) -> NumpyArray:
    """Where `found` is wrong. `roundings` are other right answers, which show how far rounding can go."""
    if expected.dtype.kind in "biu":
        return np.logical_and.reduce([np.asarray(found) != expected, *(other == expected for other in roundings)])
    found, expected, *others = (np.asarray(x).astype(np.float64) for x in (found, expected, *roundings))
    with np.errstate(all="ignore"):
        allowed = share * _largest(expected) + 8 * max((_largest(other - expected) for other in others), default=0)
        right = _same(found, expected) | (np.abs(found - expected) <= allowed)
        for other in others:  # it overflows in the kernel's own types
            right |= ~np.isfinite(other - expected) & ~_same(other, expected)
    return np.asarray(~right)


class Expected:
    """The outputs on one sample, exactly and as the kernel's own types round them."""

    def __init__(self, program: Program, sample: Sample, exact: list[NumpyArray], chunks: Sequence[int]) -> None:
        self.program, self.sample, self.exact = program, sample, exact
        self.rounded = [Quiet(program, sample.arrays, every(chunk)).outputs() for chunk in chunks]

    def failures(self, who: str, outputs: Sequence[Any], share: float) -> list[Failure]:
        found = []
        for buffer, output, exact, *rounded in zip(self.program.outputs, outputs, self.exact, *self.rounded):
            wrong = mismatch(output, exact, share, rounded)
            if wrong.any():
                place = first_place(wrong)
                values = f"{element(np.asarray(output), place)} against {element(exact, place)}"
                lines = (
                    f"{buffer.name}{list(place)} is {values}, on {self.sample.name}",
                    f"{int(wrong.sum())} of {wrong.size} elements differ",
                )
                found.append(Failure("back end", f"{who} differs from the reference", buffer.name, None, lines))
        return found


def _weighted(outputs: Sequence[NumpyArray], weights: Sequence[NumpyArray]) -> NumpyArray:
    parts = ((np.where(weight != 0, output, 0) * weight).ravel() for output, weight in zip(outputs, weights))
    return np.concatenate(list(parts))


def check_gradients(expected: Expected, run: Callable[..., Sequence[Any]], share: float, report: Report) -> None:
    """Each gradient, along one random direction, against a finite difference of the reference in f64."""
    program, arrays = expected.program, expected.sample.arrays
    inputs = [k for k, buffer in enumerate(program.inputs) if buffer.dtype.is_float and buffer.size]
    outputs = [k for k, buffer in enumerate(program.outputs) if buffer.dtype.is_float]
    if not inputs or not outputs:
        return
    if any(node.op is ops.STOP_GRADIENT for node in postorder(program.body.roots)):
        return report.skipped.append("gradients, since finite differences do not see I.stop_gradient")
    if any(np.isnan(run[k].astype(np.float64)).any() for run in (expected.exact, *expected.rounded) for k in outputs):
        return report.skipped.append("gradients, since the results hold NaN")

    def function(*floats: Any) -> list[Any]:
        results = run(*(dict(zip(inputs, floats)).get(k, array) for k, array in enumerate(arrays)))
        return [results[k] for k in outputs]

    def terms(position: int, change: NumpyArray) -> NumpyArray:
        moved = [array.astype(np.float64) + change if k == position else array for k, array in enumerate(arrays)]
        results = Exact(program, moved, every(CHUNK)).outputs()
        return _weighted([results[k] for k in outputs], weights)

    random = np.random.default_rng(0)
    finite = [np.isfinite(expected.exact[k]) for k in outputs]
    cotangents = [
        (random.standard_normal(x.shape) * x).astype(program.outputs[k].dtype.numpy) for k, x in zip(outputs, finite)
    ]
    weights = [cotangent.astype(np.float64) for cotangent in cotangents]
    try:
        gradients = jax.vjp(function, *(arrays[k] for k in inputs))[1](cotangents)
    except IntentError as error:
        return report.skipped.append(f"gradients: {error}")
    middle = _weighted([expected.exact[k] for k in outputs], weights)
    agreed = []
    for position, gradient in zip(inputs, gradients):
        name, x = program.inputs[position].name, np.abs(arrays[position].astype(np.float64))
        usable = np.isfinite(x) & (x > 0)
        direction = random.standard_normal(x.shape) * np.where(usable, x, np.median(x[usable]) if usable.any() else 1)
        ahead, behind = (float((terms(position, step * direction) - middle).sum()) / step for step in (_STEP, -_STEP))
        products = np.asarray(gradient).astype(np.float64) * direction
        slope = (ahead + behind) / 2
        allowed = max(4 * share, 1e-3) * (np.linalg.norm(np.nan_to_num(products)) + np.linalg.norm(middle) + abs(slope))
        if not abs(ahead - behind) <= allowed:
            report.skipped.append(f"the gradient of '{name}', since the kernel is not smooth at these values")
        elif abs(products.sum() - slope) <= allowed:
            agreed.append(name)
        else:
            line = f"along a random direction it is {products.sum():.6g} against {slope:.6g}, on {expected.sample.name}"
            report.failures.append(Failure("gradient", "jax.grad differs from finite differences", name, None, (line,)))
    if agreed:
        report.passed.append(f"gradients against finite differences: {', '.join(agreed)}")
