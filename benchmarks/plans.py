"""Stores the plans of all benchmarks and workloads for a CPU, an H100 and a v5e, and shows how a change moves them.

    python -m benchmarks.plans before/                    # on the old commit
    python -m benchmarks.plans after/ --against before/   # on the new one

Nothing runs, so no device is needed. The benchmarks need the `benchmarks` extra.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks.__main__ import GROUPS
from benchmarks.harness import INTENT, Race, Settings
from benchmarks.suite import KINDS
from intent.doctor.workloads import equations, workloads
from intent.runtime.call import Call
from intent.runtime.primitives import kernel_p
from lowering.errors import Unsupported
from lowering.text.printer import show

TARGETS = "avx512-bf16", "h100", "v5e"
"""A named processor, so that the plans do not depend on the one that makes them."""
_RACES = *KINDS, "delta", "fuse"
_WORKLOADS = 2048, 64, 8, "bfloat16"
"""Tokens, width, heads and dtype."""


def _calls(function: Callable[..., Any], arrays: Sequence[Any]) -> list[Call]:
    traced = equations(jax.make_jaxpr(function)(*arrays).jaxpr)
    return list(dict.fromkeys(equation.params["call"] for equation in traced if equation.primitive is kernel_p))


def _calls_of_a_race(build: Callable[[], Any]) -> list[Call]:
    race = build()
    run = race.contestants[INTENT] if isinstance(race, Race) else None
    return _calls(run.func, run.args) if isinstance(run, functools.partial) else []


def programs() -> Iterator[tuple[str, Callable[[], list[Call]]]]:
    """Names, each with the function that traces its kernels."""
    for name, workload in workloads(*_WORKLOADS).items():
        yield name, functools.partial(_calls, workload.function({}, gradients=True), workload.shapes())
    for group in _RACES:
        for name, build in GROUPS[group](Settings(compile_peers=False, with_peers=False)):
            yield f"{group}/{name}", functools.partial(_calls_of_a_race, build)


def _text(call: Call, target: str) -> str:
    options = dataclasses.replace(call.options, target=target, interpret=target != TARGETS[0])
    other = Call(call.program, options)
    other.with_long_chunks, other.final_dtypes = call.with_long_chunks, call.final_dtypes
    try:
        return show(other.plan())
    except Unsupported as error:
        return f"# refused: {error}\n"


def movement(before: str, after: str) -> list[str]:
    """The comments that went and came, which hold the schedule and the notes, and then whether the code changed."""
    old, new = ([line for line in text.splitlines() if line.startswith("#")] for text in (before, after))
    lines = [f"- {line}" for line in old if line not in new] + [f"+ {line}" for line in new if line not in old]
    old, new = ([line for line in text.splitlines() if not line.startswith("#")] for text in (before, after))
    return lines + [f"the code changed, from {len(old)} lines to {len(new)}"] * (old != new)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.plans", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the plans go")
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="that of an earlier run")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the programs whose names it is found in")
    parser.add_argument("--target", action="append", choices=TARGETS, help="only this one; it can be repeated")
    args = parser.parse_args(argv)
    os.environ["INTENT_CACHE_PLANS"] = "0"  # so that the passes run, and crowd nothing out of the cache
    if args.against and not args.against.is_dir():
        parser.error(f"there is no folder {args.against}")
    args.folder.mkdir(parents=True, exist_ok=True)
    stored = moved = 0
    for name, trace in programs():
        for number, call in enumerate(trace() if re.search(args.only, name) else ()):
            for target in args.target or TARGETS:
                path = args.folder / (re.sub(r"\W+", "-", f"{name} {number}") + f".{target}.plan")
                path.write_text(text := _text(call, target))
                stored += 1
                earlier = args.against and args.against / path.name
                if earlier and (lines := movement(earlier.read_text(), text) if earlier.exists() else ["it is new"]):
                    print(path.name, *lines, sep="\n    ", flush=True)
                    moved += 1
    print(f"{stored} plans are stored in {args.folder}" + f", and {moved} of them moved" * bool(args.against))
    return 0


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main())
