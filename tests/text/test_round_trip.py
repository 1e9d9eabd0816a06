import numpy as np
import pytest
from text.programs import PLAN, PLAN_INPUTS, calls
from tools.monoids import attend

import intent
from lowering import ops
from lowering.analysis.verifier import verify, verify_plan
from lowering.backends import reference
from lowering.ir.nodes import postorder
from lowering.text.parser import parse
from lowering.text.printer import show


def same_bits(found, expected):
    return [np.asarray(x).tobytes() for x in found] == [np.asarray(x).tobytes() for x in expected]


@pytest.mark.parametrize("name", calls())
def test_a_logical_program_survives_its_text(name):
    kernel, args = calls()[name]
    call, arrays = kernel._prepare(args, {})
    verify(call.program)
    text = show(call.program)
    parsed = parse(text)
    assert show(parsed) == text
    assert [buffer.name for buffer in parsed.inputs] == [buffer.name for buffer in call.program.inputs]
    assert same_bits(*(reference.run(program, arrays, reference.every(4)) for program in (parsed, call.program)))


@pytest.mark.parametrize("backend", ["reference", "xla", "native"])
@pytest.mark.parametrize("name", calls())
@pytest.mark.slow
def test_a_plan_survives_its_text(name, backend):
    kernel, args = calls()[name]
    plan = kernel.options(backend=backend, tile=4, chunk=4).lower(*args)
    parsed = intent.parse_plan(str(plan))
    assert (str(parsed), parsed.notes, parsed.settings) == (str(plan), plan.notes, plan.settings)
    args = args[: len(plan.program.inputs)]
    found, expected = (x if isinstance(x, tuple) else [x] for x in (parsed(*args), plan(*args)))
    assert same_bits(found, expected)


@pytest.mark.parametrize(("rows", "keys", "width"), [(0, 3, 2), (3, 0, 2), (3, 3, 0), (1, 1, 1)])
def test_a_plan_for_the_least_sizes_is_read_back(rows, keys, width):
    q, k = (np.ones((1, length, width), np.float32) for length in (rows, keys))
    plan = attend.lower(q, k, k, 1.0)
    assert (intent.parse_plan(str(plan))(q, k, k, 1.0) == np.full(q.shape, float(keys > 0))).all()


def test_a_written_plan_means_what_it_says():
    program = parse(PLAN)
    verify_plan(program)
    assert show(program) == PLAN and program.notes == ("a note, kept as it is",)
    x, places, scale = PLAN_INPUTS
    tiles = np.arange(8) // 2
    expected = ((x @ x.T * (tiles[None] <= tiles[:, None])) @ x)[2 * tiles + places % 2] * scale
    out, counts = reference.run(program, PLAN_INPUTS)
    np.testing.assert_allclose(out, expected, rtol=1e-6)
    assert counts.tolist() == [2, 2, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "saved",
    [
        PLAN.replace("\n", "\r\n"),
        PLAN.replace("\n", "\r"),
        "\ufeff" + PLAN,
        PLAN.rstrip(),
        "\n" + PLAN.replace("\n", "  \n\n"),
        PLAN.replace("  ", "\t"),
        PLAN.replace("yield total + mixed", "yield total + mixed  # why\n# and more"),
        PLAN.replace("tile < 1", "1 > (tile)").replace("rows: f32[2, 4] =", "rows ="),
    ],
)
def test_a_plan_as_an_editor_may_save_it(saved):
    assert show(parse(saved)) == PLAN


@pytest.mark.parametrize(("index", "inside"), [("chosen[:, None] % 2", True), ("chosen[:, None] % 3", False)])
def test_inside_is_proved_and_not_read(index, inside):
    program = parse(PLAN.replace("chosen[:, None] % 2", index))
    assert [node.op.inside for node in postorder(program.body.roots) if isinstance(node.op, ops.Take)] == [inside]


def test_the_text_has_the_authors_names():
    kernel, args = calls()["attend"]
    text = str(kernel.options(backend="xla", tile=4, chunk=4).lower(*args))
    assert text.startswith("intent plan 2\n")
    assert "carry total: f32[" in text and "queries: f16[" in text and "for head in grid(0, 2" in text
