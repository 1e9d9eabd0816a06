"""Compiles kernels with the real GPU or TPU compiler, for devices that are not here. `.ci/compile-devices` runs it.

usage: compile_devices.py gpu|tpu|table RESULTS [--sample] [--only PATTERN]
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.topologies import get_topology_desc
from jax.extend.core import jaxprs_in_params

from intent.doctor.peers import pallas_attention
from intent.doctor.workloads import Workload, workloads
from intent.runtime.primitives import kernel_p
from lowering.backends import dispatch
from lowering.devices import GPUS
from lowering.errors import Unsupported

PAGE = Path(__file__).parents[1] / "docs" / "accelerators.md"
DEVICES = {"gpu": ("h100", "a100"), "tpu": ("v5e", "v6e")}
WAYS = {"gpu": (False, True), "tpu": (True,)}
"""Whether with gradients. Such a call compiles a forward kernel too."""
MEASURES = {"gpu": ("registers", "bytes spilled", "shared memory, KiB"), "tpu": ("VMEM, MiB",)}
TOPOLOGIES = {"v5e": "v5e:2x2", "v6e": "v6e:2x2", "v5p": "v5p:2x2x1"}
SIZES = {
    "table": (8192, 128, 16, jnp.bfloat16),
    "ragged": (1000, 80, 3, jnp.float16),
    "small": (37, 24, 2, jnp.float32),
    "long": (131072, 64, 2, jnp.bfloat16),
}
"""Tokens, width, heads and dtype."""
NO_SPILLS = ("examples/attention", "examples/cross_entropy", "nn/causal")
"""At the table's size, a spill in one of these fails the run."""
LONG = ("examples/attention", "nn/documents", "nn/decoding")
SAMPLE = [("table", "examples/attention"), ("ragged", "nn/documents"), ("small", "nn/decoding")]
COUNTED = {
    "contractions": ("dot_general",),
    "exponentials": ("exp", "exp2"),
    "loads": ("get", "masked_load"),
}


def gpu_description(name: str) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    gpu = GPUS[name]
    capability = f"major: {gpu.capability // 10} minor: {gpu.capability % 10}"
    capability += " feature_extension: ACCELERATED_FEATURES" if gpu.capability >= 90 else ""
    fields = {
        "core_count": gpu.cores,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": gpu.shared_memory,
        "shared_memory_per_core": gpu.shared_memory + 1024,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": (1 << 31) - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "device_memory_size": 80 << 30,
        # These only steer XLA's own fusions.
        "fpus_per_core": 128,
        "memory_bandwidth": 2 << 40,
        "l2_cache_size": 40 << 20,
        "clock_rate_ghz": 1.5,
    }
    info = " ".join(f"{field}: {value}" for field, value in fields.items())
    return (
        f"gpu_device_info {{ {info} cuda_compute_capability {{ {capability} }} }} platform_name: 'CUDA' "
        f"dnn_version_info {{ major: 9 minor: 10 }} device_description_str: '{gpu.kind}'"
    )


@functools.cache
def sharding(device: str) -> Any:
    if device in GPUS:
        topology = get_topology_desc(device, "cuda", target_config=gpu_description(device), topology="1x1x1")
    elif [name for _, name in socket.if_nameindex()] != ["lo"] or os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
        raise SystemExit("libtpu must be cut off from the network: run .ci/compile-devices")
    else:
        topology = get_topology_desc(TOPOLOGIES[device], "tpu")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def assembled(path: Path, device: str) -> tuple[int, int]:
    """Registers a thread, and bytes spilled, as NVIDIA's assembler reports them."""
    ptxas = next(found for folder in sys.path for found in Path(folder).glob("nvidia/*/bin/ptxas"))
    architecture = f"sm_{GPUS[device].capability}{'a' * (GPUS[device].capability >= 90)}"
    command = [str(ptxas), "-v", f"-arch={architecture}", str(path), "-o", str(path.with_suffix(".cubin"))]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    own = [part for part in text.split("Compiling entry function")[1:] if re.match(r" '(intent_|mha_)", part)]
    return (
        max((int(n) for part in own for n in re.findall(r"Used (\d+) registers", part)), default=0),
        max((int(n) for part in own for n in re.findall(r"(\d+) bytes spill stores", part)), default=0),
    )


def compiled(function: Callable[..., Any], shapes: Sequence[Any], device: str) -> dict[str, int]:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(device)) for x in shapes]
    lowered = jax.jit(function).lower(*shapes)
    if device not in GPUS:
        lowered.compile()
        return {}
    with tempfile.TemporaryDirectory() as folder:
        lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "^ptx$|^llvm$"})
        files = [path for path in Path(folder).rglob("*.ptx") if re.search(r"\.entry (intent_|mha_)", path.read_text())]
        found = [assembled(path, device) for path in files]
        thunks = "".join(path.read_text() for path in Path(folder).rglob("*thunk_sequence*"))
    if not found:
        raise RuntimeError("XLA dumped no kernel")
    shared = max(map(int, re.findall(r"shared_mem\w*[=: ]+(\d+)", thunks)), default=0)
    return {"registers": max(x for x, _ in found), "spills": max(x for _, x in found), "shared": shared}


def equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def plans(function: Callable[..., Any], shapes: Sequence[Any]) -> list[Any]:
    traced = equations(jax.make_jaxpr(function)(*shapes).jaxpr)
    return [equation.params["call"].plan() for equation in traced if equation.primitive is kernel_p]


def inner_loop(function: Callable[..., Any], shapes: Sequence[Any]) -> dict[str, int]:
    """The counts in the first loop that holds a contraction."""
    for equation in equations(jax.make_jaxpr(function)(*shapes).jaxpr):
        if equation.primitive.name in ("while", "scan"):
            bodies = jaxprs_in_params(equation.params)
            names = Counter(inner.primitive.name for body in bodies for inner in equations(body))
            if names["dot_general"]:
                return {what: sum(names[name] for name in own) for what, own in COUNTED.items()}
    return {}


def attempt(workload: Workload, platform: str, device: str, gradients: bool) -> dict[str, Any]:
    function = workload.function({"backend": platform, "target": device}, gradients)
    try:
        found = plans(function, workload.shapes())
    except Unsupported as error:
        return {"status": "refused", "why": error.message}
    facts = {
        "tiles": " x ".join(str(found[-1].settings[name]) for name in ("tile", "chunk") if name in found[-1].settings),
        "estimate": max(dispatch.backend(platform).scratch_bytes(plan) for plan in found),
    }
    try:
        return {"status": "compiled", **facts, **compiled(function, workload.shapes(), device)}
    except Exception as error:  # any fault of a compiler is a finding
        return {"status": "FAILED", **facts, "why": " ".join(str(error).split())[:400]}


def beside_jax(platform: str, device: str) -> list[dict[str, Any]]:
    workload = workloads(*SIZES["table"])["nn/causal"]
    shapes = workload.shapes()
    (plan,) = plans(workload.function({"backend": platform, "target": device}), shapes)
    ours = dispatch.executable(plan, platform)
    inputs = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype.numpy) for buffer in plan.inputs]
    return [
        {"kernel": name, "device": device, **inner_loop(function, own), **compiled(function, own, device)}
        for name, function, own in (("Intent", ours, inputs), ("JAX", pallas_attention(platform), shapes))
    ]


def calls(platform: str, sample: bool) -> Iterator[tuple[str, str, str, bool]]:
    """A size, a workload, a device and whether with gradients. Only the table's size goes to both devices."""
    everything = [(size, name) for size in SIZES for name in workloads(*SIZES[size]) if size != "long" or name in LONG]
    for number, (size, name) in enumerate(SAMPLE if sample else everything):
        if size == "table" and not sample:
            yield from ((size, name, device, way) for device in DEVICES[platform] for way in WAYS[platform])
        else:
            yield size, name, DEVICES[platform][number % 2], True


def check(platform: str, results: Path, sample: bool, only: str) -> bool:
    """What is compiled replaces its entry in the file of results."""
    path, passed = results / f"{platform}.json", True
    found = json.loads(path.read_text()) if path.exists() and only else {"rows": {}, "peers": []}
    found["jax"] = jax.__version__
    for size, name, device, gradients in calls(platform, sample):
        key = f"{size} {name} {device} {'gradients' if gradients else 'forward'}"
        if re.search(only, key):
            row = found["rows"][key] = attempt(workloads(*SIZES[size])[name], platform, device, gradients)
            passed &= row["status"] != "FAILED" and not (row.get("spills") and size == "table" and name in NO_SPILLS)
            print(key, *(f"{field}={value}" for field, value in row.items()), flush=True)
            if not sample:
                path.write_text(json.dumps(found))
    if platform == "gpu" and not sample and re.search(only, "peers"):
        found["peers"] = [row for device in DEVICES[platform] for row in beside_jax(platform, device)]
        print(*found["peers"], sep="\n")
        path.write_text(json.dumps(found))
    return passed


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))


def tables(platform: str, found: dict[str, Any]) -> str:
    def cells(row: dict[str, Any] | None) -> list[Any]:
        if row is None or row["status"] != "compiled":
            outcome = "not run" if row is None else "XLA" if row["status"] == "refused" else "fails"
            return [outcome, *[""] * len(MEASURES[platform])]
        if platform == "tpu":
            return [row["tiles"], f"{row['estimate'] / 2**20:.1f}"]
        return [row["tiles"], row["registers"], row["spills"], f"{row['shared'] / 1024:.0f}"]

    rows = []
    for size, name, device, gradients in calls(platform, sample=False):
        if size == "table":
            row = found["rows"].get(f"{size} {name} {device} {'gradients' if gradients else 'forward'}")
            rows.append([name, device, "with gradients" if gradients else "forward", *cells(row)])
    counts = Counter(row["status"] for row in found["rows"].values())
    text = table(["workload", "device", "call", "tile x chunk", *MEASURES[platform]], rows)
    text += f"\nWith JAX {found['jax']}, over all sizes: {counts['compiled']} calls compiled, "
    text += f"{counts['refused']} were refused when planned, and {counts['FAILED']} failed.\n"
    if found["peers"]:
        text += "\n" + table(list(found["peers"][0]), [list(row.values()) for row in found["peers"]])
    return text


def rewrite_page(results: Path) -> None:
    text = PAGE.read_text()
    for platform in DEVICES:
        with contextlib.suppress(FileNotFoundError):
            new = tables(platform, json.loads((results / f"{platform}.json").read_text()))
            start, end = f"<!-- {platform} table -->\n", f"<!-- end of the {platform} table -->"
            text = text.partition(start)[0] + start + new + end + text.partition(end)[2]
    PAGE.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=[*DEVICES, "table"])
    parser.add_argument("results", type=Path)
    parser.add_argument("--sample", action="store_true")
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    if args.what == "table":
        rewrite_page(args.results)
    elif not check(args.what, args.results, args.sample, args.only):
        raise SystemExit(f"a {args.what} kernel failed to compile, or spilled")


if __name__ == "__main__":
    main()
