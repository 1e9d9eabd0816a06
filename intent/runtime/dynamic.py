"""Which lengths of a call are dynamic."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax

from lowering.buckets import bucket
from lowering.options import Options

_ALONE = 2
"""Up to here, each length is a bucket of its own."""


def asked(symbols: Collection[str], sizes: Mapping[str, Any], dims: Collection[str]) -> dict[str, str]:
    """By the option `dynamic`, as `Signature.bucketed` takes them. A length that no input shows stays fixed."""
    return {symbol: symbol for symbol in symbols if symbol not in dims and sizes.get(symbol, 0) > _ALONE}


def is_free(options: Options) -> bool:
    """Whether lengths can be dynamic unasked. Only native code copies no array for that."""
    return options.backend in (None, "native") and jax.default_backend() == "cpu" and not options.target


def unasked(lengths: Collection[str], followers: Collection[str], sizes: Mapping[str, Any]) -> dict[str, str]:
    """The `lengths` that end no bucket. Equal ones share a symbol, with each other and with any of the `followers`."""
    leaders = {sizes[symbol]: symbol for symbol in reversed(list(lengths)) if bucket(sizes[symbol]) != sizes[symbol]}
    return {symbol: leaders[sizes[symbol]] for symbol in (*lengths, *followers) if sizes[symbol] in leaders}
