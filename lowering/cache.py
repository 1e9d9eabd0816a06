"""What compiling has made, kept on disk for later processes. A cache that does not work only costs time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_MOST_BYTES = 1 << 28
_PATIENCE_SECONDS = 1
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    if chosen := os.environ.get("INTENT_CACHE"):
        return Path(chosen)
    usual = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "intent")


@functools.lru_cache(maxsize=1)
def _opened(folder: Path) -> Any:
    """It holds code that will be run, so nobody else may be able to write there."""
    import diskcache

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    return diskcache.Cache(str(folder), timeout=_PATIENCE_SECONDS, size_limit=_MOST_BYTES)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def remembered(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives. The key must name everything that could change it."""
    folder, key = cache_folder() / "kernels", hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(Exception):  # damaged, locked, or not ours
        entry = _opened(folder).get(key, b"")
        if entry[:_DIGEST_BYTES] == _digest(key, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    content = make()
    with contextlib.suppress(Exception):  # or unwritable
        _opened(folder).set(key, _digest(key, content) + content)
    return content
