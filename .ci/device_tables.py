"""Prints what `compile_devices.py` found, as Markdown tables. docs/kernels.md explains and summarises them.

usage: device_tables.py gpu|tpu RESULTS
"""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import splash
from device_calls import FOLDS, FUSED, VOCABULARY, Call, calls

from lowering.backends import dispatch
from lowering.devices import GPUS

Facts = dict[str, Any]
Found = dict[Call, Facts]


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))


def _usual(facts: Facts) -> list[Facts]:
    return [kernel for kernel in facts.get("kernels", ()) if not kernel["is_cold"]]


def _blocks(tiles: Sequence[Sequence[int | None]]) -> str:
    return "; ".join(" x ".join(str(side) for side in own if side) or "whole" for own in tiles)


def _loaded(kernels: Sequence[Facts]) -> str:
    return f"{sum(kernel['loaded'] for kernel in kernels) / 2**20:,.0f}"


def _intensity(kernels: Sequence[Facts]) -> str:
    products = [kernel for kernel in kernels if kernel["flops"]]
    return f"{sum(x['flops'] for x in products) / sum(x['loaded'] for x in products):.0f}" if products else ""


def product_kernels(found: Found) -> str:
    def rows() -> Iterator[list[Any]]:
        for call, facts in found.items():
            is_shown = call.name in (*FOLDS, *FUSED, VOCABULARY, "nn/gated scan") and call.size in ("bf16", "f16")
            for own in (kernel for kernel in _usual(facts) if is_shown and call.device == "h100" and kernel["flops"]):
                loads = [f"{load:.2f}" for load in own["loads"]] or [""]
                way = "backward" if own["is_backward"] else "forward"
                yield [
                    call.name, call.size, own["emitter"], way, own["programs"], own["registers"], own["spills"],
                    own["products"], own["copies"], loads[0], loads[-1] * (len(loads) > 1),
                    _loaded([own]), _intensity([own]),
                ]  # fmt: skip

    header = "workload, type, emitter, pass, programs, registers, spills, products, copies, load, masked load"
    return table([*header.split(", "), "MiB loaded", "FLOPs a byte"], rows())


def gpu_workloads(found: Found) -> str:
    def row(call: Call, facts: Facts) -> list[Any]:
        kernels = _usual(facts)
        if not kernels:
            return [call.name, call.device, facts["status"], *[""] * 6]
        ways = [[own for own in kernels if own["is_backward"] == way] for way in (False, True)]
        heaviest = max(kernels, key=lambda own: (own["flops"], own["loaded"]))
        return [
            call.name, call.device, _blocks(facts["tiles"]), "; ".join(str(len(own)) for own in ways),
            f"{heaviest['programs'] / GPUS[call.device].cores:.1f}", max(own["registers"] for own in kernels),
            max(own["spills"] for own in kernels), "; ".join(map(_loaded, ways)),
            "; ".join(filter(None, map(_intensity, ways))),
        ]  # fmt: skip

    shown = {call: facts for call, facts in found.items() if call.size == "bf16" and call.emitter == "triton"}
    header = "workload, device, tile x chunk, kernels, programs a core, registers, spills, MiB loaded, FLOPs a byte"
    return table(header.split(", "), (row(call, shown[call]) for call in sorted(shown, key=lambda call: call.name)))


def misses(found: Found) -> str:
    def row(call: Call, facts: Facts) -> list[Any]:
        kernels = [own for own in _usual(facts) if own["loads"] or own["products"]]
        ways = (
            [own["loads"][0] for own in kernels if own["loads"] and own["is_backward"] == way] for way in (False, True)
        )
        loads = (max(own) for own in ways if own)
        what = ", ".join(dict.fromkeys(miss.partition(" has ")[2] for miss in facts["misses"]))
        return [call.key, what, "; ".join(f"{load:.2f}" for load in loads), max(own["spills"] for own in kernels)]

    rows = (row(call, facts) for call, facts in found.items() if facts.get("misses"))
    return table(["call", "has", "loads", "spills"], rows)


def tpu_workloads(found: Found) -> str:
    """From the plans, which need no libtpu."""

    def row(call: Call) -> list[Any]:
        plans = call.workload().plans({"target": call.device}, gradients=True)
        kernels = [plan for plan in plans if plan.settings["backend"] == "tpu"]
        blocks = (
            _blocks([[plan.settings.get("tile"), plan.settings.get("chunk")]]) if plan in kernels else "XLA"
            for plan in plans
        )
        vmem = max(map(dispatch.backend("tpu").scratch_bytes, kernels), default=0)
        return [call.name, "; ".join(blocks), f"{vmem / 2**20:.1f}", found.get(call, {}).get("status", "not run")]

    shown = [call for call in calls("tpu") if call.size == "bf16" and call.device == "v5e"]
    return table(["workload", "tile x chunk", "VMEM, MiB", "libtpu"], map(row, shown))


def beside_splash() -> str:
    costs = splash.comparison(Call("bf16", "nn/causal", "v5e").workload())
    rows = ([way, name, cost.products, cost.exponentials, cost.copied >> 10] for way, name, cost in costs)
    return table(["pass", "kernel", "products", "exponentials", "KiB copied"], rows)


def tally(found: Found) -> str:
    counts, versions = Counter(own["status"] for own in found.values()), {own["jax"] for own in found.values()}
    outcomes = f"{counts['compiled']} calls compiled, {counts['refused']} were refused when planned"
    return f"\nWith JAX {', '.join(sorted(versions))}, over all sizes: {outcomes}, and {counts['FAILED']} failed.\n"


def main(platform: str, results: Path) -> None:
    files = {call: results / call.file for call in calls(platform)}
    found = {call: json.loads(path.read_text()) for call, path in files.items() if path.exists()}
    if platform == "gpu":
        tables = {
            "Loops over products, on an H100": product_kernels(found),
            "Calls that miss a limit": misses(found),
            "Every workload, on Triton": gpu_workloads(found) + tally(found),
        }
    else:
        tables = {
            "One block, beside splash attention": beside_splash(),
            "Every workload, on a v5e": tpu_workloads(found) + (tally(found) if found else ""),
        }
    for title, text in tables.items():
        print(f"\n## {title}\n\n{text}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
