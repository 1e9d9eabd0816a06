"""JAX's random bits. Its default generator enciphers each element's position, so a block needs no other block.

The cipher is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import jax

from intent.importing.graph import Equation
from intent.importing.indexing import picked
from lowering import build
from lowering.ir.nodes import Node
from lowering.ir.types import U32, DType, Shape

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_WORD = 1 << 32


def is_draw(equation: Equation) -> bool:
    """Whether it draws bits in the one way that is spelt here."""
    if equation.name != "random_bits" or len(equation.results) != 1:
        return False
    if equation.params["bit_width"] > 32 or not equation.params["shape"]:
        return False
    is_threefry = equation.operands[0].aval.dtype == jax.random.key_dtype("threefry2x32")
    with equation.original.ctx.manager:
        return bool(is_threefry and jax.threefry_partitionable.value)


def _enciphered(key: Sequence[Node], x: Node, y: Node) -> tuple[Node, Node]:
    words = [*key, key[0] ^ key[1] ^ _PARITY]
    x, y = x + words[0], y + words[1]
    for turn in range(1, 6):
        for count in _ROTATIONS[(turn - 1) % 2]:
            x = x + y
            y = (y << count | y >> 32 - count) ^ x
        x, y = x + words[turn % 3], y + (words[(turn + 1) % 3] + turn)
    return x, y


def random_bits(keys: Node, shape: Shape, drawn: Sequence[int], dtype: DType) -> Node:
    """`keys` has each key's two words along its last axis. Each draws an array of the shape `drawn`."""
    batch = keys.rank - 1
    places = build.coordinates(shape)
    key = [picked(keys, [*places[:batch], build.index(word)], len(shape)) for word in range(2)]
    terms = [place * math.prod(drawn[axis + 1 :]) for axis, place in enumerate(places[batch:])]
    low = functools.reduce(operator.add, (build.cast(term, U32) for term in terms))
    fits_a_word = math.prod(drawn) <= _WORD
    high = build.const(0, U32) if fits_a_word else build.cast(functools.reduce(operator.add, terms) // _WORD, U32)
    x, y = _enciphered(key, high, low)
    return build.cast(x ^ y, dtype)
