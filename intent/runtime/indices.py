"""What a call on a CPU does about a read of integers or booleans out of bounds.

It raises. Where it cannot, it *marks* its results with what JAX's own gather gives for such an index.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering.backends import dispatch
from lowering.transforms.index_checks import IndexCheck

if TYPE_CHECKING:
    from intent.runtime.call import Call


def _marked(x: Any, is_bad: Any, has_axes: Sequence[bool]) -> Any:
    """`is_bad` has an axis for each `vmap`. `has_axes` says which of them `x` begins with."""
    is_bad = is_bad.any(tuple(axis for axis, own in enumerate(has_axes) if not own))
    where = lax.broadcast_in_dim(is_bad, x.shape, range(is_bad.ndim))
    if jnp.issubdtype(x.dtype, jnp.integer):
        fill: Any = jnp.iinfo(x.dtype).min or jnp.iinfo(x.dtype).max
    else:
        fill = True if x.dtype == bool else np.nan
    return lax.select(where, lax.full_like(x, np.array(fill, x.dtype)), x)


@dataclass(frozen=True)
class Checker:
    check: IndexCheck
    call: Call
    """Of the check's program, under the same `vmap`s as the kernel."""
    is_in_branch: bool = False
    """Whether the kernel stands in a branch or a loop, which `vmap` runs also for examples that do not take it."""
    maps: tuple[Sequence[bool], ...] = ()
    """For each `vmap`, outermost first: the inputs that it maps."""
    gradients: tuple[Sequence[bool], ...] = ()
    """For each `vmap` inside a gradient: the results that have its axis, since it maps their arguments."""

    def batched(self, size: int, mapped: Sequence[bool]) -> Checker:
        call = self.call.batched(size, tuple(mapped[k] for k in self.check.positions))
        return dataclasses.replace(self, call=call, maps=(mapped, *self.maps))

    def backward(self, active: Sequence[bool]) -> Checker:
        """For the gradient of these inputs. Residuals and cotangents follow a `vmap`'s own, and are mapped."""
        padded = ([*mapped, *[True] * len(active)] for mapped in self.maps)
        return dataclasses.replace(self, gradients=tuple(list(itertools.compress(own, active)) for own in padded))

    def inputs(self, arrays: Sequence[Any]) -> list[Any]:
        """Among the kernel's. A plan takes 8-bit floats as bytes."""
        pairs = zip((arrays[k] for k in self.check.positions), self.call.program.inputs)
        return [jnp.asarray(x).view(buffer.dtype.numpy) if buffer.dtype.is_float8 else x for x, buffer in pairs]

    def report(self, codes: Any) -> None:
        codes = np.asarray(jax.device_get(codes))
        for place in np.argwhere(codes):
            raise self.check.error(int(place[-1]), codes[tuple(place[:-1])].tolist())

    def checked(self, arrays: Sequence[Any], results: Sequence[Any], may_raise: bool) -> list[Any]:
        """The kernel's results, while its call is being lowered."""
        codes = dispatch.executable(self.call.plan_for("cpu"), "cpu")(*self.inputs(arrays))[0]
        if not may_raise or (self.is_in_branch and codes.ndim > 1):
            outer = [True] * (len(self.maps) - len(self.gradients))
            return [
                _marked(x, codes.any(-1), outer + [own[k] for own in self.gradients]) for k, x in enumerate(results)
            ]
        lax.cond(codes.any(), lambda: jax.debug.callback(self.report, codes), lambda: None)
        return list(results)
