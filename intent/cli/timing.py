"""`intent bench` and `intent tune`."""

from __future__ import annotations

import dataclasses
import json
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from intent.checking.samples import candidates
from intent.cli.bindings import Request
from intent.cli.planning import settings_line, size, table
from intent.plans import Plan
from intent.tuning import search as tuning
from intent.tuning.backward import backward_call
from intent.tuning.stopwatch import duration, repeat
from lowering.errors import IntentError


def _limits() -> tuple[float | None, float | None]:
    """The machine's GFLOP/s in f32 and its GB/s, measured now. Only a CPU's are known."""
    if jax.default_backend() != "cpu":
        return None, None
    from lowering.backends.native import peak

    return peak.fma_gflops(), peak.bandwidth_gbs()


def _measure(plan: Plan, seconds: float) -> dict[str, Any]:
    arrays = jax.device_put(plan._arrays)
    start = time.perf_counter()
    compiled = jax.jit(lambda *arrays: plan(*arrays)).lower(*arrays).compile()
    jax.block_until_ready(compiled(*arrays))
    first = time.perf_counter() - start
    times = repeat(lambda: compiled(*arrays), seconds)
    best, flops, (fma, bandwidth) = min(times), plan.flops, _limits()
    exact = plan._exact[0]
    inputs, outputs = (sum(buffer.bytes for buffer in side) for side in (exact.inputs, exact.outputs))
    gflops = flops / best / 1e9 if flops else None
    return {
        "kernel": plan.program.name,
        **plan.settings,
        "seconds": best,
        "median_seconds": statistics.median(times),
        "calls": len(times),
        "first_call_seconds": first,
        "flops": flops,
        "gflops": gflops,
        "limit_gflops": fma,
        "share_of_limit": gflops / fma if gflops and fma else None,
        "gbs": (inputs + outputs) / best / 1e9,
        "limit_gbs": bandwidth,
        "input_bytes": inputs,
        "output_bytes": outputs,
        "scratch_bytes": max(plan.scratch_bytes, getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)),
    }


def _rate(value: float, limit: float | None, unit: str, what: str) -> str:
    return f"{value:,.1f} {unit}" + (f", {value / limit:.0%} of this machine's {what} ({limit:,.0f})" if limit else "")


def bench(asked: Request, seconds: float, as_json: bool) -> None:
    plan = asked.plan.given(*next(candidates(asked.plan.program, asked.plan._arrays)).arrays)
    found = {**_measure(plan, seconds), "generated": asked.absent}
    if as_json:
        return print(json.dumps(found, indent=2))
    arithmetic = found["gflops"] and _rate(found["gflops"], found["limit_gflops"], "GFLOP/s", "FMA limit")
    best, median = duration(found["seconds"]), duration(found["median_seconds"])
    rows = {
        "time": f"{best}, the best of {found['calls']:,}; median {median}",
        "first call": f"{duration(found['first_call_seconds'])}, with compiling",
        "contractions": arithmetic,
        "arrays": _rate(found["gbs"], found["limit_gbs"], "GB/s if each is moved once", "bandwidth"),
        "memory": ", ".join(f"{size(found[f'{part}_bytes'])} {part}" for part in ("input", "output", "scratch")),
        "generated": ", ".join(asked.absent),
    }
    print(settings_line(plan), table(rows), sep="\n")


def _choice(trial: tuning.Trial) -> str:
    sizes = [f"{name} {size}" for name, size in zip(("tile", "chunk"), trial.choice) if size]
    return ", ".join([*sizes, *(f"{name} {choice}" for name, choice in trial.schedule)]) or "the compiler's choice"


def _trial(trial: tuning.Trial) -> dict[str, Any]:
    seconds = None if trial.rejected else trial.seconds
    chosen = {"tile": trial.choice[0], "chunk": trial.choice[1], "schedule": dict(trial.schedule)}
    return {**chosen, "seconds": seconds, "rejected": trial.rejected or None}


def tune(spec: str, asked: Request, budget: float, as_json: bool, grad: bool, wrt: Sequence[str]) -> None:
    console = Console(stderr=True)
    columns = TextColumn("tuning"), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    kernel = asked.kernel
    if kernel._options.tile or kernel._options.chunk or kernel._options.is_strict:
        raise IntentError(f"{spec} forces its tile, chunk or schedule, so it would never use a tuning record")
    values = kernel._signature.arrange((), asked.arguments)
    program = kernel._trace(values)
    named = dict(zip((parameter.name for parameter in kernel._signature.passed), values))
    arrays = next(candidates(program, [named[buffer.name] for buffer in program.inputs])).arrays
    options, with_long_chunks = kernel._options, None
    if grad:
        call, arrays = backward_call(program, options, arrays, wrt)
        program, with_long_chunks = call.program, call.with_long_chunks
        options = dataclasses.replace(options, repeats_scores=call.options.repeats_scores)
    # Drawing only between candidates keeps the bar's thread out of their times.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("compiling", total=budget)

        def progress(spent: float, best: tuning.Trial) -> None:
            bar.update(task, completed=spent, description=f"{duration(best.seconds)}: {_choice(best)}", refresh=True)

        outcome = tuning.tune(program, options, arrays, budget, progress, with_long_chunks=with_long_chunks)
    if as_json:
        trials = {
            "untuned": _trial(outcome.untuned),
            "best": _trial(outcome.best),
            "trials": list(map(_trial, outcome.trials)),
        }
        return print(json.dumps({"kernel": program.name, **trials, "record": str(outcome.record)}, indent=2))
    rejected = [trial for trial in outcome.trials if trial.rejected]
    gain = outcome.untuned.seconds / outcome.best.seconds
    rows = {
        "untuned": duration(outcome.untuned.seconds),
        "best": f"{duration(outcome.best.seconds)}, {gain:.2f}x as fast, with {_choice(outcome.best)}",
        "rejected": rejected and f"{len(rejected)}, such as {_choice(rejected[0])}: {rejected[0].rejected}",
        "generated": ", ".join(asked.absent),
        "record": str(outcome.record),
    }
    print(f"{program.name}: {len(outcome.trials)} plan{'s' * (len(outcome.trials) != 1)} tried", table(rows), sep="\n")
