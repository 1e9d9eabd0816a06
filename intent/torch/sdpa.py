"""PyTorch's `scaled_dot_product_attention`: its checks and its broadcasting."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.attention.bias import CausalBias, CausalVariant

from intent.torch.attention import are_plain, attention
from intent.torch.dispatch import is_recording
from intent.torch.exchange import autocast_dtype, check_dense, common_device
from lowering.errors import IntentError

_NUMBERS = float, int, np.floating, np.integer, torch.SymFloat, torch.SymInt


def _leading(query: torch.Size, key: torch.Size, value: torch.Size, enable_gqa: bool) -> list[int]:
    """The shape of the result, but for its last two axes."""
    rank = max(len(query), len(key), len(value))
    shape = [1] * (rank - len(query)) + [*query[:-2]]
    for name, own in (("key", key), ("value", value)):
        for axis in range(2 - len(own), -1 if enable_gqa else 0):
            if own[axis - 2] == shape[axis] or own[axis - 2] == 1:
                continue
            if shape[axis] != 1:
                advice = ": for grouped heads, pass enable_gqa=True" if axis == -1 else ""
                found = f"'{name}' has the shape {list(own)}"
                raise IntentError(f"{found}, whose leading axes do not broadcast with {shape}{advice}")
            shape[axis] = own[axis - 2]
    return shape


def _four_axes(tensor: torch.Tensor, batch: Sequence[int]) -> torch.Tensor:
    """With one axis for the whole batch. Its length is 1 if the tensor is the same for all."""
    if tensor.ndim == 4 and len(batch) == 1:
        return tensor
    matrices = tensor.shape[-3] if tensor.ndim > 2 else 1, *tensor.shape[-2:]
    if math.prod(tensor.shape[:-3]) == 1:
        return tensor.reshape(1, *matrices)
    return tensor.expand(*batch, *matrices).reshape(math.prod(batch), *matrices)


def _mask(mask: torch.Tensor, dtype: torch.dtype, scores: list[int]) -> torch.Tensor:
    is_autocast = mask.is_floating_point() and autocast_dtype(mask) is not None
    if mask.dtype not in (torch.bool, torch.float32, dtype) and not is_autocast:
        raise IntentError(f"'attn_mask' must hold bool, torch.float32 or the type of 'query', not {mask.dtype}")
    if mask.ndim > len(scores) or any(own != 1 and own != full for own, full in zip(mask.shape[::-1], scores[::-1])):
        raise IntentError(f"'attn_mask' has the shape {list(mask.shape)}, which does not broadcast to {scores}")
    # Each element of an expanded tensor has a derivative of its own. Of all graphs, only Dynamo's check their strides.
    keeps_strides = not torch.compiler.is_exporting() and (torch.compiler.is_dynamo_compiling() or not is_recording())
    if keeps_strides and (mask.dtype == torch.bool or are_plain([mask])):
        mask = mask[tuple([slice(1 if stride == 0 else None) for stride in mask.stride()])]
    return _four_axes(mask if mask.ndim > 1 else mask.reshape(1, mask.numel()), scores[:-3])


def _diagonal(bias: CausalBias, queries: int, keys: int) -> int:
    """The last key that the first query sees. The bias is a tensor, but its elements were never written."""
    if bias.variant == CausalVariant.UPPER_LEFT or bias.seq_len_q == bias.seq_len_kv:
        return 0
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        found = f"'attn_mask' is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys"
        raise IntentError(f"{found}, but there are {queries} and {keys}")
    return keys - queries


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on `query` [..., H, Q, D], `key` [..., HK, K, D] and `value`
    [..., HK, K, DV].

    It has derivatives of any order, in both modes. Lengths that round up to one power of two share a compiled kernel.
    Dropout follows PyTorch's seed, but drops other pairs than PyTorch would.
    """
    for name, tensor in (("'query'", query), ("'key'", key), ("'value'", value)):
        check_dense(name, tensor)
        if tensor.ndim < 2:
            raise IntentError(f"{name} must have the shape [..., length, width], but got {list(tensor.shape)}")
    if not isinstance(dropout_p, _NUMBERS) or not 0 <= dropout_p <= 1:
        raise IntentError(f"'dropout_p' must be a number from 0 to 1, but got {dropout_p!r}")
    if scale is not None and not isinstance(scale, _NUMBERS):
        raise IntentError(f"'scale' must be a number or None, but got {type(scale).__name__}")
    shape, leading = query.shape, _leading(query.shape, key.shape, value.shape, enable_gqa)
    offset = 0
    if isinstance(attn_mask, CausalBias):
        diagonal = _diagonal(attn_mask, shape[-2], key.shape[-2])
        offset, is_causal, attn_mask = min(diagonal, 0) if is_causal else diagonal, True, None
    elif attn_mask is not None:
        check_dense("'attn_mask'", attn_mask)
        common_device(["'query'", "'attn_mask'"], [query, attn_mask])
        attn_mask = _mask(attn_mask, query.dtype, [*leading, shape[-2], key.shape[-2]])
    if leading != [*shape[:-2]]:
        query = query.expand(*leading, -1, -1)
    if not query.ndim == key.ndim == value.ndim == 4:
        query, key, value = (_four_axes(tensor, leading[:-1]) for tensor in (query, key, value))
    output = attention(
        query, key, value, scale=scale, causal=is_causal, offset=offset, mask=attn_mask, dropout=dropout_p
    )
    return output if len(leading) == 2 else output.reshape(*leading, *output.shape[2:])
