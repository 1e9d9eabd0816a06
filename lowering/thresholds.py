"""The sizes that decide where the cost model has no plan to weigh yet. None changes what a program means."""

from lowering.buckets import bucket
from lowering.cpus import CPUS
from lowering.machine import LINE, Machine

WORTH_A_SEARCH = 8e-5
"""Seconds. Quicker work would never repay the time to plan it better."""
ENOUGH_ITEMS = 32
"""With so many independent items, the lanes and the workers have work."""
TOLERATED_SHARE = 0.25
"""Of a statement's work or room, which may go to what is repeated or padded."""
SHORT_AXIS = 128
"""An axis that one tile takes whole. A shorter one is cut only if that costs nothing."""
LONG_AXIS = 1024
"""Only a longer axis is worth repeating a contraction for."""
SMALL_COPIES = 1 << 20
"""Elements in all the private copies of a buffer, up to which each item of a grid may have one."""
MOST_CARRIED = 1 << 11
"""Elements that a loop carries in registers. A scan's larger state is cut into tiles, and a tape goes to memory."""
LONG_BODY = 48
"""Instructions for one vector, beyond which native code gains nothing by a copy of them for each of several."""
MANY_USES = 16
"""Of each element of an operand, from which packing it pays."""
FAR_ROWS = 1024
"""Bytes from row to row, from which the rows of a block crowd into few sets of the cache."""
MOST_COUNTED = 64
"""Up to this length, comparing every pair of entries is quicker than a sorting network."""
SHORT_SUM = 4
"""Up to so many products, their sum is as quick written out as by a contraction, and no matrix unit rounds it."""
LONG_LOOP = 4096
"""Steps beyond which a loop of the user's is not simply counted through, but stops at its `break`."""
NEAR = 4
"""Elements at most this far apart are moved as one wide vector and shuffled, not gathered."""
GROWTH = 8
"""An elementwise or a reduced result is pairs if it is this many times larger than what it grew from."""

# The rest follow from those, and from the hardware.
PIECES = round(1 / TOLERATED_SHARE)
"""Work of uneven size is cut into so many pieces at least, so that the last wastes no more than that share."""
WORTH_A_WORKER = bucket(int(Machine.waking * Machine.memory_bandwidth) // 4)
"""The f32 that one worker moves while another wakes. Fewer elements, or operations, do not repay that wait."""
VECTOR = LINE // 4
"""The f32 in a line of the cache, and in the widest vector."""
CACHED = min(cpu.second_cache for cpu in CPUS.values()) // 4
"""The f32 that stay in a core's own cache, on any processor."""
LARGE_BLOCK = min(cpu.block_elements for cpu in CPUS.values())
"""Elements in one value, beyond which some processor has no room for it in a block."""
