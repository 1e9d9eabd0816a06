"""Which sums a function compares with themselves, as `s > diagonal(s)` and `s == s.max()` do.

JAX computes a sum once. One that is computed again, in part or in another kernel, may differ in its last bits. That
also shows where a difference that should be 0 comes under a root, a logarithm or a fraction bar.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax

from intent.importing.graph import Equation, Graph, Value, holds, is_float
from intent.importing.unrolled import CUSTOM, Iterations, Unrolled
from lowering.jax_internals import JaxprEqn, jaxprs_in_params
from lowering.limits import no_collection

_SUMS = frozenset({"dot_general", "reduce_sum", "reduce_prod", "cumsum", "cumprod"})
_JUMPS = frozenset({"sign", "floor", "ceil", "round", "rem", "sort", "top_k", "approx_top_k"})
_NESTING = frozenset({"scan", "while", "cond", "remat2", "checkpoint", "shard_map", "jit", "custom_linear_solve"})
_MOVING = frozenset({
    "broadcast_in_dim", "copy", "dynamic_slice", "gather", "name", "pvary", "reshape", "rev", "sharding_constraint",
    "slice", "squeeze", "stop_gradient", "transpose",
})  # fmt: skip
_EDGES = {"sqrt": 0, "rsqrt": 0, "cbrt": 0, "log": 0, "log1p": 0, "pow": 0, "integer_pow": 0, "div": 1}
"""The operand that a difference can bring to the end of a function's domain, or to a pole."""
_ENDING_AT_ONE = frozenset({"asin", "acos", "acosh", "atanh"})
_HIDING_ZERO = frozenset({"exp", "exp2", "logistic", "cos"})
"""These make a number far from 0 of one that is near."""


def _jumps(eqn: JaxprEqn) -> bool:
    """Whether the last bit of a float can change its result by much. A test for NaN or infinity does not count."""
    name, operands = eqn.primitive.name, eqn.invars
    if name == "is_finite" or (name in ("eq", "ne") and operands[0] is operands[1]):
        return False
    return any(map(is_float, operands)) and (name in _JUMPS or not all(map(is_float, eqn.outvars)))


def _delicate_operands(equation: Equation) -> Iterator[Value]:
    """Those that come to an edge, in the equation or in its bodies."""
    exponent = equation.operands[1].uniform if equation.name == "pow" else equation.params.get("y")
    if equation.name in _EDGES and (exponent is None or exponent < 0 or exponent % 1):
        yield equation.operands[_EDGES[equation.name]]
    for body in map(Graph.of, jaxprs_in_params(equation.params)):
        reached: set[Value] = set()
        for own in reversed(body.equations):
            is_passed = own.name not in _HIDING_ZERO and not reached.isdisjoint(own.results)
            reached.update(_delicate_operands(own), passed_on(own) if is_passed else ())
        yield from (x for x, inner in zip(equation.operands[::-1], body.inputs[::-1]) if inner in reached)


def _may_pick(equation: Equation) -> bool:
    """Whether it is a sum whose terms a mask may hide, all but one, or that has only one."""
    if equation.name == "dot_general":
        (summed, _), (batch, _) = equation.params["dimension_numbers"]
        vectors = (x for x in equation.operands if len(x.shape) == len(summed) + len(batch))
        return any(x.uniform != 0 for x in vectors)  # a solver's first zeros leave no term
    if math.prod(equation.operands[0].shape) == math.prod(equation.results[0].shape):
        return not equation.name.startswith("cum")
    terms = equation.operands[0].maker
    is_masked = terms and terms.name in ("select_n", "mul") and len(set(terms.operands)) > 1
    return equation.name == "reduce_sum" and bool(is_masked)


def _factors(equation: Equation) -> Sequence[Value]:
    """Of the terms of a sum, if those are products."""
    terms = equation.operands[0].maker if equation.name == "reduce_sum" else None
    if terms and terms.name == "mul":
        return terms.operands
    return equation.operands if equation.name == "dot_general" else ()


def _is_log_of_sum(value: Value) -> bool:
    if not value.maker or value.maker.name != "log":
        return False
    while value.maker and value.maker.name in ("log", "abs", "broadcast_in_dim", "convert_element_type"):
        value = value.maker.operands[0]
    return value.maker is not None and value.maker.name == "reduce_sum"


def _is_total(eqn: Any) -> bool:
    """Of a vector, as a solver tests. No part of it is ever computed again."""
    return eqn.outvars[0].aval.size == 1 and all(x.aval.size in (1, *x.aval.shape) for x in eqn.invars)


def _is_sum(equation: Equation) -> bool:
    return holds(equation.original, lambda eqn: eqn.primitive.name in _SUMS and not _is_total(eqn))


def _has_own_kernels(equation: Equation) -> bool:
    """Whether what it holds is computed apart from the steps around it."""
    return equation.name in _NESTING or (equation.name in CUSTOM and _is_sum(equation))


def passed_on(equation: Equation, is_exact: bool = False) -> Sequence[Value]:
    """The operands whose last bits its results may keep. A sum rounds anew.

    So does `log(sum) + top`, where an exact tie is in question. But it is never less than `top`, which a root may need.
    """
    if _has_own_kernels(equation):
        return ()
    is_logsumexp = equation.name == "add" and any(map(_is_log_of_sum, equation.operands))
    if is_exact and is_logsumexp and len({x.shape for x in equation.operands}) == 1:
        return ()
    if equation.name in _SUMS and not _may_pick(equation):
        return ()
    return list(filter(is_float, equation.operands))


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


class _ReachingSums:
    """The sums that reach each value, and those that reach it in more than one way."""

    def __init__(self) -> None:
        self.sources: dict[Value, int] = defaultdict(int)
        self.twice: dict[Value, int] = defaultdict(int)

    def through(self, operands: Iterable[Value]) -> tuple[int, int]:
        """The sums that reach any of them, and those that do so in more than one way."""
        reached = met = 0
        for x in set(operands):
            met |= reached & self.sources[x] | self.twice[x]
            reached |= self.sources[x]
        return reached, met

    def meeting(self, operands: Iterable[Value]) -> int:
        return self.through(operands)[1]

    def add(self, results: Sequence[Value], operands: Sequence[Value], bit: int) -> None:
        reached, met = self.through(operands)
        for y in results:
            self.sources[y], self.twice[y] = bit | reached, met


class _Meetings:
    """Among the graph's own steps. A set of sums is an integer with one bit for each. Equal equations are one sum."""

    def __init__(self, graph: Graph, is_unrolled: bool = False) -> None:
        self.bits: dict[Value, int] = {}
        """Of each sum."""
        self.comparisons: dict[Equation, int] = {}
        """With the sums that reach each in more than one way."""
        self.sides: dict[Equation, tuple[Sequence[Value], bool]] = {}
        """The operands of each by which they do, and whether only an exact tie is in question."""
        self.kept: dict[Equation, Sequence[Value]] = {}
        """The operands that each equation passes on, if a sum reaches it."""
        self.exposed = 0
        """The sums that reach a comparison, an edge or a body in any way."""
        every, exact, unhidden = _ReachingSums(), _ReachingSums(), _ReachingSums()
        cancelled: dict[Value, int] = defaultdict(int)  # the sums whose copies may cancel in a value
        for equation, number in _numbered(graph):
            name, results = equation.name, list(filter(is_float, equation.results))
            reaching, met = every.through(equation.operands)
            if _has_own_kernels(equation):
                self.exposed |= reaching
                continue
            bit = 1 << number if results and _is_sum(equation) else 0
            if not reaching and not bit:
                continue
            jumps = reaching and holds(equation.original, _jumps)
            delicate = list(_delicate_operands(equation)) if reaching else []
            if met:
                jumping = exact.meeting(equation.operands) if jumps else 0
                gaps = met if name in _ENDING_AT_ONE else _union(cancelled[x] for x in delicate)
                if jumping | gaps:
                    self.comparisons[equation] = jumping | gaps
                    self.sides[equation] = equation.operands if jumping or not delicate else delicate, not gaps
            self.exposed |= reaching if jumps or name in _ENDING_AT_ONE else _union(every.sources[x] for x in delicate)
            self.bits.update(dict.fromkeys(results if bit else (), bit))
            # An iteration feeds each product with the last. Such a factor is no mask, so the product picks nothing.
            is_fed = sum(bool(every.sources[x]) for x in _factors(equation)) == 2
            is_dense = is_fed and (is_unrolled or _is_total(equation.original))
            kept = self.kept[equation] = () if is_dense else passed_on(equation)
            shown = () if name in _HIDING_ZERO else kept
            gaps = met if name in ("sub", "neg") else unhidden.meeting(shown) if name in ("add", "add_any") else 0
            cancelled.update(dict.fromkeys(results, gaps | _union(cancelled[x] for x in shown)))
            every.add(results, kept, bit)
            exact.add(results, kept and passed_on(equation, is_exact=True), bit)
            unhidden.add(results, shown, bit)
        self.sources = every.sources
        """The sums that reach a value."""


def may_move(value: Value) -> bool:
    """Whether a body that takes it from outside may compute it for itself. A vector is always stored."""
    return sum(length != 1 for length in value.shape) > 1


@no_collection()
def _parted(graph: Graph) -> set[Equation]:
    """Those that are or hold a sum which meets itself by way of a body, and not as one value that is stored once."""
    if not any(map(_has_own_kernels, graph.equations)):
        return set()
    unrolled = Unrolled(graph, _has_own_kernels)
    meetings, scopes, parted = _Meetings(unrolled.graph, is_unrolled=True), unrolled.scopes, set()
    for comparison, sums in meetings.comparisons.items():
        copies: dict[int, set[tuple[Equation, Hashable]]] = defaultdict(set)
        seen: set[tuple[Value, Hashable]] = set()
        operands, is_exact = meetings.sides[comparison]
        pending: list[tuple[Value, Iterations, Hashable]] = [(x, scopes[comparison], None) for x in operands]
        while pending:
            value, reader, door = pending.pop()  # the door is the value by which it leaves its scope
            if not value.maker or not meetings.sources[value] & sums:
                continue
            if (scope := scopes[value.maker]) != reader:  # a body may compute for itself what it takes from around it
                door = value, may_move(value) and reader[: len(scope)] == scope and reader
            if (value, door) not in seen:
                seen.add((value, door))
                copies[meetings.bits.get(value, 0) & sums].add((unrolled.origins[value.maker], door))
                pending += [(x, scope, door) for x in meetings.kept[value.maker] and passed_on(value.maker, is_exact)]
        parted |= {own for bit, found in copies.items() if bit and len({x for _, x in found}) > 1 for own, _ in found}
    return parted


def _rule_may_compare(call: Equation) -> bool:
    """Whether the backward pass of a `custom_vjp`, which is in no graph, both computes sums and compares floats."""

    def pulled(*arrays: Any) -> Any:
        def floats(*own: Any) -> list[Any]:
            return [y for y, result in zip(call.run(own), call.results) if is_float(result)]

        results, pull = jax.vjp(floats, *arrays)
        return pull(results)

    try:
        eqns = jax.make_jaxpr(pulled)(*(x.aval for x in call.operands)).eqns
    except Exception:  # it may yet work for fewer of its operands
        return True
    return all(any(holds(eqn, test) for eqn in eqns) for test in (_jumps, lambda own: own.primitive.name in _SUMS))


class Ties(_Meetings):
    def __init__(self, graph: Graph, is_parted: bool = False) -> None:
        """`is_parted` says that the graph is a body, and that some sum in it meets a copy from outside."""
        super().__init__(graph)
        if is_parted:
            exposed = self.exposed | _union(self.sources[x] for x in graph.outputs)
            parted = {x.maker for x, bit in self.bits.items() if bit & exposed}
            parted |= {own for own in graph.equations if _has_own_kernels(own)}
        else:
            parted = {*_parted(graph)}
        for call in (own for own in graph.equations if own.name == "custom_vjp_call" and own in graph.differentiated):
            picked = {x.maker for x, bit in self.bits.items() for y in call.operands if self._picks(y, x, bit)}
            parted |= picked if picked and _rule_may_compare(call) else set()
        self.parted = {value for own in graph.equations if own in parted for value in own.results}
        """The sums that only XLA may compute, and the results of the bodies that hold such sums."""
        self.compared = _union(self.comparisons.values()) | _union(self.bits.get(x, 0) for x in self.parted)
        self.sums = self.parted | {value for value, bit in self.bits.items() if bit & self.compared}
        """All that are compared with themselves."""

    def _picks(self, y: Value, x: Value, bit: int) -> bool:
        """Whether `y` holds some elements of the sum `x`, as its maxima do."""
        return bool(bit & self.sources[y]) and y.size < x.size


def _described(equation: Equation, operands: Sequence[Hashable]) -> Hashable:
    """What it does to each element, in whatever layout."""
    params, shapes = equation.params, [x.shape for x in equation.operands]
    if equation.name == "dot_general":
        summed, batch = params["dimension_numbers"]
        are_matrices = all(len(shape) > len(summed[0]) + len(batch[0]) for shape in shapes)
        return frozenset(operands), math.prod(shapes[0][axis] for axis in summed[0]), are_matrices
    if "axes" in params and equation.name in _SUMS:
        return *operands, tuple((axis - len(shapes[0]), shapes[0][axis]) for axis in params["axes"])
    # Each call of a custom function has bodies of its own.
    steps = tuple(tuple(own.primitive for own in body.eqns) for body in jaxprs_in_params(params))
    return *operands, steps or tuple(own if isinstance(own, Hashable) else id(own) for own in params.values())


def _numbered(graph: Graph) -> Iterator[tuple[Equation, int]]:
    """Equations that may share elements get one number, as `x @ y.T` and `y @ x[:9].T` do."""
    numbers: dict[Hashable, int] = {}
    names: dict[Value, Hashable] = {}

    def name(x: Value) -> Hashable:
        return names.get(x, x) if x.known is None else id(x.known) if x.number is None else repr(x.number)

    for equation in graph.equations:
        operands = list(map(name, equation.operands))
        number = numbers.setdefault((equation.name, _described(equation, operands)), len(numbers))
        if equation.name in _MOVING and not equation.params.get("step"):  # a scan's later steps take other parts
            names[equation.results[0]] = operands[0]
        elif equation.name == "select_n" and len(set(operands[1:])) == 1:  # as `vmap` guards the operands of a branch
            names[equation.results[0]] = operands[1]
        else:
            names.update((result, (number, k)) for k, result in enumerate(equation.results))
        yield equation, number
