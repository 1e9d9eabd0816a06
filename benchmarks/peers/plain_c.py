"""Peers in C with OpenMP, compiled for this processor and for the row's own sizes."""

from __future__ import annotations

import ctypes
import re
import subprocess
import tempfile
from functools import partial
from typing import Any

from benchmarks.harness import Run
from benchmarks.peers.problem import Peers, Problem
from lowering.cpus import host

_TYPES = {"float32": "float", "int32": "int32_t", "int8": "int8_t", "uint8": "uint8_t", "bfloat16": "uint16_t"}
_PRELUDE = """
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>
#define each(i, n) for (long i = 0; i < (n); i++)
#define share(i, n) _Pragma("omp for") each(i, n)
#define lanes(i, n) _Pragma("omp simd") each(i, n)
#define unrolled(i, n) _Pragma("GCC unroll 64") each(i, n)
#define barrier _Pragma("omp barrier")
#define once _Pragma("omp single")
#define aligned _Alignas(64)
#define least(a, b) ((a) < (b) ? (a) : (b))
#define fetch(row) each(line, (sizeof(row) + 63) / 64) __builtin_prefetch((char *)(row) + 64 * line)
typedef float vec __attribute__((vector_size(4 * LANES), __aligned__(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
#define at(x) (*(vec *)&(x))
static inline float across(vec x) { float total = 0; each(k, LANES) total += x[k]; return total; }
"""
"""`share` deals a loop out to the threads, and `at` is the vector that starts at an element."""


def _flags() -> list[str]:
    flags = ["-O3", "-march=native", "-fopenmp", "-ffast-math", "-fPIC"]
    if not host().is_arm:
        flags.append("-mprefer-vector-width=512" if host().has("avx512f") else "-mno-avx512f")
    return flags


def _source(parameters: str, body: str, problem: Problem) -> str:
    sizes, declared = {"THREADS": host().cores, "LANES": host().vector_bytes // 4}, []
    arrays = [*problem.arrays, *problem.results]
    for parameter, array in zip(parameters.replace("->", " ").split(), arrays, strict=True):
        name, *symbols = re.findall(r"\w+", parameter)
        for symbol, size in zip(symbols, array.shape, strict=True):
            assert sizes.setdefault(symbol, size) == size, f"{symbol} has two lengths"
        declared.append(f"{_TYPES[array.dtype.name]} (*restrict {name})" + "".join(f"[{n}]" for n in array.shape[1:]))
    return f"""
enum {{ {", ".join(f"{symbol} = {size}" for symbol, size in sizes.items())} }};
{_PRELUDE}
__attribute__((noinline)) static void work(int me, {", ".join(declared)}) {{ {body} }}
void run(void **arrays) {{
#pragma omp parallel num_threads(THREADS)
    work(omp_get_thread_num(), {", ".join(f"arrays[{k}]" for k in range(len(arrays)))});
}}
"""


def _prepare(parameters: str, body: str, problem: Problem) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        source = _source(parameters, body, problem).encode()
        subprocess.run(["cc", *_flags(), "-c", "-xc", "-", "-o", f"{folder}/peer.o"], input=source, check=True)
        # Linking with -ffast-math would make the whole process flush denormals.
        subprocess.run(["cc", "-shared", "-fopenmp", f"{folder}/peer.o", "-lm", "-o", f"{folder}/peer.so"], check=True)
        function = ctypes.CDLL(f"{folder}/peer.so").run
    arrays = problem.copies()
    pointers = (ctypes.c_void_p * (len(arrays) + len(problem.results)))(*(x.ctypes.data for x in arrays))

    def run(arrays: list[Any]) -> Any:
        results = problem.new_results()
        pointers[len(arrays) :] = [x.ctypes.data for x in results]
        function(pointers)
        return results

    return partial(run, arrays)


def in_c(parameters: str, body: str, name: str = "C") -> Peers:
    """Every thread runs the `body`, with its number in `me`. `parameters` is like `x[N][D] -> y[N]`."""
    return {name: partial(_prepare, parameters, body)}
