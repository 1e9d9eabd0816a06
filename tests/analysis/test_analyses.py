"""Each analysis by itself, on a few nodes. `tests/promises/test_effects.py` has the check of effects."""

import itertools
import textwrap

import numpy as np
import pytest

from lowering import build, ops
from lowering.analysis import lengths, predicates, ties
from lowering.analysis.boxes import Boxes
from lowering.analysis.frames import Additive, additive
from lowering.analysis.invariance import is_invariant
from lowering.analysis.liveness import Liveness
from lowering.analysis.matrices import product_axes
from lowering.analysis.placement import place
from lowering.analysis.ranges import Solver
from lowering.analysis.work import is_light
from lowering.ir.intervals import bounds
from lowering.ir.nodes import constant, postorder
from lowering.ir.rewrite import substitute
from lowering.ir.types import BOOL, I8, INDEX, Type
from lowering.schedule.features import Work
from lowering.simplify.linear import linear
from lowering.text.parser import parse

HEAD = """intent plan 1
kernel example(
  in x: f32[256, 8],
  in v: f32[256],
  in n: i32,
  out y: f32[256],
):
"""
SOFTMAX = """
    top, total, weighted = fold(256, -inf, 0.0, 0.0, fields=("top", "total", "weighted")):
      summarize(start, chunk):
        s: f32[chunk] = v[start :+ chunk]
        top: f32 = max(s, axes=(0,))
        e: f32[chunk] = exp(s - top)
        yield top, sum(e, axes=(0,)), sum(e * v[start :+ chunk], axes=(0,))
      combine(a, b, c, d, e, f):
        top: f32 = maximum(a, d)
        yield top, b * exp(a - top) + e * exp(d - top), c * exp(a - top) + {last}
    y[0] = {result}
"""


def program(body):
    return parse(HEAD + textwrap.indent(textwrap.dedent(body).strip(), "  ") + "\n")


def nodes(program, op):
    return [node for node in postorder(program.body.roots) if node.op.name == op]


def counter(low, high):
    return build.param(Type(INDEX), (low, high))


def at(node, known):
    return constant(substitute([node], {param: build.index(value) for param, value in known.items()})[0])


def test_intervals_follow_arithmetic_until_it_may_wrap():
    i = counter(0, 99)
    assert bounds(i // 8 * 3 - 1) == (-1, 35)
    assert bounds(build.cast(i, I8) * 2) == I8.limits


def test_linear_forms_cancel():
    a, b = counter(0, 9), counter(0, 9)
    with build.setting(simplifying=False):
        form = linear((a + 64) * 2 - (b + a + a))
    assert (form.offset, dict(form.terms)) == (128, {b: -1})


def test_a_box_says_where_a_mask_must_and_may_hold():
    tile, chunk = counter(0, 3), counter(0, 3)
    mask = build.along(build.span(tile * 4, 4), 0, 2) >= build.along(build.span(chunk * 4, 4), 1, 2)
    must, may = Boxes().of(mask)
    for i, j in itertools.product(range(4), repeat=2):
        assert [at(side, {tile: i, chunk: j}) for side in (must, may)] == [i > j, i >= j]


@pytest.mark.parametrize(
    ("condition", "exact"),
    [
        (lambda k: k * 3 >= 10, True),
        (lambda k: (k // 4 < 3) & (k > 1), True),
        (lambda k: (k < 2) | (k >= 17), False),
        (lambda k: k % 3 < 1, False),
    ],
)
def test_a_range_holds_every_solution(condition, exact):
    number = counter(0, 19)
    found = Solver(number, build.index(20)).where(condition(number))
    inside = set(range(constant(found.begin), constant(found.end)))
    solutions = set(np.flatnonzero(condition(np.arange(20))))
    assert found.exact == exact and (inside == solutions if exact else inside > solutions)


def test_a_conjunction_implies_its_parts():
    a, b, c = (build.param(Type(BOOL, (4,))) for _ in range(3))
    implied = set(predicates.conjuncts(a & (b | c)))
    assert a in implied and b not in implied


def test_only_cheap_masks_of_the_chunk_are_candidates():
    found = program("""
        total = fold(256, 0.0, fields=("",)):
          summarize(start, chunk):
            sums: f32[chunk] = contract("mk,k->m", x[start :+ chunk, :], x[0, :], dtype=f32)
            kept: f32[chunk] = select(span(start, chunk) < index(n[]), select(0.0 < sums, sums, 1.0), 0.0)
            yield sum(select(index(n[]) < 5, kept, 0.0), axes=(0,))
          combine(a, b):
            yield a + b
        y[0] = total
    """)
    (mask,) = predicates.candidates(nodes(found, "fold")[0].regions[0])
    assert isinstance(mask.args[0].op, ops.Span)


@pytest.mark.parametrize(("mask", "most"), [("", [256]), (", where=span(0, length) < 9", [])])
def test_only_an_unmasked_access_bounds_a_length(mask, most):
    found = program(f"length: index = maximum(index(n[]), 0)\ny[0] = sum(v[0 :+ length{mask}], axes=(0,))")
    assert list(lengths.capacities(found.body).values()) == most


@pytest.mark.parametrize(("term", "live"), [("v[i]", {0}), ("b", {0, 1})])
def test_a_carried_value_that_no_result_needs_is_dead(term, live):
    found = program(f"""
        a, b = for i in range(0, 9):
          carry a: f32 = 0.0
          carry b: f32 = 1.0
          yield a + {term}, b * a
        y[0] = a
    """)
    assert Liveness(found.body.roots).fields[nodes(found, "loop")[0]] == live


def test_what_a_loop_does_not_change_is_placed_before_it():
    steps = place(program("for i in range(0, 9):\n  y[i] = exp(v[0]) * sin(v[i])").body).steps
    outside, inside = ({step.node.op.name for step in own} for own in (steps, steps[-1].blocks[0].steps))
    assert "exp" in outside - inside and "sin" in inside - outside


def test_a_loop_of_no_step_or_one_keeps_its_work():
    text = "for j in range(0, 2):\n  for i in range(0, j):\n    y[i] = exp(v[j])"
    (inner,) = (step for step in place(program(text).body).steps[-1].blocks[0].steps if step.blocks)
    assert "exp" in {step.node.op.name for step in inner.blocks[0].steps}


def test_work_counts_the_terms_of_a_product_in_every_step():
    found = program('for i in range(0, 5):\n  y[:] = contract("mk,k->m", x[:, :], x[i, :], dtype=f32)')
    (product,) = nodes(found, "contract")
    assert Work(found.body.roots).of(product) == 5 * 256 * 8
    assert product.op.is_heavy and not is_light(product) and is_light(product.args[0])


@pytest.mark.parametrize(("left", "in_place"), [("x[i :+ rows, :]", True), ("exp(x[i :+ rows, :])", False)])
def test_only_loaded_rows_are_read_in_place(left, in_place):
    found = program(f"""
        for i, rows in chunks(256, parallel=true, role="tile"):
          for j, columns in chunks(256, parallel=true, role="tile"):
            y[i :+ rows] += sum(contract("mk,nk->mn", {left}, x[j :+ columns, :], dtype=f32), axes=(1,))
    """)
    assert (product_axes(nodes(found, "contract")[0], nodes(found, "sweep")) is not None) == in_place


@pytest.mark.parametrize(
    ("comparison", "count"),
    [("s == min(s, axes=(0,))", 1), ("bits == min(bits, axes=(0,))", 1), ("s < s * 2.0", 0), ("s == v[:]", 0)],
)
def test_a_sum_needs_care_where_it_meets_another_of_its_elements(comparison, count):
    found = program(f"""
        s: f32[256] = sum(x[:, :], axes=(1,))
        bits: i32[256] = bitcast(s, dtype=i32)
        y[:] = f32({comparison})
    """)
    assert len(ties.compared_sums(found)) == count


def test_a_fold_is_additive_only_if_both_sides_are_rescaled():
    def proof(last):
        return additive(nodes(program(SOFTMAX.format(last=last, result="weighted")), "fold")[0])

    found = proof("f * exp(d - top)")
    assert ([reference.field for reference in found.references], found.payload) == ([0], (1, 2))
    assert not isinstance(proof("f"), Additive)


@pytest.mark.parametrize(
    ("result", "invariant"),
    [("weighted / total", True), ("top + log(total)", True), ("weighted / (total + 0.001)", False), ("total", False)],
)
def test_whether_results_depend_on_the_reference_point(result, invariant):
    found = program(SOFTMAX.format(last="f * exp(d - top)", result=result))
    (fold,) = nodes(found, "fold")
    proof = additive(fold)
    assert is_invariant(fold, proof, proof.references[0], found.body.effects[0].args[:1]) == invariant
