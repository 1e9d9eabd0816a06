"""JAX's own causal attention kernels, each a function of `q`, `k` and `v` [B, N, H, D]."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax

_TRITON_ATTENTION = "jax.experimental.pallas.ops.gpu.attention"


def pallas_attention(platform: str) -> Callable[..., Any]:
    """The kernel that JAX's authors wrote by hand for a GPU or a TPU."""

    def on_gpu(q: Any, k: Any, v: Any) -> Any:
        scale = q.shape[-1] ** -0.5
        if importlib.util.find_spec(_TRITON_ATTENTION):
            return importlib.import_module(_TRITON_ATTENTION).mha(q, k, v, None, sm_scale=scale, causal=True)
        module = importlib.import_module(_TRITON_ATTENTION + "_mgpu")  # for Hopper, and all that JAX 0.12 has
        return module.attention(q * scale, k, v, module.TuningConfig(64, 128, 2, causal=True))

    def on_tpu(*arrays: Any) -> Any:
        module = importlib.import_module("jax.experimental.pallas.ops.tpu.flash_attention")
        q, k, v = (x.swapaxes(1, 2) for x in arrays)
        return module.flash_attention(q, k, v, causal=True, sm_scale=q.shape[-1] ** -0.5).swapaxes(1, 2)

    return on_gpu if platform == "gpu" else on_tpu


def peers(platform: str) -> dict[str, Callable[..., Any]]:
    standard = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    found: dict[str, Callable[..., Any]] = {"jax.nn, XLA": functools.partial(standard, implementation="xla")}
    if platform == "gpu":
        found["jax.nn, cuDNN"] = functools.partial(standard, implementation="cudnn")
    if platform in ("gpu", "tpu"):
        found["JAX's Pallas kernel"] = pallas_attention(platform)
    return found
