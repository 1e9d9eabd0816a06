"""A key that is equal for jaxprs that compute alike, whichever objects they are made of."""

from __future__ import annotations

import copy
import dataclasses
import types
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from intent.importing.origins import Itself
from intent.runtime.call import Call
from intent.runtime.keys import exactly
from intent.tracing.scopes import is_machinery
from lowering.ir.fingerprint import fingerprint as program_fingerprint
from lowering.jax_internals import ClosedJaxpr, Jaxpr, Literal
from lowering.limits import deep_recursion

_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "custom_vmap_call": ("rule",),
    "linear_call": ("transpose_thunk",),
    "remat2": ("policy",),
}
"""The parameters that only a transform reads. They are Python functions, which each trace makes anew."""


class Fingerprint(NamedTuple):
    values: Hashable
    """Equal for jaxprs that give the same results."""
    rules: tuple[object, ...]
    """Equal too if they are sure to have the same derivatives. It holds None for a rule that is new."""


_NESTED: weakref.WeakKeyDictionary[Any, Fingerprint] = weakref.WeakKeyDictionary()
"""JAX keeps the jaxpr of a jitted function, with its rules, so each is walked once."""


def _nested(jaxpr: Any) -> Fingerprint:
    if (found := _NESTED.get(jaxpr)) is None:
        values, rules = fingerprint(getattr(jaxpr, "jaxpr", jaxpr))
        # The jaxpr outlives the call. With arrays of its own it stays true to its key, and JAX forgets the user's.
        constants = getattr(jaxpr, "consts", [])
        constants[:] = [copy.deepcopy(own) if isinstance(own, np.ndarray) else own for own in constants]
        found = Fingerprint(frozenset([(values, _described(constants, []))]), rules)
        _NESTED[jaxpr] = found._replace(rules=(object(),) if rules else ())
    return found


def _described(value: Any, rules: list[object]) -> Hashable:
    def each(parts: Any) -> Hashable:
        return tuple([_described(part, rules) for part in parts])

    if isinstance(value, Jaxpr | ClosedJaxpr):
        found = _nested(value)
        rules.extend(found.rules)
        return found.values
    if isinstance(value, Call):
        with deep_recursion():
            return program_fingerprint(value.program), value.options, value.is_plan, tuple(value.final_dtypes)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple | list):
        return type(value), each(value)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
        return type(value).__qualname__, each(getattr(value, field.name) for field in dataclasses.fields(value))
    # A callback runs later, by when a user's closure may hold other values.
    if isinstance(value, types.FunctionType) and (not value.__closure__ or is_machinery(value.__code__.co_filename)):
        held = [*(cell.cell_contents for cell in value.__closure__ or ()), *(value.__defaults__ or ())]
        held += [value.__globals__, *(value.__kwdefaults__ or {}).values()]
        return value.__code__, tuple(map(Itself, held))
    try:
        hash(value)
    except TypeError:
        return Itself(value)
    return value, exactly(value)


def fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    """Its own constants count as inputs. Names and source lines are left out."""
    numbers: dict[Any, int] = {}
    rules: list[object] = []

    def defined(variables: Any) -> Hashable:
        numbers.update({own: number for number, own in enumerate(variables, len(numbers))})
        return tuple([own.aval for own in variables])

    def used(atoms: Any) -> Hashable:
        return tuple([(x.aval, _literal(x.val)) if isinstance(x, Literal) else numbers[x] for x in atoms])

    parts = [defined(jaxpr.constvars), defined(jaxpr.invars)]
    for equation in jaxpr.eqns:
        deferred, params = _RULES.get(equation.primitive.name, ()), []
        for name, value in equation.params.items():
            if name not in deferred:
                params.append((name, _described(value, rules)))
            elif value is not None:
                rules.append(None)
        parts.append((equation.primitive, tuple(params), used(equation.invars), defined(equation.outvars)))
    return Fingerprint(frozenset([(*parts, used(jaxpr.outvars))]), tuple(rules))  # a set remembers its hash


def _literal(value: Any) -> Hashable:
    return Itself(value) if isinstance(value, jax.Array) else np.asarray(value).tobytes()
