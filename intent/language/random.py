"""Counter-based random numbers: a hash of (seed, counter), so they depend on no tile and no back end."""

from __future__ import annotations

from typing import Any

from intent.language.math import cast
from intent.tracing.scopes import fail
from intent.tracing.tensor import Tensor, tensor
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


def uniform(seed: Any, counter: Any) -> Tensor:
    """An f32 in [0, 1), a multiple of 2**-24, for each element of `counter`."""
    return cast(bits(seed, counter) >> 8, F32) * 2.0**-24
