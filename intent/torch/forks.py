"""JAX's threads do not survive a fork, so a child that used them would wait for ever."""

import os
import types

from lowering.errors import IntentError
from lowering.jax_internals import backends_are_initialized

_state = types.SimpleNamespace(had_started=False, is_stranded=False)

if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=lambda: setattr(_state, "had_started", _state.is_stranded or backends_are_initialized()),
        after_in_child=lambda: setattr(_state, "is_stranded", _state.had_started),
    )


def refuse_if_forked() -> None:
    if _state.is_stranded:
        raise IntentError(
            "a wrapped function cannot run in a process that was forked after JAX had started: "
            'start workers with "spawn", as in DataLoader(..., multiprocessing_context="spawn")'
        )
