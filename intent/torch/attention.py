"""Attention on tensors [batch, heads, length, width], with one program for each bucket of lengths."""

from __future__ import annotations

import torch

from intent.torch.dispatch import operator
from intent.torch.exchange import common_device
from intent.torch.padded import program_name
from lowering.errors import IntentError

_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """As `torch.autocast` casts the operands of a matrix product."""
    kind = tensor.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensor
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if is_eligible else tensor


def _check(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    if query.dtype not in _FLOATS:
        raise IntentError(f"'query' must hold floats of 16, 32 or 64 bits, but it holds {query.dtype}")
    for name, tensor in (("key", key), ("value", value)):
        if tensor.dtype != query.dtype:
            raise IntentError(f"'{name}' holds {tensor.dtype}, but 'query' holds {query.dtype}: cast them to one type")
        heads, shared = query.shape[1], tensor.shape[1]
        if heads != shared and (shared == 0 or heads % shared):
            raise IntentError(f"'query' has {heads} heads, which is no multiple of the {shared} of '{name}'")
    if key.shape[3] != query.shape[3]:
        raise IntentError(f"'key' has the width {key.shape[3]}, but 'query' has {query.shape[3]}")
    if value.shape[2] != key.shape[2]:
        raise IntentError(f"'value' has the length {value.shape[2]}, but 'key' has {key.shape[2]}")


def _fitting(name: str, tensor: torch.Tensor, *shape: int, stretching: int = 1) -> torch.Tensor:
    """The first axes, as many as are `stretching`, may have the length 1."""
    pairs = enumerate(zip(tensor.shape, shape))
    if tensor.ndim != len(shape) or not all(own == full or (own == 1 and k < stretching) for k, (own, full) in pairs):
        raise IntentError(f"'{name}' has the shape {list(tensor.shape)}, which does not fit {list(shape)}")
    return tensor


def _is_transposed(tensor: torch.Tensor) -> bool:
    """Whether its heads lie side by side, as a linear layer leaves them."""
    return not tensor.is_contiguous() and tensor.transpose(1, 2).is_contiguous()


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    offset: int = 0,
    window: tuple[int | None, int | None] = (None, None),
    key_valid: torch.Tensor | None = None,
    segments: tuple[torch.Tensor, torch.Tensor] | None = None,
    mask: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Of `query` [B, H, Q, D] over `key` [B, HK, K, D] and `value` [B, HK, K, DV]. A row that sees nothing gives 0.

    Query i stands at `i + offset` among the keys. It sees those that all of these allow: `causal`; the `window` of so
    many keys before and after it; `key_valid` [B, K]; equal ids in `segments`, [B, Q] and [B, K]; and a boolean `mask`
    that broadcasts to [B, H, Q, K]. A mask of floats is added to the scores, after the `softcap`. `sinks` [H] are the
    scores of one more key, whose value is 0. Dropout draws its seed from PyTorch's generator.
    """
    query, key, value = autocast(query), autocast(key), autocast(value)
    _check(query, key, value)
    (B, H, Q, D), K = query.shape, key.shape[2]
    if H == 0:
        key, value = key[:, :0], value[:, :0]
    others = {}
    if key_valid is not None:
        others["key_valid"] = _fitting("key_valid", key_valid, B, K).bool()
    if segments is not None:
        others["query_ids"] = _fitting("segments[0]", segments[0], B, Q)
        others["key_ids"] = _fitting("segments[1]", segments[1], B, K)
    if mask is not None:
        others["mask"] = autocast(_fitting("mask", mask, B, H, Q, K, stretching=4))
    if sinks is not None:
        others["sinks"] = _fitting("sinks", sinks, H, stretching=0)
    device = common_device(
        ["'query'", "'key'", "'value'", *[f"'{x}'" for x in others]], [query, key, value, *others.values()]
    )
    if dropout:
        others["seed"] = torch.randint(-(1 << 31), 1 << 31, (), dtype=torch.int32, device=device)

    before, after = window[0], 0 if causal else window[1]
    bounds = [B, Q, K, 0 if before is None else offset - before, 0 if after is None else offset + after]
    factors = [torch.sym_max(D, 1) ** -0.5 if scale is None else scale, softcap or 1.0, dropout]
    transposed = _is_transposed(query), _is_transposed(key), _is_transposed(value)
    inputs = [x.transpose(1, 2) if own else x for x, own in zip((query, key, value), transposed)]
    inputs.append(torch.tensor(bounds, dtype=torch.int32, device=device))
    inputs.append(torch.tensor(factors, dtype=torch.promote_types(query.dtype, torch.float32), device=device))
    names = "query", "key", "value", "bounds", "factors", *others
    name = program_name(names, transposed, before is not None, after is not None, softcap is not None)
    (output,) = operator(name, [*inputs, *others.values()])
    return output.transpose(1, 2) if transposed[0] else output
