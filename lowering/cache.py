"""What compiling has made, kept on disk for later processes. A cache that does not work only costs time.

joblib's store writes each entry under a name of its own and then renames it, so no process ever waits for another.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

_MOST_BYTES = 1 << 28
_MOST_ENTRIES = 1 << 13
_SHARDS = 32
"""Making room lists every entry of a store, so there are several small ones, each with its share of the limits."""
_DIGEST_BYTES = 32
WARNING_FILTERS = threading.Lock()
"""Whoever changes them holds this, since `catch_warnings` is not safe for threads."""


def cache_folder() -> Path:
    if chosen := os.environ.get("INTENT_CACHE"):
        return Path(chosen)
    try:
        return platformdirs.user_cache_path("intent", appauthor=False, opinion=False)
    except RuntimeError:  # a user with no home, as in some containers, gets a place where nothing can be stored
        return Path(os.devnull)


@contextlib.contextmanager
def _opened(name: str) -> Iterator[Any]:
    """The store for the entry of this name. It holds code that will be run, so nobody else may have access to it."""
    import joblib

    folder = cache_folder() / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(f"{folder} is not private")
    if found.st_mode & 0o077:  # it was copied, or joblib made it again after it was deleted
        folder.chmod(0o700)
    with WARNING_FILTERS, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="joblib")  # it would warn of each entry that it cannot write
        yield joblib.Memory(folder.absolute() / str(int(name, 16) % _SHARDS), verbose=0)


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def recalled(key: str) -> bytes | None:
    name = hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(Exception), _opened(name) as memory:  # absent, damaged, or not ours
        entry = memory.store_backend.load_item([name], verbose=0)
        if entry[:_DIGEST_BYTES] == _digest(name, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    return None


def keep(key: str, content: bytes) -> None:
    name = hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(Exception), _opened(name) as memory:  # unwritable, or not ours
        memory.store_backend.dump_item([name], _digest(name, content) + content, verbose=0)
        memory.reduce_size(_MOST_BYTES // _SHARDS, _MOST_ENTRIES // _SHARDS)


def remembered(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives. The key must name everything that could change it."""
    if (content := recalled(key)) is None:
        keep(key, content := make())
    return content
