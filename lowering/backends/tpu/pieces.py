"""A gather of whole pages, as a few plain loads that a TPU can copy at once.

pages[table[p // 16], p % 16, :] for 512 positions p      ->      32 loads  pages[table[k], 0:16, :]
"""

from __future__ import annotations

from dataclasses import dataclass

from lowering import build, ops
from lowering.backends.accelerator.places import place_of
from lowering.ir.nodes import Node, cached, constant, postorder
from lowering.ir.shapes import varying
from lowering.ops.access import access
from lowering.rewriting.slicing import Slicer

_SUBLANES, _MOST_PIECES = 8, 64


@dataclass(frozen=True)
class SplitLoad:
    axis: int
    loads: tuple[Node, ...]
    """Side by side along that axis they are the gather."""


def _is_plain(load: Node) -> bool:
    return isinstance(load.op, ops.Load) and next(place_of(load).irregular(), None) is None


@cached
def pieces_of(load: Node) -> SplitLoad | None:
    if not isinstance(load.op, ops.Load) or load.effect or _is_plain(load):
        return None
    remainders = (node for node in postorder(access(load)[1]) if node.op is ops.MOD)
    pages = {constant(node.args[1]) or 1 for node in remainders}
    for axis in varying(load.shape)[:-1]:
        length = place_of(load).shape[axis]
        for page in (own for own in sorted(pages) if own > 0 and own % _SUBLANES == length % own == 0):
            if length // page <= _MOST_PIECES:
                slicers = (Slicer(build.span(first, page), [(load, axis)]) for first in range(0, length, page))
                loads = tuple(slicer.cut(load, axis) for slicer in slicers)
                if all(map(_is_plain, loads)):
                    return SplitLoad(axis, loads)
    return None


def in_pieces(load: Node) -> tuple[Node, ...]:
    """The loads that are really made."""
    found = pieces_of(load)
    return (load,) if found is None else found.loads
