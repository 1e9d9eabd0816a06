"""Which tokens a model computes from which others."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from intent.torch.attention import is_attention
from intent.torch.programs import named


def _has_floats(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and (x.is_floating_point() or x.is_complex())


def _memory(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata


def _attended(function: Any, name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Attention hands NaN on only to the queries that see such a token."""
    (query, key, value, *others), (_, *transposed) = inputs, named(name).variant.transposed
    keys = key.isnan().any(-1, keepdim=True)
    marked = value.isnan() | (keys if transposed[0] == transposed[1] else keys.transpose(1, 2))
    (seen,) = function(name, [torch.zeros_like(query), torch.zeros_like(key), marked.to(value.dtype), *others])
    return [seen.masked_fill((seen != 0) | query.isnan().any(-1, keepdim=True), torch.nan)]


class Influence(TorchDispatchMode):
    """Repeats each operator on *shadows* of its tensors, in which the embeddings of the marked tokens are NaN.

    That reaches all that is computed from them, even through weights that are still 0. The model sees no shadow.
    """

    def __init__(self, marked: torch.Tensor) -> None:
        super().__init__()
        self.marked, self.has_escaped = marked, False
        """Whether Python was given a number that they influence."""
        self._shadows: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        """A shadow is of a whole storage, so that views share it. The storage is kept, and with it its address."""

    def _has_shadow(self, x: Any) -> bool:
        return _has_floats(x) and _memory(x) in self._shadows

    def shadow(self, x: Any) -> Any:
        if not self._has_shadow(x):
            return x
        return x.new_empty(0).set_(self._shadows[_memory(x)][1], x.storage_offset(), x.shape, x.stride())

    def _writable(self, x: Any) -> Any:
        if not _has_floats(x):
            return x.clone() if isinstance(x, torch.Tensor) else x
        if not self._has_shadow(x):
            self._shadows[_memory(x)] = x.untyped_storage(), x.untyped_storage().clone()
        return self.shadow(x)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, given = kwargs or {}, tree_leaves((args, kwargs))
        if not any(map(self._has_shadow, given)):
            result = function(*args, **kwargs)
            if function is torch.ops.aten.embedding.default and result.shape[:-1] == self.marked.shape:
                self._writable(result).masked_fill_(self.marked[..., None].to(result.device), torch.nan)
            return result
        shadows, keywords = tree_map(self._writable if function._schema.is_mutable else self.shadow, (args, kwargs))
        found = _attended(function, *shadows) if is_attention(function, args) else function(*shadows, **keywords)
        result, known = function(*args, **kwargs), {_memory(x) for x in given if _has_floats(x)}
        for own, shadow in zip(tree_leaves(result), tree_leaves(found), strict=True):
            if _has_floats(own) and _memory(own) not in known:
                self._writable(own).copy_(shadow)
            self.has_escaped |= isinstance(shadow, float) and shadow != shadow
        return result
