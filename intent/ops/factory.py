"""Turns a function of tensors into an operator: a kernel whose signature follows from the arrays that it is given."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

import intent.language as I
from intent.kernels import Kernel, kernel
from intent.language.annotations import ArraySpec
from intent.runtime.signature import placed, unusable
from intent.tracing import scopes
from intent.tracing.functions import traceable
from intent.tracing.indexing import Reference
from intent.tracing.tensor import kind_of
from intent.tracing.tracebacks import misuse, user_frames
from lowering import build
from lowering.errors import IntentError
from lowering.ir.types import FROM_NUMPY, Buffer, DType, accumulator
from lowering.limits import deep_recursion
from lowering.options import OptionsArgument

if TYPE_CHECKING:
    from intent.plans import Plan


class _Operand(NamedTuple):
    parameter: str
    name: str
    dtype: DType
    shape: tuple[int, ...]
    weak: bool


def _frozen(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value.item() if isinstance(value, np.generic) else value


class Operator:
    """Call it on JAX or NumPy arrays, with `options=` as for `Kernel.options`; or on a kernel's values, to inline it.

    The parameters annotated `I.Tensor` are arrays, or Python numbers, which stay weak. The others are static.
    A body whose last parameter is `out` stores its result there, and `result` gives that array's dtype and shape.
    """

    def __init__(self, body: Callable[..., Any], result: Callable[..., tuple[Any, Any]] | None = None) -> None:
        functools.update_wrapper(self, body)
        self._name, self._body, self._result = body.__name__.lstrip("_"), body, result
        parameters = [p for p in inspect.signature(body).parameters.values() if p.name != "out"]
        self._signature = inspect.Signature(parameters)
        options = inspect.Parameter("options", inspect.Parameter.KEYWORD_ONLY, default=None)
        self.__signature__ = inspect.Signature([*parameters, options])
        self._kernel = functools.lru_cache(maxsize=256)(self._build)

    def __repr__(self) -> str:
        return f"<intent operator {self._name}>"

    def __reduce__(self) -> str:
        """Pickled by name, as a function is."""
        return self._name

    def __call__(self, /, *args: Any, options: OptionsArgument = None, **kwargs: Any) -> Any:
        if scopes.is_tracing():
            if self._result is not None:
                scopes.fail(f"{self._name} is a whole kernel, so another cannot call it", scopes.user_line((__name__,)))
            return traceable(self._body)(*args, **kwargs)
        with user_frames:
            chosen, arrays = self._prepare(args, kwargs, options)
            return chosen(*arrays)

    def lower(self, /, *args: Any, options: OptionsArgument = None, **kwargs: Any) -> Plan:
        with user_frames:
            chosen, arrays = self._prepare(args, kwargs, options)
            return chosen.lower(*arrays)

    def _error(self, message: str) -> IntentError:
        return IntentError(f"{self._name}: {message}")

    def _operand(self, parameter: str, name: str, value: Any) -> tuple[_Operand, Any]:
        weak = type(value) in (int, float) or getattr(value, "weak_type", False)
        if isinstance(value, int | float):
            try:
                value = placed(np.asarray(value, jax.dtypes.canonicalize_dtype(type(value))))
            except OverflowError:
                raise self._error(f"'{name}' is {value}, which is too large: pass it as a typed array") from None
        dtype = getattr(value, "dtype", None)
        if isinstance(value, jax.Array | jax.ShapeDtypeStruct) and (problem := unusable(name, value)):
            raise self._error(problem)
        if not isinstance(dtype, np.dtype) or dtype.newbyteorder("=") not in FROM_NUMPY:
            came = dtype if isinstance(dtype, np.dtype) else kind_of(value)
            raise self._error(f"'{name}' must be a JAX or NumPy array of real numbers, but got {came}")
        return _Operand(parameter, name, FROM_NUMPY[dtype.newbyteorder("=")], tuple(value.shape), weak), value

    def _prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: OptionsArgument
    ) -> tuple[Kernel, list[Any]]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise self._error(str(error)) from None
        if options is not None and not isinstance(options, Mapping):
            raise self._error(f"'options' must be a mapping such as {{'backend': 'xla'}}, but got {options!r}")
        found, static = [], []
        for name, value in bound.arguments.items():
            annotation = self._signature.parameters[name].annotation
            if annotation == "Sequence[I.Tensor]":
                if not isinstance(value, list | tuple) or not value:
                    raise self._error(f"'{name}' must be a list of at least one array")
                found += [self._operand(name, f"{name}{k}", item) for k, item in enumerate(value)]
            elif annotation == "I.Tensor" or (annotation.startswith("I.Tensor") and value is not None):
                found.append(self._operand(name, name, value))
            elif getattr(value := _frozen(value), "__hash__", None) is None:
                raise self._error(f"'{name}' must be a Python value, known at compile time, not {type(value).__name__}")
            else:
                static.append((name, value, repr(value)))  # 1, 1.0 and True are equal, but trace differently
        chosen = self._kernel(tuple(operand for operand, _ in found), tuple(static))
        return chosen.options(**options) if options else chosen, [array for _, array in found]

    def _build(self, operands: Sequence[_Operand], static: Sequence[tuple[str, Any, str]]) -> Kernel:
        def arguments(values: Sequence[I.Tensor]) -> dict[str, Any]:
            named = {name: value for name, value, _ in static}
            for operand, value in zip(operands, values):
                value = I.Tensor(value.node, weak=True) if operand.weak else value
                is_item = operand.name != operand.parameter
                named[operand.parameter] = [*named.get(operand.parameter, ()), value] if is_item else value
            return named

        def function(*values: I.Tensor) -> None:
            if self._result is None:
                values[-1][...] = self._body(**arguments(values))
            else:
                self._body(**arguments(values), out=values[-1])

        # A first trace finds the result's type, and turns a complaint about a line here into one about the call.
        try:
            with deep_recursion(), scopes.tracing():
                build.open_region()
                named = arguments([Reference(Buffer(x.name, x.dtype, x.shape), x.dtype) for x in operands])
                value = traceable(self._result or self._body)(**named)
                dtype, shape = value if self._result else (value.dtype, value.shape)
        except IntentError as error:
            raise self._error(error.message) from None
        except TypeError as error:
            raise self._error((misuse(error) or IntentError(str(error))).message) from None
        specs = {x.name: ArraySpec(True, False, x.dtype, x.shape) for x in operands}
        specs["out"] = ArraySpec(False, True, dtype, shape)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        vars(function)["__signature__"] = inspect.Signature(
            [inspect.Parameter(name, kind, annotation=spec) for name, spec in specs.items()]
        )
        function.__name__ = self._name
        return kernel(function)


def named(body: Callable[..., Any], name: str, doc: str) -> Operator:
    """One of a family of operators that share a body."""
    body.__name__, body.__qualname__, body.__doc__ = name, name, doc
    return Operator(body)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise IntentError(message)


def widened(x: I.Tensor) -> I.Tensor:
    """Operators compute in at least f32, and round once."""
    return I.cast(x, accumulator(x.dtype) if x.dtype.is_float else I.f32)


def rounded(value: I.Tensor, like: I.Tensor) -> I.Tensor:
    return I.cast(value, like.dtype) if like.dtype.is_float else value
