"""The part of a kernel's arithmetic that is plain `jax.numpy`. A value may be a tree of arrays of one shape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import ops
from lowering.backends.accelerator.arrays import Arrays
from lowering.ir.op import Array


def iota(shape: Sequence[int], axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, tuple(n if k == axis else 1 for k, n in enumerate(shape)), axis)


def repeat(begin: Any, end: Any, body: Callable[[Array, Any], Any], initial: Any) -> Any:
    begin, end = (np.int32(x) if isinstance(x, int) else x for x in (begin, end))
    return lax.fori_loop(begin, end, body, initial)


class PallasArrays(Arrays):
    iota, repeat = staticmethod(iota), staticmethod(repeat)

    def __init__(self, interpret: bool) -> None:
        self.interpret = interpret

    def repeat_while(self, test: Callable[[Any], Array], body: Callable[[Any], Any], initial: Any) -> Any:
        return lax.while_loop(test, body, initial)

    def branch(self, condition: Array, taken: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return lax.cond(condition, taken, otherwise)

    def moved(self, x: Array, move: Callable[[Array], Array]) -> Array:
        """The result of a function that only moves elements."""
        return jax.tree.map(move, x)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return jax.tree.map(functools.partial(jnp.where, condition), a, b)

    def view(self, x: Array, dims: Sequence[int | None]) -> Array:
        if list(dims) == list(range(len(x.shape))):
            return x
        return self.moved(x, functools.partial(ops.View(tuple(dims)).evaluate, jnp))

    def broadcast(self, x: Array, shape: Sequence[int]) -> Array:
        return x if x.shape == tuple(shape) else self.moved(x, lambda part: jnp.broadcast_to(part, shape))

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return x if x.shape == tuple(shape) else self.moved(x, lambda part: part.reshape(shape))

    def pick(self, x: Array, axis: int, position: Array) -> Array:
        if not x.shape or x.shape[axis] == 1:
            return x
        chosen = iota(x.shape, axis) == position

        def one(part: Array) -> Array:
            if part.dtype.kind not in "biu":
                # Summing the bits keeps the sign of a zero.
                bits = lax.bitcast_convert_type(part, np.dtype(f"int{8 * part.dtype.itemsize}"))
                return lax.bitcast_convert_type(one(bits), part.dtype)
            terms = jnp.where(chosen, part.astype(np.int32), np.int32(0))
            return jnp.sum(terms, axis, np.int32, keepdims=True).astype(part.dtype)

        return self.moved(x, one)
