"""Lengths that share a plan."""


def bucket(length: int) -> int:
    """The greatest length of this one's bucket: the next power of two. 0, 1 and 2 are each alone."""
    return length and 1 << (length - 1).bit_length()
