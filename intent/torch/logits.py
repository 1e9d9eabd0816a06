"""Logits that are never computed: a tensor that notes what is done to it, until a cross-entropy is taken of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import torch
from torch.nn import functional

from intent.nn.losses import padded_cross_entropy
from intent.torch.attention import autocast
from intent.torch.wrapping import wrap
from lowering.buckets import bucket
from lowering.errors import IntentError

_FEWEST_TOKENS = 1024
"""Fewer share its bucket: blocks of ignored tokens are skipped."""
_losses = wrap(jax.jit(padded_cross_entropy, static_argnames=("softcap", "smoothing")))


def refusal(what: str) -> IntentError:
    return IntentError(f"the loss cannot be had without the logits, since {what}: use model(..., labels=labels).loss")


@dataclass(frozen=True)
class _Formula:
    """`scale * (x @ weight.T + bias)`; with a `cap`, that times the `tanh` of this."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None

    def scaled(self, factor: Any) -> _Formula:
        return replace(self, x=self.x * factor, bias=None if self.bias is None else self.bias * factor)

    def affine(self, operation: str) -> _Formula:
        """The same with a scale of 1."""
        if self.cap is not None:
            raise refusal(f"the model {operation} them after a tanh")
        return self if self.scale == 1 else replace(self.scaled(self.scale), scale=1.0)

    def for_words(self, other: Any) -> torch.Tensor:
        """An operand that is the same for every token, as [V]."""
        if not isinstance(other, torch.Tensor):
            return self.weight.new_full(self.weight.shape[:1], other)
        if isinstance(other, Logits) or other.ndim > self.x.ndim or math.prod(other.shape[:-1]) != 1:
            raise refusal(f"the model combines them with a tensor of the shape {list(other.shape)}")
        return other.reshape(-1).expand(len(self.weight))


def _times(own: _Formula, other: Any) -> _Formula:
    if not isinstance(other, torch.Tensor):
        return replace(own, scale=own.scale * other) if own.cap is None else replace(own, cap=own.cap * other)
    own, factors = own.affine("multiplies a tensor by"), own.for_words(other)
    if other.numel() == 1:
        return own.scaled(other.reshape(()))
    return replace(own, weight=own.weight * factors[:, None], bias=None if own.bias is None else own.bias * factors)


def _plus(own: _Formula, other: Any) -> _Formula:
    own = own.affine("adds to")
    if isinstance(other, Logits) and other.shape == (*own.x.shape[:-1], len(own.weight)):  # as of a low-rank adapter
        added = other.formula.affine("adds to")
        own = replace(own, x=torch.cat([own.x, added.x], -1), weight=torch.cat([own.weight, added.weight], -1))
        return own if added.bias is None else _plus(own, added.bias)
    return replace(own, bias=own.for_words(other) if own.bias is None else own.bias + own.for_words(other))


def _tanh(own: _Formula) -> _Formula:
    if own.cap is not None:
        raise refusal("the model takes their tanh twice")
    return replace(own, cap=1.0)


def _cast(method: str, own: _Formula, *args: Any, **kwargs: Any) -> _Formula:
    like = getattr(own.x.new_empty(0, dtype=own.dtype), method)(*args, **kwargs)
    if not like.is_floating_point():
        raise refusal(f"the model casts them to {like.dtype}")
    return replace(own, dtype=like.dtype)


def _reshaped(method: str, own: _Formula, *args: Any, **kwargs: Any) -> _Formula:
    like = torch.empty(*own.x.shape[:-1], len(own.weight), device="meta")
    *tokens, words = getattr(like, method)(*args, **kwargs).shape
    if words != len(own.weight):
        raise refusal(f"the model gives them the shape {[*tokens, words]}")
    return replace(own, x=own.x.reshape(*tokens, own.x.shape[-1]))


def _indexed(own: _Formula, index: Any) -> _Formula:
    index = index if isinstance(index, tuple) else (index,)
    axes = sum(x.ndim if getattr(x, "dtype", None) == torch.bool else x is not None for x in index)
    if axes < own.x.ndim and not any(x is ... for x in index):
        return replace(own, x=own.x[index])
    if not isinstance(words := index[-1], slice):
        raise refusal("the model picks words out of them")
    bias = None if own.bias is None else own.bias[words]
    weight = own.weight if words == slice(None) else own.weight[words]
    return replace(own, x=own.x[(*index[:-1], slice(None))], weight=weight, bias=bias)


def _cross_entropy(
    own: _Formula, target: torch.Tensor, *, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
) -> torch.Tensor:
    if unknown := [name for name, value in others.items() if value is not None]:
        raise refusal(f"the model's cross-entropy has a '{unknown[0]}'")
    if reduction not in ("mean", "sum", "none"):
        raise IntentError(f"'reduction' must be 'mean', 'sum' or 'none', but got {reduction!r}")
    if own.x.ndim != 2 or target.shape != own.x.shape[:1] or target.is_floating_point():
        found = f"{target.dtype}{list(target.shape)}"
        raise IntentError(f"the loss needs one integer of 'labels' for each of {list(own.x.shape[:-1])}, not {found}")
    counted = (target != ignore_index).to(own.x.device)
    labels, words = target.to(own.x.device)[counted], len(own.weight)
    if len(outside := labels[(labels < 0) | (labels >= words)]):
        raise IntentError(f"'labels' holds {int(outside[0])}, but the model has {words} words, numbered from 0")

    own = replace(own, x=own.x[counted])
    if not math.isclose(scale := own.scale * (1 if own.cap is None else own.cap), 1):
        own = own.scaled(scale)
    padding = max(bucket(len(labels)), _FEWEST_TOKENS) - len(labels)
    losses = _losses(
        functional.pad(own.x, (0, 0, 0, padding)),
        own.weight,
        functional.pad(labels.int(), (0, padding), value=-100),
        bias=own.bias,
        softcap=abs(own.cap) if own.cap else None,
        smoothing=float(label_smoothing),
    )[: len(labels)]
    if reduction == "none":
        return losses.new_zeros(target.shape).masked_scatter(counted, losses).to(own.dtype)
    return (losses.sum() if reduction == "sum" else losses.mean()).to(own.dtype)


_ARITHMETIC: dict[str, Callable[..., _Formula]] = {
    "add": _plus,
    "sub": lambda own, other: _plus(own, other * -1),
    "mul": _times,
    "div": lambda own, other: _times(own, 1 / other),
    "tanh": _tanh,
}
_RULES: dict[str, Callable[..., _Formula]] = {
    **_ARITHMETIC,
    **{f"{name}_": rule for name, rule in _ARITHMETIC.items()},
    **{name: functools.partial(_cast, name) for name in ("to", "float", "double", "half", "bfloat16", "type_as")},
    **{name: functools.partial(_reshaped, name) for name in ("view", "reshape", "flatten")},
    "__getitem__": _indexed,
    "clone": replace,
    "contiguous": replace,
}


class Logits(torch.Tensor):
    """The result of `functional.linear`, which can be scaled, capped, shifted, cast, sliced and reshaped."""

    formula: _Formula
    has_views: bool
    """Whether it is, or has, a view. A change in place would not reach the other."""

    def __new__(cls, formula: _Formula) -> Logits:
        shape = *formula.x.shape[:-1], len(formula.weight)
        logits = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=formula.dtype, device=formula.x.device)
        logits.formula, logits.has_views = formula, False
        return logits

    @classmethod
    def linear(cls, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Logits:
        if isinstance(input, Logits):
            raise refusal("they go through another linear layer")
        x = autocast(input)
        return cls(_Formula(x, autocast(weight), bias, x.dtype))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("add", "mul") and len(args) == 2 and not isinstance(args[0], Logits):
            args = args[::-1]
        if args and isinstance(logits := args[0], Logits):
            if function is functional.cross_entropy:
                return torch.compiler.disable(_cross_entropy)(logits.formula, *args[1:], **kwargs)
            if name in _RULES and not (kwargs and name.rstrip("_") in _ARITHMETIC):
                return logits._after(name, _RULES[name](logits.formula, *args[1:], **kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)  # its shape and the like are known; all else ends below

    def _after(self, name: str, formula: _Formula) -> Logits:
        if name.endswith("_") and name[:-1] in _ARITHMETIC:
            if self.has_views:
                raise refusal("the model changes a view of them in place")
            self.formula = formula
            return self
        result = Logits(formula)
        if name not in (*_ARITHMETIC, "clone"):
            if formula.x is self.formula.x and formula.dtype == self.dtype:
                return self
            self.has_views = result.has_views = self.has_views or formula.dtype == self.dtype
        return result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise refusal(f"the model applies {function} to them")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Logits({list(self.shape)})"
