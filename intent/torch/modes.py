"""A function mode for a part of a model."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


@contextlib.contextmanager
def inside(modules: Iterable[torch.nn.Module], mode: TorchFunctionMode) -> Iterator[None]:
    """Turns the mode on whenever this thread runs one of the modules."""
    thread, entered = threading.get_ident(), contextlib.ExitStack()

    def enter(*_: Any) -> None:
        if threading.get_ident() == thread:
            entered.enter_context(mode)

    def leave(*_: Any) -> None:
        if threading.get_ident() == thread:
            entered.close()

    with entered, contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        yield
