"""JAX's types as the IR's."""

from __future__ import annotations

from typing import Any

from lowering.errors import Unsupported
from lowering.ir.types import FROM_NUMPY, DType


class NotImportable(Unsupported):
    """A primitive, or a use of one, that the IR has no spelling for."""


def dtype_of(dtype: Any) -> DType:
    if dtype not in FROM_NUMPY:
        raise NotImportable(f"Intent has no type for {dtype}")
    return FROM_NUMPY[dtype]
