"""Which compiler this process runs: its own source, as it was imported, and the libraries beneath it."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

import jax
import jaxlib
import llvmlite
import ml_dtypes
import numpy as np


def _modules(folder: Traversable) -> Iterator[Traversable]:
    for own in sorted(folder.iterdir(), key=lambda own: own.name):
        if own.name.endswith(".py"):
            yield own
        elif own.name.isidentifier() and own.name != "__pycache__" and own.is_dir():
            yield from _modules(own)


def _stamps() -> list[tuple[int, int]]:
    return [(own.st_ctime_ns, own.st_size) for own in (file.stat() for file in _FILES if isinstance(file, Path))]


def _name() -> str:
    libraries = [sys.version, *(own.__version__ for own in (jax, jaxlib, llvmlite, ml_dtypes, np))]
    digest = hashlib.sha256(repr(libraries).encode())
    for file in _FILES:
        digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def is_current() -> bool:
    """Whether no file has changed since. Some modules are imported late, and would then be another compiler's."""
    try:
        return _stamps() == _STAMPS
    except OSError:
        return False


_FILES = [file for package in ("intent", "lowering") for file in _modules(resources.files(package))]
_STAMPS = _stamps()
NAME = _name() if _FILES else None
"""None for an installation without source."""
