"""Counts the launches and the temporaries of every workload, with default options, as XLA compiles it for absent GPUs.

usage: launches.py [--sample] [--only PATTERN] [--jobs N]

Neither count depends on the code of a kernel. So Triton compiles only those of each workload with its gradients, which
shows that they fit, and with `--sample` none. It ends with a table, which docs/kernels.md summarises.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import gpu_compiler
import jax
import jax.numpy as jnp
import joblib
from backends.formulas import plain
from device_tables import table

from intent.doctor.workloads import SPOILED, Workload, everything
from lowering.backends.gpu.triton import compiler, launch
from lowering.limits import with_room_for_frames

DEVICES = ("a100", "rtx4090", "h100", "b200")
TOKENS, WIDTH, HEADS = 8192, 128, 16
MOST_LAUNCHES = 64
MOST_GROWTH = 2.25
"""Of the temporaries, when the tokens double."""
NOISE = 1 << 20
"""Bytes of temporaries that are not counted."""
WITHOUT_TRITON = {"nn/causal": (300, 2 << 30), "examples/attention": (300, 2 << 30)}
"""On an A100, with gradients: launches and bytes to stay under. Layer norm is held to plain JAX's launches."""
MORE_MEMORY = {("ops/layer_norm", "b200", True): 148 * 2 * 2048 * 4}  # each core's sums for the weight and the bias
"""The workloads, with or without gradients, that are known to miss plain JAX's temporaries, and must not get worse."""


@dataclass(frozen=True)
class Count:
    launches: int
    has_loop: bool
    temporaries: int

    def __str__(self) -> str:
        return f"{self.launches}{' in loops' * self.has_loop}, {self.temporaries / 2**20:,.0f} MiB"


def launches_in(hlo: str) -> int:
    """A loop whose trips XLA does not know counts once, and a conditional as its shortest branch, the usual one."""
    found = re.findall(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", hlo, re.S | re.M)
    bodies = {name: body.splitlines() for _, name, body in found}

    def of(line: str) -> int:
        called = [name for name in re.findall(r"%([\w.\-]+)", line.partition(" = ")[2]) if name in bodies]
        if " while(" in line:
            trips = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
            return int(trips[1] if trips else 1) * total(re.findall(r"body=%?([\w.\-]+)", line)[0])
        if " conditional(" in line or " call(" in line:
            return min(map(total, called))
        return bool(re.search(r" (fusion|custom-call|copy|sort)\(", line)) and "AllocateBuffer" not in line

    def total(name: str) -> int:
        return sum(map(of, bodies[name]))

    return total(next(name for entry, name, _ in found if entry))


def _uncompiled(sources: Any, processor: compiler.Processor) -> list[compiler.Binary]:
    return [compiler.Binary(own.name, "", processor.architecture, 32 * own.warps, 0) for own in sources]


def counted(workload: Workload, device: str, gradients: bool, compiles: bool = False) -> Count:
    """The cotangent is an argument. One that is made here would count, or not, as XLA happened to place it."""
    run, shapes = workload.function({}, gradients), workload.shapes()
    (result,) = jax.eval_shape(workload.function({}), *shapes)
    with contextlib.nullcontext() if compiles else mock.patch.object(launch, "compiled", _uncompiled):
        lowered = gpu_compiler.lowered(lambda ours, *arrays: run(*arrays, weights=ours), [result, *shapes], device)
        compiled = lowered.compile()
    hlo = compiled.as_text()
    return Count(launches_in(hlo), " while(" in hlo, compiled.memory_analysis().temp_size_in_bytes)


def _workload(name: str, tokens: int = TOKENS) -> Workload:
    return everything(tokens, WIDTH, HEADS, jnp.bfloat16)[name]


@dataclass(frozen=True)
class Case:
    name: str
    device: str
    has_triton: bool = True

    def __str__(self) -> str:
        return f"{self.name}, {self.device}{', without Triton' * (not self.has_triton)}"


Counts = Sequence[Count]
"""Forward, and with gradients."""


def faults_as_kernels(case: Case, ours: Counts, theirs: Counts) -> Iterator[str]:
    with gpu_compiler.described(case.device):
        plans = _workload(case.name).plans({}, gradients=True, platform="cuda")
    yield from (plan.notes[0] for plan in plans if plan.settings["backend"] != "gpu")
    longer = counted(_workload(case.name, 2 * TOKENS), case.device, True)
    ways = zip((False, True), theirs)
    most = [MORE_MEMORY.get((case.name, case.device, way), own.temporaries) + NOISE for way, own in ways]
    checks = {
        "a loop of launches": any(own.has_loop for own in (*ours, longer)),
        f"over {MOST_LAUNCHES} launches": max(own.launches for own in (*ours, longer)) > MOST_LAUNCHES,
        "more temporaries than plain JAX": any(own.temporaries > limit for own, limit in zip(ours, most)),
        f"{longer} at twice the tokens": longer.temporaries > MOST_GROWTH * ours[1].temporaries + NOISE,
    }
    yield from (what for what, is_there in checks.items() if is_there)


def faults_without_triton(case: Case, ours: Counts, theirs: Counts) -> Iterator[str]:
    if case.name in WITHOUT_TRITON:
        launches, memory = WITHOUT_TRITON[case.name]
        yield from ["too many launches"] * (ours[1].launches >= launches)
        yield from ["too much memory"] * (ours[1].temporaries >= memory)
    else:
        yield from ["more launches than plain JAX"] * any(a.launches > b.launches for a, b in zip(ours, theirs))


@with_room_for_frames
def check(case: Case, sample: bool) -> tuple[Counts, Counts, list[str]]:
    jax.clear_caches()  # a layer keeps its plans
    workload, missing = _workload(case.name), mock.patch.object(compiler, "why_missing", lambda: "no Triton")
    with contextlib.nullcontext() if case.has_triton else missing, warnings.catch_warnings(action="ignore"):
        ours = [counted(workload, case.device, way, compiles=way and not sample) for way in (False, True)]
    theirs = [counted(plain(workload), case.device, way) for way in (False, True)]
    faults = list((faults_as_kernels if case.has_triton else faults_without_triton)(case, ours, theirs))
    line = f"{case}: {ours[0]}; {ours[1]} | {theirs[0]}; {theirs[1]}"
    print(line, *(f"  FAULT: {fault}" for fault in faults), sep="\n", flush=True)
    return ours, theirs, faults


def summary(found: Mapping[Case, tuple[Counts, Counts, list[str]]]) -> str:
    """Intent's most over the devices, and plain JAX's least."""

    def cells(counts: Sequence[Counts], pick: Any) -> list[str]:
        ways = list(zip(*counts))
        launches = (f"{pick(own.launches for own in way):,}" for way in ways)
        return ["; ".join(launches), "; ".join(f"{pick(own.temporaries for own in way) / 2**20:,.0f}" for way in ways)]

    def rows() -> Iterator[list[str]]:
        for (name, has_triton), cases in itertools.groupby(found, lambda case: (case.name, case.has_triton)):
            ours, theirs, _ = zip(*(found[case] for case in cases))
            yield [name + ", without Triton, on an A100" * (not has_triton), *cells(ours, max), *cells(theirs, min)]

    return table(["workload", "launches", "MiB", "plain JAX's launches", "its MiB"], rows())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", action="store_true")
    parser.add_argument("--only", default="")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    os.environ["INTENT_CACHE_PLANS"] = "0"  # parts of the compiler are replaced here, which no key sees
    names = [name for name in everything(TOKENS, WIDTH, HEADS) if SPOILED not in name]
    cases = [Case(name, device) for name in names for device in DEVICES]
    cases += [Case(name, "a100", has_triton=False) for name in (*WITHOUT_TRITON, "ops/layer_norm")]
    cases = [case for case in cases if re.search(args.only, str(case))]
    print("launches and temporaries, forward; with gradients | the same of plain JAX", flush=True)
    found = dict(zip(cases, joblib.Parallel(args.jobs)(joblib.delayed(check)(case, args.sample) for case in cases)))
    print(f"\n## Launches and temporaries\n\n{summary(found)}")
    if any(faults for *_, faults in found.values()):
        raise SystemExit("a workload has too many launches or temporaries")


if __name__ == "__main__":
    main()
