"""The log gates of recurrent layers. A gate of -inf is *closed*: nothing crosses it."""

import intent.language as I


def decay(log: I.Tensor, closed: I.Tensor) -> I.Tensor:
    """Across a closed gate it is a strong zero, which clears NaN and infinity too."""
    return I.select(closed, 0.0, I.exp(log))


def closings_of(gates: I.Tensor) -> I.Tensor:
    return I.cast(gates == -I.inf, I.i32)
