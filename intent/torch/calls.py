"""From a function and its arguments, to the program for what it does now."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from intent.importing.graph import Graph
from intent.kernels import Kernel
from intent.torch.dispatch import is_recording
from intent.torch.exchange import TensorSpec, jax_dtype
from intent.torch.forks import refuse_if_forked
from intent.torch.programs import NamedInput, Recording
from intent.torch.trees import Outline, filled, is_node, outlined, paths
from intent.torch.widths import follows_long_type
from intent.tracing.tensor import has_x64
from intent.tracing.tracebacks import user_frames
from lowering.errors import IntentError
from lowering.ir.types import I32, U32
from lowering.jax_internals import ShapedArray, Tracer, explicit_x64_dtypes

_SINGLE = {np.dtype(np.float64): np.float32, np.dtype(np.complex128): np.complex64}
_SHORT = {np.dtype(np.int64): np.int32, np.dtype(np.uint64): np.uint32}


class _OnlyConstantTensors(TorchFunctionMode):
    """A tensor that is no argument can only become a constant of the program."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.__array__, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__dlpack__):
            has_derivative = args[0].requires_grad or forward_ad.unpack_dual(args[0]).tangent is not None
            if has_derivative or is_recording():
                raise IntentError(
                    "a wrapped function reads a tensor that it captured, or that lies in an object which is no pytree, "
                    "and PyTorch cannot follow it there: pass the tensor as an argument"
                )
        return func(*args, **kwargs or {})


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    if isinstance(function, Kernel):
        return [parameter.name for parameter in function._signature.passed]
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a builtin may state no signature
        return []
    return [own.name for own in parameters if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]


def input_names(function: Callable[..., Any], outline: Outline) -> list[str]:
    """`outline` is that of `(args, kwargs)`."""
    if not outline[3]:
        return []
    (*_, args), (*_, keywords, kwargs) = outline[3]
    names = dict(enumerate(_parameter_names(function)))
    named = [(names.get(place, f"args[{place}]"), arg) for place, arg in enumerate(args)] + list(zip(keywords, kwargs))
    return [f"'{path}'" for name, branch in named for path in paths(branch, name)]


def _types(function: Callable[..., Any], inputs: Sequence[NamedInput]) -> list[Any]:
    """Each tensor keeps its type, but for 64-bit integers where a kernel declares 32."""
    parameters = function._signature.passed if isinstance(function, Kernel) else ()
    declared: dict[str, Any] = {f"'{own.name}'": getattr(own.spec, "dtype", own.spec) for own in parameters}

    def dtype(name: str, form: TensorSpec) -> Any:
        narrows = form.dtype in (torch.int64, torch.uint64) and declared.get(name) in (I32, U32)
        return declared[name].numpy if narrows else jax_dtype(name, form.dtype)

    return [jax.ShapeDtypeStruct(form.shape, dtype(name, form)) for name, form in inputs]


def _check_result(result: Any) -> None:
    for leaf in tree_leaves(result):
        is_opaque = not isinstance(leaf, jax.Array) and hasattr(leaf, "__dict__") and not is_node(leaf)
        if is_opaque and any(isinstance(own, Tracer) for own in tree_leaves(list(vars(leaf).values()))):
            raise IntentError(f"a result is a {type(leaf).__name__} that holds arrays: make it a dataclass or a pytree")


def traced(
    function: Callable[..., Any],
    outline: Outline,
    inputs: tuple[NamedInput, ...],
    autocast: torch.dtype | None,
    is_compiled: bool = False,
) -> tuple[Recording, Outline]:
    """The program, and the outline of its results.

    Autocast narrows some tensors and not others. A function that cannot take them so gets them in f32 again.
    """
    refuse_if_forked()
    try:
        return _traced(function, outline, inputs, None, is_compiled)
    except Exception:
        if any(form.dtype == autocast for _, form in inputs):
            with contextlib.suppress(Exception):
                return _traced(function, outline, inputs, autocast, is_compiled)
        raise


def _traced(
    function: Callable[..., Any],
    outline: Outline,
    inputs: tuple[NamedInput, ...],
    to_widen: torch.dtype | None,
    is_compiled: bool,
) -> tuple[Recording, Outline]:
    types, results = _types(function, inputs), []
    has_doubles = has_x64() or any(own.dtype in _SINGLE for own in types)

    def flat(*arrays: Any) -> list[Any]:
        given = (x.astype(np.float32) if own.form.dtype == to_widen else x for x, own in zip(arrays, inputs))
        (args, kwargs), found = filled(outline, given), list[Any]()
        with _OnlyConstantTensors():
            result = function(*args, **kwargs)
        _check_result(result)
        results.append(outlined(result, jax.Array | np.ndarray | np.generic, found, is_compiled))
        # The mode that keeps integers whole also makes JAX's default float a double, which nobody asked for.
        return [jnp.asarray(own, None if has_doubles else _SINGLE.get(own.dtype)) for own in found]

    def attempt(types: Sequence[Any], x64: bool) -> tuple[Recording, Outline]:
        with user_frames, jax.enable_x64(x64):
            return Recording.traced(flat, types, inputs), results[-1]

    if has_doubles or not any(own.dtype in _SHORT for own in types):
        return attempt(types, has_doubles)

    def by_default() -> tuple[Recording, Outline] | None:
        """In JAX's default mode. None if the function asks for 64 bits, or fails in any of JAX's many ways."""
        with contextlib.suppress(Exception), explicit_x64_dtypes("error"):
            return attempt([own.update(dtype=_SHORT.get(own.dtype, own.dtype)) for own in types], False)
        return None

    def takes_their_type() -> bool:
        """x64 mode also makes 64-bit integers by default. A trace without it tells those apart, but may fail."""
        for x64 in (False, True):
            with contextlib.suppress(Exception), explicit_x64_dtypes("allow"), jax.enable_x64(x64):
                jaxpr = jax.make_jaxpr(lambda *arrays: flat(*arrays))(*(ShapedArray(x.shape, x.dtype) for x in types))
                return follows_long_type(Graph.of(jaxpr))
        return True

    try:
        long = attempt(types, True)
    except Exception as error:  # it may be written for JAX's default types
        if (short := by_default()) and not short[0].computing(32):
            return short
        if short:
            error.add_note("64-bit integers put this call in JAX's x64 mode. If 32 bits are enough, pass tensor.int()")
        raise
    changes = long[0].changes_by_x64()
    if not changes.of_anything or (short := by_default()) is None:
        return long
    # In the default mode's trace, the function's own casts to 32 bits leave no sign.
    cast, grown = long[0].computing(32), long[0].computing(64)
    may_widen = cast.isdisjoint(grown) and (changes.of_draws or not cast)
    may_widen = may_widen and not long[0].found_beside(short[0], takes_their_type)
    if may_widen and (program := short[0].widened(cast, changes.long_results, may_narrow=changes.of_draws)):
        return program, short[1]
    if changes.of_draws:
        raise IntentError(
            f"the function computes integers from {inputs[min(cast | grown, default=0)].name}, which only JAX's "
            "x64 mode keeps exact there, and that mode would change its random draws: "
            "pass tensor.int(), or give each draw a dtype of 32 bits"
        )
    return long
