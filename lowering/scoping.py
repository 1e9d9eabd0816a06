"""Changing an object for the length of a `with` block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def assigned(owner: object, **values: Any) -> Iterator[None]:
    """The attributes have these values inside, and their earlier ones afterwards."""
    saved = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(saved)
