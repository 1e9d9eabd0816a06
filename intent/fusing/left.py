"""The large values that XLA still makes: why, and what the user could write instead."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from intent.fusing.layers import inner_graphs
from intent.fusing.pairs import Pairs
from intent.fusing.reasons import Advice, Reason
from intent.fusing.rewritten import Rewritten
from intent.importing.graph import Equation, Graph, Value
from lowering.errors import Source
from lowering.thresholds import CACHED, GROWTH


@dataclass(frozen=True)
class Left:
    """A value that stays with XLA."""

    source: Source | None
    shape: tuple[int, ...]
    bytes: int
    reason: str
    advice: str
    are_pairs: bool = True
    site: str | None = None

    def __str__(self) -> str:
        place = f"{self.source}: {self.source.text}" if self.source else "a line of a library"
        what = f"{self.bytes / (1 << 20):,.1f} MiB {'of pairs' if self.are_pairs else 'in an array'}"
        why = f"they stay with XLA, since {self.reason}\n  instead, {self.advice}" if self.are_pairs else self.reason
        return f"{what} {list(self.shape)} at {place}\n  {why}"


def _activations(pairs: Pairs) -> set[Value]:
    """Seeds that grew little, or feed a layer of nearly their size. Scores have an extreme or a pick taken instead."""
    found, scores = {x for x in pairs.seeds if pairs.size(x) < GROWTH * pairs.bases[x]}, set[Value]()
    for equation, flow in pairs.flows.items():
        read = [x for x in equation.operands if x in pairs]
        seeds = set[Value]().union(*(pairs.origins[x] for x in read))
        if equation in pairs.sinks and (equation.name in ("reduce_max", "reduce_min") or flow.gathers):
            scores |= seeds
        elif len(read) == 1 and flow.is_product and pairs.size(read[0]) < GROWTH * pairs.size(equation.results[0]):
            found |= seeds
    return found - scores


def _left(value: Value, pairs: Pairs, reason: Reason, are_pairs: bool = True, site: str | None = None) -> Left:
    size, source = pairs.size(value) * value.aval.dtype.itemsize, value.maker.source if value.maker else None
    return Left(source, value.shape, size, reason.text, reason.advice.value, are_pairs, site)


def _grown(graph: Graph, pairs: Pairs) -> set[Value]:
    """The seeds, and the first pairs of integers or booleans in each chain."""
    firsts = (x for own in graph.equations if not any(x in pairs for x in own.operands) for x in own.results)
    return {x for x in (*pairs.seeds, *filter(pairs.__contains__, firsts)) if pairs.size(x) >= CACHED}


def _inside(equation: Equation, outermost: Equation) -> Iterator[Left]:
    for graph in inner_graphs(equation):
        pairs = Pairs(graph)
        grown = _grown(graph, pairs) - _activations(pairs)
        reason = Reason(f"they are made inside '{outermost.name}', which fuse does not enter", Advice.FUSE_INSIDE)
        for own in graph.equations:
            yield from (_left(x, pairs, reason) for x in own.results if x in grown)
            yield from _inside(own, outermost)


def left_by(rewritten: Rewritten) -> Iterator[Left]:
    """The pairs, and every other array with as many elements as are worth a kernel."""
    pairs, activations = rewritten.pairs, _activations(rewritten.pairs)
    grown = _grown(rewritten.graph, pairs).union(rewritten.reasons) - activations
    read = {operand for region in rewritten.regions for operand in region.operands}
    taken = {result for region in rewritten.regions for result in region.results}
    for equation in rewritten.graph.equations:
        if equation in rewritten.bodies:
            yield from (own for body in rewritten.bodies[equation] for own in left_by(body))
        elif equation not in pairs.flows:
            yield from _inside(equation, equation)
        for x in (x for x in equation.results if x in rewritten.users and (x not in taken or x in pairs)):
            if x in grown or x in taken:
                need = Reason("a kernel cannot compute them, and reads them") if x in read else rewritten.need_for(x)
                yield _left(x, pairs, rewritten.reasons.get(x, need), site=rewritten.names.get(x))
            elif x in activations:
                yield _left(x, pairs, Reason("it is an ordinary activation, little larger than its neighbours"), False)
            elif x not in pairs and x not in pairs.laid_out and pairs.size(x) >= CACHED:
                how = " from arrays that are not much smaller" if equation in pairs.flows else ", which is not imported"
                yield _left(x, pairs, Reason(f"it is made by '{equation.name}'{how}"), False)
