"""Every constructor of nodes, under one name. Importing it turns the simplifier on."""

# ruff: noqa: F401, I001 (the imports are the list of names)
from lowering.ir.builder import NodeLike, const, dim, emit, here, index, param, restate, setting, state
from lowering.ir.builder import assemble, close_region, control, open_region, region, results, results_as_they_are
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
from lowering.ops.movement import along, coordinate, coordinates, full, span
from lowering.ops.movement import broadcast, leading, reshape, unleading, unreduce, view
from lowering.ops.reductions import cumulate, reduce
from lowering.simplify import rules
