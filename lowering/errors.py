"""Errors that point at the user's source line."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class IntentError(ValueError):
    """A program, an argument or a file that Intent cannot accept."""

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.source = source

    def __str__(self) -> str:
        if self.source is None:
            return self.message
        text = self.source.text
        return f"{self.source}: {self.message}" + (f"\n    {text}" if text else "")


class Unsupported(IntentError):
    """A valid program that one back end cannot run."""


class Unavailable(Unsupported):
    """A back end that does not work on this machine, or whose compiler rejects what it was given."""


class TooLarge(Unavailable):
    """A kernel that was estimated to fit its device, and does not once it is compiled."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise IntentError(message)
