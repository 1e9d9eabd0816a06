import jax
import numpy as np
import pytest
from tools.monoids import attend, by_document

import intent
from intent.inspection import blockmap, points
from intent.inspection.census import BlockCounts, count_by_running, count_flops, take_census
from lowering.text.parser import parse

HEAD = """\
intent plan 1
kernel written(
  in x: f32[2, 2],
  in ends: i32[3, 4],
  out out: f32[3, 4],
  temporary twice: index[3, 4],
):
  for batch in grid(0, 3):
    twice[batch, :] = 2 * index(ends[batch, :])
  for batch in grid(0, 3):
    for tile in grid(0, 4):
      square = x[:, :]
"""
STEP = """\
        carry total = square
        yield contract("mk,kn->mn", total, square, dtype=f32)
"""
TAIL = "      out[batch, tile] = sum(total, axes=(0, 1))\n"
X, ENDS = np.eye(2, dtype=np.float32), np.array([[0, 1, 2, 3], [3, 3, 3, 3], [-1, 0, 0, 1]], np.int32)


def ranged(end):
    return parse(f'{HEAD}      total = for chunk in range(0, {end}, blocks="full", chunks=6):\n{STEP}{TAIL}')


def tested(condition):
    return parse(f"""{HEAD}\
      total = for chunk in range(0, 6, blocks="tested", chunks=6):
        carry total = square
        next = if {condition} with (blocks=("mixed", None)):
          yield contract("mk,kn->mn", total, square, dtype=f32)
        else:
          yield total
        yield next
{TAIL}""")


tested.__test__ = False


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (ranged("6"), BlockCounts(0, 72, 0)),
        (ranged("tile + 1"), BlockCounts(42, 30, 0)),
        (ranged("index(ends[batch, tile])"), BlockCounts(53, 19, 0)),
        (ranged("twice[batch, tile]"), BlockCounts(34, 38, 0)),
        (ranged("index(max(ends[:, tile], axes=(0,)))"), BlockCounts(36, 36, 0)),
        (ranged("take(span(0, 4) * 2, tile)"), BlockCounts(36, 36, 0)),
        (tested("(chunk + tile) % 3 == 0"), BlockCounts(48, 0, 24)),
        (tested("any(index(ends[batch, :]) == chunk, axes=(0,))"), BlockCounts(44, 0, 28)),
    ],
)
@pytest.mark.parametrize("batch", [1, 5, 1 << 16])
def test_the_census_counts_what_a_run_visits(plan, expected, batch, monkeypatch):
    monkeypatch.setattr(points, "BATCH", batch)
    found = take_census(plan, [jax.ShapeDtypeStruct((2, 2), np.float32), ENDS])
    assert found.blocks == count_by_running(plan, [X, ENDS]) == expected
    assert len(found.folds) == 1
    assert count_flops(plan, [X, ENDS]) == 16 * (expected.full + expected.mixed)


def test_a_fold_of_runtime_length_among_the_loops_of_another():
    loops = [
        ("first", "square", 'range(0, tile, blocks="full", chunks=6)'),
        ("other", "square", 'range(0, twice[batch, tile], blocks="full", chunks=None)'),
        ("total", "first", 'range(tile, tile + 1, blocks="mixed")'),
    ]
    body = "".join(
        f"      {name} = for chunk in {head}:\n{STEP.replace('= square', '= ' + x)}" for name, x, head in loops
    )
    plan = parse(HEAD + body + TAIL.replace("total", "first + other + total"))
    found = take_census(plan, [X, ENDS])
    assert found.blocks == count_by_running(plan, [X, ENDS]) == BlockCounts(42, 18 + 38, 12)
    assert blockmap.text(found.folds).splitlines()[2] == "# + . . . ."


def test_control_that_reads_a_carried_value_is_counted_by_running():
    plan = tested("sum(total, axes=(0, 1)) < 10.0")
    assert take_census(plan, [2 * X, ENDS]).blocks == BlockCounts(48, 0, 24)
    assert count_flops(plan, [2 * X, ENDS]) is None


def test_the_map_of_a_mask_that_varies_is_drawn_for_the_first_batch():
    drawn = blockmap.text(take_census(ranged("twice[batch, tile]"), [X, ENDS]).folds).splitlines()
    assert drawn[0] == "4 tiles down, 6 chunks across, at the first batch"
    assert drawn[1:5] == [". . . . . .", "# # . . . .", "# # # # . .", "# # # # # #"]


def shapes(tokens, heads=1):
    return [jax.ShapeDtypeStruct((heads, tokens, 16), np.float32)] * 3


@pytest.mark.parametrize("backend", ["xla", "native"])
def test_causal_blocks_and_flops(backend):
    plan = attend.options(backend=backend, tile=64, chunk=64).lower(*shapes(2048, heads=2), 1.0)
    assert plan.blocks == BlockCounts(2 * 496, 2 * 496, 2 * 32)
    assert plan.flops == 2 * 528 * 2 * (2 * 64 * 64 * 16)


def test_a_window_over_a_million_tokens_is_counted_from_its_ranges():
    plan = attend.options(tile=64, chunk=64).lower(*shapes(1 << 20), 1.0, WINDOW=128)
    tiles = 1 << 14
    assert plan.blocks == BlockCounts(tiles**2 - (3 * tiles - 3), tiles - 1, 2 * tiles - 2)
    assert [row.count("+") for row in plan.block_map(8).splitlines()[1:5]] == [1, 2, 2, 2]


def test_a_mask_of_data_is_counted_from_the_data():
    kernel = by_document.options(tile=4, chunk=4)
    x, document = np.ones((16, 2), np.float32), np.arange(16, dtype=np.int32) // 8
    plan = kernel.lower(x, document, 16)
    assert plan.blocks.skipped == 8 and plan.blocks == count_by_running(plan.program, [x, document, np.int32(16)])
    assert plan.given(x, document, 4).blocks.skipped == 14
    blind = kernel.lower(x, jax.ShapeDtypeStruct((16,), np.int32), 16)
    with pytest.raises(intent.IntentError, match="depends on the values of 'document'"):
        blind.blocks  # noqa: B018
    assert blind._repr_svg_() is None and "No block map" in blind._repr_html_()
