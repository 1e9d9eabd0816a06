"""What can be measured of a program. Each mode has a table's columns, the row of one program, and a summary."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

import intent
from benchmarks.harness import INTENT, Settings, best_times, temporary_megabytes
from benchmarks.libraries.program import Function, Program
from benchmarks.tables import number
from intent.doctor.workloads import equations
from intent.runtime.call import Call
from intent.runtime.primitives import kernel_p

_PLAIN = "jax.jit"
_TOLERANCE = 1e-3
_NOISE = 1e-3
"""An array of gradients counts as at least this share of the largest. That of a bias on keys is only rounding."""
_ROUNDED = 2e-2, 1e-2
"""The tolerance and that share, where products round their operands to TF32."""


@dataclass(frozen=True)
class _Compiled:
    run: Function
    seconds: float
    megabytes: float


def _compiled(program: Program, loss: Function) -> _Compiled:
    jax.clear_caches()  # or the second contestant would find the library's own jitted functions traced
    start = time.perf_counter()
    compiled = program.step(loss).lower(program.arrays).compile()
    return _Compiled(partial(compiled, program.arrays), time.perf_counter() - start, temporary_megabytes(compiled))


def _error(found: Any, expected: Any, noise: float = _NOISE) -> float:
    """The largest difference, as a share of its array's largest element. NaN if either holds one."""
    found, expected = ([np.asarray(x) for x in jax.tree.leaves(own)] for own in (found, expected))
    floor = noise * max(np.abs(y).max() for y in expected)
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.abs(x - y).max() / max(np.abs(y).max(), floor) for x, y in pairs]))


class Speed:
    """Both forms are compiled, checked against each other, and timed in turns."""

    header = (
        "jax.jit, ms", "fuse, ms", "speed-up", "jax.jit, MB", "fuse, MB", "error of the value", "of the gradients",
        "jax.jit compiles, s", "fuse, s",
    )  # fmt: skip

    def __init__(self, program: Program, settings: Settings) -> None:
        plain, fused = (_compiled(program, loss) for loss in (program.loss, intent.fuse(program.loss)))
        tolerance, noise = (_TOLERANCE, _NOISE) if jax.default_backend() == "cpu" else _ROUNDED
        errors = [_error(x, y, noise) for x, y in zip(fused.run(), plain.run())]
        seconds = best_times({INTENT: fused.run, _PLAIN: plain.run}, settings)
        self.speedup = seconds[_PLAIN] / seconds[INTENT]
        self.compiles_slowly = fused.seconds > max(2 * plain.seconds, plain.seconds + 3)
        self.has_failed = not all(error <= tolerance for error in errors)
        self.cells = [
            *(number(seconds[name] * 1e3) for name in (_PLAIN, INTENT)),
            f"{self.speedup:.2f}x",
            *(number(own.megabytes) for own in (plain, fused)),
            *(f"{error:.0e}" for error in errors),
            *(f"{own.seconds:.1f}" for own in (plain, fused)),
        ]

    @staticmethod
    def summary(rows: Mapping[str, Speed]) -> str:
        speedups = {name: row.speedup for name, row in rows.items()}
        mean, median = statistics.geometric_mean(speedups.values()), statistics.median(speedups.values())
        worst = min(speedups, key=speedups.__getitem__)
        slow = ", ".join(name for name, row in rows.items() if row.compiles_slowly) or "none"
        return (
            f"Over these {len(rows)} programs, the geometric mean is {mean:.2f}x, the median {median:.2f}x,"
            f" and the least {speedups[worst]:.2f}x ({worst})."
            f" Compiling takes over twice as long as with `jax.jit`, and over 3 s more, for: {slow}."
        )


class Memory:
    """Both forms are compiled, and neither runs."""

    header = "jax.jit, MB", "fuse, MB", "regions", "declined"
    has_failed = False

    def __init__(self, program: Program, settings: Settings) -> None:
        sizes = [_compiled(program, loss).megabytes for loss in (program.loss, intent.fuse(program.loss))]
        shapes = jax.eval_shape(lambda: program.arrays)
        explanation = intent.fuse(program.of_arrays(program.loss)).explain(shapes)
        self.declined = Counter(map(str, explanation.declined))
        self.cells = [*map(number, sizes), str(len(explanation.plans)), str(len(explanation.declined))]

    @staticmethod
    def summary(rows: Mapping[str, Memory]) -> str:
        declined = [(name, text, times) for name, row in rows.items() for text, times in row.declined.items()]
        return "\n".join(f"- {name}{f', {times} times' * (times > 1)}: {text}" for name, text, times in declined)


def _why_no_kernels(call: Call) -> str | None:
    """The interpreter also takes a plan that is too large for the device."""
    plan = call.plan()
    if plan.settings["backend"] != "gpu":
        return plan.notes[0]
    return next((note for note in plan.notes if note.startswith("only the interpreter")), None)


class H100:
    """Every region is planned for an H100, with its gradient, whether it gains time or not. No device is needed."""

    header: tuple[str, ...] = "calls, forward and backward", "that are GPU kernels", "why the others are not"

    def __init__(self, program: Program, settings: Settings) -> None:
        options = {"target": "h100", "interpret": True, "precision": self.precision(program)}
        fused = intent.fuse(program.loss, prefer="memory", options=options)
        self.traced = program.step(fused).trace(program.arrays)
        traced = equations(self.traced.jaxpr.jaxpr)
        calls = dict.fromkeys(equation.params["call"] for equation in traced if equation.primitive is kernel_p)
        others = [reason for call in calls if (reason := _why_no_kernels(call))]
        self.kernels, self.has_failed = len(calls) - len(others), bool(others)
        self.cells = [str(len(calls)), str(self.kernels), "; ".join(dict.fromkeys(others))]

    def precision(self, program: Program) -> str | None:
        return None

    @staticmethod
    def summary(rows: Mapping[str, H100]) -> str:
        whole = sum(row.kernels > 0 and not row.has_failed for row in rows.values())
        none = sum(not row.kernels and not row.has_failed for row in rows.values())
        return f"Of these {len(rows)} programs, {whole} have only GPU kernels, and {none} have no region."


class Interpreted(H100):
    """At small sizes, those kernels run in the GPU's interpreter, and are checked against `jax.jit`."""

    header = *H100.header, "error of the value", "of the gradients"

    def __init__(self, program: Program, settings: Settings) -> None:
        super().__init__(program, settings)
        found, expected = self.traced.lower().compile()(program.arrays), program.step(program.loss)(program.arrays)
        tolerance, noise = (_TOLERANCE, _NOISE) if self.precision(program) else _ROUNDED
        errors = [_error(x, y, noise) for x, y in zip(found, expected)]
        self.has_failed |= not all(error <= tolerance for error in errors)
        self.cells += [f"{error:.0e}" for error in errors]

    def precision(self, program: Program) -> str | None:
        return "highest" if program.ranks_products else None


MODES: dict[str, Any] = {"speed": Speed, "memory": Memory, "h100": H100, "interpreted": Interpreted}
