"""Each imported primitive against JAX's own, on hostile numbers. The imported programs run on the reference.

A value must be JAX's, with its NaN and the sign of its zero. A derivative must be JAX's wherever that and the value are
not NaN. Where JAX overflows or rounds on the way, the result that it gives in f64 will do too.
"""

import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from fuzz.slow import QUICKLY
from jax import lax
from jax.extend.core import primitives

from intent.fusing.regions import program_of
from intent.importing.arithmetic import ELEMENTWISE
from intent.importing.graph import Graph, holds
from intent.importing.nans import Watched, sees_nan
from intent.importing.primitives import ALONG_AXES
from lowering.backends import reference
from lowering.ir.types import FROM_NUMPY
from lowering.options import Options
from lowering.transforms.gradients.forward import tangent_program
from lowering.transforms.gradients.reverse import Gradient

ALL = list(FROM_NUMPY)
FLOATS = [own for own in ALL if FROM_NUMPY[own].is_float]
INTEGERS = [own for own in ALL if FROM_NUMPY[own].is_integer]
SIGNED = [own for own in ALL if FROM_NUMPY[own].kind in ("signed", "float")]
NUMBERS, BITS = INTEGERS + FLOATS, [np.dtype(bool), *INTEGERS]
BOOL, I8, U8, I32, BF16, F32, F64 = map(np.dtype, (bool, "i1", "u1", "i4", ml_dtypes.bfloat16, "f4", "f8"))


def hostile(dtype):
    """No denormal numbers, which XLA flushes. An f64 gets the extremes of f32, whose products it can hold."""
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, -1, -2, -7, info.bits - 1, info.bits, info.min, info.min + 1, info.max - 1, info.max]
        return np.array([own for own in numbers if own >= info.min], dtype)
    info = ml_dtypes.finfo(F32 if dtype == F64 else dtype)
    most, least = float(info.max), float(info.tiny)
    sizes = [0, 0.5, 0.5 - float(info.epsneg) / 2, 1, 1.5, 2, 2.5, 3, 20, 100]
    sizes += [least, least**0.3, most**0.3, most, np.inf]
    return np.array([*sizes, *(-float(own) for own in sizes), np.nan]).astype(dtype)


def crossed(*dtypes):
    return [own.ravel() for own in np.meshgrid(*map(hostile, dtypes))]


def drawn(dtype, *shape, seed=0):
    return np.random.default_rng(seed).choice(hostile(dtype), shape)


def rows(dtype):
    """Every pair, so every tie, beside a third number."""
    a, b = crossed(dtype, dtype)
    return np.stack([a, drawn(dtype, len(a)), b], 1)


def tame_rows(dtype):
    """For sums and products, whose order is free: nothing overflows or cancels in one order alone."""
    x = rows(dtype)
    return x if dtype in BITS else x[(~np.isfinite(x) | (x == 0) | ((abs(x) > 0.4) & (abs(x) < 4))).all(1)]


def each(f, dtypes, arity=1):
    return [(f, *crossed(*[dtype] * arity)) for dtype in dtypes]


def with_constants(f, dtypes=(F32, I32, BOOL)):
    """The importer has rules of its own for constants, for masks that became numbers, and for positions."""

    def function(x, mask):
        numbers = hostile(x.dtype)[[0, 1]] if x.dtype == BOOL else np.array([0, 1, -1, 2]).astype(x.dtype)
        others = [*numbers, mask.astype(x.dtype), lax.iota(I32, len(x)).astype(x.dtype)]
        pairs = [(x, own) for own in others] + list(itertools.product(others[-2:], others))
        pairs = [(a, b) for a, b in pairs if a is not b or is_float(x)]  # XLA takes the integer `a / a` for 1
        full = functools.partial(jnp.broadcast_to, shape=x.shape)
        return [f(full(a), full(b)) for pair in pairs for a, b in (pair, pair[::-1])]

    return [(function, *crossed(dtype, BOOL)) for dtype in dtypes]


def binary(f, dtypes):
    return each(f, dtypes, 2) + with_constants(f, [own for own in (F32, I32, BOOL) if own in dtypes])


def gathers(x, places):
    modes = ["clip", "fill", "promise_in_bounds"]
    window = lax.GatherDimensionNumbers((1, 2), (), (0,))
    return [
        *(lax.gather(x, places[:, None], window, (2, 3), mode=mode) for mode in modes),
        *(x.at[places, places[::-1]].get(mode=mode, wrap_negative_indices=False) for mode in modes),
        jnp.take_along_axis(x, places[:5, None], 1, fill_value=1),
        jnp.diagonal(x),
    ]


def products(a, b):
    return [
        lax.dot_general(a, b, (((1,), (1,)), ((), ()))),
        lax.dot_general(a, b, (((1,), (1,)), ((0,), (0,))), preferred_element_type=F64 if a.dtype == F64 else F32),
        lax.dot_general(a[0], b, (((), ()), ((0,), (1,)))),
    ]


def conversions(x):
    return [lax.convert_element_type(x, own) for own in ALL]


def bitcasts(x):
    return [lax.bitcast_convert_type(x, own) for own in NUMBERS if own.itemsize == x.dtype.itemsize]


def powers(x):
    return [lax.integer_pow(x, y) for y in (0, 1, 2, 3, 4, 7, *((-1, -2, -3, -12) if x.dtype in FLOATS else ()))]


def selections(x, y, which):
    return lax.select_n(which > 0, x, y), lax.select_n(which, x, y, jnp.zeros_like(x))


def varying(x):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    inner = functools.partial(lax.pcast, axis_name="x", to="varying")
    return jax.shard_map(inner, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("x"))(jnp.asarray(x))


def moved(f):
    return [(f, drawn(dtype, 4, 1, 6)) for dtype in (BOOL, I8, BF16, F32)]


def along(f, dtypes, arrays=rows):
    return [(f, arrays(dtype)) for dtype in dtypes]


def reduced(f, dtypes, arrays=rows):
    return along(lambda x: (f(x, (1,)), f(x[:2], (0, 1)), f(x[:, :0], (1,)), f(x, ())), dtypes, arrays)


def running(f):
    return along(lambda x: (f(x, 1), f(x, 1, reverse=True)), NUMBERS, tame_rows)


OF_FLOATS = [
    "exp", "exp2", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "logistic", "erf", "sqrt", "rsqrt", "floor",
    "ceil", "is_finite", "atan",
]  # fmt: skip
CASES = {
    **{name: each(getattr(lax, name), FLOATS) for name in OF_FLOATS},
    **{name: binary(getattr(lax, name), ALL) for name in ("max", "min", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: binary(getattr(lax, name), NUMBERS) for name in ("add", "sub", "mul", "div", "rem")},
    **{name: binary(getattr(lax, f"bitwise_{name}"), BITS) for name in ("and", "or", "xor")},
    **{f"shift_{name}": binary(getattr(lax, f"shift_{name}"), INTEGERS)
       for name in ("left", "right_logical", "right_arithmetic")},
    "atan2": binary(lax.atan2, FLOATS),
    "not": each(lax.bitwise_not, BITS),
    "neg": each(lax.neg, NUMBERS),
    "abs": each(lax.abs, SIGNED),
    "sign": each(lax.sign, NUMBERS),
    "square": each(lax.square, NUMBERS),
    "one_minus_square": each(lambda x: jax.jvp(lax.atanh, [x], [jnp.ones_like(x)])[1], [F32, F64]),
    "add_any": each(primitives.add_jaxvals_p.bind, FLOATS, 2),
    "round": each(lambda x: [lax.round(x, method) for method in lax.RoundingMethod], FLOATS),
    "clamp": each(lax.clamp, [I8, U8, BF16, F32], 3),
    "select_n": [(selections, *crossed(dtype, dtype), np.arange(len(hostile(dtype)) ** 2) % 3) for dtype in ALL],
    "integer_pow": each(powers, NUMBERS),
    "pow": binary(lax.pow, FLOATS) + each(lambda x: [x**y for y in (1.0, 2.0, 3.0)], FLOATS)
    + [(lax.pow, *crossed(a, b)) for a in (BF16, F32, F64) for b in (I8, I32)],
    "convert_element_type": each(conversions, ALL),
    "bitcast_convert_type": [(bitcasts, x[x == x]) for x in map(hostile, NUMBERS)],
    "stop_gradient": each(lambda x: lax.stop_gradient(x), FLOATS),
    "copy": each(jnp.copy, ALL),
    "pvary": each(varying, [F32]),
    "iota": [(lambda x: [lax.broadcasted_iota(own, (2, 300), k) for own in NUMBERS for k in (0, 1)], hostile(BOOL))],
    "broadcast_in_dim": moved(lambda x: lax.broadcast_in_dim(x, (4, 2, 1, 1, 6), (0, 1, 4))),
    "transpose": moved(lambda x: lax.transpose(x, (2, 0, 1))),
    "reshape": moved(lambda x: (x.reshape(2, 12), lax.reshape(x, (3, 8), (2, 1, 0)), lax.max(x, x[:1]).reshape(-1))),
    "squeeze": moved(lambda x: lax.squeeze(x, [1])),
    "slice": moved(lambda x: (lax.slice(x, (1, 0, 1), (4, 1, 6), (2, 1, 3)), x[2:3, :, 5:], x[:, :, 3:3])),
    "rev": moved(lambda x: lax.rev(x, (0, 1, 2))),
    "concatenate": moved(lambda x: [lax.concatenate([x, x[:0], x[1:]], 0), lax.concatenate([x, x[::-1]], 1)]),
    "dynamic_slice": [
        (lambda x, *starts: [lax.dynamic_slice(x, [k, k], sizes) for k in starts for sizes in ((1, 1), (2, 6))],
         drawn(F32, 5, 6), *hostile(dtype)[[2, -5, -4, -1]])
        for dtype in (I32, U8, np.dtype("u8"))
    ],
    "gather": [
        (gathers, drawn(a, 5, 6), hostile(b))
        for a, b in [(F32, I32), (F32, I8), (BF16, U8), (I8, np.dtype("u4")), (BOOL, I32)]
    ],
    "dot_general": [(products, x[::7], x[::-7]) for x in map(tame_rows, FLOATS)],
    "reduce_sum": reduced(lax.reduce_sum, NUMBERS, tame_rows),
    "reduce_prod": reduced(lax.reduce_prod, NUMBERS, tame_rows),
    "reduce_max": reduced(lax.reduce_max, ALL),
    "reduce_min": reduced(lax.reduce_min, ALL),
    "reduce_or": reduced(lax.reduce_or, [BOOL]),
    "reduce_and": reduced(lax.reduce_and, [BOOL]),
    "argmax": along(lambda x: lax.argmax(x, 1, I32), ALL),
    "argmin": along(lambda x: lax.argmin(x, 1, U8), ALL),
    "top_k": along(lambda x: (lax.top_k(x, 2), lax.top_k(x[:9], 9, axis=0)), SIGNED),
    "cumsum": running(lax.cumsum),
    "cumprod": running(lax.cumprod),
}  # fmt: skip


EITHER_ZERO = ("max", "min", "clamp", "reduce_max", "reduce_min", "add", "sub", "reduce_sum", "cumsum", "dot_general")
"""Of two zeros with different signs, the language lets these give either."""


def is_float(x):
    return x.dtype in FLOATS


def change_like(x, seed):
    """Positive, so that no sum of changes cancels, and exact in every type."""
    return np.random.default_rng(seed).choice([0.5, 1, 2], x.shape).astype(x.dtype)


def by_jax(f, *arrays):
    """The values, the tangents for each float operand in turn, and the cotangents for each float result in turn."""
    active = [k for k, x in enumerate(arrays) if is_float(x)]

    def floats(positions, *moving):
        given = dict(zip(positions, moving))
        return list(filter(is_float, jax.tree.leaves(f(*(given.get(k, x) for k, x in enumerate(arrays))))))

    values = jax.tree.leaves(f(*arrays))
    if not active or not any(map(is_float, values)):
        return values, [], []
    changes = [jnp.asarray(change_like(x, k)) for k, x in enumerate(arrays)]
    tangents = [jax.jvp(functools.partial(floats, [k]), [arrays[k]], [changes[k]])[1] for k in active]
    cotangents = []
    for position, y in enumerate(filter(is_float, values)):
        pull = jax.vjp(lambda *own: floats(active, *own)[position], *(arrays[k] for k in active))[1]
        cotangents += pull(jnp.where(jnp.isnan(y), y, change_like(y, 9)))
    unless_nan = [jnp.where(jnp.isnan(y), y, x) for own in tangents for x, y in zip(own, filter(is_float, values))]
    return values, unless_nan, cotangents


def by_intent(graph, arrays):
    """As for results whose NaN the function goes on to test."""
    everything = {value for equation in graph.equations for value in equation.results}
    program = program_of(graph.inputs, graph.outputs, Watched(everything, everything))
    values, active = reference.run(program, arrays), list(map(is_float, arrays))
    if not any(active) or not any(map(is_float, values)):
        return values, [], []
    tangents, cotangents = [], []
    for k in np.flatnonzero(active):
        alone = [own == k for own in range(len(arrays))]
        tangents += reference.run(tangent_program(program, alone), [*arrays, change_like(arrays[k], k)])
    gradient = Gradient(program, active, Options())
    residuals = reference.run(gradient.forward, arrays)[len(values) :]
    for k, y in enumerate(values):
        if is_float(y):
            backward = gradient.backward([own == k for own in range(len(values))])
            cotangents += reference.run(backward, [*arrays, *residuals, change_like(y, 9)])
    return values, tangents, cotangents


def is_near(name, found, expected, dtype, is_value):
    info = ml_dtypes.finfo(dtype)
    found, expected = (np.asarray(x).astype(dtype).astype(F64) for x in (found, expected))
    rounding = (32 if dtype.itemsize > 2 else 2) * float(info.eps)
    near = np.isclose(found, expected, rounding, float(info.tiny) if is_value else rounding, equal_nan=True)
    if not is_value:
        return near | np.isnan(expected)
    return near & ((name in EITHER_ZERO) | (found != 0) | (expected != 0) | (np.signbit(found) == np.signbit(expected)))


def disagreements(name, cases):
    widened = [[x.astype(F64) if is_float(x) else x for x in arrays] for _, *arrays in cases]

    def run(both):
        return [[by_jax(f, *arrays) for (f, *_), arrays in zip(cases, operands)] for operands in both]

    # XLA's algebra would turn a product with a mask into a select.
    run = jax.jit(run, compiler_options=QUICKLY | {"xla_disable_hlo_passes": "algsimp"})
    answers, wide_answers = run([[arrays for _, *arrays in cases], widened])
    for (f, *arrays), *expected in zip(cases, answers, wide_answers):
        jaxpr = jax.make_jaxpr(f)(*arrays)
        graph = Graph.of(jaxpr.eqns[-1].params["jaxpr"] if name == "pvary" else jaxpr)
        for kind, *results in zip(["value", "tangent", "cotangent"], by_intent(graph, arrays), *expected):
            assert len(results[0]) == len(results[1])
            exact = results[2] if len(results[2]) == len(results[1]) else results[1]
            for position, (found, own, wide) in enumerate(zip(*results[:2], exact)):
                assert found.shape == own.shape and (kind != "value" or found.dtype == own.dtype)
                right = found == np.asarray(own)
                if is_float(own):
                    coarsest = min([own.dtype, *(x.dtype for x in arrays if is_float(x) and kind != "value")],
                                   key=lambda dtype: dtype.itemsize)  # fmt: skip
                    right = is_near(name, found, own, coarsest, kind == "value")
                    right |= is_near(name, found, wide, coarsest, kind == "value") & ~np.isnan(wide)
                if not right.all():
                    for place in map(tuple, np.argwhere(~right)[:2]):
                        given = [x[place[:1]] for x in arrays if x.shape[:1] == found.shape[:1]]
                        types = [str(x.dtype) for x in arrays]
                        yield f"{kind} {position} of {types} at {given}: {found[place]}, not {np.asarray(own)[place]}"


SLOW = ("max", "min", "rem", "pow", "integer_pow", "convert_element_type", "dot_general", "reduce_prod", "cumprod")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in (*ELEMENTWISE, *ALONG_AXES, "top_k")],
)
def test_primitive_is_jaxs(name):
    with jax.enable_x64(True), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        assert not (wrong := list(disagreements(name, CASES[name]))), "\n".join(wrong)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_step_that_is_said_not_to_see_nan_passes_it_on(name):
    """`select_n` drops an arm whatever it holds, and a power of 0 does not depend on its operand."""
    for f, *arrays in CASES[name]:
        if {x.dtype for x in arrays} == {F32} and name != "select_n":
            jaxpr = jax.make_jaxpr(f)(*arrays)
            if not any(holds(eqn, sees_nan) for eqn in jaxpr.eqns):
                results = jax.tree.leaves(f(*arrays))[name == "integer_pow" :]
                assert np.isnan(results)[:, np.isnan(arrays).any(0)].all()
