"""Tracebacks that end at the user's code."""

from __future__ import annotations

import os
from types import TracebackType

from intent.tracing.rewriting import BLOCK
from intent.tracing.scopes import in_array_library, is_machinery
from intent.tracing.tensor import FOREIGN_FUNCTION
from lowering.errors import IntentError, Source


class Misuse(IntentError, TypeError):
    """Python's own complaint about a line of a kernel, such as a NumPy function given a traced value."""


def _entries(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def _is_users(entry: TracebackType) -> bool:
    return not is_machinery(entry.tb_frame.f_code.co_filename)


def misuse(error: TypeError) -> IntentError | None:
    """The error as Intent reports it, if it arose in a kernel's own line or in a library called from there."""
    entries = [entry for entry in _entries(error.__traceback__) if _is_users(entry)]
    own = [entry for entry in entries if not in_array_library(entry.tb_frame)]
    if isinstance(error, IntentError) or not own:
        return None
    message = str(error).partition("\n")[0]
    if own != entries or "ufunc" in message or "abstract array" in message:
        message = FOREIGN_FUNCTION
    source = Source(own[-1].tb_frame.f_code.co_filename, own[-1].tb_lineno)
    return Misuse(message, source).with_traceback(error.__traceback__)


class _UserFrames:
    """`with user_frames:` drops the compiler's frames from errors that are the user's to mend.

    A fault of the compiler itself keeps its frames, and so does everything when INTENT_TRACEBACK is "full".
    """

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None or os.environ.get("INTENT_TRACEBACK") == "full":
            return
        entries = _entries(traceback)
        if not isinstance(error, IntentError) and not (entries and _is_users(entries[-1])):
            return
        kept, is_block = None, False
        for entry in filter(_is_users, reversed(entries)):
            # The frame before a block is the same function, at the statement that holds the block.
            if not is_block:
                kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
            is_block = entry.tb_frame.f_code.co_qualname == BLOCK
        error.__traceback__ = kept


user_frames = _UserFrames()
