"""A traced JAX function of flat arrays that runs on tensors, and the programs that PyTorch's transforms ask of it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from intent.importing.graph import Graph
from intent.runtime.keys import matmul_precision
from intent.torch.exchange import (
    TensorSpec,
    as_array,
    as_tensor,
    common_device,
    has_dtype,
    jax_device,
    jax_dtype,
    narrowed,
    torch_dtype,
)
from intent.torch.fingerprints import fingerprint
from intent.torch.forks import refuse_if_forked
from intent.torch.widths import LONG, Changes, NotWidened, may_compute, widened
from intent.tracing.tensor import has_x64
from intent.tracing.tracebacks import user_frames
from lowering.errors import IntentError
from lowering.jax_internals import ClosedJaxpr, Jaxpr, Var, eval_jaxpr, jaxpr_as_fun, register_backend_cache

Tensors = Sequence[torch.Tensor]
Positions = tuple[int, ...]
Flat = Callable[..., list[Any]]

MOST_KEPT = 512
"""How many programs stay compiled when nothing refers to them."""
_BY_NAME: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def register(program: object) -> str:
    """Gives the name by which the operator finds it, for as long as it lives."""
    # Graphs are saved to disk, so a name must never stand for another program in another process.
    _BY_NAME[name := uuid.uuid4().hex] = program
    return name


def named(name: str) -> Any:
    if (program := _BY_NAME.get(name)) is None:
        raise IntentError(
            "this graph calls a wrapped function that is not in this process: "
            "a traced or exported graph cannot leave its process, so save the module and trace it again"
        )
    return program


class NamedInput(NamedTuple):
    name: str
    form: TensorSpec


@dataclasses.dataclass(frozen=True)
class _Keyed:
    """A jaxpr as the argument of a cache, which compares only the key."""

    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


def _evaluated(jaxpr: Jaxpr, *arrays: Any) -> list[Any]:
    count = len(jaxpr.constvars)
    return eval_jaxpr(jaxpr, arrays[:count], *arrays[count:])


@functools.lru_cache(MOST_KEPT)
def _compiled(keyed: _Keyed) -> Callable[..., Any]:
    return jax.jit(functools.partial(_evaluated, keyed.jaxpr))


@functools.lru_cache(MOST_KEPT)
def _kept(_rules: Hashable, *arguments: Any) -> Recording:
    return Recording(*arguments)


register_backend_cache(_compiled, "compiled programs of intent.torch")
register_backend_cache(_kept, "programs of intent.torch")


def _picked(values: Sequence[Any], places: Positions) -> list[Any]:
    return [values[place] for place in places]


def _replaced(values: Sequence[Any], places: Positions, others: Sequence[Any]) -> list[Any]:
    changed = dict(zip(places, others))
    return [changed.get(place, value) for place, value in enumerate(values)]


def _are_equal(first: Any, second: Any) -> bool:
    def bits(array: Any) -> bytes:
        is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()

    return first is second or bits(first) == bits(second)


class _Linearized(NamedTuple):
    """From the inputs to the results, and then to the arrays that their linear map holds."""

    traced: Any
    linear_map: Any
    """Its structure as a pytree."""
    residuals: Positions
    """The outputs that are worth saving. Inputs and constants are not, since a result of XLA's would be a copy."""


class Recording:
    """A jaxpr, with the arrays that it `captured`."""

    def __init__(self, keyed: _Keyed, inputs: tuple[NamedInput, ...], is_derivative: bool, x64: bool) -> None:
        self.inputs, self.is_derivative, self.captured = inputs, is_derivative, list[Any]()
        self._keyed, self._x64 = keyed, x64
        taken: Sequence[Any] = keyed.jaxpr.invars[len(keyed.jaxpr.invars) - len(inputs) :]
        self._types = [jax.ShapeDtypeStruct(own.aval.shape, own.aval.dtype) for own in taken]
        given: Sequence[Any] = keyed.jaxpr.outvars
        self.results = [TensorSpec(own.aval.shape, torch_dtype(own.aval.dtype)) for own in given]
        self.moving = tuple(place for place, form in enumerate(self.results) if form.dtype.is_floating_point)
        """The results that have derivatives."""
        self._derived: dict[Hashable, Any] = {}
        self.name = register(self)

    @staticmethod
    def traced(
        function: Flat, types: Sequence[Any], inputs: tuple[NamedInput, ...], is_derivative: bool = False
    ) -> Recording:
        """What the function does now. Equal programs share their machine code."""
        closed = jax.make_jaxpr(lambda *arrays: function(*arrays))(*types)  # JAX would remember `function` itself
        # While a jaxpr holds its constants, JAX reuses its copy of a NumPy array, which may have changed since.
        jaxpr = ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts)).jaxpr
        values, rules = fingerprint(jaxpr)
        arguments = _Keyed(values, jaxpr), inputs, is_derivative, has_x64()
        program = Recording(*arguments) if None in rules else _kept((rules, matmul_precision()), *arguments)
        return program.capturing([np.array(x) if isinstance(x, np.ndarray) else x for x in closed.consts])

    def capturing(self, captured: list[Any]) -> Recording:
        """The same program, with these after the arrays that it has."""
        if not captured:
            return self
        program = copy.copy(self)
        program.captured = [*self.captured, *captured]
        program.name = register(program)
        return program

    def computes_as(self, other: Recording) -> bool:
        return self._keyed == other._keyed and all(map(_are_equal, self.captured, other.captured))

    def _long_inputs(self) -> dict[int, Any]:
        """The variables that take tensors of 64-bit integers, by their places."""
        variables = self._keyed.jaxpr.invars[len(self._keyed.jaxpr.invars) - len(self.inputs) :]
        return {k: variables[k] for k, own in enumerate(self.inputs) if own.form.dtype in (torch.int64, torch.uint64)}

    def computing(self, bits: int) -> frozenset[int]:
        """The inputs of 64-bit integers from which it may compute new ones of so many bits."""
        inputs = self._long_inputs().items()
        found = (k for k, x in inputs if may_compute(self._keyed.jaxpr, [x], bits))
        return self._remembered(("computing", bits), lambda: frozenset(found))

    def changes_by_x64(self) -> Changes:
        return self._remembered("changes", lambda: Changes.of(self._keyed.jaxpr, self._long_inputs().values()))

    def found_beside(self, other: Recording, find: Callable[[], bool]) -> bool:
        """What one more trace shows of a function that gave both programs. It is made once for the pair, unless the
        function captured a number: a trace can compute with that, and no key holds its value."""
        if any(not x.shape and isinstance(x.dtype, np.dtype) for x in map(jax.typeof, self.captured)):
            return find()
        return self._remembered(("beside", other._keyed), find)

    def widened(self, cast: frozenset[int], long_results: Positions, may_narrow: bool) -> Recording | None:
        """Of one that takes 64-bit integers as 32-bit ones: the same, but exact in all inputs but those that the
        function has `cast` itself. None if that cannot be done. If it `may_narrow`, inputs that it only moves may
        instead be refused where they do not fit."""

        def make() -> Recording | None:
            known = [*self.captured, *self._types]
            graph = Graph.of(jax.make_jaxpr(functools.partial(_evaluated, self._keyed.jaxpr))(*known))

            def function(*arrays: Any) -> list[Any]:
                results = enumerate(map(jnp.asarray, widened(graph, arrays)))
                return [x.astype(LONG.get(x.dtype, x.dtype)) if k in long_results else x for k, x in results]

            for wanted in (self._long_inputs().keys(), self.computing(32))[: 1 + may_narrow]:
                places = tuple(wanted - cast)
                longs = [x.update(dtype=LONG.get(x.dtype, x.dtype)) for x in _picked(self._types, places)]
                types = _replaced(self._types, places, longs)
                with contextlib.suppress(NotWidened), jax.enable_x64(True):
                    return Recording.traced(function, [*self.captured, *types], self.inputs)
            return None

        found = self._remembered(("widened", cast, long_results, may_narrow), make)
        return found and found.capturing(self.captured)

    def device_of(self, tensors: Tensors) -> torch.device:
        """Checks them too, since a recorded graph may be given any tensors."""
        for (name, form), tensor in zip(self.inputs, tensors, strict=True):
            if (found := TensorSpec(tuple(tensor.shape), tensor.dtype)) != form:
                raise IntentError(f"{name} is {found}, but the graph was traced for {form}: trace it again")
        return common_device([own.name for own in self.inputs], tensors)

    def results_for(self, tensors: Tensors) -> list[TensorSpec]:
        return self.results

    def saves_residuals(self, tensors: Tensors) -> bool:
        """Few derivatives are differentiated again, so nothing is spent on that until it is asked for."""
        return not self.is_derivative

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        refuse_if_forked()
        device, arrays = self.device_of(tensors), []
        own_device = jax_device(self.inputs[0].name if tensors else "", device)
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise IntentError("a CUDA graph cannot capture a wrapped function, which runs on JAX's stream")
        with jax.enable_x64(self._x64), jax.default_device(own_device):
            for (name, _), tensor, like in zip(self.inputs, tensors, self._types):
                dtype = torch_dtype(like.dtype)
                arrays.append(as_array(tensor if dtype == tensor.dtype else narrowed(name, tensor, dtype)))
            results = _compiled(self._keyed)(*self.captured, *arrays)
        return [as_tensor(result, device.type == "cpu") for result in results]

    def _remembered(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._derived:
            with user_frames, jax.enable_x64(self._x64):
                self._derived[key] = make()
        return self._derived[key]

    def _derivative(self, key: Hashable, function: Flat, more: Sequence[NamedInput]) -> Recording:
        """`function` takes the captured arrays and the inputs as one list, and then `more`."""

        def make() -> Recording:
            known = [*self.captured, *self._types]
            types = [*known, *(jax.ShapeDtypeStruct(form.shape, jax_dtype(name, form.dtype)) for name, form in more)]
            inputs = (*self.inputs, *more)
            return Recording.traced(lambda *x: function(x[: len(known)], *x[len(known) :]), types, inputs, True)

        return self._remembered(key, make).capturing(self.captured)

    def _of_active(
        self, arrays: Sequence[Any], active: Positions, used: Positions
    ) -> tuple[Callable[..., Any], list[Any]]:
        """A function from the active inputs to the used results and to all results, and its arguments."""
        forms = [*_picked(self.inputs, active), *(NamedInput("a result", form) for form in self.results)]
        if complex_names := [name for name, form in forms if form.dtype.is_complex]:
            raise IntentError(f"{complex_names[0]} is complex, and only real tensors get gradients")
        places = tuple(len(self.captured) + place for place in active)

        def function(*changed: Any) -> tuple[list[Any], list[Any]]:
            results = _evaluated(self._keyed.jaxpr, *_replaced(arrays, places, changed))
            return _picked(results, used), results

        return function, _picked(arrays, places)

    def _linearized(self, active: Positions) -> _Linearized:
        def linearize(*arrays: Any) -> tuple[list[Any], Any]:
            function, primals = self._of_active(arrays, active, self.moving)
            _, linear_map, results = jax.linearize(function, *primals, has_aux=True)
            return results, linear_map

        def make() -> _Linearized:
            traced, (results, linear_map) = jax.make_jaxpr(linearize, return_shape=True)(*self.captured, *self._types)
            computed = {own for equation in traced.jaxpr.eqns for own in equation.outvars if has_dtype(own.aval)}
            held = list(enumerate(traced.jaxpr.outvars))[len(results) :]
            places = {own: place for place, own in held if isinstance(own, Var) and own in computed}
            return _Linearized(traced, jax.tree.structure(linear_map), tuple(places.values()))

        return self._remembered(("linearized", active), make)

    def _cotangents(self, used: Positions) -> list[NamedInput]:
        return [NamedInput(f"the gradient of result {place}", self.results[place]) for place in used]

    def forward(self, active: Positions) -> Recording:
        """From the inputs, to the results and then the *residuals* that `backward` needs."""
        traced, _, residuals = self._linearized(active)
        places = (*range(len(self.results)), *residuals)
        return self._derivative(("forward", active), lambda arrays: _picked(jaxpr_as_fun(traced)(*arrays), places), [])

    def backward(self, active: Positions, used: Positions) -> Recording:
        """From the inputs, the residuals and the cotangents of the used results, to those of the active inputs."""
        traced, structure, residuals = self._linearized(active)
        outputs = traced.jaxpr.outvars

        def function(arrays: Sequence[Any], *rest: Any) -> list[Any]:
            saved = dict(zip(_picked(outputs, residuals), rest))
            values = jaxpr_as_fun(traced)(*arrays)  # XLA drops what the residuals replace
            held = [saved.get(own, value) if isinstance(own, Var) else value for own, value in zip(outputs, values)]
            linear_map = jax.tree.unflatten(structure, held[len(self.results) :])
            places = tuple(map(self.moving.index, used))
            transpose = jax.linear_transpose(lambda *x: _picked(linear_map(*x), places), *_picked(self._types, active))
            return list(transpose(list(rest[len(residuals) :])))

        saved = [NamedInput("a saved tensor", form) for form in self.forward(active).results[len(self.results) :]]
        return self._derivative(("backward", active, used), function, [*saved, *self._cotangents(used)])

    def vjp(self, active: Positions, used: Positions) -> Recording:
        """As `backward`, but it computes the residuals itself, and so has the right derivatives."""

        def function(arrays: Sequence[Any], *cotangents: Any) -> list[Any]:
            of_active, primals = self._of_active(arrays, active, used)
            return list(jax.vjp(of_active, *primals, has_aux=True)[1](list(cotangents)))

        return self._derivative(("vjp", active, used), function, self._cotangents(used))

    def jvp(self, active: Positions) -> Recording:
        """From the inputs and the tangents of the active ones, to those of the moving results."""

        def function(arrays: Sequence[Any], *tangents: Any) -> list[Any]:
            of_active, primals = self._of_active(arrays, active, self.moving)
            return jax.jvp(of_active, primals, list(tangents), has_aux=True)[1]

        tangents = [NamedInput(f"the tangent of {name}", form) for name, form in _picked(self.inputs, active)]
        return self._derivative(("jvp", active), function, tangents)

    def mapped(self, size: int, axes: tuple[int | None, ...]) -> Recording:
        """Each input gains the given axis, if any, and each result a leading one."""

        def make() -> Recording:
            inputs, types = [], list(self.captured)
            for (name, (shape, dtype)), like, axis in zip(self.inputs, self._types, axes):
                shape = shape if axis is None else (*shape[:axis], size, *shape[axis:])
                inputs.append(NamedInput(name, TensorSpec(shape, dtype)))
                types.append(jax.ShapeDtypeStruct(shape, like.dtype))
            function = jax.vmap(functools.partial(_evaluated, self._keyed.jaxpr), (None,) * len(self.captured) + axes)
            return Recording.traced(function, types, tuple(inputs), self.is_derivative)

        return self._remembered(("mapped", size, axes), make).capturing(self.captured)
