"""The script that compiles one kernel. It alone imports Triton, and it imports nothing of Intent's.

Its folder holds `kernel.py` and `request.json`, and gets `binary.json`.
"""

from __future__ import annotations

import json
import runpy
import sys
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import passes
from triton.backends.compiler import GPUTarget

_PTX, _LATER_PTX = 87, {103: 88, 110: 90, 121: 88}
"""That of CUDA 12.8, unless the processor needs a later one. Triton would write what few drivers can read yet."""
_FLOATS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


def binary(
    function: Any, dtypes: list[str], alignment: int, warps: int, stages: int, architecture: int | str, room: int
) -> dict[str, Any]:
    """With as many of the `stages` as there is `room` for in shared memory."""
    pointees = (_FLOATS.get(name) or name[0] + name.partition("int")[2] for name in dtypes)
    signature = {name: "*" + pointee for name, pointee in zip(function.arg_names, pointees)}
    aligned = {(k,): [["tt.divisibility", alignment]] for k in range(len(signature))}
    options: dict[str, Any] = {"num_warps": warps, "enable_fp_fusion": False, "sanitize_overflow": False}
    if isinstance(architecture, int):
        target = GPUTarget("cuda", architecture, 32)
        options |= {"ptx_version": _LATER_PTX.get(architecture, _PTX), "enable_reflect_ftz": False}
    else:
        target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    for depth in range(stages, 0, -1):
        tree = triton.compiler.ASTSource(function, signature, {}, aligned)
        try:
            kernel = triton.compile(tree, target, options | {"num_stages": depth})
        except RuntimeError:  # the pass that fetches ahead fails on some loops
            if depth == 1:
                raise
            continue
        if kernel.metadata.shared <= room:
            break
    return {
        "name": kernel.metadata.name,
        "code": kernel.asm["ptx"] if isinstance(architecture, int) else kernel.asm["hsaco"].hex(),
        "architecture": architecture,
        "threads": kernel.metadata.num_warps * target.warp_size,
        "shared_memory": kernel.metadata.shared,
    }


if __name__ == "__main__":
    # This pass moves the end of a loop's reduction behind the loop, also where that changes results.
    passes.ttgpuir.add_optimize_thread_locality = lambda _: None
    folder = Path(sys.argv[1])
    request = json.loads((folder / "request.json").read_text())
    kernel = runpy.run_path(str(folder / "kernel.py"))[request.pop("name")]
    (folder / "binary.json").write_text(json.dumps(binary(kernel, **request)))
