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
from lowering.rewriting.nests import nodes_with
from lowering.rewriting.pruning import without_dead_values
from lowering.rewriting.slicing import Slicer, Slot


def _pieces(scan: Node) -> dict[Slot, Node]:
    """For each joined output and its long dimension, the value that a chunk gives."""
    (region,), found = scan.regions, {}
    positions = build.span(*region.params[:2])
    for result, first, (param,), new in zip(
        build.results(scan), control.initial(scan), control.carried(scan), region.results
    ):
        put = new.args[0] if isinstance(new.op, ops.View) else new
        if (
            not isinstance(put.op, ops.Put)
            or len(put.args) != 4
            or constant(first) != 0
            or constant(put.args[2]) is not True
        ):
            continue
        axes = varying(put.args[3].shape)
        if (
            len(axes) == 1
            and build.view(put.args[3], axes) is positions
            and put.args[0] is build.leading(param, axes[0])
        ):
            found[result, axes[0]] = build.broadcast(put.args[1], access_shape(put))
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


class _Sinker(Rewriter):
    def effects(self, region: Region) -> None:
        stores = [effect for effect in region.effects if isinstance(effect.op, ops.Store)]
        written = [buffer_of(store) for store in stores]
        sunk: set[Node] = set()
        if len(stores) == len(region.effects):
            scans = [
                node
                for node in postorder(stores, inputs)
                if isinstance(node.op, ops.Sweep) and not node.effect and node not in self.memo
            ]
            for scan in scans[-1:]:
                alone = [store for store in stores if written.count(buffer_of(store)) == 1]
                alone = [store for store in alone if finished_reads([store]).isdisjoint(written)]
                moved = {
                    store: args for store in alone if scan in postorder(store.args) and (args := _sunk(store, scan))
                }
                if moved:
                    sunk.update(moved)
                    self.sink(scan, moved)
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
