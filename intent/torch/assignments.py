"""`torch.compile` puts off assignments until its graph has run, so a function that JAX traces would not see them."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.source import NumpyTensorSource
from torch._dynamo.variables import NewGlobalVariable, PythonModuleVariable

from intent.torch.variables import value_at
from intent.tracing.scopes import ARRAY_LIBRARIES

_LIBRARIES = {*ARRAY_LIBRARIES, *sys.stdlib_module_names, "intent", "lowering"}


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(own) for own in code.co_consts if isinstance(own, types.CodeType)))


def _reachable(roots: list[Any], names: set[str]) -> Iterator[Any]:
    """All that these objects may read. Adds to `names` the globals and attributes that the user's code mentions."""
    seen, namespaces = set(), {}
    while roots:
        if id(value := roots.pop()) not in seen:
            seen.add(id(value))
            yield value
            if isinstance(value, types.FunctionType):
                roots += [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
                if _is_users(value.__globals__.get("__name__")):
                    names |= _names(value.__code__)
                    namespaces[id(value.__globals__)] = value.__globals__
            elif isinstance(value, types.ModuleType):
                if _is_users(value.__name__):
                    namespaces[id(vars(value))] = vars(value)
            elif isinstance(value, type):
                roots += [*vars(value).values(), *value.__bases__] if _is_users(value.__module__) else []
            elif not isinstance(value, torch.Tensor | types.FrameType):
                roots += gc.get_referents(value)
        if not roots:
            named = [own[name] for own in namespaces.values() for name in names & own.keys()]
            roots = [value for value in named if id(value) not in seen]


def _written_arrays(translator: Any) -> list[Any]:
    """The tensors and NumPy arrays that the graph has changed in place so far."""
    sources = [own.source for own in translator.output.graphargs if getattr(own.fake_tensor, "_version", 0)]
    return [value_at(own.base if isinstance(own, NumpyTensorSource) else own, translator) for own in sources]


def reads_pending_assignment(translator: Any, roots: list[Any]) -> bool:
    """It errs toward yes."""
    side_effects = translator.output.side_effects
    changed = {number: own for number, own in side_effects.id_to_variable.items() if side_effects.is_modified(own)}
    changed |= dict.fromkeys(map(id, _written_arrays(translator)))
    names: set[str] = set()
    if not changed or any(id(value) in changed for value in _reachable(roots, names)):
        return bool(changed)
    # Dynamo notes a global under a variable of its own, or as an attribute of a module that nothing need refer to.
    holders = [own for own in changed.values() if isinstance(own, NewGlobalVariable | PythonModuleVariable)]
    return any(names & side_effects.store_attr_mutations.get(own, {}).keys() for own in holders)
