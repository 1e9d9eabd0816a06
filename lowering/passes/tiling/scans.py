"""Store a scan's outputs chunk by chunk, instead of carrying all of them.

    joined = sweep (start, size), carrying joined:          sweep (start, size):
      put(joined, start : start + size, piece)        ->      out[start : start + size] = f(piece)
    out[0:N] = f(joined)

Every position is put exactly once, onto zero, so a chunk of `joined` is that chunk's `piece`.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region, buffer_of, constant, finished_reads, inputs, postorder
from lowering.ir.rewrite import Rewriter, Substitution
from lowering.ir.shapes import varying
from lowering.ops import control
from lowering.ops.access import access_shape
from lowering.ops.movement import unviewed
from lowering.rewriting.nests import nodes_with
from lowering.rewriting.pruning import without_dead_values
from lowering.rewriting.slicing import Slicer, Slot


def _pieces(scan: Node) -> dict[Slot, Node]:
    """For each joined output and its long dimension, the value that a chunk gives."""
    (region,), found = scan.regions, {}
    positions = build.span(*region.params[:2])
    for k, put in enumerate(map(unviewed, region.results)):
        if not isinstance(put.op, ops.Put) or len(put.args) != 4 or constant(control.initial(scan)[k]) != 0:
            continue
        (onto, piece, valid, index), (joined,) = put.args, control.carried(scan)[k]
        axes = varying(index.shape)
        is_chunk = len(axes) == 1 and build.view(index, axes) is positions and constant(valid) is True
        if is_chunk and onto is build.leading(joined, axes[0]):
            found[build.results(scan)[k], axes[0]] = build.broadcast(piece, access_shape(put))
    return found


def _sunk(store: Node, scan: Node) -> list[Node] | None:
    """The arguments of the store of one chunk."""
    positions, pieces = build.span(*scan.regions[0].params[:2]), _pieces(scan)
    for axis, length in enumerate(access_shape(store)):
        if build.index(length) is scan.args[0]:
            slicer = Slicer(positions, [(arg, axis) for arg in store.args], pieces)
            if scan not in slicer.fields and scan not in postorder(args := [slicer.cut(x, axis) for x in store.args]):
                return args
    return None


def _sunk_stores(stores: Sequence[Node], scan: Node) -> dict[Node, list[Node]]:
    """Those of the scan's results that need not keep their order among the others."""
    written = [buffer_of(store) for store in stores]
    alone = (x for x in stores if written.count(buffer_of(x)) == 1 and finished_reads([x]).isdisjoint(written))
    return {store: args for store in alone if scan in postorder(store.args) and (args := _sunk(store, scan))}


class _Sinker(Rewriter):
    def effects(self, region: Region) -> None:
        stores = [effect for effect in region.effects if isinstance(effect.op, ops.Store)]
        nodes = postorder(stores, inputs) if len(stores) == len(region.effects) else ()
        scans = [x for x in nodes if isinstance(x.op, ops.Sweep) and not x.effect and x not in self.memo]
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

        fresh = control.chunk_params(scan.args[0]) + [build.param(p.type, name=p.name) for p in old.params[2:]]
        self.memo[scan] = build.control(scan.op, self.all(scan.args), [self.body(build.region(fresh, body))])


def sink_stores(program: Program) -> Program:
    has_scans = any(sweep.types for sweep in nodes_with(program, ops.Sweep))
    return without_dead_values(_Sinker().program(program)) if has_scans else program
