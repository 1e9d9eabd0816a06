"""What a user would write without Intent, for some of the workloads: in JAX, and in PyTorch where that is installed."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from intent.doctor.processes import Job
from intent.doctor.racing import Contestant, Timing, race
from intent.doctor.workloads import Size, Workload, workloads

CAUSAL, WINDOW, DOCUMENTS, CROSS_ENTROPY = "nn/causal", "nn/window, grouped", "nn/documents", "nn/cross-entropy"
FUSED = "fuse/causal"


def splash_attention(q: Any, k: Any, v: Any, block: int = 512) -> Any:
    """JAX's own causal kernel for a TPU, on [1, N, H, D]."""
    splash = importlib.import_module("jax.experimental.pallas.ops.tpu.splash_attention")
    _, tokens, heads, width = q.shape
    sides = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes = splash.BlockSizes(**{f"block_{side}": block for side in sides})
    mask = splash.MultiHeadMask([splash.CausalMask((tokens, tokens))] * heads)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=sizes)
    return kernel(*(x[0].swapaxes(0, 1) for x in (q * width**-0.5, k, v))).swapaxes(0, 1)[None]


def _attention(implementation: Any, name: str, q: Any, k: Any, v: Any) -> Any:
    window = (q.shape[1] // 4, 0) if name == WINDOW else None
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=True, local_window_size=window, implementation=implementation
    )


def _cross_entropy(x: Any, weight: Any, labels: Any) -> Any:
    logits = jnp.matmul(x, weight.T, preferred_element_type=jnp.float32)
    losses = jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels.clip(0)[:, None], 1)[:, 0]
    return jnp.where(labels < 0, 0, losses)


def _layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return (jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5) * weight + bias).astype(x.dtype)


def in_jax(workload: Workload, platform: str) -> dict[str, Workload]:
    name, functions = workload.name, dict[str, Callable[..., Any]]()
    if name in (CAUSAL, WINDOW, FUSED):
        kinds = {"cuDNN": "cudnn", "plain XLA": "xla"} if platform == "gpu" else {"plain XLA": "xla"}
        functions = {label: functools.partial(_attention, kind, name) for label, kind in kinds.items()}
    if name == CAUSAL and platform == "tpu":
        functions["splash attention"] = splash_attention
    if plain := {CROSS_ENTROPY: _cross_entropy, "ops/layer_norm": _layer_norm, "ops/matmul": jnp.matmul}.get(name):
        functions["plain XLA"] = plain  # type: ignore[assignment]
    return {
        label: dataclasses.replace(workload, call=lambda _, *arrays, own=own: own(*arrays))
        for label, own in functions.items()
    }


def _flex_attention(torch: Any, name: str, tokens: int, ids: Any, device: str) -> Callable[..., Any]:
    flex = importlib.import_module("torch.nn.attention.flex_attention")

    def visible(batch: Any, head: Any, i: Any, j: Any) -> Any:
        if name == WINDOW:
            return (j <= i) & (i - j <= tokens // 4)
        return (j <= i) & (ids[0, i] == ids[0, j]) if name == DOCUMENTS else j <= i

    mask = flex.create_block_mask(visible, None, None, tokens, tokens, device=device)
    return functools.partial(torch.compile(flex.flex_attention), block_mask=mask, enable_gqa=True)


def _time_torch(label: str, name: str, size: Size, device: str) -> Callable[[], dict[str, Timing]]:
    torch = importlib.import_module("torch")
    arrays = workloads(*size)[name].arrays()
    q, k, v = (
        torch.tensor(x.astype("float32"), device=device).to(getattr(torch, size[3])).transpose(1, 2).contiguous()
        for x in arrays[:3]
    )
    attend: Callable[..., Any] = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    if label == "FlexAttention":
        attend = _flex_attention(torch, name, size[0], torch.tensor(arrays[-1].astype("int32"), device=device), device)

    def with_gradients() -> Any:
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        value = attend(*inputs)
        return value, *torch.autograd.grad(value, inputs, q)

    calls, memory = (functools.partial(attend, q, k, v), with_gradients), None
    for call in calls:  # compiles
        call()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        results = with_gradients()
        memory = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del results
    return lambda: race({label: Contestant(calls, lambda _: device == "cuda" and torch.cuda.synchronize(), memory)})


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def in_torch(name: str, size: Size, platform: str) -> dict[str, Job]:
    """On a CPU, FlexAttention has no backward pass."""
    if not has_torch() or name not in (CAUSAL, WINDOW, DOCUMENTS) or platform == "tpu":
        return {}
    labels = ["SDPA"] * (name == CAUSAL) + ["FlexAttention"] * (platform == "gpu")
    device = "cuda" if platform == "gpu" else "cpu"
    return {label: functools.partial(_time_torch, label, name, size, device) for label in labels}
