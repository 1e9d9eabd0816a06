"""Dropout of attention weights. It depends on a seed and on positions, never on tiles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent.language as I
from lowering.errors import IntentError


@jax.jit
def _draw_seed(rng: jax.Array) -> jax.Array:
    """Run eagerly, this would move constants to the device, which JAX's transfer guard may forbid."""
    return jax.random.bits(rng, (), jnp.uint32)


def seed_for(rate: Any, rng: Any) -> jax.Array | None:
    if not isinstance(rate, int | float | np.number) or not 0 <= float(rate) <= 1:
        raise IntentError(f"'dropout_rate' must be a Python number from 0 to 1, but got {rate!r}")
    if not rate:
        return None
    try:
        return _draw_seed(rng)
    except (TypeError, ValueError):
        raise IntentError(f"with dropout, 'dropout_rng' must be one JAX random key, but got {rng!r}") from None


def keep(rate: Any, seed: Any, head: I.Tensor | None) -> Callable[[I.Tensor, I.Tensor], I.Tensor] | None:
    """Whether a pair is kept. `head` counts through all sequences' heads; with None, all drop the same pairs."""

    def kept(i: I.Tensor, j: I.Tensor) -> I.Tensor:
        # Each row draws a seed of its own, so no counter comes near 32 bits.
        head_seed = seed if head is None else I.random.bits(seed, head)
        return I.random.uniform(I.random.bits(head_seed, i), j) >= rate

    return None if seed is None else kept


def rescaled(rate: float, mean: I.Tensor) -> I.Tensor:
    return mean / (1 - rate) if 0 < rate < 1 else mean
