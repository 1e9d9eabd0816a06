"""The laws of a fold or a scan, tested on the summaries that a run really makes.

Two sides of a law may differ harmlessly, in a field that means nothing while a flag says that the row is empty. So a
difference counts only if running the kernel again from each side shows it in an output.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import ml_dtypes
import numpy as np

from intent.checking.exact import Exact
from intent.checking.report import Failure
from intent.checking.samples import Sample
from lowering import ops
from lowering.backends.reference import CHUNK, every
from lowering.errors import IntentError, Source
from lowering.ir.nodes import Node, Program, Region, postorder
from lowering.ir.types import NumpyArray
from lowering.ops import control

NumpySummary: TypeAlias = list[NumpyArray]
Cuts: TypeAlias = tuple[int, ...]
"""The bounds of adjacent chunks."""

_SIZES = ((1, 1, 1), (1, 2, 1), (2, 1, 3), (3, 5, 2), (2, 4, 7), (9, 3, 17), (40, 70, 23))
_SURE_VISITS = 3
_MOST_REPLAYS = 3
_LONGEST_SHOWN = 4


@dataclass(frozen=True)
class LawfulParts:
    """The parts of a control node that the laws speak of."""

    node: Node
    fields: tuple[str, ...]
    summarize: Region
    combine: Region

    @classmethod
    def of(cls, node: Node) -> LawfulParts | None:
        if isinstance(node.op, ops.Fold):
            return cls(node, control.fields(node), *node.regions)
        if "monoid" not in node.cache:
            return None
        fields, summary, combine = node.cache["monoid"]
        step = node.regions[0]
        return cls(node, fields, Region(step.params, step.effects, summary), combine)

    @property
    def laws(self) -> tuple[str, ...]:
        more = {"loop": (), "fold": ("summarize",), "sweep": ("summarize", "emit")}[self.node.op.name]
        return ("identity", "associativity", *more)

    def __str__(self) -> str:
        what = {"loop": "monoid", "fold": "fold", "sweep": "scan"}[self.node.op.name]
        return f"the {what} at {self.node.source}" if self.node.source else f"a {what}"


class _Visit:
    """A monoid at one moment of a run, with its operands at hand."""

    def __init__(self, run: Exact, monoid: LawfulParts, args: list[NumpyArray]) -> None:
        self.run, self.monoid, self.args = run, monoid, args
        self.head = monoid.node.op_as(ops.Control).head
        self.length = int(args[self.head - 1])
        self.identity: NumpySummary = args[self.head : self.head + len(monoid.fields)]
        self.summarize = functools.cache(self._summarize)

    def _summarize(self, start: int, end: int) -> NumpySummary:
        if isinstance(self.monoid.node.op, ops.Loop):  # it has elements, and no chunks
            elements = (self.run.call(self.monoid.summarize, [k, *self.args[self.head :]]) for k in range(start, end))
            return functools.reduce(self.combine, elements)
        carried = self.args[self.head :] if isinstance(self.monoid.node.op, ops.Sweep) else []
        return self.run.call(self.monoid.summarize, [start, end - start, *carried])

    def parts(self, cuts: Cuts) -> list[NumpySummary]:
        return [self.summarize(start, end) for start, end in itertools.pairwise(cuts)]

    def combine(self, earlier: NumpySummary, later: NumpySummary) -> NumpySummary:
        return self.run.call(self.monoid.combine, [*earlier, *later])

    def emitted(self, cuts: Cuts) -> list[NumpyArray]:
        """A scan's outputs, with only these chunks filled in."""
        count = len(self.identity)
        prefix = self.summarize(max(cuts[0] - 3, 0), cuts[0]) if cuts[0] else self.identity
        carried = [*prefix, *self.args[self.head + count :]]
        for start, end in itertools.pairwise(cuts):
            carried = self.run.call(self.monoid.node.regions[0], [start, end - start, *carried])
        return carried[len(self.monoid.node.op_as(ops.Sweep).fields) :]


Side: TypeAlias = Callable[[_Visit, Cuts], NumpySummary]


@dataclass(frozen=True)
class _Law:
    name: str
    chunks: int
    left: tuple[str, Side]
    right: tuple[str, Side]


def _whole(visit: _Visit, cuts: Cuts) -> NumpySummary:
    return visit.summarize(cuts[0], cuts[-1])


def _from_the_left(visit: _Visit, cuts: Cuts) -> NumpySummary:
    return functools.reduce(visit.combine, visit.parts(cuts))


def _from_the_right(visit: _Visit, cuts: Cuts) -> NumpySummary:
    a, b, c = visit.parts(cuts)
    return visit.combine(a, visit.combine(b, c))


_LAWS = (
    _Law(
        "identity", 1, ("combine(identity, a)", lambda v, cuts: v.combine(v.identity, _whole(v, cuts))), ("a", _whole)
    ),
    _Law(
        "identity", 1, ("combine(a, identity)", lambda v, cuts: v.combine(_whole(v, cuts), v.identity)), ("a", _whole)
    ),
    _Law(
        "associativity",
        3,
        ("combine(combine(a, b), c)", _from_the_left),
        ("combine(a, combine(b, c))", _from_the_right),
    ),
    _Law("summarize", 2, ("combine(a, b)", _from_the_left), ("summarize of the joined chunk", _whole)),
    _Law(
        "emit",
        2,
        ("emit of two chunks, with apply between them", _Visit.emitted),
        ("emit of the joined chunk", lambda v, cuts: v.emitted((cuts[0], cuts[-1]))),
    ),
)


def tolerance_of(program: Program) -> float:
    """In f64 only the constants are rounded: `exp(x)` and `exp2(x * LOG2E)` differ by the error of LOG2E."""
    constants = (
        node for node in postorder(program.body.roots) if isinstance(node.op, ops.Const) and node.dtype.is_float
    )
    rounded = (
        node.dtype
        for node in constants
        if 2**-10 < abs(node.op_as(ops.Const).value) < 8 and node.op_as(ops.Const).value % 2**-4
    )
    return max([1e-4, *(8 * float(ml_dtypes.finfo(dtype.numpy).eps) for dtype in rounded)])


def differing(
    a: NumpyArray, b: NumpyArray, tolerance: float, awkward: bool, terms: Sequence[NumpyArray] = ()
) -> NumpyArray:
    """Where two arrays differ by more than rounding. `terms` went into them, and may have cancelled."""
    if a.dtype.kind != "f":
        return np.asarray(a != b)
    sizes = np.abs(np.concatenate([x.ravel() for x in (a, b, *terms)]))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    typical = np.median(sizes) if sizes.size else 0
    with np.errstate(all="ignore"):
        far = np.abs(a - b) > tolerance * (np.maximum(np.abs(a), np.abs(b)) + typical) + 1e-10
    finite = np.isfinite(a) & np.isfinite(b)
    return np.where(finite, far, (not awkward) & (a != b) & ~(np.isnan(a) & np.isnan(b)))


def first_place(wrong: NumpyArray) -> tuple[int, ...]:
    return tuple(int(k) for k in np.unravel_index(np.argmax(wrong), wrong.shape))


def element(x: NumpyArray, place: tuple[int, ...]) -> str:
    """The element of `x` that belongs with `place` in a field of another shape, as far as the shapes tell."""
    rest = x[place[: x.ndim]] if all(k < n for k, n in zip(place, x.shape)) else x
    shown = [
        f"{value:.6g}" if isinstance(value, float) else str(value) for value in rest.ravel()[:_LONGEST_SHOWN].tolist()
    ]
    return shown[0] if not rest.ndim else "[" + ", ".join(shown + ["..."] * (rest.size > _LONGEST_SHOWN)) + "]"


def _line(value: Node, owner: Node) -> Source | None:
    """A node with no parameter under it may be shared with another kernel, and know only that one's line."""
    return (value.source if value.free else None) or owner.source


@dataclass(frozen=True)
class _Suspect:
    monoid: LawfulParts
    law: _Law
    cuts: Cuts
    failures: dict[int, Failure]
    """By the position of the field."""


class _Tester(Exact):
    """A run that stops at each monoid to try its laws."""

    def __init__(self, program: Program, sample: Sample, tolerance: float) -> None:
        super().__init__(program, sample.arrays, every(CHUNK))
        self.sample, self.tolerance = sample, tolerance
        self.random = np.random.default_rng(0)
        self.visits: Counter[Node] = Counter()
        self.tried: set[tuple[Node, str]] = set()
        self.suspects: dict[tuple[Node, _Law], list[_Suspect]] = {}

    def control(self, node: Node, args: list[NumpyArray]) -> list[NumpyArray]:
        if (monoid := LawfulParts.of(node)) is not None:
            self.visits[node] += 1
            # Later visits are tried ever more rarely, so that the work grows with the logarithm of their number.
            if self.random.random() * self.visits[node] < _SURE_VISITS:
                self.try_laws(_Visit(self, monoid, args))
        return super().control(node, args)

    def cuttings(self, visit: _Visit) -> Iterator[Cuts]:
        """Short chunks first, for the smallest counterexample; at the start, at the end and in between."""
        for sizes in _SIZES[: 3 if isinstance(visit.monoid.node.op, ops.Loop) else None]:
            room = max(visit.length - sum(sizes), 0)
            for start in dict.fromkeys((0, int(self.random.integers(room + 1)), room)):
                yield tuple(dict.fromkeys(min(start + sum(sizes[:k]), visit.length) for k in range(4)))

    def try_laws(self, visit: _Visit) -> None:
        node = visit.monoid.node
        for cuts in dict.fromkeys(self.cuttings(visit)):
            for law in _LAWS:
                found = self.suspects.setdefault((node, law), [])
                if law.name in visit.monoid.laws and len(cuts) > law.chunks and len(found) < _MOST_REPLAYS:
                    self.tried.add((node, law.name))
                    own = cuts[: law.chunks + 1]
                    if all(other.cuts != own for other in found) and (failures := self.compare(visit, law, own)):
                        found.append(_Suspect(visit.monoid, law, own, failures))

    def compare(self, visit: _Visit, law: _Law, cuts: Cuts) -> dict[int, Failure]:
        monoid, parts = visit.monoid, visit.parts(cuts)
        failures = {}
        for k, (left, right) in enumerate(zip(law.left[1](visit, cuts), law.right[1](visit, cuts))):
            terms = [] if law.name == "emit" else [part[k] for part in parts]
            wrong = differing(left, right, self.tolerance, self.sample.awkward, terms)
            if not wrong.any():
                continue
            place = first_place(wrong)
            name, source = self.culprit(monoid, law, k)
            if law.name == "emit":
                lines = [f"with the chunks {cuts[0]}:{cuts[1]} and {cuts[1]}:{cuts[2]}"]
            else:
                lines = [
                    f"{letter} = {_shown(monoid, part, place)}, the summary of {start}:{end}"
                    for letter, part, start, end in zip("abc", parts, cuts, cuts[1:])
                ]
            if law.name == "identity":
                lines.append(f"identity = {_shown(monoid, visit.identity, place)}")
            where = f"{name or 'the value'}{list(place) or ''}"
            lines.append(f"{where} is {element(left, place)} against {element(right, place)}, on {self.sample.name}")
            failures[k] = Failure(law.name, f"{law.left[0]} differs from {law.right[0]}", name, source, tuple(lines))
        return failures

    def culprit(self, monoid: LawfulParts, law: _Law, position: int) -> tuple[str, Source | None]:
        node = monoid.node
        if law.name == "emit":
            return f"output {position}", node.source
        region = monoid.summarize if law.name == "summarize" else monoid.combine
        return monoid.fields[position], node.source if law.name == "identity" else _line(region.results[position], node)


def _shown(monoid: LawfulParts, summary: NumpySummary, place: tuple[int, ...]) -> str:
    parts = [f"{name}={element(x, place)}" if name else element(x, place) for name, x in zip(monoid.fields, summary)]
    return f"({', '.join(parts)})" if any(monoid.fields) else parts[0]


class _Replay(Exact):
    """A run in which one monoid gives one side of a law: alone, before its whole source, or after it."""

    def __init__(self, program: Program, sample: Sample, suspect: _Suspect, side: Side, context: str) -> None:
        super().__init__(program, sample.arrays, every(CHUNK))
        self.suspect, self.side, self.context = suspect, side, context

    def control(self, node: Node, args: list[NumpyArray]) -> list[NumpyArray]:
        if node is not self.suspect.monoid.node:
            return super().control(node, args)
        visit, cuts = _Visit(self, self.suspect.monoid, args), self.suspect.cuts
        if cuts[-1] > visit.length:
            return super().control(node, args)
        summary = self.side(visit, cuts)
        rest = args[visit.head + len(summary) :]
        if self.context == "before":
            return super().control(node, [*args[: visit.head], *summary, *rest])
        if self.context == "after":
            summary = visit.combine(super().control(node, args)[: len(summary)], summary)
        return [*summary, *rest]


def _shows(program: Program, sample: Sample, suspect: _Suspect, left: Side, tolerance: float) -> bool:
    for context in ("alone", "before", "after"):
        try:
            runs = [_Replay(program, sample, suspect, side, context).outputs() for side in (left, suspect.law.right[1])]
        except IntentError:  # the summary is used as an index, which is use enough
            return True
        if any(differing(a, b, tolerance, sample.awkward).any() for a, b in zip(*runs)):
            return True
    return False


def _confirmed(program: Program, sample: Sample, suspect: _Suspect, tolerance: float) -> list[Failure]:
    law = suspect.law
    if law.name != "identity":
        shows = law.name == "emit" or _shows(program, sample, suspect, law.left[1], tolerance)
        return list(suspect.failures.values()) if shows else []

    # Field by field: a maximum that starts at 0 only moves the frame, and so shows in no output until it underflows.
    def with_field(position: int) -> Side:
        return lambda visit, cuts: [
            pair[k != position] for k, pair in enumerate(zip(law.left[1](visit, cuts), law.right[1](visit, cuts)))
        ]

    return [
        failure for k, failure in suspect.failures.items() if _shows(program, sample, suspect, with_field(k), tolerance)
    ]


class Laws:
    """What the samples so far have shown of one program's monoids."""

    def __init__(self, program: Program) -> None:
        self.program, self.tolerance = program, tolerance_of(program)
        self.monoids = [
            monoid for node in postorder(program.body.roots) if node.regions and (monoid := LawfulParts.of(node))
        ]
        self.tried: set[tuple[Node, str]] = set()
        self.failures: dict[tuple[Node, str], list[Failure]] = {}

    def test(self, sample: Sample) -> list[NumpyArray]:
        """Tries every law on one sample, and returns the kernel's outputs. Raises what the reference raises."""
        tester = _Tester(self.program, sample, self.tolerance)
        outputs = tester.outputs()
        self.tried |= tester.tried
        for (node, law), suspects in tester.suspects.items():
            for suspect in suspects:
                key = node, law.name
                if key not in self.failures and (found := _confirmed(self.program, sample, suspect, self.tolerance)):
                    self.failures[key] = found
        return outputs
