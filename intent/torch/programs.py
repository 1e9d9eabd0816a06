"""A JAX function of flat arrays, compiled as a forward and a backward half that take and give tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.extend.core import Var, jaxpr_as_fun

from intent.torch.exchange import Form, as_array, as_tensor, jax_device, jax_dtype, narrowed, torch_dtype
from intent.tracing.tensor import has_x64
from lowering.errors import IntentError

Tensors = Sequence[torch.Tensor]


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _one_device(forms: Mapping[str, Form]) -> tuple[torch.device, Any]:
    (first, device), *others = [(name, form.device) for name, form in forms.items()] or [("", torch.device("cpu"))]
    for name, own in others:
        if own != device:
            raise IntentError(f"{name} is on {own}, but {first} is on {device}: move them to one device")
    return device, jax_device(first, device)


class Program:
    """`function` takes one array for each of the named `forms`, and gives a list of arrays.

    The forward half gives those results, and then the *residuals* that the backward half needs beside the inputs.
    """

    def __init__(self, function: Callable[..., list[Any]], forms: Mapping[str, Form]) -> None:
        self.function, self.names, self._forms = function, list(forms), forms
        self.device, self._jax_device = _one_device(forms)
        self._is_cpu = self.device.type == "cpu"
        self._x64 = has_x64() or any(form.dtype in (torch.float64, torch.complex128) for form in forms.values())
        self.active = [place for place, form in enumerate(forms.values()) if form.requires_grad]
        """The inputs that get gradients."""
        if complex_names := [name for name, form in forms.items() if form.requires_grad and form.dtype.is_complex]:
            raise IntentError(f"{complex_names[0]} is complex, and only real tensors get gradients")
        with jax.enable_x64(self._x64):
            shapes = [jax.ShapeDtypeStruct(form.shape, jax_dtype(name, form.dtype)) for name, form in forms.items()]
            self._traced, (results, pullback) = jax.make_jaxpr(self._linearized, return_shape=True)(*shapes)
        self._narrows = [own.dtype.itemsize < form.dtype.itemsize for own, form in zip(shapes, forms.values())]
        self.count, self._pullback = len(results), jax.tree.structure(pullback)
        self.moving = [place for place, result in enumerate(results) if jnp.issubdtype(result.dtype, jnp.floating)]
        """The results that have gradients."""
        jaxpr = self._traced.jaxpr
        computed = {own for equation in jaxpr.eqns for own in equation.outvars}
        self._needed = jaxpr.outvars[self.count :]
        self._residuals = list(dict.fromkeys(own for own in self._needed if isinstance(own, Var) and own in computed))
        self._forward, self._backward = jax.jit(self._forward_half), jax.jit(self._backward_half)
        with jax.enable_x64(self._x64):
            self.forward_types = [(own.shape, torch_dtype(own.dtype)) for own in self._forward.eval_shape(*shapes)]
        self.backward_types = [(shapes[place].shape, torch_dtype(shapes[place].dtype)) for place in self.active]

    def _of_active(self, arrays: Sequence[Any], *active: Any) -> tuple[list[Any], list[Any]]:
        """The float results, and all of them."""
        changed = dict(zip(self.active, active))
        results = self.function(*(changed.get(place, array) for place, array in enumerate(arrays)))
        if self.active and any(jnp.iscomplexobj(result) for result in results):
            raise IntentError("a result is complex, and only real tensors get gradients")
        return [result for result in results if jnp.issubdtype(result.dtype, jnp.floating)], results

    def _linearized(self, *arrays: Any) -> tuple[list[Any], Any]:
        if not self.active:
            return self.function(*arrays), None
        active = [arrays[place] for place in self.active]
        _, pullback, results = jax.vjp(functools.partial(self._of_active, arrays), *active, has_aux=True)
        return results, pullback

    def _forward_half(self, *arrays: Any) -> list[Any]:
        """Inputs and constants are no residuals, since a result of XLA's would be a copy of them."""
        values = jaxpr_as_fun(self._traced)(*arrays)
        residuals = [values[self.count + self._needed.index(own)] for own in self._residuals]
        return [*values[: self.count], *(jax.random.key_data(x) if _is_key(x) else x for x in residuals)]

    def _backward_half(self, arrays: Sequence[Any], residuals: Sequence[Any], cotangents: list[Any]) -> Any:
        needed = jaxpr_as_fun(self._traced)(*arrays)[self.count :]  # XLA drops what the residuals replace
        for place, own in enumerate(self._needed):
            if own in self._residuals:
                saved, like = residuals[self._residuals.index(own)], needed[place]
                impl = jax.random.key_impl(like) if _is_key(like) else None
                needed[place] = saved if impl is None else jax.random.wrap_key_data(saved, impl=impl)
        return jax.tree.unflatten(self._pullback, needed)(cotangents)

    def _gradients(self, *arrays: Any) -> list[Any]:
        inputs, cotangents = arrays[: len(self.names)], arrays[len(self.names) :]
        return list(self._linearized(*inputs)[1](list(cotangents)))

    @functools.cached_property
    def differentiated(self) -> Program:
        """From the inputs and then the cotangents, to the gradients. It takes no residuals, so it has a derivative."""
        cotangents = {f"cotangent {n}": Form(*self.forward_types[n], self.device, True) for n in self.moving}
        return Program(self._gradients, {**self._forms, **cotangents})

    def _inputs(self, tensors: Tensors) -> list[Any]:
        named = zip(self.names, tensors, self._narrows)
        return [as_array(narrowed(name, tensor) if narrows else tensor) for name, tensor, narrows in named]

    def _run(self, half: Callable[..., Any], *arrays: Any) -> list[torch.Tensor]:
        with jax.enable_x64(self._x64), jax.default_device(self._jax_device):
            results = half(*arrays)
        return [as_tensor(result, self._is_cpu) for result in results]

    def forward(self, tensors: Tensors) -> list[torch.Tensor]:
        return self._run(self._forward, *self._inputs(tensors))

    def backward(self, tensors: Tensors, residuals: Tensors, cotangents: Tensors) -> list[torch.Tensor]:
        """The gradients of the active inputs, from the cotangents of the moving results."""
        saved, given = list(map(as_array, residuals)), list(map(as_array, cotangents))
        return self._run(self._backward, self._inputs(tensors), saved, given)
