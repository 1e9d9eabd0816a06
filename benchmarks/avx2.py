"""The benchmarks with every contestant, and the limits, held to AVX2: `python -m benchmarks.avx2 suite`.

ONNX Runtime cannot be held, and is left out.
"""

import os
import runpy

import llvmlite.binding as llvm

_LIMITS = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "FAISS_OPT_LEVEL": "avx2",
    "FAISS_SIMD_LEVEL": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "OV_CPU_MAX_ISA": "AVX2",
    # YNNPACK, to which XLA hands its products, ignores the limit.
    "XLA_FLAGS": os.environ.get("XLA_FLAGS", "") + " --xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=",
}

if __name__ == "__main__":
    features = llvm.get_host_cpu_features()
    if not features.get("avx2"):
        raise SystemExit("this processor has no AVX2")
    # Intent and Numba ask llvmlite what the processor has. The peers in C and Halide ask Intent.
    features.update({name: False for name in features if name.startswith(("avx512", "avx10", "avxvnni", "amx"))})
    llvm.get_host_cpu_features = lambda: features
    os.environ.update(_LIMITS)
    runpy.run_module("benchmarks", run_name="__main__")
