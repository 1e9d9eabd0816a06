"""From what a layer is given to what its kernel takes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import intent
import intent.language as I
from intent.kernels import Layer
from intent.runtime.signature import placed, unusable
from intent.tracing.scopes import fail, user_line
from intent.tracing.tensor import kind_of
from lowering.errors import IntentError
from lowering.options import OptionsArgument


def as_array(name: str, value: Any, rank: int | None = None, layout: str = "") -> Any:
    """A JAX array. NumPy's 64-bit types narrow, as they do everywhere in JAX."""
    if isinstance(value, I.Tensor):
        advice = "call it outside, or write its formula here with I.softmax or I.region_fold"
        fail(f"a layer of intent.nn is a whole kernel, so another cannot call it: {advice}", user_line(("intent.nn",)))
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        try:
            value = jnp.asarray(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise IntentError(f"'{name}' must be an array, but got {kind_of(value)}") from None
    if problem := unusable(name, value):
        raise IntentError(problem)
    if rank is not None and value.ndim != rank:
        raise IntentError(f"'{name}' must have the shape {layout}, but got {list(value.shape)}")
    return value


def as_scalar(name: str, value: Any, beside: Any) -> Any:
    """A runtime scalar, in the type that accumulates the array `beside` it."""
    dtype = np.float64 if beside.dtype == np.float64 else np.float32
    if isinstance(value, int | float | np.floating | np.integer):
        return placed(np.asarray(value, dtype))
    return as_array(name, value, 0, "[]").astype(dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def zeros(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Made on the device, so that JAX's transfer guard has nothing to object to."""
    return jnp.zeros(shape, dtype)


def require_floats(**tensors: I.Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.dtype.is_float:
            raise IntentError(f"'{name}' must hold floats, but it holds {tensor.dtype}")


def require_integers(**tensors: I.Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.dtype.is_integer:
            raise IntentError(f"'{name}' must hold integers, but it holds {tensor.dtype}")


@functools.cache
def _as_layer(kernel: intent.Kernel, lengths: str) -> Layer:
    return Layer(kernel._function, {**kernel._settings, "lengths": lengths.split()})


def configured(kernel: intent.Kernel, options: OptionsArgument, lengths: str = "") -> intent.Kernel:
    """`lengths` are the symbols of its sequences and its batch."""
    kernel = _as_layer(kernel, lengths) if lengths else kernel
    if options is not None and not isinstance(options, Mapping):
        raise IntentError(f"'options' must be a mapping such as {{'backend': 'xla'}}, but got {options!r}")
    return kernel.options(**options) if options else kernel


def variadic(function: Callable[..., None]) -> Callable[..., intent.Kernel]:
    """For a kernel that ends in `*arrays`: gives the kernel that takes some particular arrays there."""
    *fixed, _ = inspect.signature(function, eval_str=True).parameters.values()

    @functools.cache
    def with_ranks(ranks: tuple[int, ...]) -> intent.Kernel:
        @functools.wraps(function)
        def kernel(*arguments: Any) -> None:
            function(*arguments)

        extra = [
            inspect.Parameter(
                f"operand{n}",
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                annotation=I.In[f"T{n}", tuple(f"{Layer.OPERAND}{n}_{axis}" for axis in range(rank))],
            )
            for n, rank in enumerate(ranks)
        ]
        kernel.__signature__ = inspect.Signature([*fixed, *extra])  # type: ignore[attr-defined]
        kernel.__name__ = function.__name__.lstrip("_")
        return intent.kernel(kernel)

    @functools.wraps(function)
    def chosen(arrays: Sequence[Any], options: OptionsArgument, lengths: str = "") -> intent.Kernel:
        return configured(with_ranks(tuple([array.ndim for array in arrays])), options, lengths)

    return chosen
