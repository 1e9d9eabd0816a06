"""Counter-based random numbers: a hash of (seed, counter), so they depend on no tile and no back end."""

from __future__ import annotations

from typing import Any

import ml_dtypes

from intent.language.math import cast
from intent.tracing.scopes import fail
from intent.tracing.tensor import DTypeLike, Tensor, as_dtype, tensor
from lowering.ir.types import F32, U32

__all__ = ["bits", "uniform"]


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser: a bijection in which every input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def _words(value: Any, what: str) -> tuple[Tensor, Tensor]:
    """The low and high 32 bits of the integer's value, whatever type holds it."""
    x = tensor(value)
    if not x.dtype.is_integer:
        fail(f"a random {what} must be an integer, not {x.dtype}")
    return cast(x, U32), cast((x >> x.dtype.bits // 2) >> x.dtype.bits // 2 if x.dtype.bits < 64 else x >> 32, U32)


def bits(seed: Any, counter: Any) -> Tensor:
    """32 random bits, as u32, for each element of `counter`."""
    (seed_low, seed_high), (low, high) = _words(seed, "seed"), _words(counter, "counter")
    first = _mix(seed_low + 0x9E3779B9)
    second = _mix((first ^ seed_high) + 0x7F4A7C15)
    return _mix((_mix(low ^ first) + high * 0x9E3779B1) ^ second)


def uniform(seed: Any, counter: Any, dtype: DTypeLike = F32) -> Tensor:
    """A float in [0, 1) for each element of `counter`. It has 24 random bits, or as many as `dtype` holds."""
    dtype = as_dtype(dtype)
    if not dtype.is_float:
        fail(f"uniform gives floats, not {dtype}: use I.random.bits")
    digits = min(ml_dtypes.finfo(dtype.numpy).nmant + 1, 24)
    return cast(cast(bits(seed, counter) >> 32 - digits, F32) * 2.0**-digits, dtype)
