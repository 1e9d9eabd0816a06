"""Store a scan's outputs chunk by chunk, instead of carrying all of them.

    joined = sweep (start, size), carrying joined:          sweep (start, size):
      put(joined, start : start + size, piece)        ->      out[start : start + size] = f(piece)
    out[0:N] = f(joined)

Every position is put exactly once, onto zero, so a chunk of `joined` is that chunk's `piece`. The same holds for
a loop that puts one row in each step, where those rows are contiguous in `out`.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, finished_reads, inputs, postorder
from lowering.ir.rewrite import Rewriter, Substitution
from lowering.ir.shapes import varying
from lowering.ops import control
from lowering.ops.access import access_shape
from lowering.ops.movement import unviewed
from lowering.rewriting.conflicts import separates
from lowering.rewriting.nests import Level, nodes_with
from lowering.rewriting.pruning import without_dead_values
from lowering.rewriting.slicing import Slicer, Slot


def _pieces(scan: Node) -> dict[Node, dict[Slot, Node]]:
    """By the positions that a step fills: for each joined output and its long dimension, the value that goes there."""
    (region,), found = scan.regions, defaultdict[Node, dict[Slot, Node]](dict)
    for k, put in enumerate(map(unviewed, region.results)):
        if not isinstance(put.op, ops.Put) or len(put.args) != 4 or constant(control.initial(scan)[k]) != 0:
            continue
        (onto, piece, valid, index), (joined,), result = put.args, control.carried(scan)[k], build.results(scan)[k]
        if constant(valid) is not True:
            continue
        piece, axes = build.broadcast(piece, access_shape(put)), varying(index.shape)
        if isinstance(scan.op, ops.Sweep):
            positions = build.span(*region.params[:2])
            if len(axes) == 1 and build.view(index, axes) is positions and onto is build.leading(joined, axes[0]):
                found[positions][result, axes[0]] = piece
        elif put is region.results[k] and onto is joined and _fills_rows(scan, index, joined):
            found[build.span(index, 1)][result, 0] = build.unreduce(piece, [0])
    return found


def _fills_rows(loop: Node, index: Node, joined: Node) -> bool:
    """Whether the index names each row once, upwards or downwards."""
    counter, length = loop.regions[0].params[0], build.index(joined.shape[0])
    return constant(loop.args[0]) == 0 and loop.args[1] is length and index in (counter, length - 1 - counter)


def _stores_rows(loop: Node, args: Sequence[Node]) -> bool:
    """Whether each step would store a run of neighbours, in a place of its own."""
    indices = args[2:]
    is_apart = any(separates(Level.of(loop), index, frozenset()) for index in indices)
    is_one_row = not any(varying(index.shape) for index in indices if loop.regions[0].params[0] in index.free)
    return is_apart and is_one_row and bool(varying(indices[-1].shape))


def _sunk(store: Node, scan: Node) -> list[Node] | None:
    """The arguments of the store of one chunk. A product is not cut into single rows."""
    is_loop = isinstance(scan.op, ops.Loop)
    axes = (axis for axis, length in enumerate(access_shape(store)) if build.index(length) is control.length(scan))
    for axis, (positions, pieces) in itertools.product(axes, _pieces(scan).items()):
        slicer = Slicer(positions, [(arg, axis) for arg in store.args], pieces, shallow=is_loop)
        if scan not in slicer.fields and not (is_loop and slicer.blocked):
            args = [slicer.cut(x, axis) for x in store.args]
            if scan not in postorder(args) and (not is_loop or _stores_rows(scan, args)):
                return args
    return None


def _sunk_stores(stores: Sequence[Node], scan: Node) -> dict[Node, list[Node]]:
    """Those of the scan's results that need not keep their order among the others."""
    written = [buffer_of(store) for store in stores]
    alone = (x for x in stores if written.count(buffer_of(x)) == 1 and finished_reads([x]).isdisjoint(written))
    return {store: args for store in alone if scan in postorder(store.args) and (args := _sunk(store, scan))}


def _is_scan(node: Node) -> bool:
    return isinstance(node.op, ops.Iteration) and bool(node.types and (isinstance(node.op, ops.Sweep) or _pieces(node)))


class _Sinker(Rewriter):
    def inline(self, region: Region, args: Sequence[Node]) -> list[Node]:
        """A scan that took a region's stores serves only that region. Whatever else needs it gets a copy of its own."""
        mark, results = len(self.memo), super().inline(region, args)
        inside = frozenset(build.state.regions[-1])
        for node, new in list(self.memo.items())[mark:]:
            if any(not x.free.isdisjoint(inside) for x in (new if node.regions else [new])):
                del self.memo[node]
        return results

    def effects(self, region: Region) -> None:
        stores = [effect for effect in region.effects if isinstance(effect.op, ops.Store)]
        nodes = postorder(stores, inputs) if len(stores) == len(region.effects) else ()
        scans = [x for x in nodes if _is_scan(x) and not x.effect and x not in self.memo]
        sunk = _sunk_stores(stores, scans[-1]) if scans else {}
        if sunk:
            self.sink(scans[-1], sunk)
        self.all(effect for effect in region.effects if effect not in sunk)

    def sink(self, scan: Node, stores: dict[Node, list[Node]]) -> None:
        (old,) = scan.regions

        def body(*params: Node) -> Sequence[Node]:
            mapped = Substitution(dict(zip(old.params, params)))
            for store, args in stores.items():
                build.restate(store, mapped.all(args))
            return mapped.all(old.results)

        (fresh,) = scan.op_as(ops.Iteration).params(scan.args)
        for new, param in zip(fresh, old.params):
            new.name = new.name or param.name
        with build.setting(source=scan.source or next(iter(stores)).source):
            self.memo[scan] = build.control(scan.op, self.all(scan.args), [self.body(build.region(fresh, body))])


def sink_stores(program: Program) -> Program:
    has_scans = any(map(_is_scan, nodes_with(program, ops.Iteration)))
    return without_dead_values(_Sinker().program(program)) if has_scans else program
