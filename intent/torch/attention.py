"""Attention on tensors [batch, heads, length, width], with one program for each bucket of lengths."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from intent.torch import padded
from intent.torch.decoding import decoded
from intent.torch.direct import KernelFamily
from intent.torch.dispatch import operator
from intent.torch.exchange import TensorSpec, autocast_dtype, common_device
from intent.torch.families import Forms
from intent.torch.padded import Variant
from intent.torch.programs import Tensors, named
from lowering.backends.native.launcher import obstacle
from lowering.errors import IntentError

_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
_ALWAYS = "query", "key", "value", "bounds", "factors"
_PLAIN = torch.Tensor, torch.nn.Parameter
_UNTRANSPOSED = False, False, False


def _results(forms: Forms) -> list[TensorSpec]:
    return [TensorSpec((*forms[0].shape[:3], forms[2].shape[3]), forms[0].dtype)]


class _Attention(KernelFamily):
    def __init__(self, variant: Variant, is_dynamic: bool) -> None:
        bucket = functools.partial(padded.bucket_of, variant, is_dynamic)
        super().__init__([f"'{name}'" for name in variant.inputs], bucket, _results)
        self.variant = variant

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        """A compiled graph decodes as eager code does."""
        variant, (query, key, value, bounds, factors, *rest) = self.variant, tensors
        if variant.transposed == _UNTRANSPOSED and self.device_of(tensors).type == "cpu":
            _check(query, key, value)
            others = dict(zip(variant.inputs[len(_ALWAYS) :], rest))
            _check_others(others, query.shape[0], query.shape[1], query.shape[2], key.shape[2])
            if (output := decoded(variant, query, key, value, bounds.tolist(), factors.tolist(), others)) is not None:
                return [output]
        return super().run(tensors)


_families: dict[tuple[Variant, bool], _Attention] = {}
"""A name does not keep its program alive, so of two threads that make one, both must take the first."""


@torch.compiler.assume_constant_result
def _program_name(platform: str, *variant: Any) -> str:
    """Only native code takes arrays of any length. Elsewhere padding is what saves a compilation."""
    key = Variant(*variant), platform == "cpu" and not obstacle()
    return (_families.get(key) or _families.setdefault(key, _Attention(*key))).name


def is_attention(function: Any, args: Sequence[Any]) -> bool:
    """Whether a call that a function mode sees is the one that `attention` makes. `Variant` lists its inputs."""
    return function is operator and isinstance(named(args[0]), _Attention)


def are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether they lie on a CPU, and nothing of PyTorch's would take note of an operator's call on them."""
    is_watched = (
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch.overrides.has_torch_function(tensors)
    )
    if is_watched:
        return False
    has_gradients = torch.is_grad_enabled()
    for tensor in tensors:
        if (
            type(tensor) not in _PLAIN
            or not tensor.is_cpu
            or (has_gradients and tensor.requires_grad)
            or tensor.is_neg()
            or tensor._is_zerotensor()  # it has no memory
        ):
            return False
    return True


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """As `torch.autocast` casts the operands of a matrix product."""
    dtype = autocast_dtype(tensor)
    return (
        tensor if dtype is None or tensor.dtype == torch.float64 or not tensor.is_floating_point() else tensor.to(dtype)
    )


def _check(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    dtype, (B, H, _, D), (_, _, K, width) = query.dtype, query.shape, key.shape
    if dtype not in _FLOATS:
        raise IntentError(f"'query' must hold floats of 16, 32 or 64 bits, but it holds {dtype}")
    if width != D:
        raise IntentError(f"'key' has the width {width}, but 'query' has {D}")
    for name, tensor in (("key", key), ("value", value)):
        sequences, heads, length, _ = tensor.shape
        if tensor.dtype != dtype:
            raise IntentError(f"'{name}' holds {tensor.dtype}, but 'query' holds {dtype}: cast them to one type")
        if sequences != B and sequences != 1:
            raise IntentError(f"'{name}' has {sequences} sequences, but 'query' has {B}")
        if heads != H and (heads == 0 or H % heads):
            raise IntentError(f"'query' has {H} heads, which is no multiple of the {heads} of '{name}'")
        if length != K:
            raise IntentError(f"'{name}' has the length {length}, but 'key' has {K}")


def _check_others(others: Mapping[str, torch.Tensor], B: int, H: int, Q: int, K: int) -> None:
    shapes = {"key_valid": (B, 1, 1, K), "query_ids": (B, Q), "key_ids": (B, K), "mask": (B, H, Q, K), "sinks": (H,)}
    for name, tensor in others.items():
        shape, stretching = shapes.get(name, ()), 4 if name == "mask" else name != "sinks"
        fits = [own == full or (own == 1 and k < stretching) for k, (own, full) in enumerate(zip(tensor.shape, shape))]
        if tensor.ndim != len(shape) or not all(fits):
            raise IntentError(f"'{name}' has the shape {list(tensor.shape)}, which does not fit {list(shape)}")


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
    if torch._C._is_any_autocast_enabled():
        query, key, value, mask = (
            autocast(query),
            autocast(key),
            autocast(value),
            mask if mask is None else autocast(mask),
        )
    _check(query, key, value)
    (B, H, Q, D), K = query.shape, key.shape[2]
    if H == 0:
        key, value = key[:, :0], value[:, :0]
    others = {}
    if key_valid is not None:
        others["key_valid"] = key_valid.bool()[:, None, None]
    if segments is not None:
        others["query_ids"], others["key_ids"] = segments
    if mask is not None:
        others["mask"] = mask
    if sinks is not None:
        others["sinks"] = sinks
    if others:
        _check_others(others, B, H, Q, K)
    if dropout > 0:
        others["seed"] = torch.randint(-(1 << 31), 1 << 31, (), dtype=torch.int32, device=query.device)

    before, after = window[0], 0 if causal else window[1]
    bounds = [0 if before is None else offset - before, 0 if after is None else offset + after]
    factors = [(D**-0.5 if D > 0 else 1.0) if scale is None else scale, 1.0 if softcap is None else softcap, dropout]
    names, flags = (*_ALWAYS, *others), (before is not None, after is not None, softcap is not None)
    tensors = query, key, value, *others.values()
    if are_plain(tensors):
        output = decoded(Variant(names, _UNTRANSPOSED, *flags), query, key, value, bounds, factors, others)
        if output is not None:
            return output

    device = common_device([f"'{name}'" for name in (*_ALWAYS[:3], *others)], tensors)
    transposed = _is_transposed(query), _is_transposed(key), _is_transposed(value)
    inputs = [x.transpose(1, 2) if own else x for x, own in zip(tensors, transposed)]
    inputs.append(torch.tensor(bounds, dtype=torch.int32, device=device))
    # In a product a float stays an input of a graph. `torch.tensor` would make Dynamo trace again, for its value.
    one = torch.ones((), dtype=torch.promote_types(query.dtype, torch.float32), device=device)
    inputs.append(torch.stack([one * factor for factor in factors]))
    (output,) = operator(_program_name(device.type, names, transposed, *flags), [*inputs, *others.values()])
    return output.transpose(1, 2) if transposed[0] else output
