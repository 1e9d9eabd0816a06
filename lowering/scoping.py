"""Changing an object for the length of a `with` block."""

from __future__ import annotations

from typing import Any


class assigned:
    """The attributes have these values inside, and their earlier ones afterwards. A generator would be slower."""

    def __init__(self, owner: object, **values: Any) -> None:
        self.owner, self.values = owner, values

    def __enter__(self) -> None:
        self.saved = {name: getattr(self.owner, name) for name in self.values}
        vars(self.owner).update(self.values)

    def __exit__(self, *error: object) -> None:
        vars(self.owner).update(self.saved)
