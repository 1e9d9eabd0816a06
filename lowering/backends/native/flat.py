"""Short rows that follow one another in every array are taken as one long row, and so fill the vectors.

y[0:N, 0:3] = x[0:N, 0:3] + v[0:N, 0:3]      ->      y[0 : 3 * N] = x[0 : 3 * N] + v[0 : 3 * N]
"""

from __future__ import annotations

from lowering import ops
from lowering.backends.native.addresses import are_edges, offset_of, step_along, unproved
from lowering.backends.native.fusion import LoopNest
from lowering.ir.nodes import Node, constant, postorder
from lowering.ir.shapes import varying
from lowering.ops.access import access
from lowering.thresholds import SHORT_AXIS, VECTOR


def flat_dims(nest: LoopNest) -> tuple[int, int] | None:
    """The rows and the columns of a store that may be flat. Its masks then only leave out some first or last rows."""
    dims, in_place = varying(nest.shape), {tensor.node for tensor, _ in nest.reads if tensor.is_buffer}
    if not isinstance(nest.node.op, ops.Store) or nest.summed is not None or len(dims) < 2:
        return None
    rows, columns = dims[-2:]
    if nest.shape[columns] % VECTOR == 0 or nest.shape[columns] > SHORT_AXIS:
        return None

    def varies(node: Node) -> bool:
        return not {rows, columns}.isdisjoint(varying(node.shape))

    def follows_on(node: Node) -> bool:
        valid, steps = access(node)[0], [step_along(offset_of(node), dim) for dim in (rows, columns)]
        is_plain = constant(valid) is True or (are_edges(valid) and varying(valid.shape) == [rows])
        return is_plain and steps == [nest.shape[columns], 1] and not unproved(node)

    kept = {tensor.node for tensor, _ in nest.reads}
    values = postorder(nest.node.args[:1], lambda own: own.args if isinstance(own.op, ops.Elementwise) else (), varies)
    is_flat = (follows_on(x) if x in in_place else isinstance(x.op, ops.Elementwise) and x not in kept for x in values)
    return (rows, columns) if follows_on(nest.node) and all(is_flat) else None
