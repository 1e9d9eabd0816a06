"""Each form of the language against a NumPy formula."""

import math

import numpy as np
import pytest

import intent
import intent.language as I

RANDOM = np.random.default_rng(0)
T = RANDOM.normal(size=(3, 4, 5)).astype(np.float32)
M, V = T[0], T[1, 0]
P = np.abs(M) + np.float32(0.1)
K = np.array([[2, 0], [1, 1]], np.int32)
N = np.array([-7, -1, 0, 3, 12], np.int32)


def table(**rows):
    return pytest.mark.parametrize("row", rows.values(), ids=rows)


@pytest.mark.parametrize(
    "key",
    [
        1, -1, (1, 2, 3), (..., 2), (None, 1, ..., None), np.s_[1:, :-1], np.s_[::-1, 1::2], np.s_[:, 3:0:-2],
        np.s_[2:1], np.s_[np.int64(1), -2:], (),
    ],
    ids=str,
)  # fmt: skip
def test_static_indexing(key, defines):
    defines(lambda x: x[key], [T], T[key])
    defines(lambda x: (x + 0)[key], [T], T[key])


@table(
    leading=(lambda x, k: x[k], T[K]),
    middle=(lambda x, k: x[:, k], T[:, K]),
    together=(lambda x, k: x[:, k, k[0]], T[:, K, K[0]]),
    apart=(lambda x, k: x[k, :, k[0]], T[K, :, K[0]]),
    scalars_drop_first=(lambda x, k: x[1, :, k[0]], T[1][:, K[0]]),
    runtime_scalar=(lambda x, k: x[k[0, 0], k[1, 0]], T[2, 1]),
    runtime_slice=(lambda x, k: x[0, k[1, 0] : k[1, 0] + 2], T[0, 1:3]),
    domains=(lambda x, k: x[I.domain(1, 3), 0, I.domain(0, 5)[1:-1]], T[1:3, 0, 1:4]),
    of_a_value=(lambda x, k: (x * 2)[k[:, :1], k[:1]], 2 * T[K[:, :1], K[:1]]),
    guarded=(lambda x, k: I.gather(x, (0, 0, k * 4), valid=k < 2, fill=-1), np.where(K < 2, T[0, 0, K * 4 % 5], -1)),
)
@pytest.mark.slow
def test_gathers(row, computes):
    computes(row[0], [T, K], row[1])


@table(
    full=(lambda x: I.full((I.domain(2, 4), 3), 1.5, I.f16), np.full((2, 3), 1.5, np.float16)),
    zeros=(lambda x: I.zeros((2,), I.i8) + I.ones((), np.int8), np.ones(2, np.int8)),
    indices=(lambda x: I.indices(I.domain(3, 9)[2:4]), np.array([5, 6])),
    empty_domain=(lambda x: I.indices(I.domain(3, 1)), np.zeros(0, np.int64)),
    reshape=(lambda x: I.reshape(x, (-1, 6)), T.reshape(-1, 6)),
    transpose=(lambda x: I.transpose(x, (1, -1, 0)), T.transpose(1, 2, 0)),
    methods=(lambda x: x.T.reshape(20, 3).transpose(1, 0).astype(I.f16), T.T.reshape(20, 3).T.astype(np.float16)),
    concatenate=(lambda x: I.concatenate((x, x[:, :0], x[:, :2] * 2), 1), np.concatenate([T, T[:, :2] * 2], 1)),
    stack=(lambda x: I.stack([x[0], x[2]], -1), np.stack([T[0], T[2]], -1)),
    flip=(lambda x: I.flip(x, (0, -1)), T[::-1, :, ::-1]),
    pad=(lambda x: I.pad(x[0], ((1, 0), (2, 3)), 9), np.pad(M, ((1, 0), (2, 3)), constant_values=9)),
    select_records=(lambda x: I.select(x > 0, I.record(a=(x, 1)), I.record(a=(-x, 2))).a[0], np.abs(T)),
    bitcast=(lambda x: I.bitcast(x, I.u32), T.view(np.uint32)),
    size=(lambda x: x / x.size, T / 60),
)
def test_shapes(row, defines):
    defines(row[0], [T], row[1])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.slow
def test_math(dtype, computes):
    formulas = {name: getattr(np, name) for name in ("exp", "exp2", "expm1", "sin", "cos", "tanh", "abs", "floor")}
    formulas |= {"ceil": np.ceil, "round": np.rint, "sign": np.sign, "erf": np.vectorize(math.erf)}
    formulas |= {"sigmoid": lambda x: 1 / (1 + np.exp(-x))}
    positive = {"log": np.log, "log2": np.log2, "log1p": np.log1p, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5}
    x, p = M.astype(dtype), P.astype(dtype)
    expected = [f(x.astype(float)) for f in formulas.values()] + [f(p.astype(float)) for f in positive.values()]

    def formula(x, p):
        return I.stack([getattr(I, name)(x if name in formulas else p) for name in (*formulas, *positive)])

    computes(formula, [x, p], np.array(expected, dtype))


@pytest.mark.parametrize(
    "text",
    "a+b a-b 2-a a*b a/b 2/b a//b a%b -a +a b**a a**3 b**-2 2**a a<b a<=0 1>a a>=b a==a a!=b abs(a) a@b".split(),  # noqa: SIM905
)
def test_float_operators(text, defines):
    formula = eval(f"lambda a, b: {text}")
    defines(formula, [M, P[0]], formula(M, P[0]))


@pytest.mark.parametrize("text", "a&b a|b a^b ~a a<<b a>>b 1<<b a//b a%b a//-b a%-b a**b 3**b a**2".split())  # noqa: SIM905
def test_integer_operators(text, defines):
    formula, b = eval(f"lambda a, b: {text}"), np.array([[1], [5], [21]], np.int32)
    defines(formula, [N, b], formula(N, b))


@table(
    fma=(lambda x: I.fma(x, x, 2), M * M + 2),
    clamp=(lambda x: I.clamp(x, -0.5, x[0]), np.minimum(np.maximum(M, -0.5), M[0])),
    div_trunc=(lambda x: I.div_trunc(x, 0.3), np.trunc(M / np.float32(0.3))),
    sum=(lambda x: I.reduce.sum(x, axis=(0, -1), keepdims=True), M.sum(keepdims=True)),
    prod=(lambda x: I.reduce.prod(x, axis=0), M.prod(0)),
    extremes=(lambda x: I.reduce.max(x, axis=1) - x.min(), M.max(1) - M.min()),
    mean=(lambda x: x.mean(axis=0), M.mean(0)),
    logic=(lambda x: I.reduce.any(x > 1, axis=0) ^ I.reduce.all(x < 0, axis=0), (M > 1).any(0) ^ (M < 0).all(0)),
    count=(lambda x: I.reduce.sum(x > 0), np.int32((M > 0).sum())),
    acc_dtype=(lambda x: I.reduce.sum(x, axis=1, acc_dtype=I.f64), M.sum(1, np.float64)),
    first_of_equals=(lambda x: I.arg_reduce.max(I.sign(x), axis=1)[1], np.sign(M).argmax(1)),
    arg_values=(lambda x: I.arg_reduce.min(x, 0)[0], M.min(0)),
    argmin=(lambda x: x.argmin(0, keepdims=True), M.argmin(0, keepdims=True)),
    cumsum=(lambda x: I.cumsum(x, axis=0, inclusive=False), M.cumsum(0) - M),
    cumprod=(lambda x: I.cumprod(x, axis=1, reverse=True), M[:, ::-1].cumprod(1)[:, ::-1]),
    cummax=(
        lambda x: I.cummax(x[0], axis=0, inclusive=False, reverse=True),
        np.array([M[0, k + 1 :].max(initial=-np.inf) for k in range(5)]),
    ),
    monoid=(lambda x: I.reduce(x, (0, 1), -I.inf, lambda a, b: I.log(I.exp(a) + I.exp(b))), np.log(np.exp(M).sum())),
    plain_monoid=(lambda x: I.reduce(x, 0, -I.inf, max) + I.scan(x, 1, 0, lambda a, b: a + b), M.max(0) + M.cumsum(1)),
)
def test_reductions(row, defines):
    defines(row[0], [M], row[1])


@table(
    matmul=(lambda a, b: I.matmul(a, b, transpose_rhs=True), T @ M.T),
    transposed=(lambda a, b: I.matmul(a, b, transpose_lhs=True), T.transpose(0, 2, 1) @ M),
    stretched=(lambda a, b: a[:, None] @ I.transpose(a[None], (0, 1, 3, 2)), T[:, None] @ T.transpose(0, 2, 1)),
    matvec=(lambda a, b: I.matvec(a, b[0]), T @ M[0]),
    vecmat=(lambda a, b: I.vecmat(b[:, 0], a), M[:, 0] @ T),
    dot=(lambda a, b: I.dot(a, b), (T * M).sum(-1)),
    outer=(lambda a, b: I.outer(b[0], b[:, 1]), np.outer(M[0], M[:, 1])),
    einsum=(lambda a, b: I.einsum("bij,kj->kb", a, b), np.einsum("bij,kj->kb", T, M)),
    implicit=(lambda a, b: I.einsum("...j,kj", a, b), np.einsum("...j,kj", T, M)),
    acc_dtype=(lambda a, b: I.matmul(a, b.T, acc_dtype=I.f16), (T @ M.T).astype(np.float16)),
    empty=(lambda a, b: a[..., :0] @ b[:0], np.zeros((3, 4, 5), np.float32)),
)
def test_contractions(row, defines):
    defines(row[0], [T, M], row[1])


def compose(first, second):
    """Affine maps h -> gain * h + shift, which do not commute."""
    return I.record(gain=first.gain * second.gain, shift=first.shift * second.gain + second.shift)


def recurrence(gains, shifts, state=0.0):
    return np.array([state := gain * state + shift for gain, shift in zip(gains, shifts)], np.float32)


UNIT = I.record(gain=1.0, shift=0.0)


@pytest.mark.parametrize("inclusive", [True, False])
@pytest.mark.parametrize("reverse", [True, False])
@pytest.mark.slow
def test_scan_keeps_the_order_of_operands(inclusive, reverse, computes):
    parts = [slice(k + (not inclusive), None) if reverse else slice(k + inclusive) for k in range(4)]
    expected = [[np.zeros(5, np.float32), *recurrence(P[part], M[part])][-1] for part in parts]
    options = {"inclusive": inclusive, "reverse": reverse}
    computes(lambda g, s: I.scan(I.record(gain=g, shift=s), 0, UNIT, compose, **options).shift, [P, M], expected)


@pytest.mark.parametrize("chunk", [1, 3, 64])
@pytest.mark.slow
def test_regions_do_not_depend_on_the_chunk(chunk, computes):
    def summarize(gains, shifts, bias):
        return I.reduce(I.record(gain=gains, shift=shifts + bias), 0, UNIT, compose)

    def emit(gains, shifts, state, bias):
        prefix = I.scan(I.record(gain=gains, shift=shifts + bias), 0, UNIT, compose)
        return prefix.gain * state + prefix.shift

    def formula(gains, shifts):
        args = (gains, shifts), 0, summarize, compose, UNIT
        states, last = I.region_scan(*args, 2.0, lambda prefix, h: prefix.gain * h + prefix.shift, emit, operands=(1,))
        return I.concatenate([states, last[None], I.region_fold(*args, operands=(1,)).shift[None]], 0)

    states = recurrence(P, M + 1, 2.0)
    computes(formula, [P, M], [*states, states[-1], recurrence(P, M + 1)[-1]], chunk=chunk)


def test_a_scan_that_one_branch_stores_is_not_stored_by_its_other_uses():
    @intent.kernel
    def sums(x: I.In[I.f32, (300,)], y: I.Out[I.f32, (300,)], total: I.Out[I.f32, (1,)], wanted: I.i32):
        def add(a, b):
            return a + b

        each, last = I.region_scan(x[:], 0, lambda z: z.sum(0), add, 0.0, 0.0, add, lambda z, s: s + I.cumsum(z, 0))
        if wanted > 0:
            y[:] = each
        total[0] = last

    x = np.arange(300, dtype=np.float32)
    for wanted in (0, 1):
        y, total = sums(x, wanted)
        np.testing.assert_array_equal(y, wanted * x.cumsum())
        assert total[0] == x.sum()


def test_a_source_of_one_element_still_has_chunks(computes):
    def summarize(chunk):
        return I.ones(chunk.shape[:1]) @ chunk[:, 1:]

    computes(lambda x: I.region_fold(x, 0, summarize, I.maximum, -I.inf), [M[:1]], M[0, 1:])


def test_an_empty_fold_gives_the_identity(computes):
    def formula(x):
        return I.region_fold(x[:0], 0, lambda chunk: chunk.max(axis=0), I.maximum, I.full((5,), -3.0, I.f32))

    computes(formula, [M], np.full(5, -3, np.float32))


@pytest.mark.parametrize(
    ("combine", "ufunc"),
    [("add", np.add), (I.maximum, np.maximum), (lambda a, b: a * b, np.multiply), (lambda a, b: a ^ b, np.bitwise_xor)],
    ids=["add", "max", "mul", "xor"],
)
def test_scatter_reduce(combine, ufunc, run):
    def kernel(bins: I.InOut[I.i32, (3,)], places: I.In[I.i32, (2, 2)], values: I.In[I.i32, (2, 2)]):
        for row in I.parallel(2):
            I.scatter_reduce(bins, (places[row],), values[row], combine)

    bins, values = np.array([2, 3, 5], np.int32), np.array([[7, -1], [4, 6]], np.int32)
    found = run(kernel, bins, K, values)
    assert bins.tolist() == [2, 3, 5]
    ufunc.at(bins, K, values)
    np.testing.assert_array_equal(found, bins)


@pytest.mark.parametrize(("combine", "ufunc"), [("max", np.maximum), ("min", np.minimum), ("mul", np.multiply)])
def test_many_terms_scattered_to_one_place(combine, ufunc, run):
    def kernel(cell: I.InOut[I.i32, (1,)], values: I.In[I.i32, (300,)]):
        for k in I.parallel(300):
            if values[k] % 3:
                I.scatter_reduce(cell, (0,), values[k], combine)

    values = np.arange(-297, 303, 2, dtype=np.int32)
    expected = ufunc.reduce(values[values % 3 != 0], initial=5, dtype=np.int32)
    assert run(kernel, np.array([5], np.int32), values).tolist() == [expected]


def test_stores_broadcast_and_the_rest_stays_zero(run):
    def kernel(x: I.In[I.f32, (5,)], places: I.In[I.index, (2,)], out: I.Out[I.f32, (4, 5)]):
        I.scatter_unique(out, (places, slice(None)), x)
        out[1, 1:3] = 7
        out[0] += 1

    expected = np.zeros((4, 5), np.float32)
    expected[[2, 0]], expected[1, 1:3] = V, 7
    expected[0] += 1
    np.testing.assert_array_equal(run(kernel, V, K[0]), expected)


def test_random_numbers(run):
    def kernel(seed: I.u32, whole: I.Out[I.f32, (4096,)], bits: I.Out[I.u32, (4096,)]):
        whole[...] = I.random.uniform(seed, I.indices(I.domain(0, 4096)))
        for part in I.parallel(4):
            places = I.domain(part * 1024, part * 1024 + 1024)
            bits[places] = I.random.bits(seed, I.cast(I.indices(places), I.i32))

    uniform, bits = run(kernel, 1)
    np.testing.assert_array_equal(uniform, (bits >> 8) / 2**24)
    ones = (bits[:, None] >> np.arange(32) & 1).mean(0)
    assert np.abs(ones - 0.5).max() < 0.04
    others = [run(kernel, 2)[0], np.roll(uniform, 1)]
    assert np.abs(np.corrcoef([uniform, *others])[0, 1:]).max() < 0.06


def test_plans_use_the_authors_names():
    @intent.kernel
    def kernel(x: I.In[I.f32, ("N",)], out: I.Out[I.f32, ("N",)]):
        weights = I.exp(x)
        out[...] = weights / I.reduce.sum(weights)

    assert "weights" in str(kernel.options(backend="reference").lower(V))
