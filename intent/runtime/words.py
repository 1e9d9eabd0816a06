"""A 64-bit scalar outside JAX's x64 mode, where no array can hold it. It is passed as two words, the low one first."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent.language as I
from intent.tracing.tensor import Tensor
from lowering.ir.types import U64, DType

WORDS = jax.ShapeDtypeStruct((2,), np.uint32)


def as_words(number: Any, dtype: DType) -> Any:
    """Of a NumPy scalar of that type, or of a JAX integer that it holds."""
    if isinstance(number, jax.Array):
        return jnp.stack([number.astype(np.uint32), -(number < 0).astype(np.uint32)])
    bits = int(np.asarray(number, dtype.numpy).view(np.uint64))
    return np.array([bits & 0xFFFFFFFF, bits >> 32], np.uint32)


def from_words(words: Tensor, dtype: DType) -> Tensor:
    return I.bitcast(I.cast(words[0], U64) | I.cast(words[1], U64) << 32, dtype)
