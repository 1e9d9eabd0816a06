"""Calling a function that is written in JAX on a kernel's values."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from intent.importing.graph import Graph
from intent.importing.nans import Watched
from intent.importing.primitives import Importer
from intent.importing.ties import Ties
from intent.importing.types import dtype_of
from intent.tracing.scopes import fail, is_tracing
from intent.tracing.tensor import Tensor, tensor
from lowering import build
from lowering.errors import IntentError
from lowering.ir.intervals import fits_32_bits
from lowering.ir.nodes import Node
from lowering.ir.types import I32, INDEX


def with_jax_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with JAX's arrays for the NumPy ones that it captures. NumPy's cannot be indexed by a tracer."""
    if not isinstance(function, types.FunctionType):
        return function
    names = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    arrays = {name: jnp.asarray(x) for name, x in names.items() if isinstance(x, np.ndarray)}
    cells = tuple(
        types.CellType(jnp.asarray(cell.cell_contents)) if isinstance(cell.cell_contents, np.ndarray) else cell
        for cell in function.__closure__ or ()
    )
    defaults = tuple(jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in function.__defaults__ or ())
    copy = types.FunctionType(function.__code__, function.__globals__ | arrays, function.__name__, defaults, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def imported(graph: Graph, arguments: Sequence[Any], lengths: dict[str, Node] | None = None) -> list[Tensor]:
    """A graph's outputs. The arguments stand for its inputs, and then for what it captured."""
    if effects := [equation for equation in graph.equations if equation.original.effects]:
        fail(f"a kernel cannot have the side effect of '{effects[0].name}'", effects[0].source)
    values = (*graph.inputs, *graph.captured())
    given = [tensor(argument).node for argument in arguments]
    with build.setting(simplifying=True):
        nodes = {value: build.cast(node, dtype_of(value.aval.dtype)) for value, node in zip(values, given, strict=True)}
        outputs = list(map(Importer(nodes.get, lengths, Watched.of(graph), Ties(graph).sums), graph.outputs))
    return [Tensor(node, value.aval.weak_type) for node, value in zip(outputs, graph.outputs)]


def _call_jax(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Lengths that are known only at run time, as a chunk's is, are JAX's symbolic dimensions."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    runtime = list(dict.fromkeys(d for x in tensors for d in x.node.shape if isinstance(d, Node)))
    names = [f"n{k}" for k in range(len(runtime))]
    symbols: dict[Any, Any] = dict(zip(runtime, export.symbolic_shape(", ".join(names))))

    def shape_of(x: Tensor) -> jax.ShapeDtypeStruct:
        dtype = I32 if x.dtype is INDEX and fits_32_bits(x.node) else x.dtype
        return jax.ShapeDtypeStruct([symbols.get(d, d) for d in x.node.shape], dtype.numpy, weak_type=x.weak)

    def flat(*arrays: Any) -> Any:
        given = iter(arrays)
        own_args, own_kwargs = jax.tree.unflatten(
            structure, [next(given) if isinstance(x, Tensor) else x for x in leaves]
        )
        return function(*own_args, **own_kwargs)

    shapes, name = list(map(shape_of, tensors)), getattr(function, "__name__", "this function")
    try:
        with jax.enable_x64(any(own.dtype.itemsize == 8 for own in shapes)):
            jaxpr, results = jax.make_jaxpr(flat, return_shape=True)(*shapes)
    except IntentError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        fail(f"JAX cannot trace {name}: {str(error).splitlines()[0]}")
    graph = Graph.of(jaxpr)
    if graph.captured():
        fail(f"{name} captures an array, and a kernel cannot: pass it as a parameter, and on as an argument")
    return jax.tree.unflatten(jax.tree.structure(results), imported(graph, tensors, dict(zip(names, runtime))))


def from_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """A JAX function, as a helper that takes a kernel's values. Its operations keep JAX's meaning."""
    if not callable(function):
        fail(f"I.from_jax takes a function, not {type(function).__name__}")

    @functools.wraps(function, updated=())
    def helper(*args: Any, **kwargs: Any) -> Any:
        return _call_jax(function, args, kwargs) if is_tracing() else function(*args, **kwargs)

    return helper
