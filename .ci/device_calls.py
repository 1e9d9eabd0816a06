"""The calls that `.ci/compile-devices` compiles, each with its gradients, and what some of them must show."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from fusing.spellings import SPELLINGS
from passes.products import mixed

import intent
from intent import nn
from intent.doctor.workloads import Input, Workload, workloads
from lowering.devices import GPUS

SIZES = {
    "bf16": (8192, 128, 16, jnp.bfloat16),
    "f16": (8192, 128, 16, jnp.float16),
    "ragged": (1000, 80, 3, jnp.float16),
    "small": (37, 24, 2, jnp.float32),
    "long": (131072, 64, 2, jnp.bfloat16),
}
"""Tokens, width, heads and dtype."""
SIGMOID, VOCABULARY = "sigmoid attention", "cross-entropy of 128,256"
FOLDS = ("nn/causal", "nn/window, grouped", "nn/documents", "examples/attention", SIGMOID)
FUSED = {f"fused/{f.__name__}": f for f in SPELLINGS}
_LONG = ("examples/attention", "nn/documents", "nn/decoding")


@dataclass(frozen=True)
class Limits:
    """Of each kernel that loops over products. A load is that of its loop over full blocks."""

    forward_load: float = math.inf
    backward_load: float = math.inf
    spills: int = 256


_LIMITS = {"mosaic": Limits(0.55, 0.6), "triton": Limits(1.0, 0.85)}
MISSES = {
    "f16 nn/causal h100 mosaic": Limits(0.55, 0.63),
    "f16 examples/attention h100 mosaic": Limits(0.55, 0.63),
    "f16 nn/documents h100 mosaic": Limits(0.55, 0.66),
    "f16 nn/window, grouped h100 mosaic": Limits(0.55, 0.67),
    f"f16 {SIGMOID} h100 mosaic": Limits(0.58, 0.7),
    f"bf16 {VOCABULARY} h100 triton": Limits(1.0, 0.85, spills=400),
    f"bf16 {VOCABULARY} a100 triton": Limits(spills=750),
    f"bf16 {VOCABULARY} rtx4090 triton": Limits(spills=800),
    f"bf16 {VOCABULARY} b200 triton": Limits(spills=400),
    "bf16 nn/documents b200 triton": Limits(spills=280),
}
"""The calls that are known to miss those limits. Each is reported as a miss, and fails if it passes these figures."""


@dataclass(frozen=True)
class Call:
    size: str
    name: str
    device: str
    emitter: str = "triton"

    @property
    def platform(self) -> str:
        return "gpu" if self.device in GPUS else "tpu"

    @property
    def key(self) -> str:
        return f"{self.size} {self.name} {self.device}" + f" {self.emitter}" * (self.platform == "gpu")

    @property
    def file(self) -> str:
        return re.sub(r"\W+", "-", self.key) + ".json"

    @property
    def options(self) -> dict[str, Any]:
        emitter = {"emitter": self.emitter} if self.platform == "gpu" else {}
        return {"backend": self.platform, "target": self.device, **emitter}

    @property
    def limits(self) -> Limits | None:
        if self.platform == "tpu" or self.size not in ("bf16", "f16") or self.name not in (*FOLDS, *FUSED, VOCABULARY):
            return None
        return _LIMITS[self.emitter] if self.device == "h100" else Limits()

    def workload(self) -> Workload:
        tokens, width, heads, dtype = SIZES[self.size]
        if self.name == SIGMOID:
            inputs = [Input((heads, tokens, width), dtype)] * 3
            return Workload(SIGMOID, lambda options, *arrays: mixed.options(**options)(*arrays, "sigmoid"), inputs)
        if plain := FUSED.get(self.name):
            inputs = [Input((1, tokens, heads, width), dtype)] * 3
            return Workload(self.name, lambda options, *arrays: intent.fuse(plain, options=options)(*arrays), inputs)
        if self.name == VOCABULARY:
            inputs = [Input((4096, 4096), dtype), Input((128256, 4096), dtype), Input((4096,), jnp.int32)]
            return Workload(VOCABULARY, lambda options, *x: nn.linear_cross_entropy(*x, options=options), inputs)
        return workloads(tokens, width, heads, dtype)[self.name]


def _everything(first: str, second: str) -> Iterator[Call]:
    """Only the first size goes to both devices."""
    for size in ("bf16", "ragged", "small", "long"):
        for number, name in enumerate(_LONG if size == "long" else workloads(*SIZES[size])):
            devices = (first, second) if size == "bf16" else [(first, second)[number % 2]]
            yield from (Call(size, name, device) for device in devices)


def calls(platform: str, sample: bool = False) -> list[Call]:
    if platform == "tpu":
        few = [Call("bf16", "examples/attention", "v5e"), Call("ragged", "nn/documents", "v6e")]
        return [*few, Call("small", "nn/pages", "v5e")] if sample else list(_everything("v5e", "v6e"))
    if sample:
        return [
            Call("bf16", "examples/attention", "h100", "mosaic"),
            Call("bf16", "fused/causal", "h100", "mosaic"),
            Call("f16", "nn/causal", "h100"),
            Call("ragged", "nn/documents", "a100"),
            Call("small", "nn/decoding", "h100"),
            Call("bf16", "nn/causal", "rtx4090"),
            Call("bf16", "nn/causal", "b200"),
        ]
    found = [Call(size, name, "h100", way) for name in FOLDS for size in ("bf16", "f16") for way in _LIMITS]
    found += [Call("bf16", name, "h100", way) for name in (VOCABULARY, *FUSED) for way in _LIMITS]
    found += [Call("ragged", name, "h100", "mosaic") for name in ("nn/documents", "nn/window, grouped")]
    found += [Call("bf16", name, "rtx4090") for name in ("nn/causal", "nn/documents", "nn/gated scan", VOCABULARY)]
    found += [Call("bf16", name, "b200") for name in ("nn/causal", "nn/documents", VOCABULARY)]
    return list(dict.fromkeys([*found, Call("bf16", VOCABULARY, "a100"), *_everything("h100", "a100")]))
