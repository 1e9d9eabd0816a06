"""`attn_implementation="intent"`."""

from __future__ import annotations

from typing import Any

import torch

from intent.torch.attention import attention
from intent.torch.transformers_masks import CompactMask, additive, compact_mask
from lowering.errors import IntentError

NAME = "intent"
_ADVICE = 'load the model with attn_implementation="eager"'
_FOR_OTHERS = frozenset({
    "cache_position", "deterministic", "ignore_index", "labels", "logits_to_keep", "max_length_k", "max_length_q",
    "num_items_in_batch", "output_hidden_states", "output_router_logits", "position_ids", "return_dict", "seq_idx",
    "shift_labels", "token_type_ids", "use_cache",
})  # fmt: skip
"""A model hands its keywords on to every layer. These say nothing about what attention computes."""


def _documents(name: str, bounds: torch.Tensor | None, sequences: int, length: int) -> torch.Tensor:
    """Each token's document, given where the documents start and end in the flattened batch."""
    count = sequences * length
    ends = bounds.tolist() if isinstance(bounds, torch.Tensor) and bounds.ndim == 1 else []
    if bounds is None or ends[:1] + ends[-1:] != [0, count] or ends != sorted(ends):
        raise IntentError(f"'{name}' must be a tensor that rises from 0 to the {count} tokens, but got {bounds}")
    tokens = torch.arange(count, device=bounds.device).view(sequences, length)
    return torch.searchsorted(bounds, tokens, right=True)


def _visible(mask: Any) -> dict[str, Any]:
    if isinstance(mask, CompactMask):
        return dict(mask.arguments) if mask.is_unchanged() else {"mask": mask.dense}
    if not isinstance(mask, torch.Tensor):
        raise IntentError(f"'attention_mask' must be a tensor, but it is a {type(mask).__name__}")
    if mask.ndim != 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        found = f"{mask.dtype}{list(mask.shape)}"
        raise IntentError(f"'attention_mask' must reach attention as booleans or floats [B, H, Q, K], not as {found}")
    return {"mask": mask}


@torch.compiler.disable
def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """For `AttentionInterface`. Where there is a mask, it holds `is_causal` and `sliding_window` already."""
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    if output_attentions:
        raise IntentError(f"'output_attentions' needs the attention weights, which Intent never builds: {_ADVICE}")
    for name, given in others.items():
        if given is not None and name not in _FOR_OTHERS:
            raise IntentError(
                f"{type(module).__name__} passes '{name}' to its attention, and Intent cannot honour it: "
                f"leave it out if it is your own argument, or {_ADVICE}"
            )
    if query.ndim != 4:
        raise IntentError(f"{type(module).__name__} has queries {list(query.shape)}, not [B, H, Q, D]: {_ADVICE}")

    (B, _, Q, _), K = query.shape, key.shape[2]
    if attention_mask is not None:
        arguments = _visible(attention_mask)
        if "mask" not in arguments and attention_mask.shape[2:] != (Q, K):
            arguments = {"mask": attention_mask.dense}  # it stretches, or `attention` refuses it
    elif sliding_window is not None and sliding_window < K:
        raise IntentError(f"{type(module).__name__} has a 'sliding_window', but no mask that places it: {_ADVICE}")
    else:
        arguments = {"causal": Q > 1 and (getattr(module, "is_causal", False) if is_causal is None else is_causal)}
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        ids = _documents("cu_seq_lens_q", cu_seq_lens_q, B, Q), _documents("cu_seq_lens_k", cu_seq_lens_k, B, K)
        # The mask's own segments are numbered from -1 to K, so the sum tells both numbers.
        pairs = zip(ids, arguments.get("segments", (0, 0)))
        arguments["segments"] = tuple(own.to(query.device) * (K + 2) + masked for own, masked in pairs)
    if position_bias is not None:
        mask = arguments.get("mask")
        if mask is not None and mask.dtype == torch.bool:
            mask = additive(mask, position_bias.dtype)
        arguments["mask"] = position_bias if mask is None else position_bias + mask

    sinks = s_aux if sinks is None else sinks
    output = attention(query, key, value, scale=scaling, softcap=softcap, sinks=sinks, dropout=dropout, **arguments)
    return output.transpose(1, 2).contiguous(), None


def register_transformers() -> None:
    """Makes `attn_implementation="intent"` work in `transformers`. `docs/transformers.md` describes it."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, compact_mask)
