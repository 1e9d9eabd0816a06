"""The language, run eagerly on NumPy. It imports nothing of Intent, so it shares no mistake with the compiler.

A float that depends on an input being differentiated has a *twin*: the same value as a JAX tracer. Branches, indices
and comparisons read the NumPy value, so JAX sees straight-line arithmetic, and differentiates that by its own rules.
"""

import builtins
import functools
import math
import operator
from dataclasses import dataclass
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from jax import lax

NARROW = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)))
TOO_CLOSE = 2e-5
doubts = set()
"""What rounding could change in the last run: "values", or only "derivatives"."""
inf = math.inf
i8, i16, i32, i64, u8, u16, u32, u64 = (np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
f16, bf16, f8e4m3fn, f8e5m2 = NARROW
f32, f64, index, bool = np.dtype(np.float32), np.dtype(np.float64), i64, np.dtype(np.bool_)


def is_float(dtype):
    return dtype.kind not in "biu"


def _method(function, swapped=False):
    return lambda *operands: function(*(operands[::-1] if swapped else operands))


class Value:
    """Floats are held in f64, and only the narrow ones are rounded. One that a float sum went into is `summed`."""

    __array_ufunc__ = None

    def __init__(self, array, dtype=None, twin=None, summed=False):
        array = np.asarray(array)
        self.dtype = array.dtype if dtype is None else dtype
        array = array.astype(self.dtype) if self.dtype in NARROW or not is_float(self.dtype) else array
        self.array, self.twin, self.summed = array.astype(f64) if is_float(self.dtype) else array, twin, summed

    shape = property(lambda self: self.array.shape)
    ndim = property(lambda self: self.array.ndim)
    T = property(lambda self: moved(np.transpose, self))

    def __bool__(self):
        return builtins.bool(self.array)

    def __index__(self):
        return int(self.array)

    def __getitem__(self, key):
        return moved(lambda x: _indexed(x, key), self)

    def __pow__(self, exponent):
        return functools.reduce(operator.mul, [self] * exponent)

    def __matmul__(self, other):
        left, right = "mk"[2 - self.ndim :], "kn"[: other.ndim]
        return einsum(f"{left},{right}->{(left + right).replace('k', '')}", self, other)

    def sum(self, axis=None, keepdims=False):
        return _reduced(np.add, lax.reduce_sum, 0, self, axis, keepdims)

    def prod(self, axis=None, keepdims=False):
        return _reduced(np.multiply, lax.reduce_prod, 1, self, axis, keepdims)

    def max(self, axis=None, keepdims=False):
        return _reduced(np.maximum, lax.reduce_max, _limits(self.dtype)[0], self, axis, keepdims)

    def min(self, axis=None, keepdims=False):
        return _reduced(np.minimum, lax.reduce_min, _limits(self.dtype)[1], self, axis, keepdims)

    def any(self, axis=None):
        return Value(self.array.any(axis))

    def all(self, axis=None):
        return Value(self.array.all(axis))


class Array(Value):
    """A parameter. A store replaces its contents, so a value that was read before stays as it was."""

    def __setitem__(self, key, value):
        scatter_unique(self, key, value)

    def replace(self, value):
        self.array, self.twin, self.summed = value.array, value.twin, value.summed


def _limits(dtype):
    return (-inf, inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _plain(x):
    return x.array if isinstance(x, Value) else x


def _values(*operands):
    """Python's numbers take the type of the values beside them."""
    dtypes = {x.dtype for x in operands if isinstance(x, Value)} or {
        f32 if any(isinstance(x, float) for x in operands) else index
    }
    dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes)
    return [x if isinstance(x, Value) else Value(x, dtype) for x in operands], dtype


def _twin(x, shape=None):
    """What stands for a value in JAX: a constant, if it has no twin."""
    shape = x.shape if shape is None else shape
    if x.twin is None:
        return np.broadcast_to(x.array, shape)
    return lax.broadcast_in_dim(x.twin, shape, range(len(shape) - x.ndim, len(shape)))


def _result(array, dtype, operands, twin):
    has_twin = is_float(dtype) and np.size(array) and any(x.twin is not None for x in operands)
    return Value(array, dtype, twin() if has_twin else None, any(x.summed for x in operands))


def _doubt(gaps, size, summed, what):
    """Rounding could close a small gap, or open one between sums that are equal."""
    near = (np.abs(gaps) <= TOO_CLOSE * np.abs(size)) & np.isfinite(size)
    if (near & (gaps != 0)).any():
        doubts.add(what)
    if summed and near.any():
        doubts.add("tied " + what)


def _elementwise(on_numpy, on_jax=None, result=None):
    def function(*operands):
        values, dtype = _values(*operands)
        array = np.asarray(on_numpy(*(x.array for x in values)))
        if on_jax is None:
            return Value(array, result or dtype)
        if on_jax in (lax.max, lax.min) and any(x.twin is not None for x in values):
            _doubt(values[0].array - values[1].array, array, any(x.summed for x in values), "derivatives")
        return _result(array, dtype, values, lambda: on_jax(*(_twin(x, array.shape) for x in values)))

    return function


for _name, _on_jax in {
    "add": lax.add, "sub": lax.sub, "mul": lax.mul, "truediv": lax.div, "floordiv": None, "mod": None,
    "and": None, "or": None, "xor": None, "lshift": None, "rshift": None,
}.items():  # fmt: skip
    _function = _elementwise(getattr(operator, f"__{_name}__"), _on_jax)
    setattr(Value, f"__{_name}__", _method(_function))
    setattr(Value, f"__r{_name}__", _method(_function, swapped=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Value, f"__{_name}__", _method(_elementwise(getattr(operator, _name), result=bool)))
Value.__neg__, Value.__invert__ = _method(_elementwise(np.negative, lax.neg)), _method(_elementwise(np.invert))
Value.__abs__ = _method(_elementwise(np.abs, lax.abs))

exp, log, log1p = _elementwise(np.exp, lax.exp), _elementwise(np.log, lax.log), _elementwise(np.log1p, lax.log1p)
sin, cos, tanh = _elementwise(np.sin, lax.sin), _elementwise(np.cos, lax.cos), _elementwise(np.tanh, lax.tanh)
erf = _elementwise(np.vectorize(math.erf, otypes=[f64]), lax.erf)
rsqrt = _elementwise(lambda x: x**-0.5, lax.rsqrt)
sigmoid = _elementwise(lambda x: 1 / (1 + np.exp(-x)), lax.logistic)
maximum, minimum = _elementwise(np.maximum, lax.max), _elementwise(np.minimum, lax.min)
floor, round = _elementwise(np.floor), _elementwise(np.rint)
div_trunc = _elementwise(lambda a, b: (a - np.fmod(a, b)) // b)


def fma(a, b, c):
    return a * b + c


def clamp(x, low, high):
    return minimum(maximum(x, low), high)


def select(condition, a, b):
    (a, b), dtype = _values(a, b)
    array = np.where(_plain(condition), a.array, b.array)
    chosen = np.broadcast_to(_plain(condition), array.shape)
    return _result(array, dtype, (a, b), lambda: lax.select(chosen, _twin(a, array.shape), _twin(b, array.shape)))


def cast(x, dtype):
    (x,), _ = _values(x)
    if is_float(dtype):
        return Value(x.array, dtype, x.twin, x.summed)
    if not is_float(x.dtype) or dtype == bool:
        return Value(x.array, dtype)
    least, greatest = _limits(dtype)
    whole = [min(max(int(number), least), greatest) for number in x.array.ravel()]
    return Value(np.array(whole, dtype).reshape(x.shape))


def moved(move, *operands):
    """The result of a NumPy function that only rearranges elements. It also tells JAX which ones to take."""
    values, dtype = _values(*operands)

    def twin():
        ends = np.cumsum([x.array.size for x in values])
        places = move(*(np.arange(end - x.array.size, end).reshape(x.shape) for x, end in zip(values, ends)))
        flat = lax.concatenate([lax.reshape(_twin(x), (x.array.size,)) for x in values], 0)
        numbers = lax.GatherDimensionNumbers((), (0,), (0,))
        return lax.gather(flat, np.asarray(places)[..., None], numbers, (1,), mode="promise_in_bounds")

    return _result(move(*(x.array for x in values)), dtype, values, twin)


def _indexed(array, key):
    """Scalars drop their axes first."""
    parts = [_plain(part) for part in (key if isinstance(key, tuple) else (key,))]
    parts = [
        slice(part.start, max(part.start, part.stop)) if isinstance(part, range | Group) else part for part in parts
    ]
    is_scalar = [isinstance(part, int | np.ndarray) and not np.ndim(part) for part in parts]
    dropped = (int(part) if own else slice(None) for part, own in zip(parts, is_scalar) if part is not None)
    array = array[tuple(dropped)] if any(is_scalar) else array
    return np.asarray(array)[tuple(part for part, own in zip(parts, is_scalar) if not own)]


def transpose(x, order):
    return moved(lambda array: np.transpose(array, order), x)


def flip(x, axis):
    return moved(lambda array: np.flip(array, axis), x)


def reshape(x, shape):
    return moved(lambda array: array.reshape(shape), x)


def broadcast_to(x, shape):
    return moved(lambda array: np.broadcast_to(array, shape), x)


def concatenate(xs, axis):
    return moved(lambda *arrays: np.concatenate(arrays, axis), *xs)


def pad(x, widths, fill):
    return moved(lambda array, filler: np.pad(array, widths, constant_values=filler), x, fill)


def gather(x, places, valid, fill):
    return select(valid, x[select(valid, places, 0)], fill)


def domain(begin, end):
    return range(operator.index(begin), operator.index(end))


def parallel(steps):
    return steps if isinstance(steps, range) else range(steps)


def indices(steps):
    return Value(np.array(steps, index))


def buffer(shape, dtype, init=0):
    first = broadcast_to(cast(init, dtype), shape)
    return Array(first.array, dtype, first.twin, first.summed)


@dataclass(frozen=True)
class Group:
    start: int
    stop: int
    indices: Value | None


@dataclass(frozen=True)
class ragged:
    outer: range
    members: range
    offsets: Value
    indices: Value | None = None

    def __getitem__(self, number):
        return Group(*map(int, self.offsets.array[number : number + 2]), self.indices)


def members(group):
    return indices(range(group.start, group.stop)) if group.indices is None else cast(group.indices[group], index)


def _scattered(out, key, value, valid):
    """Flat: the places that are written, and what goes there."""
    places = _indexed(np.arange(out.array.size).reshape(out.shape), key)
    live = np.broadcast_to(_plain(valid), places.shape)
    return places[live], moved(lambda array: np.broadcast_to(array, places.shape)[live], cast(value, out.dtype))


def scatter_unique(out, key, value, valid=True):
    places, value = _scattered(out, key, value, valid)

    def written(old, new):
        flat = old.flatten()
        flat[places] = new
        return flat.reshape(old.shape)

    out.replace(moved(written, out, value))


def scatter_reduce(out, key, value, combine, valid=True):
    """Each place's values go in a column, under what it held."""
    places, value = _scattered(out, key, value, valid)
    order = np.argsort(places, kind="stable")
    rows = np.empty(len(places), index)
    rows[order] = np.arange(len(places)) - np.searchsorted(places[order], places[order]) + 1
    least, greatest = _limits(out.dtype)

    def columns(old, new, unit):
        table = np.full((rows.max(initial=0) + 1, old.size), unit)
        table[0], table[rows, places] = old.ravel(), new
        return table.reshape(len(table), *old.shape)

    table = moved(columns, out, value, {"mul": 1, "max": least, "min": greatest}.get(combine, 0))
    named = {"add": table.sum, "mul": table.prod, "max": table.max, "min": table.min}
    out.replace(cast(named[combine](0) if combine in named else reduce(table, 0, 0, combine), out.dtype))


def _accumulator(dtype):
    return f32 if dtype in NARROW else i32 if dtype.itemsize == 1 else dtype


def _runner_up(x, axes, best, what):
    """Doubts the winners of a maximum or a minimum that are nearly, or more than once, attained."""
    gaps, best = x.array - best, np.broadcast_to(best, x.shape)
    _doubt(gaps, best, False, what)
    if x.summed and ((gaps == 0).sum(axes) > 1).any():
        doubts.add("tied " + what)


def _reduced(ufunc, on_jax, unit, x, axis, keepdims):
    axes = tuple(range(x.ndim)) if axis is None else (axis,)
    picks = ufunc in (np.maximum, np.minimum)
    dtype = x.dtype if picks else _accumulator(x.dtype)
    array = ufunc.reduce(x.array, axes, f64 if is_float(dtype) else dtype, keepdims=True, initial=unit)
    if picks and x.twin is not None:
        _runner_up(x, axes, array, "derivatives")
    array = array if keepdims else array.squeeze(axes)
    result = _result(array, dtype, [x], lambda: lax.reshape(on_jax(x.twin, axes), array.shape))
    result.summed |= not picks
    return result


def _arg_reduce(find, best):
    def function(x, axis):
        if is_float(x.dtype) and x.shape[axis]:
            _runner_up(x, axis, best(x, axis, keepdims=True).array, "values")
        places = find(x.array, axis) if x.shape[axis] else np.zeros(best(x, axis).shape, index)
        return best(x, axis), Value(places, index)

    return function


arg_reduce = SimpleNamespace(max=_arg_reduce(np.argmax, Value.max), min=_arg_reduce(np.argmin, Value.min))


def _order(x, axis, descending, what):
    """Equals keep their order."""
    keys = x.array.astype(object) if x.dtype == u64 or x.dtype == i64 else x.array.astype(f64)
    order = np.argsort(-keys if descending else keys, axis, kind="stable")
    if is_float(x.dtype) and what:
        ordered = np.moveaxis(np.take_along_axis(x.array, order, axis), axis, 0)
        _doubt(ordered[1:] - ordered[:-1], ordered[1:], x.summed, what)
    return order


def argsort(x, axis, descending=False):
    return Value(_order(x, axis, descending, "values"), index)


def sort(x, axis, descending=False):
    order = _order(x, axis, descending, x.twin is not None and "derivatives")
    return moved(lambda array: np.take_along_axis(array, order, axis), x)


def top_k(x, k, axis):
    first = (*[slice(None)] * axis, slice(k))
    return sort(x, axis, True)[first], Value(_order(x, axis, True, None), index)[first]


def solve_triangular(a, b, lower, unit_diagonal):
    """The inverse of 1 - m is (1 + m)(1 + m^2)(1 + m^4)..., which ends where m is strictly triangular."""
    count = a.shape[0]
    diagonal = Value(np.ones(count), a.dtype) if unit_diagonal else moved(np.diagonal, a)
    m = select(np.tri(count, k=-1, dtype=bool) if lower else ~np.tri(count, dtype=bool), -a / diagonal[:, None], 0.0)
    x = b / diagonal[(slice(None), *[None] * (b.ndim - 1))]
    for _ in range(count.bit_length()):
        x, m = x + m @ x, m @ m
    return x


def einsum(spec, a, b):
    left, right, out = spec.replace("->", ",").split(",")
    dtype = _accumulator(a.dtype)
    held = f64 if is_float(dtype) else dtype
    array = np.einsum(spec, a.array.astype(held), b.array.astype(held))

    def twin():
        summed, batch = ([k for k in left if k in right and (k in out) == kept] for kept in (False, True))
        numbers = [[list(map(own.index, labels)) for own in (left, right)] for labels in (summed, batch)]
        order = batch + [k for k in left + right if (k in left) != (k in right)]
        return lax.transpose(lax.dot_general(_twin(a), _twin(b), numbers), [order.index(k) for k in out])

    result = _result(array, dtype, (a, b), twin)
    result.summed = True
    return result


def _each(function, *trees):
    return tuple(map(function, *trees)) if isinstance(trees[0], tuple) else function(*trees)


def _first(tree):
    return tree[0] if isinstance(tree, tuple) else tree


def scan(x, axis, identity, combine, inclusive=True, reverse=False):
    """By doubling, so that a long axis takes few steps."""
    length = _first(x).shape[axis]

    def shifted(tree, distance):
        def shift(array, unit):
            widths = [(distance * (k == axis),) * 2 for k in range(array.ndim)]
            start = 2 * distance if reverse else 0
            return np.pad(array, widths, constant_values=unit).take(np.arange(start, start + length), axis)

        return _each(lambda part, unit: moved(shift, part, unit), tree, identity)

    for level in range(max(length - 1, 0).bit_length()):
        other = shifted(x, 1 << level)
        x = combine(x, other) if reverse else combine(other, x)
    return x if inclusive else shifted(x, 1)


def reduce(x, axis, identity, combine):
    def last(part, unit):
        if not part.shape[axis]:
            return broadcast_to(cast(unit, part.dtype), part.shape[:axis] + part.shape[axis + 1 :])
        return part[(slice(None),) * axis + (-1,)]

    return _each(last, scan(x, axis, identity, combine), identity)


def _running(combine, unit):
    def function(x, axis, inclusive=True, reverse=False):
        result = scan(cast(x, _accumulator(x.dtype)), axis, unit, combine, inclusive, reverse)
        return Value(result.array, result.dtype, result.twin, summed=True)

    return function


def _leading(ufunc, wins, side):
    """Of equals, the one that was passed last leads."""

    def function(x, axis, inclusive=True, reverse=False):
        def combine(a, b):
            old, new = (b, a) if reverse else (a, b)
            return select(wins(old, new), old, new)

        unit = _limits(x.dtype)[side]
        if x.twin is not None:
            before = scan(Value(x.array), axis, unit, ufunc, False, reverse).array
            _doubt(x.array - before, before, x.summed, "derivatives")
        return scan(x, axis, unit, combine, inclusive, reverse)

    return function


cumsum, cumprod = _running(operator.add, 0), _running(operator.mul, 1)
cummax, cummin = _leading(maximum, operator.gt, 0), _leading(minimum, operator.lt, 1)


def region_fold(sources, axes, summarize, combine, identity):
    """The whole axis is one chunk."""
    summary = summarize(*sources)
    if sources[0].shape[axes[0]]:
        return summary
    return _each(lambda part, unit: broadcast_to(cast(unit, part.dtype), part.shape), summary, identity)


def region_scan(sources, axis, summarize, combine, identity, initial_state, apply, emit):
    summary = summarize(*sources)
    empty = _each(lambda part, unit: broadcast_to(cast(unit, part.dtype), part.shape), summary, identity)
    return emit(*sources, apply(empty, initial_state)), apply(summary, initial_state)


@dataclass(frozen=True)
class Parameter:
    reads: builtins.bool
    writes: builtins.bool
    dtype: np.dtype = None
    shape: tuple = ()

    def __getitem__(self, key):
        return Parameter(self.reads, self.writes, *key)


In, Out, InOut = Parameter(True, False), Parameter(False, True), Parameter(True, True)
