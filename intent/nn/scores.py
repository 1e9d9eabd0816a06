"""Common changes to attention scores, for `score_fn`. `first >> second` applies both. Arrays receive gradients."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import intent.language as I
from intent.nn.arguments import as_array
from intent.nn.rules import Score, broadcast_read
from lowering.errors import IntentError

__all__ = ["Score", "alibi", "alibi_slopes", "bias", "relative_bias", "softcap"]


def _softcap(score: Any, *_: Any, cap: Any) -> Any:
    cap = broadcast_read("softcap", cap)
    return cap * I.tanh(score * (1 / cap))


def softcap(cap: Any) -> Score:
    """`cap * tanh(score / cap)`."""
    if isinstance(cap, int | float | np.number) and not 0 < float(cap) < math.inf:
        raise IntentError(f"'softcap' must be positive and finite, but got {cap}")
    return Score.bound(_softcap, cap=cap)


def _alibi(score: Any, b: Any, h: Any, i: Any, j: Any, *_: Any, slopes: Any) -> Any:
    return score - broadcast_read("slopes", slopes, b, h) * I.cast(I.abs(i - j), score.dtype)


def alibi(slopes: Any) -> Score:
    """`score - slopes[h] * |i - j|`, with `slopes` [H] or [B, H]."""
    return Score.bound(_alibi, slopes=slopes)


def alibi_slopes(heads: int) -> np.ndarray[Any, Any]:
    """The usual slopes: a geometric series that ends at 1/256, and points between for heads past a power of two."""
    if not isinstance(heads, int) or heads < 1:
        raise IntentError(f"'heads' must be a positive integer, but got {heads!r}")
    whole = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    return np.exp2(-8 * steps / whole).astype(np.float32)


def _relative_bias(score: Any, b: Any, h: Any, i: Any, j: Any, *_: Any, table: Any) -> Any:
    reach = table.shape[-1] // 2
    return score + broadcast_read("table", table, h, I.clamp(j - i, -reach, reach) + reach)


def relative_bias(table: Any) -> Score:
    """Adds `table[h, R + clamp(j - i, -R, R)]`, with `table` [H, 2R + 1]."""
    table = as_array("table", table)
    if table.ndim not in (1, 2) or table.shape[-1] % 2 == 0:
        raise IntentError(f"'table' must have the shape [H, 2R + 1], but got {list(table.shape)}")
    return Score.bound(_relative_bias, table=table)


def _bias(score: Any, b: Any, h: Any, i: Any, j: Any, *_: Any, bias: Any) -> Any:
    return score + broadcast_read("bias", bias, b, h, i, j)


def bias(array: Any) -> Score:
    """Adds an array that broadcasts to [B, H, Q, K]."""
    return Score.bound(_bias, bias=array)
