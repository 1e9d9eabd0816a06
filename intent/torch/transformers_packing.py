"""A padded batch as packed documents, so that the model does no work for padding."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from intent.torch.modes import inside
from intent.torch.transformers_attention import NAME

IGNORED = -100
_ROW_TOKENS, _ROW_SEQUENCES = 2048, 4
"""A row holds about the greater of these. Longer ones waste less, but finding a row's mask takes quadratic time."""
_TRIED: weakref.WeakKeyDictionary[torch.nn.Module, tuple[list[type], bool]] = weakref.WeakKeyDictionary()


def _sources(lengths: list[int], width: int) -> torch.Tensor:
    """For each place in the packed rows, the token of the flattened batch that goes there, or -1 for a filler."""
    count = math.ceil(sum(lengths) / max(_ROW_TOKENS, _ROW_SEQUENCES * width))
    rows: list[list[int]] = [[] for _ in range(count)]
    for sequence in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        min(rows, key=len).extend(range(sequence * width, sequence * width + lengths[sequence]))
    longest = max(map(len, rows))
    return torch.tensor([[-1] * (longest + 1 - len(row)) + row for row in rows])


def _packed(input_ids: torch.Tensor, labels: torch.Tensor, sources: torch.Tensor) -> dict[str, torch.Tensor]:
    """A filler is a document of one token. It has the batch's last position, by which some rotary embeddings scale."""
    sources = sources.to(input_ids.device)
    positions = sources % input_ids.shape[1]
    labels = labels.to(input_ids.device).flatten()[sources].masked_fill((positions == 0) | (sources < 0), IGNORED)
    return {"input_ids": input_ids.flatten()[sources], "position_ids": positions, "labels": labels}


def _declares_packing(core: Any) -> bool:
    """Whether, by its own account, only attention looks from one token to another."""
    config = core.config.get_text_config()
    return (
        config._attn_implementation == NAME
        and core.is_backend_compatible()
        and not getattr(config, "output_router_logits", False)  # the experts' balance would count the fillers
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    )


class _Numbering(TorchFunctionMode):
    """Notices a layer that numbers a row's tokens itself. What it does with that may show only far along the row."""

    has_numbered = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_numbered |= function is torch.arange
        return function(*args, **kwargs or {})


@torch.no_grad()
def _agrees_when_packed(model: torch.nn.Module, words: int, device: torch.device) -> bool:
    """Tries a batch of eight tokens in both ways, without dropout."""
    input_ids = (torch.arange(1, 9, device=device) * words // 11).view(2, 4)
    mask = torch.arange(8, device=device).view(2, 4) < 7
    labels, sources = input_ids.masked_fill(~mask, IGNORED), _sources([4, 3], 4)
    settings = {"use_cache": False, "return_dict": True}
    modes = [(module, module.training) for module in model.modules()]
    numbering = _Numbering()
    try:
        for module, _ in modes:
            module.training = False
        padded = model(input_ids=input_ids, attention_mask=mask.long(), labels=labels, **settings)
        with inside([module for module, _ in modes if hasattr(module, "is_causal")], numbering):  # the attention layers
            packed = model(**_packed(input_ids, labels, sources), **settings)
    finally:
        for module, mode in modes:
            module.training = mode
    if numbering.has_numbered or padded.logits.shape[:-1] != mask.shape or packed.logits.shape[:-1] != sources.shape:
        return False
    expected = padded.logits.flatten(0, 1)[:7]
    error = (packed.logits[0, 1:] - expected).abs().max().float()
    rounding = max(1e-4, 2 * torch.finfo(expected.dtype).eps) * expected.abs().max()
    return bool(error <= rounding and (packed.loss - padded.loss).abs() <= 2 * error + 1e-5 * padded.loss)


def without_padding(
    model: torch.nn.Module, core: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor
) -> dict[str, torch.Tensor] | None:
    """Inputs with the same loss, or None where the batch must stay as it is. `core` is `model` without its wrappers."""
    if not _declares_packing(core):
        return None
    # Before the batch is looked at, so that the processes of a distributed run all make the same calls.
    layers = [type(module) for module in model.modules()]
    if model not in _TRIED or _TRIED[model][0] != layers:
        _TRIED[model] = layers, _agrees_when_packed(model, core.config.get_text_config().vocab_size, input_ids.device)
    real = attention_mask.bool()
    is_padded_on_the_right = real.any() and not real.all() and not (real[:, 1:] & ~real[:, :-1]).any()
    if not _TRIED[model][1] or not is_padded_on_the_right or (labels.to(real.device)[~real] != IGNORED).any():
        return None
    sources = _sources(real.sum(1).tolist(), real.shape[1])
    return _packed(input_ids, labels, sources) if sources.numel() <= real.numel() else None
