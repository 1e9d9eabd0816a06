"""PyTorch's side of the races."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.harness import Run, Settings
from benchmarks.peers.problem import Peers, Problem


def tensors(*arrays: Any) -> list[torch.Tensor]:
    """Copies, so that no contestant warms the caches for another."""
    return [
        torch.from_numpy(np.array(x, np.float32)).bfloat16()
        if x.dtype == jax.numpy.bfloat16
        else torch.tensor(np.array(x))
        for x in arrays
    ]


def eager(function: Callable[..., Any], *arrays: Any) -> Run:
    return functools.partial(function, *tensors(*arrays))


def compile_afresh(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # past a few shapes of one function, it would silently stop compiling
    return torch.compile(function, dynamic=False)


def compiled(name: str, settings: Settings, function: Callable[..., Any], *arrays: Any) -> dict[str, Run]:
    """`torch.compile` needs a C++ compiler and many seconds, so it can be left out."""
    return {name: eager(compile_afresh(function), *arrays)} if settings.compile_peers else {}


def with_gradients(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Like `jax_gradients`."""

    def run(*arguments: torch.Tensor) -> Any:
        inputs = [x.detach().requires_grad_() for x in arguments[:count]]
        result = function(*inputs, *arguments[count:-1])
        return result, torch.autograd.grad(result, inputs, arguments[-1])

    return run


def _run(function: Callable[..., Any], problem: Problem) -> Run:
    return eager(with_gradients(function, problem.gradients) if problem.gradients else function, *problem.arrays)


def in_torch(function: Callable[..., Any], name: str = "PyTorch") -> Peers:
    return {name: functools.partial(_run, function)}


def in_inductor(function: Callable[..., Any]) -> Peers:
    return {"torch.compile": lambda p: _run(compile_afresh(function), p) if p.settings.compile_peers else None}
