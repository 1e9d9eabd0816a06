"""Pictures of the blocks that a fold runs: tiles down, chunks across."""

from __future__ import annotations

import html
import itertools
from collections.abc import Sequence

import numpy as np

from intent.inspection.census import RESOLUTION, BlockCounts, FoldMap, cell_edges
from lowering.ir.types import NumpyArray

COLOURS = {"skipped": "#d9dde3", "full": "#2563b0", "mixed": "#f0a030"}
MARKS = {"skipped": ".", "full": "#", "mixed": "+"}
_KINDS = np.array(list(COLOURS))
_SIDE = 384
_LINE = 18
_MARGIN = 12


def kinds(fold: FoldMap, most: int) -> NumpyArray:
    """The kind of each cell. One that covers several blocks is skipped or full only if they all are."""
    rows, columns = (cell_edges(len(edges) - 1, most) for edges in (fold.rows, fold.columns))
    full, mixed = (
        np.add.reduceat(np.add.reduceat(fold.cells[kind], rows[:-1], 0), columns[:-1], 1) for kind in ("full", "mixed")
    )
    area = np.outer(np.diff(fold.rows[rows]), np.diff(fold.columns[columns]))
    return np.asarray(_KINDS[np.where(full + mixed == 0, 0, np.where(full >= area, 1, 2))])


def caption(fold: FoldMap, most: int) -> str:
    name, plural = fold.axis.name or "i", "s" * (fold.tiles != 1)
    rows = f"tile{plural}" if name == "tile" else f"value{plural} of {name}"
    text = f"{fold.tiles:,} {rows} down, {fold.chunks:,} chunk{'s' * (fold.chunks != 1)} across"
    if fold.varies_with:
        text += f", at the first {' and '.join(fold.varies_with)}"
    return text + (", several to a cell" if max(fold.tiles, fold.chunks) > most else "")


def text(folds: Sequence[FoldMap], most: int = 32) -> str:
    """In ASCII, so that it survives any terminal, pipe or log."""
    maps = [
        "\n".join([caption(fold, most), *(" ".join(MARKS[kind] for kind in row) for row in kinds(fold, most))])
        for fold in folds
    ]
    legend = "   ".join(f"{mark} {kind}" for kind, mark in MARKS.items())
    return "\n\n".join(maps) + "\n" + legend if maps else ""


def _label(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:g}" y="{y:g}" font-weight="{weight}">{html.escape(words)}</text>'


def _cells(cells: NumpyArray, size: int, top: int) -> list[str]:
    """One rectangle for each run of equal cells in a row, under thin white rules."""
    height, width = (size * length for length in cells.shape)
    parts = []
    for row, line in enumerate(cells):
        column = 0
        for kind, run in itertools.groupby(line):
            count = len(list(run))
            place = f'x="{_MARGIN + column * size}" y="{top + row * size}" width="{count * size}" height="{size}"'
            parts.append(f'<rect class="{kind}" {place} fill="{COLOURS[kind]}"/>')
            column += count
    if size >= 6:
        rules = [f"M{_MARGIN} {top + y}h{width}" for y in range(size, height, size)]
        rules += [f"M{_MARGIN + x} {top}v{height}" for x in range(size, width, size)]
        parts.append(f'<path d="{"".join(rules)}" stroke="white" stroke-width="1"/>')
    return parts


def svg(title: str, blocks: BlockCounts, folds: Sequence[FoldMap]) -> str:
    y = _MARGIN + _LINE
    parts = [_label(_MARGIN, y - 4, title, "bold")]
    width = _SIDE
    for fold in folds:
        cells = kinds(fold, RESOLUTION)
        size = min(24, _SIDE // max(cells.shape))
        words = caption(fold, RESOLUTION)
        parts += [_label(_MARGIN, y + _LINE - 6, words), *_cells(cells, size, y + _LINE)]
        y += _LINE + size * len(cells) + _MARGIN // 2
        width = max(width, 7 * len(words))
    for kind, colour in COLOURS.items():
        parts.append(f'<rect x="{_MARGIN}" y="{y + 4}" width="11" height="11" fill="{colour}"/>')
        parts.append(_label(_MARGIN + 17, y + 14, f"{getattr(blocks, kind):,} {kind}"))
        y += _LINE
    width, height = max(width, 8 * len(title)) + 2 * _MARGIN, y + _MARGIN
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12" fill="#1c2430" shape-rendering="crispEdges" role="img">'
    )
    backdrop = [
        f"<title>{html.escape(title)}: {blocks}</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    return "\n".join([head, *backdrop, *parts, "</svg>\n"])
