"""`intent doctor`: checks each back end and emitter on this machine against the reference, and times them beside peers.

This process never touches the device. Each workload has one of its own for its checks, and one for its times.
"""

from __future__ import annotations

import functools
import platform as host
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import joblib

from intent.doctor import jobs
from intent.doctor.jobs import DEFAULT, Checked, Platform, Skipped
from intent.doctor.peers import CAUSAL, has_torch, in_torch
from intent.doctor.processes import OUT_OF_TIME, Job, JobFailure, Runner
from intent.doctor.racing import Timing
from intent.doctor.workloads import SPOILED, Size, difference, everything
from intent.files import write_text
from intent.tuning.stopwatch import duration
from lowering.backends.accelerator.stages import MOSAIC
from lowering.errors import IntentError

_CHECKED: dict[str, Size] = {"cpu": (200, 24, 2, "float32"), "device": (712, 64, 2, "bfloat16")}
"""No tile divides these. On a device a loop goes round its ring of slots, and the operands suit the matrix unit."""
_TIMED: dict[str, Size] = {"cpu": (1024, 64, 8, "float32"), "device": (8192, 128, 16, "bfloat16")}
_TOLERANCES = {"cpu": 1e-4, "device": 3e-2}
_ALL_SECONDS, _JOB_SECONDS = 450, 180
_MOST_AT_ONCE = 16
_FAILED = "FAILED"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |"


def _heading(title: str, columns: Sequence[str]) -> list[str]:
    return ["", f"## {title}", "", _row(columns), _row(["---"] * len(columns))]


def _described(size: Size) -> str:
    return "{} tokens, width {}, {} heads, {}".format(*size)


def _by_way(found: Any, ways: Iterable[str]) -> dict[str, Any]:
    """A process that failed did so for every way that it was to try."""
    return dict.fromkeys(ways, found) if isinstance(found, JobFailure) else found


class _Examination:
    def __init__(self, machine: Platform, runner: Runner, names: Sequence[str]) -> None:
        self.machine, self.runner, self.names = machine, runner, names
        self.kind = "cpu" if machine.platform == "cpu" else "device"
        self.tolerance = _TOLERANCES[self.kind]
        self.failed: set[str] = set()
        self.unfinished: set[str] = set()
        self.agreed_at_size: set[str] = set()

    def verdict(self, way: str, result: Checked | JobFailure | Skipped) -> str:
        if result == OUT_OF_TIME or isinstance(result, Skipped):
            return result.reason  # type: ignore[union-attr]
        text = result.reason if isinstance(result, JobFailure) else f"{result.error:.0e} {result.fallback}".strip()
        if isinstance(result, JobFailure) or not result.error <= self.tolerance:
            self.failed.add(way)
            return f"{_FAILED}: {text}"
        return text

    def checks(self) -> Iterator[str]:
        size, ways = _CHECKED[self.kind], {DEFAULT: {}, **self.machine.ways}
        title = f"Largest error of values and gradients, at most {self.tolerance:.0e}: {_described(size)}"
        yield from _heading(title, ["workload", *ways])
        rows: dict[str, tuple[Job, list[str]]] = {
            name: (functools.partial(jobs.check, name, size, ways), list(ways)) for name in self.names
        }
        if CAUSAL in rows and has_torch() and self.machine.platform != "tpu":
            rows[f"{CAUSAL}, from PyTorch"] = functools.partial(jobs.check_from_torch, CAUSAL, size), [DEFAULT]
        for (name, (_, own)), found in zip(rows.items(), self.runner.together([job for job, _ in rows.values()])):
            results = _by_way(found, own)
            self.unfinished.update(way for way, result in results.items() if result == OUT_OF_TIME)
            yield _row([name, *(self.verdict(way, results[way]) if way in results else "" for way in ways)])

    def timings(self) -> Iterator[str]:
        size, ways = _TIMED[self.kind], self.machine.ways
        columns = ["forward", "with gradients", "its time / the first", "temporaries", "error against XLA"]
        yield from _heading(f"Times: {_described(size)}", ["workload", "kernel", *columns])
        rivals = {name: in_torch(name, size, self.machine.platform) for name in self.names if SPOILED not in name}
        names = sorted(rivals, key=lambda name: not rivals[name])
        ours: dict[str, Job] = {name: functools.partial(jobs.time_workload, name, size, ways) for name in names}
        found = self.runner.undisturbed([job for name in names for job in (ours[name], *rivals[name].values())])
        for name in names:
            results = _by_way(next(found), ways)
            for label in rivals[name]:
                results |= _by_way(next(found), [label])
            yield from self.timed_rows(name, results)

    def timed_rows(self, name: str, results: dict[str, Any]) -> Iterator[str]:
        first, expected = next((x for x in results.values() if isinstance(x, Timing)), None), results["xla"]
        for way, result in results.items():
            is_ours = way in self.machine.ways
            label = f"Intent, {way}" if is_ours else way
            if first is None or not isinstance(result, Timing):
                # A peer may be missing, or out of memory.
                yield _row([name, label, self.verdict(way, result) if is_ours else result.reason, *[""] * 4])
                continue
            error = ""
            if is_ours and isinstance(expected, Timing) and result is not expected:
                error = self.verdict(way, Checked(difference(result.samples, expected.samples)))
                self.agreed_at_size.add(way)
            ratios = ", ".join(f"{own / other:.2f}" for own, other in zip(result.seconds, first.seconds))
            memory = "" if result.memory is None else f"{result.memory / 2**20:,.0f} MiB"
            label = f"{label} ({result.fallback})" if result.fallback else label
            yield _row([name, label, *map(duration, result.seconds), ratios, memory, error])

    def conclusion(self, is_whole: bool) -> Iterator[str]:
        yield ""
        if MOSAIC in self.machine.ways and is_whole:
            has_passed = MOSAIC in self.agreed_at_size - self.failed - self.unfinished
            last = Runner(1, _JOB_SECONDS, time.monotonic() + _JOB_SECONDS)
            (outcome,) = last.together([functools.partial(jobs.record_mosaic, has_passed)])
            if isinstance(outcome, JobFailure):
                yield f"The verdict on Mosaic GPU could not be recorded: {outcome.reason}."
            else:
                yield f"Mosaic GPU is {'now' if has_passed else 'not'} the default on this machine."
        if self.failed:
            yield f"{_FAILED}: {', '.join(sorted(self.failed))}."
        elif self.unfinished:
            yield f"{_FAILED} to check everything in {_ALL_SECONDS} s."
        else:
            yield "Everything agrees with the reference."


def _findings(only: Sequence[str]) -> Iterator[str]:
    names = list(everything(*_CHECKED["cpu"]))
    if unknown := [name for name in only if name not in names]:
        raise IntentError(f"there is no workload {unknown[0]!r}; there are {', '.join(map(repr, names))}")
    yield from ("# intent doctor", "")
    deadline = time.monotonic() + _ALL_SECONDS
    (machine,) = Runner(1, _JOB_SECONDS, deadline).together([jobs.survey])
    if isinstance(machine, JobFailure):
        yield f"{_FAILED} to start JAX: {machine.reason}"
        return
    yield f"Python {host.python_version()}, JAX {jax.__version__}, {machine.description}."
    yield from machine.notes
    at_once = 1 if machine.platform == "tpu" else min(joblib.cpu_count(), _MOST_AT_ONCE)  # a TPU has one owner
    examination = _Examination(machine, Runner(at_once, _JOB_SECONDS, deadline), list(dict.fromkeys(only)) or names)
    yield from examination.checks()
    yield from examination.timings()
    yield from examination.conclusion(is_whole=not only)


def doctor(report: Path | None, only: Sequence[str] = ()) -> bool:
    """Prints the findings as Markdown, and says whether all is well. The report grows line by line."""
    lines = []
    for line in _findings(only):
        print(line, flush=True)
        lines.append(line)
        if report is not None:
            write_text(report, "\n".join(lines) + "\n")
    return _FAILED not in lines[-1]
