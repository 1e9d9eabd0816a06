"""What to say of a name that the language lacks."""

from __future__ import annotations

import difflib
from collections.abc import Collection

import jax
import jax.numpy as jnp

_OTHER_SPELLINGS = {
    "absolute": "abs", "amax": "reduce.max", "amin": "reduce.min", "arctan": "atan", "arctan2": "atan2",
    "cat": "concatenate", "clip": "clamp", "concat": "concatenate", "permute": "transpose", "rint": "round",
    "topk": "top_k",
}  # fmt: skip
_JAX_MODULES = {"jnp": jnp, "jax.nn": jax.nn, "jax.lax": jax.lax}
_SIMILAR = 0.75


def advice_for(name: str, known: Collection[str]) -> str:
    """The same thing by another name, or else JAX's function of that name, or else a likely slip."""
    dtype = name.replace("float", "f").replace("uint", "u").replace("int", "i")
    for own in (dtype, f"reduce.{name}", _OTHER_SPELLINGS.get(name)):
        if own in known:
            return f"did you mean I.{own}?"
    for prefix, module in _JAX_MODULES.items():
        if name in dir(module) and not name.startswith("_") and callable(getattr(module, name)):
            return f"JAX has one, so try I.from_jax({prefix}.{name})"
    near = difflib.get_close_matches(name, known, 1, _SIMILAR)
    return f"did you mean I.{near[0]}?" if near else "spec/language.md lists what it has"
