"""Whether `intent doctor` has seen Mosaic GPU kernels give right results on this machine's GPU.

No interpreter can check their barriers fully. A record holds for one GPU, one JAX and one text of the emitter.
"""

from __future__ import annotations

import functools
import hashlib
import os
from importlib import resources
from pathlib import Path

import jax

from lowering.cache import cache_folder


@functools.cache
def _name() -> str:
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    code = b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))
    return hashlib.sha256(f"{jax.__version__} {jax.local_devices()[0].device_kind}".encode() + code).hexdigest()[:24]


def _record() -> Path:
    return cache_folder() / "doctor" / f"mosaic-{_name()}"


def has_passed_here() -> bool:
    return os.path.exists(_record())


def record(has_passed: bool) -> None:
    if has_passed:
        _record().parent.mkdir(parents=True, exist_ok=True)
        _record().touch()
    else:
        _record().unlink(missing_ok=True)
