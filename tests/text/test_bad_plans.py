import dataclasses
import math
import random
import re

import numpy as np
import pytest
from text.programs import PLAN, calls

import intent
from lowering import build, ops
from lowering.analysis.verifier import verify, verify_plan
from lowering.backends import reference
from lowering.ir.intervals import upper
from lowering.ir.nodes import Program, Region, postorder
from lowering.ir.types import F32, INDEX, Buffer, Type
from lowering.text.parser import parse
from lowering.text.printer import show


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("intent plan 2", "import intent", "1:1: this is not a plan"),
        ("intent plan 2", "intent plan 3", "1:1: this plan has format 3"),
        ("tile + 1", "tile + ", "13:25: did not expect the end of the line"),
        ("tile + 1", "tile $ 1", r"13:23: unexpected character '\$'"),
        ("    chosen:", "   chosen:", "22:4: this indentation matches no outer block"),
        ("total + mixed", "total + mixd", "21:21: 'mixd' is not defined here; did you mean 'mixed'"),
        ("t1 * scale[]", "scores * scale[]", "24:29: 'scores' is not defined here"),
        ('target="cpu"', 'target="cpu", scores=1', "'scores' can only be"),
        ("t1 * scale[]", "t1 * scale", "24:34: 'scale' is a buffer"),
        ("t1 * scale[]", "t1 * tile", "24:29: mul of f32 and index"),
        ("t1 * scale[]", "sqr(t1)", "no operation 'sqr'; did you mean 'sqrt'"),
        ("t1 * scale[]", "add(t1, t1, dtype=f64)", "add has no attribute dtype"),
        ("t1 * scale[]", "f32(bitcast(t1, dtype=f64))", "cannot bitcast f32 to f64"),
        ("t1 * scale[]", "sum(t1, axes=(1, 0))", "integers in order"),
        ("t1 * scale[]", "max(broadcast(1.0, [99999999, 99999999]), axes=(0, 1))", r"more than 2\*\*48 elements"),
        ("t1 * scale[]", "(" * 500 + "t1" + ")" * 500, "nests too deeply"),
        ("t1 * scale[]", "f32(sum(span(0, tile), axes=(0,)))", "a plan has no runtime lengths"),
        ("t1 * scale[]", "sum(x[0 :+ 0, :], axes=(0,))[None, :]", "no span of nothing"),
        ("rows, columns,", "rows, columns, left_live=rows < 1.0,", "have no live masks"),
        ("% 2)", "% 3, inside=true)", "a text cannot promise inside"),
        ("rows: f32[2, 4]", "rows: f32[2, 5]", r"15:5: 'rows' is declared f32\[2, 5\], but its value is f32\[2, 4\]"),
        ("x[tile * 2 :+ 2, :]", "x[tile * 2 :+ 2]", "1 indices for 'x', of rank 2"),
        ("x[tile * 2 :+ 2, :]", "x[tile * 2 :+ -2, :]", "not negative"),
        ("out[tile", "x[tile", "'x' is an input and cannot be written"),
        ("i32(1)", "i32(4294967296)", "4294967296 is not a value of i32"),
        ("      yield total + mixed\n", "", r"16:13: a region gives \(\), not \(f32\[2, 4\]\)"),
        ("chosen: index[2]", "rows: index[2]", "'rows' is already defined"),
        ("in places: i32[8]", "in places: index[8]", "cannot be stored as index"),
        ("out counts: i32[8]", "out counts: i32[8] = x", "can only start as an input of its type"),
        ("grid(0, 4):\n    ends", "grid(1, 4):\n    ends", "12: a grid loop runs from 0 to a fixed length"),
        ("grid(0, 4):\n    ends", "grid(0, index(places[0])):\n    ends", "from 0 to a fixed length"),
        ("grid(0, 4):\n    ends", "range(0, 4):\n    ends", "holds only grid loops"),
        ("if tile < 1:", "for k in grid(0, 1):", "25: a grid loop must be all that its stage does"),
        ("tile + 1", "known[tile]", "'known' is read before it is finished"),
        ("known: index[4]", "known: index[9]", "can only finish a writable buffer of its type"),
        ('"xla"', '"cuda"', "no back end 'cuda'"),
        ('backend="xla", ', "", "names no back end"),
        ('"xla", target="cpu"', '"native", target="pdp11"', "pdp11"),
    ],
)
def test_an_error_says_where_and_what(old, new, message):
    assert old in PLAN
    with pytest.raises(intent.IntentError, match=message):
        intent.parse_plan(PLAN.replace(old, new))


@pytest.mark.parametrize("text", ["", "\n", "\x00", "intent plan 1", PLAN[:200], PLAN[:-20], b"intent plan 1", None])
def test_what_is_no_plan(text):
    with pytest.raises(intent.IntentError):
        intent.parse_plan(text)


def test_an_error_quotes_the_line():
    with pytest.raises(intent.IntentError) as caught:
        intent.parse_plan(PLAN.replace("tile + 1", "tile + one"), "my.plan")
    assert str(caught.value).splitlines()[1:] == ["        ends[tile] = tile + one", "                            ^"]
    assert str(caught.value).startswith("my.plan:13:25: ")


def one_stage(body):
    out = Buffer("out", F32, (4,), writable=True)
    with build.setting(simplifying=False):
        region = build.region((), lambda: build.loop(0, 8, (), lambda i: body(out, i), ops.Loop(grid=True)))
    return Program("faulty", (), (out,), region)


def test_the_verifier_finds_a_value_out_of_scope():
    stray = build.param(Type(INDEX), name="stray")
    with pytest.raises(intent.IntentError, match=r"stray.*outside the region"):
        verify(one_stage(lambda out, i: _store(out, stray)))


def _store(out, place, value=None):
    build.store(out, [place], build.const(1, F32) if value is None else value)


def test_the_verifier_finds_effects_out_of_order():
    program = one_stage(lambda out, i: _store(out, i, build.load(out, [i])))
    verify_plan(program)
    (loop,) = program.body.effects
    loop.regions = (dataclasses.replace(loop.regions[0], effects=loop.regions[0].effects[::-1]),)
    with pytest.raises(intent.IntentError, match="comes after it"):
        verify(dataclasses.replace(program, body=Region((), (loop,), ())))


def test_the_verifier_does_not_believe_inside():
    program = one_stage(lambda out, i: _store(out, i, build.take(build.cast(build.span(0, 4), F32), [i], inside=True)))
    verify_plan(program, trusted=True)
    with pytest.raises(intent.IntentError, match="not known to stay inside"):
        verify_plan(program)


OTHER_WORDS = """0 1 -1 3 1e999 0.5 99999999999999999999 nan true None () (0,) (None,) [] [2] "" "add" "m,->m" f64 bool
    index _ take put span view reshape extent bitcast cumulate print fold while chunks result where= dims= shape=
    dtype=f16, combine= blocks= parallel=true, , : :+ = ( ) [ ] + < ~ yield carry"""
WORDS = OTHER_WORDS.split()


def mutated(text, generator):
    if generator.random() < 0.2:
        lines = text.splitlines()
        moved = lines[generator.randrange(len(lines))]
        lines[(k := generator.randrange(len(lines))) : k + generator.randrange(2)] = [moved] * generator.randrange(2)
        return "\n".join(lines)
    tokens = re.findall(r'"[^"\n]*"|[\w.]+|\s+|.', text)
    place = generator.choice([k for k, token in enumerate(tokens) if not token.isspace()])
    # A token of the same class gets past the grammar, to the checks behind it.
    alike = [
        x
        for x in tokens + WORDS
        if (x[0].isalpha(), x[0].isdigit()) == (tokens[place][0].isalpha(), tokens[place][0].isdigit())
    ]
    tokens[place] = generator.choice(generator.choice([alike, alike, WORDS]))
    return "".join(tokens)


def is_quick(program):
    nodes = list(postorder(program.body.roots))
    shapes = [type.shape for node in nodes for type in node.types] + [x.shape for x in program.outputs + program.inputs]
    shapes += [x.shape for x in program.temporaries] + [
        node.args[1:2] for node in nodes if isinstance(node.op, ops.Loop)
    ]
    return all(not isinstance(node.op, ops.While) for node in nodes) and all(
        math.prod(map(upper, shape)) < 1e4 for shape in shapes
    )


@pytest.mark.parametrize("name", ["written", "attend", "recurrence", "sundry", "collatz"])
@pytest.mark.slow
def test_a_mutated_text_is_refused_or_is_a_sound_program(name, rounds=150):
    kernel, args = calls().get(name, (None, None))
    text = show(kernel._prepare(args, {})[0].program) if kernel else PLAN
    accepted = 0
    for seed in range(rounds):
        changed = mutated(text, random.Random(seed))
        try:
            program = parse(changed)
        except intent.IntentError as error:
            assert re.match(r"<plan>:\d+|'", str(error)), (seed, changed)
            continue
        accepted += 1
        canonical = show(program)
        assert show(parse(canonical)) == canonical, (seed, changed)
        if is_quick(program):
            try:
                reference.run(program, [np.ones(buffer.shape, buffer.dtype.numpy) for buffer in program.inputs])
            except intent.IntentError as error:
                assert re.search("out of bounds|conflicting", error.message), (seed, changed)
    assert 0 < accepted < rounds
