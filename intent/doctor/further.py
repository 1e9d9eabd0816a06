"""Workloads that reach what the examples and the layers leave out: other types, `ops`, `fuse`, and second attempts."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from intent import nn, ops
from intent.doctor.workloads import Input, Settings, Workload, workloads
from intent.fusing.fused import fuse

SPOILED = ", with a NaN"


def _causal(q: Any, k: Any, v: Any) -> Any:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def _spoiled(workload: Workload) -> Workload:
    """One of attention's values is NaN. The rows that cannot see it must not show it, and so need a second attempt."""
    q, k, v, *others = workload.inputs

    def values(random: np.random.Generator) -> Any:
        drawn = random.normal(size=v.shape)
        drawn[tuple(length // 2 for length in v.shape)] = np.nan
        return drawn

    return Workload(
        workload.name + SPOILED, workload.call, [q, k, dataclasses.replace(v, values=values), *others], True
    )


def _further(tokens: int, width: int, heads: int, dtype: Any) -> list[Workload]:
    def delta_rule(options: Settings, q: Any, k: Any, *others: Any) -> Any:
        return nn.gated_delta_rule(q, k * width**-0.5, *others, options=options)

    def gate(low: float, high: float) -> Input:
        return Input((1, heads, tokens), values=lambda random: random.uniform(low, high, (1, heads, tokens)))

    by_token, by_head = Input((1, tokens, heads, width), dtype), Input((1, heads, tokens, width), dtype)
    rows, vector = Input((tokens, heads * width), dtype), Input((heads * width,), dtype)
    return [
        dataclasses.replace(workloads(tokens, width, heads)["nn/causal"], name="nn/causal, f32"),
        Workload("nn/delta rule", delta_rule, [*[by_head] * 3, gate(-0.2, 0), gate(0, 1)]),
        Workload("ops/layer_norm", lambda options, *x: ops.layer_norm(*x, options=options), [rows, vector, vector]),
        Workload(
            "ops/matmul", lambda options, *x: ops.matmul(*x, options=options), [rows, Input(vector.shape * 2, dtype)]
        ),
        Workload("fuse/causal", lambda options, *x: fuse(_causal, options=options)(*x), [by_token] * 3),
    ]


def everything(tokens: int, width: int, heads: int, dtype: Any = jnp.float32) -> dict[str, Workload]:
    usual = workloads(tokens, width, heads, dtype)
    spoiled = [_spoiled(usual[name]) for name in ("nn/causal", "nn/documents")]
    return usual | {workload.name: workload for workload in (*_further(tokens, width, heads, dtype), *spoiled)}
