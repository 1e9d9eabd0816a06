"""Every constructor of nodes, under one name. Importing it turns the simplifier on."""

from lowering.ir.builder import (
    NodeLike,
    assemble,
    close_region,
    const,
    control,
    dim,
    emit,
    here,
    index,
    open_region,
    param,
    region,
    restate,
    results,
    setting,
    state,
)  # fmt: skip
from lowering.ir.op import Body
from lowering.ops.access import load, put, store, take, take_along
from lowering.ops.contraction import contract, strong_contract
from lowering.ops.control import branch, loop, parallel
from lowering.ops.elementwise import SELECT as select
from lowering.ops.elementwise import bitcast, cast, divide, multiply
from lowering.ops.functions import EQ as equal
from lowering.ops.functions import MAXIMUM as maximum
from lowering.ops.functions import MINIMUM as minimum
from lowering.ops.functions import ceil_div
from lowering.ops.movement import along, broadcast, coordinate, full, leading, reshape, span, unleading, unreduce, view
from lowering.ops.reductions import cumulate, reduce
from lowering.simplify import rules

__all__ = [
    "Body", "NodeLike", "along", "assemble", "bitcast", "branch", "broadcast", "cast", "ceil_div", "close_region",
    "const", "contract", "control", "coordinate", "cumulate", "dim", "divide", "emit", "equal", "full", "here", "index",
    "leading", "load", "loop", "maximum", "minimum", "multiply", "open_region", "parallel", "param", "put", "reduce",
    "region", "reshape", "restate", "results", "rules", "select", "setting", "span", "state", "store",
    "strong_contract", "take", "take_along", "unleading", "unreduce", "view",
]  # fmt: skip
