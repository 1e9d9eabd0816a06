"""Which additions XLA may fuse with a multiplication, although every use of a value must see the same bits.

XLA may compute a value once for each use, and fuse each copy in another way. The guard against that also keeps it from
making one kernel of a normalisation, so on a GPU or a TPU it is left out where no two copies can be told apart.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from lowering import ops
from lowering.analysis.exponents import growth
from lowering.backends.evaluator import is_product
from lowering.ir.nodes import Node, Region, count_uses, postorder
from lowering.ops.reductions import reduces_by


def _is_shared(product: Node, uses: Counter[Node]) -> bool:
    return uses[product] > 1 or (product.op not in (ops.MUL, ops.DIV) and _is_shared(product.args[0], uses))


def _is_sum(node: Node) -> bool:
    return isinstance(node.op, ops.Contract) or reduces_by(node, ops.ADD)


def _is_smooth(node: Node) -> bool:
    is_step = isinstance(node.op, ops.Elementwise | ops.Movement) and node.dtype.is_float and not node.op.is_flat
    return is_step and not growth(node)


def free_to_fuse(body: Region) -> set[Node]:
    """Those whose products have no other use, and which reach one store at most, other than through sums.

    Nor may they reach anything that could ask whether two values are equal, such as a comparison or a maximum, or
    an exponent, from which another pass's maximum may be subtracted.
    """
    nodes, uses = list(postorder(body.roots)), count_uses(body)
    compared = {x for node in nodes for region in node.regions for x in region.results}
    stores: defaultdict[Node, set[Node]] = defaultdict(set)
    for node in reversed(nodes):
        if isinstance(node.op, ops.Store):
            stores[node.args[0]].add(node)
            compared.update(node.args[1:])
        elif node in compared or not (_is_sum(node) or _is_smooth(node)):
            compared.update(node.args)
        elif not _is_sum(node):
            for arg in node.args:
                stores[arg] |= stores[node]
    additions = (node for node in nodes if node.op in (ops.ADD, ops.SUB) and node not in compared)
    return {
        node
        for node in additions
        if len(stores[node]) <= 1 and not any(is_product(arg) and _is_shared(arg, uses) for arg in node.args)
    }
