"""`intent doctor`: checks each back end on this machine's devices against the reference, and times attention."""

from __future__ import annotations

import functools
import platform as host
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from intent.doctor.peers import peers
from intent.doctor.workloads import Workload, difference, workloads
from intent.files import write_text
from intent.tuning.stopwatch import duration, repeat
from lowering.backends import dispatch
from lowering.errors import Unsupported

_CHECKED = (200, 24, 2)
"""Tokens, width and heads: no tile divides them."""
_TIMED = {"cpu": (1024, 64, 8, jnp.float32), "gpu": (8192, 128, 16, jnp.bfloat16), "tpu": (8192, 128, 16, jnp.bfloat16)}
_SECONDS = 0.3
_FAILED = "FAILED"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _heading(title: str, columns: Sequence[str]) -> list[str]:
    return ["", f"## {title}", "", _row(columns), _row(["---"] * len(columns))]


def _why(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}".replace("|", "/")


def _checked(workload: Workload, backend: str, expected: Sequence[Any], tolerance: float) -> str:
    try:
        error = difference(jax.jit(workload.function({"backend": backend}, True))(*workload.arrays()), expected)
    except Unsupported as refusal:
        return f"runs on XLA: {refusal.message}"
    except Exception as fault:  # finding these is the purpose
        return f"{_FAILED}: {_why(fault)}"
    return f"{error:.0e}" if error <= tolerance else f"{_FAILED}: {error:.0e}"


def _checks(platform: str) -> Iterator[str]:
    backends = dispatch.compiled_backends(platform)
    # Matrix units round their operands.
    tolerance = 1e-4 if platform == "cpu" else 3e-2
    yield from _heading(f"Largest error of values and gradients; at most {tolerance:.0e}", ["workload", *backends])
    for name, workload in workloads(*_CHECKED).items():
        expected = jax.jit(workload.function({"backend": "reference"}, True))(*workload.arrays())
        yield _row([name, *(_checked(workload, backend, expected, tolerance) for backend in backends)])


def _best(function: Callable[..., Any], arrays: Sequence[Any]) -> float | str:
    """Seconds, or why there are none."""
    try:
        return min(repeat(functools.partial(jax.jit(function).lower(*arrays).compile(), *arrays), _SECONDS))
    except Exception as fault:  # a peer may be missing, or out of memory
        return f"did not run: {_why(fault)}"


def _timings(platform: str) -> Iterator[str]:
    tokens, width, heads, dtype = _TIMED.get(platform, _TIMED["cpu"])
    found = workloads(tokens, width, heads, dtype)
    title = f"Causal attention: {jnp.dtype(dtype)}, {heads} heads, {tokens} tokens, width {width}"
    yield from _heading(title, ["kernel", "forward", "its time / Intent's"])
    arrays = jax.device_put(found["nn/causal"].arrays())
    kernels = {"Intent": found["nn/causal"].function({}), **peers(platform)}
    times = {name: _best(function, arrays) for name, function in kernels.items()}
    for name, own in times.items():
        ours = times["Intent"]
        ratio = "" if isinstance(own, str) or isinstance(ours, str) else f"{own / ours:.2f}"
        yield _row([name, own if isinstance(own, str) else duration(own), ratio])
    yield from _heading("Every workload at that size, on the default back end", ["workload", "forward"])
    for name, workload in found.items():
        own = _best(workload.function({}), jax.device_put(workload.arrays()))
        yield _row([name, f"{_FAILED}: {own}" if isinstance(own, str) else duration(own)])


def _findings() -> Iterator[str]:
    platform, devices = jax.default_backend(), jax.devices()
    yield "# intent doctor"
    yield ""
    yield f"Python {host.python_version()}, JAX {jax.__version__}, {len(devices)} x {devices[0].device_kind}."
    if platform == "cpu":
        yield "JAX sees no GPU or TPU, so those back ends are not tried."
    yield from _checks(platform)
    yield from _timings(platform)


def doctor(report: Path | None) -> bool:
    """Prints the findings as Markdown, and says whether all is well."""
    lines = []
    for line in _findings():
        print(line, flush=True)
        lines.append(line)
    failures = sum(_FAILED in line for line in lines)
    lines += ["", f"{failures} of the rows above failed." if failures else "Everything agrees with the reference."]
    print("", lines[-1], sep="\n")
    if report is not None:
        write_text(report, "\n".join(lines) + "\n")
    return not failures
