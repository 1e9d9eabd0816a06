"""Insert a chunk's entries straight among the first few so far. The last of those then rules out nearly all of them.

    least(kept, least(absent, chunk))      ->      least(kept, chunk)

An entry that is not among the first few of its chunk is not among the first few of all.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.rewriting.nests import nodes_with
from lowering.rewriting.ranks import Entries


def _inserted(new: Rewriter, node: Node) -> Node | None:
    if not isinstance(node.op, ops.Least) or not node.op.merges:
        return None
    *kept, keys, places = new.all(node.args)
    if keys.op != ops.Least(places=False) or places.op != ops.Least(places=True) or keys.args != places.args:
        return None
    if not Entries(*keys.args[:2]).are_absent:
        return None
    return build.broadcast(build.emit(ops.Least(node.op.places), *kept, *keys.args[2:]), new.shape(node.shape))


def insert_directly(program: Program) -> Program:
    return ByRule(_inserted).program(program) if nodes_with(program, ops.Least) else program
