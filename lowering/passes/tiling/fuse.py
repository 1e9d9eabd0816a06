"""Take a part of a value by computing only that part.

    keys = k[b, h, 0:K, 0:D] * scale
    chunk = keys[start : start + size]      ->      chunk = k[b, h, start : start + size, 0:D] * scale

Each element is computed from the same operands by the same op, so no bit changes.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.analysis.work import is_light
from lowering.ir.nodes import Node, Program, constant, postorder
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.shapes import varying
from lowering.ir.types import Shape
from lowering.ops.access import access_shape
from lowering.ops.dynamic import is_fixed
from lowering.ops.movement import coordinates, unflattened
from lowering.rewriting.nests import nodes_with
from lowering.rewriting.pruning import without_dead_values
from lowering.rewriting.slicing import chunks_of, fused_take, gather


def _unmerged(store: Node) -> Shape | None:
    """The shape of a value whose dimensions are merged only to be stored."""
    shape = access_shape(store)
    for node in postorder(
        store.args[:1], within=lambda node: isinstance(node.op, ops.Elementwise | ops.Movement | ops.Indexing)
    ):
        is_merge = isinstance(node.op, ops.Reshape) and len(varying(node.args[0].shape)) > len(varying(node.shape))
        if is_merge and node.shape == shape and not is_light(node) and all(isinstance(d, int) for d in shape):
            return node.args[0].shape
    return None


def _fused_load(rebuilt: Rewriter, node: Node) -> Node | None:
    if isinstance(node.op, ops.Store) and (shape := _unmerged(node)):
        picks = unflattened(coordinates(shape), shape, access_shape(node))
        return rebuilt.remake(node, [gather(arg, picks, len(shape)) for arg in rebuilt.all(node.args)])
    if not isinstance(node.op, ops.Take):
        return None
    new = Rewriter.visit(rebuilt, node)
    inner = new.args[0] if isinstance(new.op, ops.Broadcast) else new
    return build.broadcast(fused_take(inner), new.shape) if isinstance(inner.op, ops.Take) else new


def _fused_chunk(rebuilt: Rewriter, node: Node) -> Node:
    new = Rewriter.visit(rebuilt, node)
    if not isinstance(node.op, ops.Take) or not isinstance(new.op, ops.Take) or len(new.args) != 3 or not new.op.inside:
        return new
    x, valid, index = new.args
    axes = varying(index.shape)
    if constant(valid) is not True or len(axes) != 1 or x.rank == 1 or x.shape[1 + axes[0]] != 1:
        return new
    positions, whole = build.view(index, axes), build.unleading(x, axes[0])
    if not isinstance(positions.op, ops.Span) or is_fixed(positions.shape[0]):
        return new
    return build.broadcast(chunks_of([(whole, axes[0])], positions)[0], new.shape)


def fuse_loads(program: Program) -> Program:
    """Through elementwise ops, for any indices."""
    return ByRule(_fused_load).program(program) if nodes_with(program, ops.Take | ops.Reshape) else program


def fuse_chunks(program: Program) -> Program:
    """Through reductions, contractions and loops too, for the chunks of a fold."""
    program = fuse_loads(program)
    return without_dead_values(ByRule(_fused_chunk).program(program) if nodes_with(program, ops.Take) else program)
