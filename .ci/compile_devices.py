"""Compiles kernels with the real GPU or TPU compiler, for devices that are not here. `.ci/compile-devices` runs it.

usage: compile_devices.py gpu|tpu RESULTS [--sample] [--only PATTERN] [--jobs N]
"""

from __future__ import annotations

import argparse
import json
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpu_compiler
import jax
import joblib
import sass
from device_calls import MISSES, Call, Limits, calls
from jax.experimental.topologies import get_topology_desc

from lowering import ops
from lowering.backends import dispatch
from lowering.backends.accelerator.stages import launches
from lowering.devices import GPUS, gpu_machine
from lowering.errors import Unsupported
from lowering.ir.nodes import Program
from lowering.schedule.cost.accelerators import InRegisters

TOPOLOGIES = {"v5e": "v5e:2x2", "v6e": "v6e:2x2"}
Facts = dict[str, Any]


def gpu_kernels(call: Call, plans: list[Program]) -> Iterator[Facts]:
    workload = call.workload()
    compiled = gpu_compiler.kernels(workload.function(call.options, True), workload.shapes(), call.device)
    by_name = {kernel.name.removesuffix("_mosaic_gpu_kernel"): kernel for kernel in compiled}
    for plan in plans:
        for launch in (own for own in launches(plan) if own.name in by_name):
            machine = gpu_machine(GPUS[call.device], call.device, rounds=not launch.exact)
            kernel, cost = by_name[launch.name], InRegisters(launch.inventory, machine)
            yield {
                "name": launch.name,
                "is_backward": "backward" in plan.name,
                "is_cold": launch.stage.is_cold,
                "emitter": "Mosaic GPU" if kernel.is_mosaic else "Triton",
                "programs": kernel.programs,
                "registers": kernel.registers,
                "spills": kernel.spills,
                "shared_memory": kernel.shared_memory,
                "is_serialised": kernel.is_serialised,
                "products": sass.count(kernel.code, sass.PRODUCTS),
                "copies": sass.count(kernel.code, sass.COPIES),
                "loads": sorted(loop.load for loop in kernel.loops),
                "instructions": sorted({opcode for loop in kernel.loops for opcode in loop.products}),
                "flops_a_step": min((loop.flops * kernel.multiplying_warps for loop in kernel.loops), default=0),
                "flops": cost.flops,
                "loaded": sum(cost.moved(ops.Load).values()),
                "stored": sum(cost.moved(ops.Store).values()),
            }


def compile_for_tpu(call: Call) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
        raise SystemExit("libtpu must be cut off from the network: run .ci/compile-devices")
    device = get_topology_desc(TOPOLOGIES[call.device], "tpu").devices[0]
    workload = call.workload()
    shapes = workload.shapes(jax.sharding.SingleDeviceSharding(device))
    jax.jit(workload.function(call.options, True)).lower(*shapes).compile()


def attempt(call: Call) -> Facts:
    facts: Facts = {"jax": jax.__version__}
    try:
        plans = call.workload().plans(call.options, gradients=True)
        facts["tiles"] = [[plan.settings.get(name) for name in ("tile", "chunk")] for plan in plans]
        facts["estimate"] = max(dispatch.backend(call.platform).scratch_bytes(plan) for plan in plans)
        if call.platform == "gpu":
            return {**facts, "status": "compiled", "kernels": list(gpu_kernels(call, plans))}
        compile_for_tpu(call)
        return {**facts, "status": "compiled", "kernels": []}
    except Unsupported as error:
        return {**facts, "status": "refused", "why": error.message}
    except Exception as error:  # any fault of a compiler is a finding
        return {**facts, "status": "FAILED", "why": " ".join(str(error).split())[:400]}


def faults(call: Call, facts: Facts, limits: Limits | None) -> Iterator[str]:
    """What keeps a call from the class of kernel that it should be in."""
    if facts["status"] == "FAILED" or (facts["status"] == "refused" and limits):
        yield facts["why"]
    hot = "products" if call.device == "b200" else "loads"  # a B200's machine code does not show the size of a product
    for kernel in (own for own in facts.get("kernels", ()) if own[hot] and not own["is_cold"]):
        if limits is None:
            break
        most_load = limits.backward_load if kernel["is_backward"] else limits.forward_load
        checks = {
            f"a load over {most_load}": min(kernel["loads"], default=0) > most_load,
            f"{limits.spills} bytes of spills or more": kernel["spills"] >= limits.spills,
            "serialised products": kernel["is_serialised"],
            "TF32": any("TF32" in opcode for opcode in kernel["instructions"]),
            "no copies in flight": not kernel["copies"],
            "idle cores": kernel["programs"] < GPUS[call.device].cores,
            "the wrong emitter": (kernel["emitter"] == "Triton") != (call.emitter == "triton"),
        }
        yield from (f"{kernel['name']} has {what}" for what, is_there in checks.items() if is_there)


def check(call: Call, results: Path) -> bool:
    facts = attempt(call)
    found = list(faults(call, facts, MISSES.get(call.key, call.limits)))
    facts["misses"] = [miss for miss in faults(call, facts, call.limits) if miss not in found]
    lines = [f"{call.key}: {facts['status']} {facts.get('why', '')}", *(f"  FAULT: {fault}" for fault in found)]
    lines += [f"  known miss: {miss}" for miss in facts["misses"]]
    for kernel in facts.get("kernels", ()):
        shown = {**kernel, "loads": [round(load, 2) for load in kernel["loads"]]}
        lines.append("  " + " ".join(f"{field}={value}" for field, value in shown.items() if value))
    print(*lines, sep="\n", flush=True)
    (results / call.file).write_text(json.dumps(facts))
    return not found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=["gpu", "tpu"])
    parser.add_argument("results", type=Path)
    parser.add_argument("--sample", action="store_true")
    parser.add_argument("--only", default="")
    parser.add_argument("--jobs", type=int, default=1, help="libtpu allows only 1")
    args = parser.parse_args()
    chosen = [call for call in calls(args.platform, args.sample) if re.search(args.only, call.key)]
    if not all(joblib.Parallel(args.jobs)(joblib.delayed(check)(call, args.results) for call in chosen)):
        raise SystemExit(f"a {args.platform} kernel failed to compile, or is not in its class")


if __name__ == "__main__":
    main()
