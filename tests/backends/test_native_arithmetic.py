"""Native elementwise code against the reference's NumPy code, on every processor that the host can stand in for."""

import functools
import itertools
import math
import re
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np
import pytest
from backends.instructions import assembly

from lowering import ops
from lowering.backends.native import engine
from lowering.backends.native.arithmetic import apply, extreme_ignoring_nan, from_memory, to_memory
from lowering.backends.native.launcher import launch
from lowering.backends.native.llvm import LlvmFunction, Register, constant, memory_element, register_element, type_of
from lowering.cpus import CPUS, host
from lowering.ir.types import BF16, BOOL, DTYPES, F16, F32, F64, I8, I16, I32, I64, INDEX, U8, U16, U32, U64, DType
from lowering.text.attributes import OPS

NATIVE_DTYPES = [dtype for dtype in DTYPES.values() if not dtype.is_float8]  # a plan holds those as bytes
RUNNABLE = {"host": host()} | {name: cpu for name, cpu in CPUS.items() if engine.runs_here(cpu)}
every_cpu = pytest.mark.parametrize("cpu", RUNNABLE.values(), ids=RUNNABLE)
LANES = (1, 2, 4, 8, 16)
FLOATS, INTEGERS = (F16, BF16, F32, F64), (I8, I16, I32, I64, U8, U16, U32, U64)
TINY = 2.0**-125.4  # below this a result may be flushed to zero

NUMBER_OPS = {"neg": 1, "abs": 1} | dict.fromkeys(["add", "sub", "mul", "mod", "maximum", "minimum", "lt", "le"], 2)
ANY_OPS = {"eq": 2, "select": 3, "stop_gradient": 1, "ordinary": 1}
BIT_OPS = {"not": 1, "and": 2, "or": 2, "xor": 2}
INTEGER_OPS = {"floordiv": 2, "shl": 2, "shr": 2}
FLOAT_OPS = {"div": 2, "fmax": 2, "fmin": 2, "fma": 3} | dict.fromkeys(["sqrt", "rsqrt", "floor", "ceil", "round"], 1)
ULPS = {"exp": 3, "exp2": 3, "expm1": 3, "log": 2, "log2": 3, "log1p": 2, "sin": 3, "cos": 3}
ULPS |= {"tanh": 3, "sigmoid": 4, "erf": 3, "pow": 0.51, "atan": 2, "atan2": 3}


class Case(NamedTuple):
    op: str
    arity: int
    operand: DType
    result: DType
    lanes: int
    last: float | None = None
    """The last argument, if it is a constant."""

    @property
    def made(self):
        return OPS[self.op](self.result) if self.op.endswith("cast") else OPS[self.op.removeprefix("quick ")]

    @property
    def dtypes(self):
        return [BOOL if self.op == "select" and k == 0 else self.operand for k in range(self.arity)]


def cases_of(arities, dtypes):
    """The lane counts take turns, since compiling every op at each would take minutes."""
    return [
        Case(op, arity, dtype, BOOL if op in ("lt", "le", "eq") else dtype, LANES[(i + j) % len(LANES)])
        for i, (op, arity) in enumerate(arities.items())
        for j, dtype in enumerate(dtypes)
    ]


def conversions(op, pairs):
    return [Case(op, 1, source, target, lanes) for (source, target), lanes in zip(pairs, itertools.cycle(LANES))]


GROUPS = {
    "integer": cases_of(NUMBER_OPS | ANY_OPS | BIT_OPS, (I8, U16, I32, U64))
    + cases_of(INTEGER_OPS | {"mod": 2}, (*INTEGERS, INDEX))
    + cases_of(ANY_OPS | BIT_OPS, (BOOL,)),
    "float": cases_of(NUMBER_OPS | ANY_OPS | FLOAT_OPS, FLOATS),
    "cast": conversions("cast", itertools.product([d for d in NATIVE_DTYPES if d not in (I16, U8)], repeat=2))
    + conversions("bitcast", [(a, b) for a, b in itertools.permutations(FLOATS + INTEGERS, 2) if a.bits == b.bits]),
    "constant": [
        Case(op, 2, dtype, dtype, lanes, dtype.convert(last))
        for op in ("floordiv", "mod", "shl", "shr")
        for dtype, lanes in ((I32, 8), (U8, 16), (I64, 1))
        for last in (0, -1, 4, 7, -128)
    ]
    + [Case(op, 2, F32, F32, 8, last) for op in ("maximum", "minimum") for last in (1.0, math.nan)],
}


@functools.cache
def awkward(dtype):
    if dtype is BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        least, greatest = dtype.limits
        numbers = [0, 1, 2, 3, 7, 100, 257, 2049, 65520, 2**24 + 1, dtype.bits - 1, dtype.bits, greatest // 3]
        numbers += [-n for n in numbers] + [least, least + 1, greatest - 1, greatest]
        return np.array([dtype.convert(n) for n in numbers], dtype.numpy)
    numbers = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 1 + 2**-8, 1 + 2**-11, 1 + 2**-11 + 2**-40, 6e-8, 3e-5, 127.5, 128.5]
    numbers += [255.5, 256, 65504, 65520, 2**23 + 1, 2**31, 2**32, 2**63, 2**64, 3e38, math.inf, math.nan]
    with np.errstate(over="ignore"):
        return np.array(numbers + [-float(n) for n in numbers]).astype(dtype.numpy)


def awkward_arguments(case):
    columns = [awkward(dtype) for dtype in case.dtypes]
    if case.last is not None:
        columns[-1] = np.array([case.last], case.operand.numpy)
    if case.arity == 3:
        columns = [column[::3] if len(column) > 2 else column for column in columns]
    return [grid.ravel() for grid in np.meshgrid(*columns)]


def stage_text(cpu, cases, counts):
    """A loop for each case. The arguments lie one after another in buffer 0, and the results in buffer 1."""
    f = LlvmFunction("void @stage(ptr noalias %buffers, ptr noalias %scratch, i64 %item)")
    ends = [0, 0]

    def place(buffer, dtype, count):
        base = f.op(f"load ptr, {f.op(f'getelementptr ptr, ptr %buffers, i64 {buffer}', 'ptr')}", "ptr")
        start = f.op(f"getelementptr i8, {base}, i64 {ends[buffer]}", "ptr")
        ends[buffer] += dtype.bytes * count
        return lambda index: f.op(f"getelementptr {memory_element(dtype)}, {start}, {index}", "ptr")

    for case, count in zip(cases, counts):
        sources, target = [place(0, dtype, count) for dtype in case.dtypes], place(1, case.result, count)

        def body(index, _):
            args = []
            for source, dtype in zip(sources, case.dtypes):
                element = memory_element(dtype)
                bits = f.op(f"load {type_of(element, case.lanes)}, {source(index)}, align 1", element, case.lanes)
                args.append(from_memory(f, cpu, bits, dtype))
            if case.last is not None:
                args[-1] = constant(case.last, register_element(case.operand), case.lanes)
            if case.op == "store":
                value = args[0]
            elif case.op.startswith("quick "):
                value = extreme_ignoring_nan(f, cpu, case.made, *args)
            else:
                value = apply(f, cpu, case.made, args, case.operand, case.result)
            assert value.type == type_of(register_element(case.result), case.lanes)
            f.line(f"store {to_memory(f, cpu, value, case.result)}, {target(index)}, align 1")

        f.count(0, count, case.lanes, [], body)
    f.line("ret void")
    return f.text()


def run(cpu, cases, arguments):
    counts = [-(-len(args[0]) // 16) * 16 for args in arguments]
    data = np.concatenate([np.resize(x, count).view(np.uint8) for args, count in zip(arguments, counts) for x in args])
    sizes = [case.result.bytes * count for case, count in zip(cases, counts)]
    shape = jax.ShapeDtypeStruct((sum(sizes),), np.uint8)
    (out,) = launch(stage_text(cpu, cases, counts), cpu, "arithmetic", 1, 0, [data], [shape])
    parts = np.split(np.asarray(out), np.cumsum(sizes)[:-1])
    return [part.view(case.result.numpy)[: len(args[0])] for part, case, args in zip(parts, cases, arguments)]


def reference(case, args):
    if case.op != "bitcast" and case.operand in (F16, BF16):
        args = [x if x.dtype == bool else x.astype(np.float32) for x in args]
    with np.errstate(all="ignore"):
        return np.asarray(case.made.evaluate(np, *args)).astype(case.result.numpy)


def wide(x):
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64)


def require(good, case, args, got, expected):
    wrong = np.flatnonzero(~good)[:4]
    assert good.all(), f"{case} of {[x[wrong] for x in args]} gives {got[wrong]}, not {expected[wrong]}"


def require_same(case, args, got, expected):
    good = got == expected
    if case.result.is_float:
        got, expected = wide(got), wide(expected)
        if not case.op.endswith(("maximum", "minimum")):  # NumPy leaves open which of two zeros wins
            good &= np.signbit(got) == np.signbit(expected)
        good |= np.isnan(got) & np.isnan(expected)
        if case.op != "bitcast":
            good |= (abs(expected) < TINY) & (expected != 0) & (got == 0)
    require(good, case, args, got, expected)


def require_close(case, args, got, ulps):
    with np.errstate(all="ignore"):
        exact, got = case.made.evaluate(np, *map(wide, args)), wide(got)
        rounded = wide(exact.astype(case.result.numpy))
        info = ml_dtypes.finfo(case.result.numpy)
        ulp = float(info.eps) * 2 ** np.floor(np.log2(np.maximum(abs(exact), float(info.tiny))))
        good = (np.isfinite(exact) & (abs(got - exact) <= ulps * ulp)) | (got == rounded)
        good |= (abs(exact) < TINY) & (got == 0)
        good = np.where(np.isnan(exact), np.isnan(got), good & (np.signbit(got) == np.signbit(exact)))
    require(good, case, args, got, exact)


def test_every_elementwise_op_is_tested():
    tested = {case.op for cases in GROUPS.values() for case in cases} | set(ULPS)
    internal = {"extent", "hint", "bounded", "compared", "custom_jvp"}
    assert (
        tested
        == {name for name, op in OPS.items() if isinstance(op, ops.Elementwise) or issubclass(op, ops.Elementwise)}
        - internal
    )


@every_cpu
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.slow
def test_exact_ops_agree_with_the_reference(cpu, group):
    cases = GROUPS[group]
    arguments = [awkward_arguments(case) for case in cases]
    for case, args, got in zip(cases, arguments, run(cpu, cases, arguments)):
        if case.op == "fma" and case.operand is F64:  # the reference rounds the product, having nothing wider
            with np.errstate(all="ignore"):
                error = abs(got - reference(case, args))
                require(~(error > 2**-51 * (abs(args[0] * args[1]) + abs(args[2]))), case, args, got, error)
            assert (np.isnan(got) == np.isnan(reference(case, args))).all()
        else:
            require_same(case, args, got, reference(case, args))


@functools.cache
def function_arguments(op):
    random, count = np.random.default_rng(0), 4000
    if op == "pow":
        bases = [np.exp(random.normal(0, 3, count)), random.normal(0, 3, count), random.normal(1, 1e-3, count)]
        powers = [random.normal(0, 8, count), random.integers(-9, 9, count), random.normal(0, 3e4, count)]
        columns = [bases, powers]
    else:
        magnitudes = np.exp2(random.uniform(-125, 127.9, count)) * random.choice([-1, 1], count)
        zeros_of_waves = random.integers(-(2**19), 2**19, count) * (math.pi / 2)
        edges = np.array([88.72283, 88.72284, 127.99999, 128, -126, -86.9, -87.4, -104, -150, -0.99999994])
        ranges = [random.uniform(-limit, limit, count) for limit in (1, 5, 130)]
        parts = [magnitudes, zeros_of_waves, edges, *ranges]
        columns = [parts, list(map(random.permutation, parts))][: OPS[op].arity[0]]
    special = awkward_arguments(Case(op, len(columns), F32, F32, 1))
    return [np.concatenate([first, *rest]).astype(np.float32) for first, rest in zip(special, columns)]


@every_cpu
@pytest.mark.slow
def test_f32_functions_are_accurate_and_alike_at_every_lane_count(cpu):
    cases = [Case(op, OPS[op].arity[0], F32, F32, lanes) for op in ULPS for lanes in LANES]
    arguments = [function_arguments(case.op) for case in cases]
    scalar = {}
    for case, args, got in zip(cases, arguments, run(cpu, cases, arguments)):
        if case.lanes == 1:
            require_close(case, args, got, ULPS[case.op])
            scalar[case.op] = got
        np.testing.assert_array_equal(got, scalar[case.op], err_msg=str(case))


@every_cpu
@pytest.mark.slow
def test_functions_of_other_floats(cpu):
    cases = cases_of({op: OPS[op].arity[0] for op in ULPS}, (F16, BF16, F64))
    arguments = [awkward_arguments(case) for case in cases]
    for case, args, got in zip(cases, arguments, run(cpu, cases, arguments)):
        require_close(case, args, got, 4 if case.operand is F64 else 0.51)


@every_cpu
def test_vector_functions_of_f64(cpu):
    random = np.random.default_rng(0)
    exponents = np.concatenate([*(random.uniform(-x, x, 4000) for x in (1e-9, 2, 708)), [709.78, 709.79, -800, 1e300]])
    numbers = np.concatenate([np.exp(exponents[:-4]), [2.0**-1022, 1.7e308, 1, 0.5**0.5, 2**0.5, 0, -1e-300]])
    spread = [random.uniform(-x, x, 4000) for x in (1e-7, 4, 2e6)]
    angles = np.concatenate([*spread, np.arange(-2000, 2000) * 331 * np.pi / 2, [0, -0.0, 1e300, np.inf, np.nan]])
    cases = [Case(op, 1, F64, F64, lanes) for op in ("exp", "log", "sin", "cos") for lanes in (1, 8)]
    arguments = [[exponents]] * 2 + [[numbers]] * 2 + [[angles]] * 4
    for case, args, got in zip(cases, arguments, run(cpu, cases, arguments)):
        expected = reference(case, args)
        with np.errstate(invalid="ignore"):
            good = (got == expected) | (abs(got - expected) <= 2 * np.spacing(abs(expected)))
        require(good | (np.isnan(got) & np.isnan(expected)), case, args, got, expected)


@every_cpu
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_remainders_are_exact_beside_every_multiple(cpu, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype.numpy)
    periods = (random.normal(size=4000) * np.exp2(random.uniform(-60, 60, 4000))).astype(dtype.numpy)
    multiples = (periods * np.exp2(random.uniform(-1, info.nmant + 4, 4000)).round()).astype(dtype.numpy)
    numbers = [multiples, np.nextafter(multiples, 0), np.nextafter(multiples, np.inf), multiples * -0.37]
    case, args = Case("mod", 2, dtype, dtype, 8), [np.concatenate(numbers), np.tile(periods, 4)]
    args = [x[abs(args[0]) > info.tiny] for x in args]
    require_same(case, args, *run(cpu, [case], [args]), reference(case, args))


@every_cpu
def test_exponentials_suit_a_softmax(cpu):
    x = np.concatenate([[0, -0.0, -np.inf, -3e38, -1e30, -1e9, -200], -np.logspace(-30, 0, 500)]).astype(np.float32)
    for got in run(cpu, [Case(op, 1, F32, F32, 8) for op in ("exp", "exp2")], [[x], [x]]):
        assert got[:7].tolist() == [1, 1, 0, 0, 0, 0, 0]
        assert got.max() == 1


@every_cpu
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_16_bit_float_is_read_and_rounded_to(cpu, dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        values = halves.astype(np.float32)
        ties = ((wide(values[:-1]) + wide(values[1:])) / 2).astype(np.float32)
        nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
        singles = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), nans, awkward(F32)])
        rounded = singles.astype(dtype.numpy)
    cases = [Case("store", 1, dtype, F32, 16), Case("store", 1, F32, dtype, 16), Case("store", 1, F32, dtype, 1)]
    arguments = [[halves], [singles], [singles]]
    for case, args, got, expected in zip(cases, arguments, run(cpu, cases, arguments), [values, rounded, rounded]):
        require_same(case, args, got, expected)


@every_cpu
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_16_bit_result_is_rounded_in_its_register(cpu, dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 16)).astype(dtype.numpy)
    f = LlvmFunction("void @stage(ptr noalias %buffers, ptr noalias %scratch, i64 %item)")
    pointers = [f.op(f"load ptr, {f.op(f'getelementptr ptr, ptr %buffers, i64 {k}', 'ptr')}", "ptr") for k in range(3)]
    args = [f.op(f"load <16 x float>, {pointer}, align 4", "float", 16) for pointer in pointers[:2]]
    f.line(f"store {apply(f, cpu, ops.MUL, args, dtype, dtype)}, {pointers[2]}, align 4")
    f.line("ret void")
    reads = [a.astype(np.float32), b.astype(np.float32)]
    (got,) = launch(f.text(), cpu, "rounding", 1, 0, reads, [jax.ShapeDtypeStruct((16,), np.float32)])
    np.testing.assert_array_equal(got, (a * b).astype(np.float32))


@every_cpu
def test_extremes_that_ignore_nan_are_right_without_it(cpu):
    cases = [Case(f"quick {op}", 2, F32, F32, 8) for op in ("maximum", "minimum")]
    a, b = (np.where(np.isnan(x), 0, x) for x in awkward_arguments(cases[0]))
    greater, lesser = run(cpu, cases, [[a, b]] * 2)
    np.testing.assert_array_equal(greater, np.maximum(a, b))
    np.testing.assert_array_equal(lesser, np.minimum(a, b))


@pytest.mark.slow
def test_everything_compiles_for_neon_without_support_routines():
    cases = [case for group in GROUPS.values() for case in group]
    cases += cases_of({op: 1 + (op in ("pow", "atan2")) for op in ULPS}, FLOATS)
    code = assembly(stage_text(CPUS["neon"], cases, [64] * len(cases)), CPUS["neon"])
    assert all(instruction in code for instruction in ("fmla", "fcvtl", "fcvtn", "fmax"))
    assert set(re.findall(r"\bbl\s+(\w+)", code)) <= {*ULPS, "fmod", "fmodf", "sinf", "cosf"}


@pytest.mark.parametrize(
    ("name", "op", "most"),
    [("avx512", "exp2", 7), ("avx512", "exp", 11), ("avx512", "maximum", 2), ("neon", "maximum", 1)],
)
def test_the_inner_loop_of_softmax_is_short(name, op, most):
    cpu = CPUS[name]
    a, b = (Register(text, "float", cpu.vector_bytes // 4) for text in ("%a", "%b"))
    f = LlvmFunction(f"{a.type} @stage({a}, {b})")
    f.line(f"ret {apply(f, cpu, OPS[op], [a, b] if op == 'maximum' else [a], F32, F32)}")
    instructions = re.findall(r"^\t([a-z]\w+)\t", assembly(f.text(), cpu), re.MULTILINE)
    assert 0 < sum(not word.startswith(("vmov", "vbroadcast", "vxor")) for word in instructions) <= most
