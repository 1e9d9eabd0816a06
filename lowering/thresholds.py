"""The few sizes on which first guesses rest, before the cost model has a plan to weigh. None changes a result."""

WORTH_A_WORKER = 1 << 16
"""Operations, or elements moved, below which starting another worker costs more than it saves."""
ENOUGH_ITEMS = 32
"""With so many independent items, the lanes and the workers have work."""
PIECES = 4
"""Work of uneven size is cut into so many pieces at least, so that the last one wastes little."""
VECTOR = 16
"""Elements that fill a vector, and a line of the cache."""
SHORT_AXIS = 128
"""A shorter axis is cut only if that costs nothing."""
LONG_AXIS = 1024
"""Only a longer axis is worth repeating a contraction for."""
LARGE_BLOCK = 1 << 14
"""Elements in one value, beyond which it presses on a worker's memory."""
SMALL_COPIES = 1 << 20
"""Elements in all the private copies of a buffer, up to which each item of a grid may have one."""
LONG_BODY = 48
"""Instructions for one vector, beyond which native code gains nothing by a copy of them for each of several."""
LONG_TAPE = 1 << 11
"""Elements of a backward pass's tape, from which a GPU or a TPU keeps it in memory and not in registers."""
TOLERATED_SHARE = 0.25
"""Of a statement's work, which may be repeated or padded for the sake of a better cut."""
MUCH_FASTER = 4
"""Times, before a GPU's program is left to XLA, whose estimate is near a lower bound and which needs more memory."""
SLAB_BYTES = 1 << 27
"""Of the pair values that a GPU stores at one time."""
