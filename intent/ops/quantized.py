"""A linear layer whose weights are int8 or int4, with a scale for each group of inputs."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent.language as I
from intent.ops.factory import Operator, require
from intent.tracing.scopes import fail, user_line
from intent.tracing.tensor import kind_of
from lowering.errors import IntentError
from lowering.jax_internals import Tracer
from lowering.options import OptionsArgument

_PANEL = 64
"""Outputs whose weights lie side by side, so that one row of inputs reads memory once, from first to last."""
_NIBBLES = 8
"""In a word. Each is stored with `_OFFSET` added."""
_OFFSET = 8
_SHIFTS = 4 * np.arange(_NIBBLES, dtype=np.int32)
_TRIALS = np.linspace(0.8, 1.05, 11, dtype=np.float32)
"""Shares of a group's extreme at which its range may end. Clipping a little makes every other step finer."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeights:
    """What `quantize_weights` makes of [outputs, inputs] weights. It is a pytree of two arrays."""

    levels: jax.Array
    """[panels, groups, inputs of a group, 64] as int8; or as int32, of which each holds eight inputs."""
    scales: jax.Array
    """[panels, groups, 64]"""
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def dequantized(self, rows: Any = None) -> jax.Array:
        """The f32 weights that the levels stand for; or only some `rows` of them, as an embedding needs.

        A negative row counts from the end. One that is out of bounds is an error, or gives NaN if it is traced.
        """
        count = self.shape[0]
        rows = jnp.arange(count) if rows is None else _row_numbers(rows, count)
        panel, lane = jnp.divmod(rows, _PANEL)
        levels, scales = jnp.asarray(self.levels)[panel, :, :, lane], jnp.asarray(self.scales)[panel, :, lane]
        if levels.dtype == jnp.int32:
            levels = (levels[..., None] >> _SHIFTS & 15) - _OFFSET
        scales = jnp.where((rows < count)[..., None], scales, jnp.nan)
        values = levels.reshape(*scales.shape, -1) * scales[..., None]
        return values.reshape(*panel.shape, -1)[..., : self.shape[1]]


def _row_numbers(rows: Any, count: int) -> jax.Array:
    """From 0, with `count` for a row that does not exist."""
    is_traced = any(isinstance(x, Tracer) for x in jax.tree.leaves(rows))
    rows = jnp.asarray(rows) if is_traced else np.asarray(jax.device_get(rows))
    require(jnp.issubdtype(rows.dtype, jnp.integer), f"dequantized: 'rows' must hold integers, not {rows.dtype}")
    rows = rows.astype(np.int32) if rows.dtype.itemsize < 4 else rows
    exists = (rows < count) & (rows >= (0 if rows.dtype.kind == "u" else -count))
    if not is_traced and not exists.all():
        raise IntentError(f"dequantized: 'rows' holds {rows[~exists][0]}, but the weights have {count} rows")
    return jnp.where(exists, rows % count, count)


def _levels_and_scales(groups: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """Along the last axis. The extreme goes to the negative end, which has one level more."""
    least = -(1 << bits - 1)
    extreme = jnp.take_along_axis(groups, jnp.abs(groups).argmax(-1, keepdims=True), -1)

    def levels(scales: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(groups / jnp.where(scales == 0, 1, scales)), least, -least - 1)

    def error(share: jax.Array) -> jax.Array:
        scales = extreme * share / least
        return jnp.square((levels(scales) * scales - groups) / jnp.where(extreme == 0, 1, extreme)).sum(-1)

    share = jnp.asarray(_TRIALS)[jax.lax.map(error, _TRIALS).argmin(0)][..., None] if bits == 4 else 1
    scales = extreme * share / least
    return levels(scales).astype(jnp.int32), scales[..., 0]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _packed(weights: jax.Array, bits: int, group_size: int) -> tuple[jax.Array, jax.Array]:
    outputs, inputs = weights.shape
    padded = jnp.pad(weights.astype(jnp.float32), [(0, -outputs % _PANEL), (0, -inputs % group_size)])
    levels, scales = _levels_and_scales(padded.reshape(len(padded) // _PANEL, _PANEL, -1, group_size), bits)
    if bits == 4:
        levels = (levels.reshape(*scales.shape, -1, _NIBBLES) + _OFFSET << _SHIFTS).sum(-1, dtype=jnp.int32)
    return jnp.moveaxis(levels if bits == 4 else levels.astype(jnp.int8), 1, -1), jnp.moveaxis(scales, 1, -1)


def quantize_weights(weights: Any, bits: int = 8, group_size: int = 32) -> QuantizedWeights:
    """Packs [outputs, inputs] weights for `quantized_linear`. Each `group_size` inputs of an output share a scale."""
    is_array = isinstance(weights, jax.Array | np.ndarray)
    came = f"{weights.dtype}{list(weights.shape)}" if is_array else kind_of(weights)
    is_matrix = is_array and weights.ndim == 2 and weights.size > 0 and jnp.issubdtype(weights.dtype, jnp.floating)
    require(is_matrix, f"quantize_weights: 'weights' must be floats of the shape [outputs, inputs], but got {came}")
    require(bits in (4, 8), f"quantize_weights: 'bits' must be 4 or 8, but got {bits!r}")
    is_size = isinstance(group_size, int) and group_size > 0 and group_size % _NIBBLES == 0
    require(is_size, f"quantize_weights: 'group_size' must be a positive multiple of 8, but got {group_size!r}")
    levels, scales = _packed(weights, int(bits), group_size)
    return QuantizedWeights(levels, scales, (weights.shape[0], weights.shape[1]))


def _product(inputs: I.Tensor, levels: I.Tensor) -> I.Tensor:
    """Of one group. A nibble is not shifted down, which saves an instruction: it stays 16 ** place times too large."""
    if levels.dtype.bits == 8:
        return inputs @ I.cast(levels, inputs.dtype)
    shifts = 4 * I.arange(_NIBBLES, dtype=I.i32)[:, None]
    nibbles = (levels[:, None, :] & 15 << shifts) - (_OFFSET << shifts)
    by_word = inputs.reshape(inputs.shape[0], levels.shape[0], _NIBBLES)
    return I.einsum("mwp,wpn->mn", by_word, I.cast(nibbles, inputs.dtype))


def _result(x: I.Tensor, levels: I.Tensor, scales: I.Tensor) -> tuple[Any, tuple[int, ...]]:
    return x.dtype, (x.shape[0], levels.shape[0], _PANEL)


@functools.partial(Operator, result=_result)
def _quantized_linear(x: I.Tensor, levels: I.Tensor, scales: I.Tensor, out: I.Tensor) -> None:
    for panel in I.parallel(levels.shape[0]):
        total = I.zeros((x.shape[0], _PANEL), x.dtype)
        for group in I.domain(levels.shape[1]):
            total += _product(x[:, group], levels[panel, group]) * scales[panel, group]
        out[:, panel] = total


@jax.jit
def _grouped(x: jax.Array, weights: QuantizedWeights) -> tuple[jax.Array, jax.Array | None]:
    """[rows, groups, inputs of a group], in at least f32, and as much smaller as the nibbles are too large.

    A row so small that it could then underflow is first scaled up. The second result is the factor that undoes that.
    """
    inputs, (_, groups, size, _) = weights.shape[1], weights.levels.shape
    rows = x.reshape(-1, inputs).astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)
    unit = None
    if weights.levels.dtype == jnp.int32:
        places, largest = 16.0 ** -(np.arange(inputs) % _NIBBLES), jnp.abs(rows).max(axis=1, keepdims=True)
        is_tiny = (largest > 0) & (largest < math.sqrt(jnp.finfo(rows.dtype).tiny))
        unit = jnp.where(is_tiny, 16.0**-_NIBBLES, 1).astype(rows.dtype)
        rows, size = rows * (places.astype(rows.dtype)[None] / unit), size * _NIBBLES
    return jnp.pad(rows, [(0, 0), (0, groups * size - inputs)]).reshape(len(rows), groups, size), unit


def quantized_linear(x: Any, weights: QuantizedWeights, *, options: OptionsArgument = None) -> jax.Array:
    """`x @ weights.dequantized().T` for `x` [..., inputs], in the type of `x`. Gradients reach `x` and the scales."""
    if isinstance(x, I.Tensor):
        fail("quantized_linear is a whole kernel, so another cannot call it", user_line((__name__,)))
    is_packed = isinstance(weights, QuantizedWeights)
    require(is_packed, f"quantized_linear: 'weights' must come from quantize_weights, but got {type(weights).__name__}")
    require(isinstance(x, jax.Array | np.ndarray), f"quantized_linear: 'x' must be an array, but got {kind_of(x)}")
    x, (outputs, inputs) = jnp.asarray(x), weights.shape
    fits = x.shape[-1:] == (inputs,) and jnp.issubdtype(x.dtype, jnp.floating)
    require(fits, f"quantized_linear: 'x' must be floats [..., {inputs}], but got {x.dtype}{list(x.shape)}")
    rows, unit = _grouped(x, weights)
    result = _quantized_linear(rows, weights.levels, weights.scales, options=options)
    result = result if unit is None else result * unit[:, :, None]
    return result.reshape(*x.shape[:-1], result.shape[1] * _PANEL)[..., :outputs].astype(x.dtype)
