"""The ops, in a file for each family. Each op has all its rules with it; `lowering.ir.op` says what they are.

Ask what a node is with `isinstance(node.op, ops.Reduce)`, or for a function of numbers with `node.op is ops.ADD`.
"""

# ruff: noqa: F401, F403 (a function of numbers is named only where it is defined)
from lowering.ir.leaves import Const, Param, Result
from lowering.ir.op import Control, Memory, Movement, Op, Shaped
from lowering.ops.access import Access, Aside, Assume, Indexing, Load, Overwrite, Print, Put, Store, Take
from lowering.ops.contraction import Contract
from lowering.ops.control import Blocks, Chunked, Count, Counted, Fold, Gathers, If, Iteration, Loop, Role, Sweep, While
from lowering.ops.custom import CustomJVP
from lowering.ops.dynamic import Length
from lowering.ops.elementwise import SELECT, Bitcast, Bounded, Cast, Compared, Elementwise, Extent
from lowering.ops.functions import *
from lowering.ops.movement import Broadcast, Copy, Reshape, Span, View
from lowering.ops.ordering import Argsort, Least, Ordering, Sort
from lowering.ops.packed import Dot, Pack, Packing
from lowering.ops.reductions import Combining, Cumulate, Reduce, Reduction
