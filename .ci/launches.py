"""Counts the launches and the temporaries of every workload, with default options, as XLA compiles it for absent GPUs.

usage: launches.py [--sample] [--only PATTERN] [--jobs N]

With `--sample`, Triton's kernels are not compiled, since neither count depends on their code.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import gpu_compiler
import jax
import jax.numpy as jnp
import joblib
from backends.formulas import plain

from intent.doctor.further import SPOILED, everything
from intent.doctor.workloads import Workload
from lowering.backends.gpu.triton import compiler, launch

DEVICES = ("a100", "rtx4090", "h100", "b200")
TOKENS, WIDTH, HEADS = 8192, 128, 16
MOST_LAUNCHES = 64
MOST_GROWTH = 2.25
"""Of the temporaries, when the tokens double."""
NOISE = 1 << 20
"""Bytes of temporaries that are not counted."""
WITHOUT_TRITON = {"nn/causal": (300, 2 << 30), "examples/attention": (300, 2 << 30)}
"""On an A100, with gradients: launches and bytes to stay under. Layer norm is held to plain JAX's launches."""


@dataclass(frozen=True)
class Count:
    launches: int
    has_loop: bool
    temporaries: int

    def __str__(self) -> str:
        return f"{self.launches}{' in loops' * self.has_loop}, {self.temporaries / 2**20:,.0f} MiB"


def launches_in(hlo: str) -> int:
    """A loop whose trips XLA does not know counts once, and a conditional as its longest branch."""
    found = re.findall(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", hlo, re.S | re.M)
    bodies = {name: body.splitlines() for _, name, body in found}

    def of(line: str) -> int:
        called = [name for name in re.findall(r"%([\w.\-]+)", line.partition(" = ")[2]) if name in bodies]
        if " while(" in line:
            trips = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
            return int(trips[1] if trips else 1) * total(re.findall(r"body=%?([\w.\-]+)", line)[0])
        if " conditional(" in line or " call(" in line:
            return max(map(total, called))
        return bool(re.search(r" (fusion|custom-call|copy|sort)\(", line)) and "AllocateBuffer" not in line

    def total(name: str) -> int:
        return sum(map(of, bodies[name]))

    return total(next(name for entry, name, _ in found if entry))


def counted(workload: Workload, device: str, gradients: bool) -> Count:
    compiled = gpu_compiler.lowered(workload.function({}, gradients), workload.shapes(), device).compile()
    hlo = compiled.as_text()
    return Count(launches_in(hlo), " while(" in hlo, compiled.memory_analysis().temp_size_in_bytes)


def _workload(name: str, tokens: int = TOKENS) -> Workload:
    return everything(tokens, WIDTH, HEADS, jnp.bfloat16)[name]


def _uncompiled(sources: Any, processor: compiler.Processor) -> list[compiler.Binary]:
    return [compiler.Binary(own.name, "", processor.architecture, 32 * own.warps, 0) for own in sources]


def as_kernels(name: str, device: str) -> Iterator[str]:
    """A line of findings, and then the faults."""
    workload = _workload(name)
    ours, theirs = ([counted(own, device, way) for way in (False, True)] for own in (workload, plain(workload)))
    longer = counted(_workload(name, 2 * TOKENS), device, True)
    yield f"{ours[0]}; {ours[1]} | {theirs[0]}; {theirs[1]}"
    with gpu_compiler.described(device):
        plans = workload.plans({}, gradients=True, platform="cuda")
    yield from (plan.notes[0] for plan in plans if plan.settings["backend"] != "gpu")
    checks = {
        "a loop of launches": any(own.has_loop for own in (*ours, longer)),
        f"over {MOST_LAUNCHES} launches": max(own.launches for own in (*ours, longer)) > MOST_LAUNCHES,
        "more temporaries than plain JAX": any(a.temporaries > b.temporaries + NOISE for a, b in zip(ours, theirs)),
        f"{longer} at twice the tokens": longer.temporaries > MOST_GROWTH * ours[1].temporaries + NOISE,
    }
    yield from (what for what, is_there in checks.items() if is_there)


def without_triton(name: str, device: str) -> Iterator[str]:
    workload = _workload(name)
    with mock.patch.object(compiler, "why_missing", lambda: "no Triton"), warnings.catch_warnings(action="ignore"):
        ours, theirs = ([counted(own, device, way) for way in (False, True)] for own in (workload, plain(workload)))
    yield f"{ours[0]}; {ours[1]} | {theirs[0]}; {theirs[1]}"
    if name in WITHOUT_TRITON:
        launches, memory = WITHOUT_TRITON[name]
        yield from ["too many launches"] * (ours[1].launches >= launches)
        yield from ["too much memory"] * (ours[1].temporaries >= memory)
    else:
        yield from ["more launches than plain JAX"] * any(a.launches > b.launches for a, b in zip(ours, theirs))


def check(name: str, device: str, has_triton: bool, sample: bool) -> bool:
    jax.clear_caches()  # a layer keeps its plans
    with mock.patch.object(launch, "compiled", _uncompiled) if sample else contextlib.nullcontext():
        line, *faults = (as_kernels if has_triton else without_triton)(name, device)
    label = f"{name}, {device}{', without Triton' * (not has_triton)}"
    print(f"{label}: {line}", *(f"  FAULT: {fault}" for fault in faults), sep="\n", flush=True)
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", action="store_true")
    parser.add_argument("--only", default="")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    names = [name for name in everything(TOKENS, WIDTH, HEADS) if SPOILED not in name]
    cases = [(name, device, True) for name in names for device in DEVICES]
    cases += [(name, "a100", False) for name in (*WITHOUT_TRITON, "ops/layer_norm")]
    cases = [case for case in cases if re.search(args.only, " ".join(map(str, case)))]
    print("launches and temporaries, forward; with gradients | the same of plain JAX", flush=True)
    if not all(joblib.Parallel(args.jobs)(joblib.delayed(check)(*case, args.sample) for case in cases)):
        raise SystemExit("a workload has too many launches or temporaries")


if __name__ == "__main__":
    main()
