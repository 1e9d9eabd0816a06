"""The masks of `transformers`, as a band around the diagonal and a few numbers for each token."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from intent.torch.dispatch import is_recording

_PAIRS_AT_ONCE = 1 << 20


class CompactMask(torch.Tensor):
    """Stands for eager attention's mask [B, 1, Q, K], and holds the arguments of `attention` that say the same.

    A model may compute with its mask, so any operation on this one is an operation on eager attention's.
    """

    arguments: dict[str, Any]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, device: Any, arguments: dict[str, Any]) -> CompactMask:
        mask = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.arguments = arguments
        return mask

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default and (mask := args[0]).is_unchanged():  # as checkpointing does
            return cls(mask.shape, mask.dtype, mask.device, mask.arguments)
        args, kwargs = tree_map_only(cls, lambda mask: mask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask({list(self.shape)}, {self.arguments})"

    def _written_out(self) -> torch.Tensor:
        visible = torch.ones(self.shape, dtype=torch.bool, device=self.device)
        before, after = self.arguments.get("window", (None, None))
        visible = visible if before is None else visible.triu(-before)
        visible = visible if after is None else visible.tril(after)
        if "segments" in self.arguments:
            query_ids, key_ids = self.arguments["segments"]
            visible &= query_ids[:, None, :, None] == key_ids[:, None, None]
        if "key_valid" in self.arguments:
            visible &= self.arguments["key_valid"][:, None, None]
        if "mask" in self.arguments:
            visible &= self.arguments["mask"]
        return additive(visible, self.dtype)

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        return self._written_out()

    def is_unchanged(self) -> bool:
        """Whether nothing was written into it, directly or through a view."""
        return "dense" not in vars(self) or torch.equal(self.dense, self._written_out())


def additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def _spans(visible: torch.Tensor) -> torch.Tensor | None:
    """Where the keys that each query sees start and end, stacked. None if there is a gap between some."""
    start = visible.view(torch.uint8).argmax(-1, keepdim=True).int()
    end = start + visible.sum(-1, keepdim=True, dtype=torch.int32)
    keys = torch.arange(visible.shape[-1], dtype=torch.int32, device=visible.device)
    return torch.stack([start, end])[..., 0] if torch.equal(visible, (start <= keys) & (keys < end)) else None


def _band_and_segments(start: torch.Tensor, end: torch.Tensor, keys: int) -> dict[str, Any] | None:
    """The arguments of `attention` under which the queries see just these spans [B, Q], if there are any."""
    queries = torch.arange(start.shape[1], device=start.device)
    before, after = int((queries - start).max()), int((end - 1 - queries).max())
    arguments = {"window": (before if start.any() else None, after if (end < keys).any() else None)}

    def fits(first: Any, last: Any) -> bool:
        starts, ends = (queries - before).clamp(min=first), (queries + after + 1).clamp(max=last)
        return bool(((start == starts) & (end == ends)).all())

    if fits(0, keys):
        return arguments
    # A segment begins where a query shares no key with the one before it, and is named by its first key.
    query_ids = torch.where(start >= functional.pad(end[:, :-1], (1, 0)), start, 0).cummax(1).values
    key_ids = start.new_full((len(start), keys), -1).scatter_(1, query_ids.long(), query_ids).cummax(1).values
    key_ids.masked_fill_(torch.arange(keys, device=end.device) >= end.amax(1, keepdim=True), keys)
    is_exact = fits(torch.searchsorted(key_ids, query_ids), torch.searchsorted(key_ids, query_ids, right=True))
    return arguments | {"segments": (query_ids, key_ids)} if is_exact else None


def _described(visible: Callable[[int, int], torch.Tensor], B: int, Q: int, K: int) -> dict[str, Any]:
    """`visible(first, count)` gives the mask of some queries. It is asked for a few at a time, so any rule will do."""
    step, parts = max(_PAIRS_AT_ONCE // (B * K), 1), []
    for first in range(0, Q, step):
        if (spans := _spans(visible(first, min(step, Q - first))[:, 0])) is None:
            return {"mask": visible(0, Q)}
        parts.append(spans.expand(2, B, -1))
    start, end = torch.cat(parts, 2)
    return _band_and_segments(start, end, K) or {"mask": visible(0, Q)}


@torch.compiler.disable
def compact_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **rule: Any,
) -> torch.Tensor:
    """For `AttentionMaskInterface`."""
    from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask, sdpa_mask

    rule |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False, "device": device}
    if is_recording() or torch.device(device).type == "meta":  # there are no values to describe for good
        lengths = batch_size, q_length, kv_length, q_offset, kv_offset
        return eager_mask(*lengths, attention_mask=attention_mask, dtype=dtype, **rule)

    def visible(first: int, count: int) -> torch.Tensor:
        mask: Any = sdpa_mask(batch_size, count, kv_length, q_offset + first, kv_offset, **rule)
        return (mask[:1] if mask.stride(0) == 0 else mask).bool()  # one serves all, if they are alike

    shape = batch_size, 1, q_length, kv_length
    if 0 in shape:
        return CompactMask(shape, dtype, device, {})
    if rule.get("mask_function") is causal_mask_function:
        arguments: dict[str, Any] = {"window": (None, int(q_offset - kv_offset))}
    else:
        arguments = _described(visible, batch_size, q_length, kv_length)
    if attention_mask is not None:
        padded: Any = prepare_padding_mask(attention_mask, kv_length, kv_offset)
        valid = padded[:, kv_offset : kv_offset + kv_length]
        if not valid.all():
            arguments["key_valid"] = valid.to(torch.bool, copy=True)
    return CompactMask(shape, dtype, device, arguments)
