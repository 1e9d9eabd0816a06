"""A language model's own loss, with no logits kept."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from intent.torch.logits import Logits, refusal
from intent.torch.modes import inside
from intent.torch.transformers_packing import IGNORED, without_padding
from lowering.errors import IntentError


class _Deferring(TorchFunctionMode):
    """Gives `Logits` for each linear layer that has one result for each word."""

    def __init__(self, words: int) -> None:
        super().__init__()
        self.words, self.has_deferred = words, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear and (args[1] if args[1:] else kwargs["weight"]).shape[:-1] == (self.words,):
            self.has_deferred = True
            return Logits.linear(*args, **kwargs)
        return function(*args, **kwargs)


def _check(input_ids: Any, attention_mask: Any, labels: Any) -> None:
    for name, tensor in (("input_ids", input_ids), ("attention_mask", attention_mask), ("labels", labels)):
        if not isinstance(tensor, torch.Tensor) and (tensor is not None or name == "input_ids"):
            raise IntentError(f"'{name}' must be a tensor, but it is a {type(tensor).__name__}")
    if input_ids.ndim != 2 or not input_ids.numel():
        raise IntentError(f"'input_ids' must be [B, N], with a token or more, but its shape is {list(input_ids.shape)}")
    if input_ids.is_meta:
        raise IntentError("'input_ids' is on meta, but the loss needs its values: move it to the model's device")
    for name, tensor in (("attention_mask", attention_mask), ("labels", labels)):
        if tensor is not None and tensor.shape != input_ids.shape and (name, tensor.ndim) != ("attention_mask", 4):
            raise IntentError(f"'{name}' has the shape {list(tensor.shape)}, but 'input_ids' {list(input_ids.shape)}")
        if tensor is not None and tensor.device != input_ids.device:
            raise IntentError(f"'{name}' is on {tensor.device}, but 'input_ids' is on {input_ids.device}")


@torch.compiler.disable
def causal_lm_loss(
    model: torch.nn.Module,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    labels: torch.Tensor | None = None,
    **inputs: Any,
) -> torch.Tensor:
    """`model(input_ids, attention_mask, labels=labels, **inputs).loss` for a model of `transformers`, with no logits.

    Without `labels` they are `input_ids`, with the padding ignored. `docs/transformers.md` describes it.
    """
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    core: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if core is None or (head := core.get_output_embeddings()) is None:
        raise IntentError(f"'model' must be a model of transformers with a language head, not {type(model).__name__}")
    _check(input_ids, attention_mask, labels)
    padding = attention_mask if attention_mask is not None and attention_mask.ndim == 2 else None
    if labels is None:
        labels = input_ids if padding is None else input_ids.masked_fill(padding == 0, IGNORED)
    batch: dict[str, Any] = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
    if padding is not None and inputs.keys() <= {"num_items_in_batch"}:
        batch = without_padding(model, core, input_ids, padding, labels) or batch

    mode = _Deferring(getattr(head, "out_features", None) or core.config.get_text_config().vocab_size)
    with inside([head], mode):
        loss = model(**batch, **{"use_cache": False, **inputs, "return_dict": True}).loss
    if not mode.has_deferred:
        raise refusal(f"they do not come from a linear layer in the model's head, a {type(head).__name__}")
    return loss
