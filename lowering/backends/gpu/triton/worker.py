"""The script that compiles one kernel. It alone imports Triton, and it imports nothing of Intent's.

Its folder holds `kernel.py` and `request.json`, and gets `binary.json`.
"""

from __future__ import annotations

import json
import re
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import passes
from triton.backends.compiler import GPUTarget

_PTX, _LATER_PTX = 87, {103: 88, 110: 90, 121: 88}
"""That of CUDA 12.8, unless the processor needs a later one. Triton would write what few drivers can read yet."""
_FLOATS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
_NAME = r"%\w+"
_LOOP = re.compile(r"^( *)[^\n]*scf\.for [^\n]*iter_args\(([^)]*)\)[^\n]*\n(.*?)^\1  scf\.yield ([^:]*)", re.M | re.S)
_UNFINISHED = re.compile(r"(warp_group_dot_wait [^{]*\{pendings = )[1-9]\d*")


def _reached(lines: list[str], starts: set[str]) -> set[str]:
    """Those values of Triton's IR, and all that these lines compute from them."""
    found = set(starts)
    for line in lines:
        defined, _, used = line.partition(" = ")
        if not found.isdisjoint(re.findall(_NAME, used)):
            found.update(re.findall(_NAME, defined))
    return found


def _results(lines: list[str], op: str) -> set[str]:
    return {line.split()[0] for line in lines if f" = {op} " in line}


def _loops(ir: str) -> list[tuple[list[str], list[tuple[str, str]]]]:
    """Each one's lines, and what it carries with its next value."""
    found = []
    for loop in _LOOP.finditer(ir):
        carried = zip(re.findall(f"({_NAME}) =", loop[2]), re.findall(_NAME, loop[4]))
        found += [(loop[3].splitlines(), list(carried)), *_loops(loop[3])]
    return found


def chains_products(ttir: str) -> bool:
    """Whether a loop's sum of products enters a second product. With tensor memory, that one would start too early."""
    for lines, carried in _loops(ttir):
        for value, following in carried:
            products = _results(lines, "tt.dot") & _reached(lines, {value})
            if len(products) > 1 and following in _reached(lines, products):
                return True
    return False


def overwrites_an_operand(ttgir: str, depth: int) -> bool:
    """Whether a loop fetches into a block that its last product is still reading.

    Triton keeps a spare block for that, unless the threads read the block too.
    """
    short = {
        name for name, n in re.findall(rf"({_NAME}) = ttg.local_alloc : \S+ -> \S+<(\d+)x", ttgir) if int(n) < depth
    }
    for lines, _ in _loops(ttgir):
        views = [line for line in lines if " = ttg.memdesc_" in line]
        for blocks in (_reached(views, {ring}) for ring in short):
            uses = [line for line in lines if not blocks.isdisjoint(re.findall(_NAME, line))]
            if _results(uses, "ttg.local_load") and any(map(_UNFINISHED.search, uses)):
                return True
    return False


def _compiled(tree: Any, target: GPUTarget, options: dict[str, Any], depth: int) -> Any:
    kernel = triton.compile(tree, target, options | {"num_stages": depth})
    if depth > 1 and "tc_gen5_mma" in kernel.asm["ttgir"] and chains_products(kernel.asm["ttir"]):
        return _compiled(tree, target, options, 1)
    if overwrites_an_operand(kernel.asm["ttgir"], depth):
        with tempfile.TemporaryDirectory() as folder:
            mended = Path(folder, "kernel.ttgir")
            mended.write_text(_UNFINISHED.sub(r"\g<1>0", kernel.asm["ttgir"]))
            return triton.compile(str(mended), target, options)
    return kernel


def fenced(ptx: str) -> str:
    """Before 3.7.1, Triton has no fence between a thread's copies into shared memory and a product that reads them."""
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:3])) >= (3, 7, 1) or not re.search("wgmma|tcgen05", ptx):
        return ptx
    return re.sub(r"cp\.async\.wait_(all|group\s+\w+);", r"\g<0>\n\tfence.proxy.async.shared::cta;", ptx)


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
            kernel = _compiled(tree, target, options, depth)
        except RuntimeError:  # the pass that fetches ahead fails on some loops
            if depth == 1:
                raise
            continue
        if kernel.metadata.shared <= room:
            break
    return {
        "name": kernel.metadata.name,
        "code": fenced(kernel.asm["ptx"]) if isinstance(architecture, int) else kernel.asm["hsaco"].hex(),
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
