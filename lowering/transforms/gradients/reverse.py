"""Reverse differentiation. The backward program mirrors the forward one's loops, and ends every cotangent in a
store-add, so the passes are free to reorder it, project its masks and spread it over cores.

A fold goes one of two ways. If it is additive, every chunk gets the final summary's cotangent, at the final frame:
the fast way. Otherwise its prefixes or suffixes are computed again, and its steps undone one by one, like any loop's.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

from lowering import build, ops
from lowering.analysis.digits import Unseen
from lowering.analysis.exponents import relatives, sums_in_exponents
from lowering.analysis.frames import Additive, additive, payload_at
from lowering.analysis.invariance import is_invariant
from lowering.analysis.matrices import has_large_product
from lowering.build import results_as_they_are
from lowering.devices import MATRIX_ROWS
from lowering.ir.nodes import Node, Program, Region, buffer_of, cached, inputs, postorder
from lowering.ir.op import Args
from lowering.ir.rewrite import substitute
from lowering.ir.shapes import joint_shape
from lowering.ir.types import Type, accumulator
from lowering.limits import no_collection
from lowering.ops import control
from lowering.ops.access import access, access_shape, adds, is_ordered
from lowering.ops.control import Field
from lowering.ops.movement import unviewed
from lowering.options import Options
from lowering.passes.canonical.bounds import mark_bounds
from lowering.passes.canonical.seams import split_at_seams
from lowering.passes.pipeline import fuse_for_gradient, shaped
from lowering.rewriting.nests import Level, largest, statements
from lowering.rewriting.pruning import prune
from lowering.rewriting.snapshots import read_arguments
from lowering.transforms.gradients.activity import Activity, scatters_in_order
from lowering.transforms.gradients.cotangents import Cotangents, added, summed_to
from lowering.transforms.gradients.custom import with_rules_spent
from lowering.transforms.gradients.loops import chunk_for, lean_loop, states
from lowering.transforms.gradients.residuals import PrimalValues, Residuals
from lowering.transforms.gradients.scalars import scalars_by_rows
from lowering.transforms.gradients.stencils import gather_shifts
from lowering.transforms.gradients.steps import as_loop, goes_last_first

CotangentsOf = dict[Node, Node]
"""The cotangents of some values of the forward program."""
Seeds = dict[int, Node]
"""The cotangents of some results of a region or of a control node, by position."""


class _Reverse:
    def __init__(self, activity: Activity, primal: PrimalValues, memory: Cotangents, options: Options) -> None:
        self.activity, self.primal, self.memory, self.options = activity, primal, memory, options
        self.notes: list[str] = []

    def zeros(self, node: Node) -> Node:
        return build.full(Type(accumulator(node.dtype), self.primal.shape(node.shape)), 0)

    def give(self, shares: CotangentsOf, node: Node, cotangent: Node) -> None:
        if node in self.activity:
            shares[node] = added(shares.get(node), build.broadcast(cotangent, self.primal.shape(node.shape)))

    def undone(
        self, region: Region, args: Args, seeds: Seeds, kept: Args, totals: Args = (), carried: Args = ()
    ) -> list[Node]:
        """Undoes one run of a region. Gives the cotangents of its `carried` parameters, and the `kept` ones' totals."""
        memo = self.primal.memo
        saved = {node: memo.pop(node) for node in list(memo) if not node.free.isdisjoint(region.bound)}
        memo.update(zip(region.params, args))
        for old, new in zip(region.params, args):
            new.name = new.name or (old.name if isinstance(new.op, ops.Param) else "")
        shares = self.pull(region, seeds, kept, dict(zip(kept, totals)))
        found = [shares[node] if node in shares else self.zeros(node) for node in (*carried, *kept)]
        for node in [node for node in memo if not node.free.isdisjoint(region.bound)]:
            del memo[node]
        memo.update(saved)
        return found

    def pull(self, region: Region, seeds: Seeds, kept: Sequence[Node], shares: CotangentsOf) -> CotangentsOf:
        """Send the cotangents of a region's results and stores back to memory, its parameters and the `kept` values."""
        for k in sorted(seeds):
            self.give(shares, region.results[k], seeds[k])
        is_ours = lambda node: node not in kept and (not node.effect or node in region.bound)  # noqa: E731
        for node in reversed(list(postorder(region.roots, inputs, is_ours))):
            with build.setting(source=node.source):
                if node.regions:
                    results = enumerate(results_as_they_are(node))
                    outer = {k: shares.pop(x) for k, x in results if x in shares and x not in kept}
                    if node.effect or outer:
                        self.control(node, outer, shares, region, kept)
                elif isinstance(node.op, ops.Store):
                    self.store(node, shares)
                elif node in shares and not isinstance(node.op, ops.Param | ops.Result):
                    self.value(node, shares.pop(node), shares)
        return shares

    def store(self, node: Node, shares: CotangentsOf) -> None:
        buffer, (valid, indices), value = buffer_of(node), access(node), node.args[0]
        matters = value in self.activity or (buffer in self.memory.changing and buffer in self.activity)
        if matters and self.memory.reaches(buffer):
            found = self.memory.undo(node, self.primal.all(indices), self.primal(valid))
            whole, shape = self.primal.shape(access_shape(node)), self.primal.shape(value.shape)
            share = summed_to(found, whole, shape)
            if isinstance(buffer, Unseen) and not adds(node) and unviewed(value).op is ops.DIV:
                # A residual is saved outside its guard, and a 0 that comes back through memory is not strong.
                share = build.select(ops.ABS(self.primal(value)) < math.inf, share, 0)
            self.give(shares, value, share)

    def value(self, node: Node, cotangent: Node, shares: CotangentsOf) -> None:
        if isinstance(node.op, ops.Load):
            return self.memory.add(node, self.primal.all(node.args[1:]), self.primal(node.args[0]), cotangent)
        wanted = [arg in self.activity for arg in node.args]
        for position, share in node.op.transposed(node, cotangent, wanted, self.primal):
            shape = self.primal.shape(node.args[position].shape)
            self.give(shares, node.args[position], summed_to(share, joint_shape([share.shape, shape]), shape))

    def kept(self, regions: Sequence[Region], computed: set[Node], repeats_cheaply: bool = False) -> list[Node]:
        """The outer values whose cotangents are summed over the regions and pulled after them, not pulled inside.

        They are among those `computed` in any case. The rest are pulled inside the branch that needs them: elsewhere
        their derivative may be NaN, even times 0.
        """

        def is_outer(node: Node) -> bool:
            return isinstance(node.op, ops.Param) or node.effect or node in computed

        def is_edge(node: Node) -> bool:
            return is_outer(node) or (isinstance(node.op, ops.Result) and is_outer(node.args[0]))

        captures = [x for region in regions for x in region.captures]
        return self.worth_keeping(largest(captures, is_edge), repeats_cheaply)

    def worth_keeping(self, outer: Iterable[Node], repeats_cheaply: bool = False) -> list[Node]:
        def must_wait(node: Node) -> bool:
            is_costly = node.op.is_heavy and not (repeats_cheaply and _is_pure(node))
            return isinstance(node.op, ops.Param) or node.effect or is_costly

        values = dict.fromkeys(x for value in outer for x in (results_as_they_are(value) if value.regions else [value]))
        return [x for x in values if any(map(must_wait, postorder([x], inputs, self.activity.__contains__)))]

    def control(self, node: Node, outer: Seeds, shares: CotangentsOf, home: Region, around: Sequence[Node]) -> None:
        """`around` are the values that `home` keeps."""
        computed = {*_unconditional(home), *around}
        if isinstance(node.op, ops.If):
            kept = self.kept(node.regions, computed)
            bodies = [functools.partial(self.undone, region, (), outer, kept) for region in node.regions]
            self.give_all(shares, kept, build.control(ops.If(), [self.primal(node.args[0])], bodies))
        elif control.is_parallel(node) and not any(map(is_ordered, postorder([node]))):
            kept = self.kept(node.regions, computed, repeats_cheaply=not Level.of(node).is_serial)
            self.give_all(shares, kept, self.unordered(node.op_as(ops.Iteration), node.args, node.regions[0], {}, kept))
        elif isinstance(node.op, ops.Fold):
            self.fold(node, outer, shares, home)
        else:
            has_selects = any(own.op is ops.SELECT for own in node.regions[-1].nodes)
            computed -= set(filter(_may_have_no_slope, computed)) - set(around) if has_selects else set()
            self.ordered(node, outer, shares, self.kept(node.regions[-1:], computed))

    def give_all(self, shares: CotangentsOf, nodes: Sequence[Node], cotangents: Sequence[Node]) -> None:
        for node, cotangent in zip(nodes, cotangents, strict=True):
            self.give(shares, node, cotangent)

    def unordered(self, op: ops.Iteration, head: Args, region: Region, seeds: Seeds, kept: Args) -> Sequence[Node]:
        """The cotangents of the `kept` values, summed over iterations that need not know of each other."""

        def body(*args: Node) -> list[Node]:
            own = len(region.params)
            return self.undone(region, args[:own], seeds, kept, args[own:])

        start = [*self.primal.all(head), *map(self.zeros, kept)]
        return build.control(dataclasses.replace(op, parallel=not kept), start, [body])

    def reached(self, node: Node, outer: Seeds) -> set[Node | Field]:
        """The values and the carried fields to which a loop's cotangents can come."""
        carriers = control.carriers(postorder([node]))

        def sources(own: Node | Field) -> Sequence[Node | Field]:
            if isinstance(own, tuple):
                return control.sources(*own)
            field = control.field_of(own, carriers)
            return [field] if field else own.args

        stores = (own for own, _ in statements(node.regions[-1]) if isinstance(own.op, ops.Store))
        roots: list[Node | Field] = [(node, k) for k in outer]
        roots += [own.args[0] for own in stores if self.memory.reaches(buffer_of(own))]
        return set(postorder(roots, sources, self.activity.__contains__))

    def ordered(
        self, node: Node, outer: Seeds, shares: CotangentsOf, kept: list[Node], last_first: bool = False
    ) -> None:
        """What no cotangent reaches gets no zeros, which an infinity could meet."""
        region, reached = node.regions[-1], self.reached(node, outer)
        fields, kept = [k for k in range(len(node.types)) if (node, k) in reached], [x for x in kept if x in reached]
        carried = [control.carried(node)[k][-1] for k in fields]
        count, arguments = states(node, self.primal, self.options.chunk or chunk_for(node), last_first)

        def body(undone: Node, *cotangents: Node) -> list[Node]:
            undone.name = "undone"
            seeds, totals = dict(zip(fields, cotangents)), cotangents[len(fields) :]
            return self.undone(region, arguments(count - 1 - undone), seeds, kept, totals, carried)

        last = [outer[k] if k in outer else self.zeros(value) for k, value in zip(fields, carried)]
        results = lean_loop(count, [*last, *map(self.zeros, kept)], body)
        self.give_all(shares, [control.initial(node)[k] for k in fields], results[: len(fields)])
        # A loop that takes no step gives strong zeros.
        self.give_all(shares, kept, [build.select(count > 0, total, 0) for total in results[len(fields) :]])

    def fold(self, node: Node, outer: Seeds, shares: CotangentsOf, home: Region) -> None:
        proof = "re-basing is turned off" if "rebase" in self.options.disabled else additive(node)
        what, names = f"the fold at {node.source} is differentiated", control.fields(node)
        last_first = goes_last_first(node)
        if isinstance(proof, Additive):
            self.notes.append(f"{what} the fast way: it is additive, so only its final summary is needed")
            self.sum(node, proof, outer, shares, home)
            if outer:
                name = names[min(outer)]
                self.notes.append(f"the results depend on '{name}' itself, so its cotangent goes back the general way")
        else:
            self.notes.append(f"{what} the general way, through its {'suf' if last_first else 'pre'}fixes: {proof}")
        if outer:
            loop = as_loop(node, "project" not in self.options.disabled, last_first)
            self.activity.extend([loop])
            self.ordered(loop, outer, shares, self.worth_keeping(loop.regions[-1].captures), last_first)

    def sum(self, node: Node, proof: Additive, outer: Seeds, shares: CotangentsOf, home: Region) -> None:
        """Pull the payload's cotangents, and leave in `outer` what the frame still has to pass on."""
        summarize, final = node.regions[0], dict(enumerate(results_as_they_are(node)))
        for reference in proof.references:
            if is_invariant(node, proof, reference, self.consumers(home)):
                field, fixed = reference.field, ops.STOP_GRADIENT(final[reference.field])
                # It is fixed for this derivative only: a second one must see the saved value move.
                self.primal.memo[fixed], final[field] = self.primal(final[field]), fixed
                outer.pop(field, None)
        points = {final[reference.field]: reference.field for reference in proof.references}
        payload = [k for k in proof.payload if k in outer]
        values = substitute([summarize.results[k] for k in payload], payload_at(node, proof, final))
        self.activity.extend(values)
        region, own = Region(summarize.params, (), tuple(values)), dict[Node, Node]()
        self.primal.all(x for x in results_as_they_are(node) if x in postorder(values))
        kept = self.worth_keeping(region.captures)
        seeds = dict(enumerate(map(outer.pop, payload)))
        self.give_all(own, kept, self.unordered(ops.Sweep(role=ops.Role.CHUNK), node.args[:1], region, seeds, kept))
        for value, share in own.items():
            if isinstance(value.op, ops.Result) and value.args[0] is node:
                outer[value.op.index] = added(outer.get(value.op.index), share)
            elif not points.keys().isdisjoint(postorder([value])):
                for source, part in self.pull(Region((), (), (value,)), {0: share}, list(points), {}).items():
                    if source in points:
                        outer[points[source]] = added(outer.get(points[source]), part)
                    else:
                        self.give(shares, source, part)
            else:
                self.give(shares, value, share)

    def consumers(self, home: Region) -> list[Node]:
        found = list(home.results)
        for effect, _ in statements(home):
            if not isinstance(effect.op, ops.Store) or self.memory.reaches(buffer_of(effect)):
                found += [*effect.args, *(result for region in effect.regions for result in region.results)]
        return found


@cached
def _always_needed(node: Node) -> tuple[Node, ...]:
    inside = [_unconditional(region) for region in node.regions]
    if isinstance(node.op, ops.If):
        return (*node.operands, *(value for value in inside[0] if value in inside[1]))
    return (*node.operands, *(value for own in inside for value in own))


def _unconditional(region: Region) -> dict[Node, None]:
    """What a region and its loops need, whichever way their branches go."""
    return dict.fromkeys(postorder(region.roots, _always_needed))


@cached
def _may_have_no_slope(node: Node) -> bool:
    """Whether it comes from a root, say, by elementwise steps. A sum over a loop would lose a select's strong zero."""
    return isinstance(node.op, ops.Elementwise | ops.Movement) and (
        getattr(node.op, "is_partial", False) or any(map(_may_have_no_slope, node.args))
    )


def _is_pure(node: Node) -> bool:
    """Whether a value's cotangent can be pulled from inside a parallel loop: it needs no loop's carried values."""
    return all(isinstance(own.op, ops.Param) and own.op.limits is not None for own in node.free)


class Gradient:
    """`forward` gives the program's outputs and then its residuals."""

    @no_collection()
    def __init__(self, program: Program, active: Sequence[bool], options: Options) -> None:
        self.options = options
        self.chosen = [buffer for buffer, own in zip(program.inputs, active) if own]
        # Whole-tensor statements are differentiated as they stand, so that each gradient finds its own axes.
        program = scatters_in_order(mark_bounds(with_rules_spent(prune(program), self.chosen)), self.chosen)
        has_loops = any(node.regions and node.types for node in program.body.reached)
        program = shaped(read_arguments(program)) if has_loops else fuse_for_gradient(split_at_seams(program))
        self.program = prune(program)
        self.residuals = Residuals(self.program, options.residuals)
        self.forward = self.residuals.forward

    @functools.cached_property
    def repeats_scores(self) -> bool:
        """Whether the backward pass computes a softmax's scores again. Large ones must then get the same bits."""
        return bool(sums_in_exponents(self.program, lambda node: any(relatives(node)), self.residuals.saved))

    @property
    def fixes_chunks(self) -> bool:
        """Whether a backward pass has the length of a chunk of products built into it, which no option gave."""
        loops = (node for node in self.program.body.reached if isinstance(node.op, ops.Sweep) and node.types)
        return not self.options.chunk and any(has_large_product([loop], MATRIX_ROWS) for loop in loops)

    @no_collection()
    def backward(self, given: Sequence[bool], chunk: int | None = None) -> Program:
        """From the inputs, the residuals and the cotangents of the `given` outputs, to those of the active inputs."""
        options = dataclasses.replace(self.options, chunk=chunk or self.options.chunk)
        program = self.program
        primal = PrimalValues(self.residuals, program)
        memory = Cotangents(program, self.chosen, [buffer for buffer, own in zip(program.outputs, given) if own])
        reverse = _Reverse(Activity(program, self.chosen), primal, memory, options)

        def body() -> None:
            memory.begin()
            reverse.pull(program.body, {}, (), {})
            memory.end()

        region = build.region((), body)
        saved = [primal.inputs[buffer] for buffer in self.residuals.buffers]
        inputs = (*program.inputs, *saved, *memory.given.values())
        notes = tuple(dict.fromkeys(reverse.notes))
        backward = Program(program.name + "_backward", inputs, tuple(memory.results.values()), region, notes)
        return scalars_by_rows(gather_shifts(prune(backward)))
