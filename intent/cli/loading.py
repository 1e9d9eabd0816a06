"""Finds the kernel or the plan that a command names."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import io
import linecache
import os
import re
import sys
from pathlib import Path
from types import ModuleType

from intent.files import read_bytes, read_text, split_member
from intent.kernels import Kernel
from intent.plans import Plan, parse_plan
from intent.runtime.signature import nearest
from lowering.errors import IntentError, Source

FOLDERS: set[str] = set()
"""Where the user's code came from: an exception raised there is the user's, and needs no traceback."""


def _python_text(path: Path) -> str:
    try:
        return importlib.util.decode_source(read_bytes(path))
    except (SyntaxError, UnicodeDecodeError):
        return read_text(path)


def _run_file(path: Path) -> ModuleType:
    """Imports a file under a name of its own, so that it shadows no module and its `__main__` part stays idle."""
    file = os.path.abspath(path)
    text = re.sub(r"\r\n?", "\n", _python_text(path))
    # With no time stamp the entry stays: errors and the tracer read the very text that ran.
    linecache.cache[file] = len(text), None, io.StringIO(text).readlines(), file
    try:
        code = compile(text, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        source = Source(file, getattr(error, "lineno", None) or 1)
        raise IntentError(f"{type(error).__name__}: {getattr(error, 'msg', error)}", source) from None
    module = ModuleType(f"intent_file_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}")
    module.__file__ = file
    sys.modules[module.__name__] = module
    folder = os.path.dirname(file)
    FOLDERS.add(os.path.join(folder, ""))
    sys.path += [] if folder in sys.path else [folder]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # the standard output may be JSON
            exec(code, vars(module))
    except SystemExit:
        raise IntentError(
            f"'{path}' exits when it is imported: put its script under `if __name__ == '__main__':`"
        ) from None
    return module


def _is_module(name: str) -> bool:
    try:
        return all(part.isidentifier() for part in name.split(".")) and importlib.util.find_spec(name) is not None
    except ImportError:
        return False


def _kernel_of(module: ModuleType, where: str, name: str | None) -> Kernel:
    kernels = {key: value for key, value in vars(module).items() if isinstance(value, Kernel)}
    if name is None and len(set(kernels.values())) == 1:
        return next(iter(kernels.values()))
    if name is None:
        raise IntentError(f"name a kernel, as in {where}:KERNEL; there are: {', '.join(kernels) or 'none'}")
    if name not in kernels:
        problem = (
            f"'{name}' in {where} is not marked @intent.kernel"
            if name in vars(module)
            else f"{where} has no kernel '{name}'"
        )
        raise IntentError(f"{problem}; {nearest(name, kernels)}")
    return kernels[name]


def load(spec: str) -> Kernel | Plan:
    """`FILE.py:KERNEL`, `module:KERNEL`, either without the name if it has one kernel, or a plan's file."""
    path, name = split_member(spec)
    module, _, inner = spec.partition(":")
    if not path.is_file() and path.suffix != ".py" and _is_module(module):
        return _kernel_of(importlib.import_module(module), module, inner or None)
    if name is None and path.suffix.lower() != ".py":
        return parse_plan(read_text(path), str(path))
    return _kernel_of(_run_file(path), str(path), name)
