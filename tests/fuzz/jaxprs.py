"""Evaluates a jaxpr on NumPy, so that JAX's derivatives can be had without compiling anything."""

import math

import numpy as np
from jax.extend.core import Literal


def _broadcast(x, shape, broadcast_dimensions, **_):
    lengths = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([lengths.get(k, 1) for k in range(len(shape))]), shape)


def _dot(a, b, dimension_numbers, **_):
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    shared = dict(zip((*b_summed, *b_batch), (*a_summed, *a_batch)))
    left, right = list(range(a.ndim)), [shared.get(k, a.ndim + k) for k in range(b.ndim)]
    return np.einsum(a, left, b, right, [*a_batch, *(k for k in left + right if k not in shared.values())])


def _pad(x, fill, padding_config):
    """Negative widths crop."""
    for axis, (low, high, gap) in enumerate(padding_config):
        places = np.arange(x.shape[axis]) * (gap + 1) + low
        length = max(x.shape[axis] * (gap + 1) - gap, 0) + low + high
        kept = (places >= 0) & (places < length)
        padded = np.full((length, *np.moveaxis(x, axis, 0).shape[1:]), fill)
        padded[places[kept]] = np.moveaxis(x, axis, 0)[kept]
        x = np.moveaxis(padded, 0, axis)
    return x


def _scatter_add(x, places, updates, **_):
    return x + np.bincount(places.ravel(), updates.ravel(), len(x))


def _slice(x, start_indices, limit_indices, strides):
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


_ELEMENTWISE = {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "abs": np.abs, "exp": np.exp, "log": np.log, "log1p": np.log1p, "sin": np.sin, "cos": np.cos, "tanh": np.tanh,
    "max": np.maximum, "min": np.minimum, "eq": np.equal, "ge": np.greater_equal, "square": np.square,
    "erf": np.vectorize(math.erf, otypes=[float]), "rsqrt": lambda x: x**-0.5, "copy": np.asarray,
    "logistic": lambda x: 1 / (1 + np.exp(-x)), "select_n": lambda which, a, b: np.where(which, b, a),
    "one_minus_square": lambda x: 1 - x * x,
}  # fmt: skip
_RULES = {
    **{name: lambda *args, function=function, **_: function(*args) for name, function in _ELEMENTWISE.items()},
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "convert_element_type": lambda x, new_dtype, **_: x.astype(new_dtype),
    "dot_general": _dot,
    "gather": lambda x, places, **_: x[places[..., 0]],
    "integer_pow": lambda x, y: x**y,
    "pad": _pad,
    "reduce_max": lambda x, axes, **_: x.max(axes),
    "reduce_min": lambda x, axes, **_: x.min(axes),
    "reduce_prod": lambda x, axes, **_: x.prod(axes),
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "scatter-add": _scatter_add,
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


def evaluate(closed, arrays):
    jaxpr = closed.jaxpr
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *arrays), strict=True))

    def read(variable):
        return np.asarray(variable.val if isinstance(variable, Literal) else known[variable])

    for equation in jaxpr.eqns:
        # A later JAX may bring a new primitive. JAX itself runs that one, more slowly.
        rule = _RULES.get(equation.primitive.name, equation.primitive.bind)
        found = rule(*map(read, equation.invars), **equation.params)
        known.update(zip(equation.outvars, found if equation.primitive.multiple_results else [found]))
    return list(map(read, jaxpr.outvars))
