"""One stage as XLA operations on many grid items at once, between the kernels of a plan for a GPU or a TPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from lowering import ops
from lowering.analysis.matrices import has_large_product
from lowering.backends.accelerator.stages import Launch, source_of
from lowering.backends.xla import backend as xla
from lowering.backends.xla.widths import has_no_order
from lowering.ir.nodes import Node, buffers
from lowering.ir.op import Array
from lowering.ir.types import Buffer
from lowering.options import Options
from lowering.rewriting.nests import statements


def suits(launch: Launch) -> bool:
    """Whether all its stores can be batched. XLA runs any other stage too, but with launches for each step."""
    loops = (effect for effect, _ in statements(launch.body) if effect.regions and not isinstance(effect.op, ops.If))
    return all(map(has_no_order, loops))


def reason(access: Node) -> str:
    return f"XLA, since the {access.op} at {source_of([access]) or 'an unknown line'} has no parallel form"


def left_to_xla(serial: Mapping[Launch, Sequence[Node]], options: Options, side: int) -> dict[Launch, str]:
    """With no back end named, all the launches whose kernels would make some accesses in a loop, or else none.

    That needs large products in the other stages, and none in these. Otherwise the whole plan is better off there.
    """
    slow = {launch: reason(own[0]) for launch, own in serial.items() if own}
    large = {launch for launch in serial if has_large_product(launch.nodes, side)}
    return slow if options.backend is None and large and large.isdisjoint(slow) and all(map(suits, slow)) else {}


def call(launch: Launch, contents: Mapping[Buffer, Array]) -> Sequence[Array]:
    """Run one stage, and give the buffers that it writes."""
    touched = (buffer.home for buffer in buffers(launch.body.roots))
    memory = {buffer: jnp.zeros(buffer.shape, buffer.dtype.numpy) for buffer in touched if buffer not in contents}
    memory = xla.run_stage(launch.stage.loops[0], memory | dict(contents), launch.exact)
    return [memory[buffer] for buffer in launch.written]
