"""A padded batch as packed documents, so that the model does no work for padding."""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from intent.torch.attention import is_attention
from intent.torch.influence import Influence
from intent.torch.modes import inside
from intent.torch.transformers_attention import NAME
from lowering.thresholds import PIECES

IGNORED = -100
_ROW_TOKENS = 2048
"""In a row, unless few sequences would fill it. Longer rows waste less, but their masks take quadratic time."""
_TRIED: weakref.WeakKeyDictionary[torch.nn.Module, dict[bool, tuple[object, bool]]] = weakref.WeakKeyDictionary()


def _sources(lengths: list[int], width: int) -> torch.Tensor:
    """For each place in the packed rows, the token of the flattened batch that goes there, or -1 for a filler."""
    count = math.ceil(sum(lengths) / max(_ROW_TOKENS, PIECES * width))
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


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.dropout:
            return args[0]
        if is_attention(function, args):
            query, key, value, bounds, factors, *others = args[1]
            args = args[0], [query, key, value, bounds, functional.pad(factors[:2], (0, 1)), *others]
        return function(*args, **kwargs or {})


def _agrees_when_packed(model: torch.nn.Module, words: int, device: torch.device) -> bool:
    """Tries a batch of eight tokens in both ways."""
    input_ids = (torch.arange(1, 9, device=device) * words // 11).view(2, 4)
    mask = torch.arange(8, device=device).view(2, 4) < 7
    labels, sources = input_ids.masked_fill(~mask, IGNORED), _sources([4, 3], 4)
    run = functools.partial(model, use_cache=False, return_dict=True)
    inputs, numbering = _packed(input_ids, labels, sources), _Numbering()
    state = [(buffer, buffer.clone()) for buffer in model.buffers() if buffer.is_floating_point()]
    padded = run(input_ids=input_ids, attention_mask=mask.long(), labels=labels)
    if not all(torch.equal(*pair) for pair in state):  # it keeps statistics of its tokens
        return False
    influence = Influence((sources < 0) | (sources >= 4))  # all around the first sequence
    with inside([own for own in model.modules() if hasattr(own, "is_causal")], numbering), influence:  # in attention
        packed = run(**inputs)
    if numbering.has_numbered or padded.logits.shape[:-1] != mask.shape or packed.logits.shape[:-1] != sources.shape:
        return False
    expected = padded.logits.flatten(0, 1)[:7]
    error = (packed.logits[0, 1:] - expected).abs().max().float()
    rounding = max(1e-4, 2 * torch.finfo(expected.dtype).eps) * expected.abs().max()
    if not (error <= rounding and (packed.loss - padded.loss).abs() <= 2 * error + 1e-5 * padded.loss):
        return False
    reached = influence.shadow(packed.logits).isnan().any(-1).cpu()
    return torch.equal(reached, influence.marked) and not influence.has_escaped


def _may_be_packed(model: torch.nn.Module, core: Any, device: torch.device) -> bool:
    """It is tried again whenever its layers, their modes, their hooks or its loss function have changed."""
    layers = [(type(x), x.training, *x._forward_pre_hooks, *x._forward_hooks) for x in model.modules()]
    setup, tried = (layers, id(vars(core).get("_loss_function")), device), _TRIED.setdefault(model, {})
    if model.training not in tried or tried[model.training][0] != setup:
        generators = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
        with generators, torch.no_grad(), _WithoutDropout():
            try:
                agrees = _agrees_when_packed(model, core.config.get_text_config().vocab_size, device)
            except Exception:  # it may take only batches like the caller's; any other fault shows on that batch too
                agrees = False
        tried[model.training] = setup, agrees
    return tried[model.training][1]


def without_padding(
    model: torch.nn.Module, core: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor
) -> dict[str, torch.Tensor] | None:
    """Inputs with the same loss, or None where the batch must stay as it is. `core` is `model` without its wrappers."""
    # Before the batch is looked at, so that the processes of a distributed run all make the same calls.
    if not _declares_packing(core) or not _may_be_packed(model, core, input_ids.device):
        return None
    real = attention_mask.bool()
    is_padded_on_the_right = real.any() and not real.all() and not (real[:, 1:] & ~real[:, :-1]).any()
    if not is_padded_on_the_right or (labels.to(real.device)[~real] != IGNORED).any():
        return None
    sources = _sources(real.sum(1).tolist(), real.shape[1])
    return _packed(input_ids, labels, sources) if sources.numel() <= real.numel() else None
