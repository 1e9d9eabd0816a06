"""One program, and the random data that programs are made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

Function = Callable[..., Any]
IS_SMALL = ContextVar("is_small", default=False)
"""Whether programs are built for an interpreter."""


@dataclass(frozen=True)
class Program:
    loss: Function
    arguments: Sequence[Any]
    """The gradient is taken for the first."""
    value_and_grad: Function = jax.value_and_grad
    """The one that the model's framework has its users call."""
    ranks_products: bool = False
    """Whether its gradient jumps where two products change places, as they may when they are rounded to TF32."""

    @property
    def arrays(self) -> Any:
        return eqx.filter(self.arguments, eqx.is_array)

    def of_arrays(self, function: Function) -> Function:
        """A function of `arguments` as one of `arrays`. The other leaves, such as a model's flags, are constants."""
        rest = eqx.filter(self.arguments, eqx.is_array, inverse=True)
        return lambda arrays: function(*eqx.combine(arrays, rest))

    def step(self, loss: Function) -> Any:
        """The value and the gradient of this form of the loss, under `jax.jit`."""
        return jax.jit(self.of_arrays(self.value_and_grad(loss)))


def length(full: int, small: int = 300) -> int:
    """Of a long axis. The small one is past a tile, and no multiple of one."""
    return small if IS_SMALL.get() else full


def normal(seed: int, *shape: int, scale: float = 1.0) -> jax.Array:
    """In f64 where that is enabled."""
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape))


def integers(seed: int, high: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).integers(0, high, shape, np.int32))


def padding_mask(width: int, *lengths: int) -> jax.Array:
    """A row for each of `lengths`, which is true for so many of its places."""
    return jnp.asarray(np.arange(width) < np.array(lengths)[:, None])


def random_weights(init: Function, *arguments: Any) -> Any:
    """Of the shapes that `init(key, *arguments)` gives. Its own would hold zeros, which hide errors in gradients."""
    shapes, tree = jax.tree.flatten_with_path(jax.eval_shape(init, jax.random.key(0), *arguments))
    return tree.unflatten(
        normal(seed, *x.shape, scale=0.05) + (path[-1].key == "scale")  # a norm's is near 1
        for seed, (path, x) in enumerate(shapes)
    )
