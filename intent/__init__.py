"""Intent: write what a kernel computes, and let the compiler tile it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from intent import language, nn, ops
    from intent.checking.check import check
    from intent.checking.report import Report
    from intent.fusing.fused import fuse
    from intent.kernels import Kernel, kernel
    from intent.plans import Plan, parse_plan
    from intent.tracing.functions import fn
    from lowering.errors import IntentError

__version__ = "0.1.0"
__all__ = [
    "IntentError", "Kernel", "Plan", "Report", "check", "fn", "fuse", "kernel", "language", "nn", "ops", "parse_plan",
]  # fmt: skip

# Names load on first use, so that the command line can answer `--help` without importing JAX.
_HOMES = {
    "IntentError": "lowering.errors",
    "Kernel": "intent.kernels",
    "Plan": "intent.plans",
    "Report": "intent.checking.report",
    "check": "intent.checking.check",
    "fn": "intent.tracing.functions",
    "fuse": "intent.fusing.fused",
    "kernel": "intent.kernels",
    "parse_plan": "intent.plans",
}


def __getattr__(name: str) -> Any:
    if name not in (*__all__, "torch"):  # `from intent import *` must not need PyTorch
        raise AttributeError(f"module 'intent' has no attribute '{name}'")
    if name not in _HOMES:
        return importlib.import_module(f"intent.{name}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
