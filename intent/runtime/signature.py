"""The call contract: what a kernel declares, and whether the arguments of a call meet it."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
import math
import typing
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from intent.language.annotations import ArraySpec, Constexpr, ConstexprSpec, Enum
from intent.runtime.keys import exactly
from intent.tracing import sources
from intent.tracing.tensor import has_x64, is_from_pytorch, kind_of, known_dtype, storage
from lowering.buckets import bucket
from lowering.errors import IntentError, Source
from lowering.ir.types import BOOL, DTYPES, F32, FROM_NUMPY, I32, I64, INDEX, U32, U64, DType
from lowering.jax_internals import Tracer

REQUIRED = inspect.Parameter.empty
MAX_BYTES = 1 << 62
_FITS_ANY_FLOAT = 65504
_PARAMETERS = "__intent_parameters__"


@dataclass(frozen=True)
class Parameter:
    name: str
    spec: ArraySpec | ConstexprSpec | DType
    """A dtype stands for a runtime scalar."""
    default: Any = REQUIRED

    @property
    def is_passed(self) -> bool:
        return not isinstance(self.spec, ArraySpec) or self.spec.reads


@dataclass(frozen=True)
class Binding:
    """Everything about a call that selects a program."""

    arrays: Mapping[str, tuple[DType, tuple[int, ...]]]
    """How each array and runtime scalar is stored, the Outs too."""
    constants: Mapping[str, Any]
    sizes: Mapping[str, Any]
    """Of the shape symbols, and the dtype symbols."""
    symbols: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Of the arrays that have dynamic lengths, as a `Buffer` has them."""

    @property
    def key(self) -> Hashable:
        constants = tuple(self.constants.values())
        return has_x64(), tuple(self.arrays.values()), tuple(self.symbols.values()), constants, exactly(constants)


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that does not exist."""
    known = list(known)
    folded = {other.lower(): other for other in known}
    near = [folded[other] for other in difflib.get_close_matches(name.lower(), folded, 3)]
    return f"did you mean {' or '.join(map(repr, near))}?" if near else f"there are: {', '.join(known) or 'none'}"


def is_shape(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def unusable(name: str, array: Any) -> str | None:
    """Why no kernel can take this array, whatever it declares."""
    if not all(isinstance(length, int) for length in array.shape):
        return f"'{name}' has the symbolic shape {list(array.shape)}, but kernels are compiled for fixed lengths"
    if array.dtype not in FROM_NUMPY:
        return f"'{name}' has the dtype {array.dtype}, which is not supported; there are: {', '.join(DTYPES)}"
    return None


def _enclosing_names(function: Callable[..., Any]) -> dict[str, Any]:
    """What a postponed annotation may name: the locals around the definition, even those that the body never uses."""
    frame = inspect.currentframe()
    while frame and not any(part is function.__code__ for part in frame.f_code.co_consts):
        frame = frame.f_back
    names = dict(frame.f_locals) if frame else {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not assigned yet
            names[name] = cell.cell_contents
    return names


def _annotation(function: Callable[..., Any], name: str, written: Any, source: Source) -> Any:
    if not isinstance(written, str):
        return written
    try:
        return eval(written, function.__globals__, _enclosing_names(function))
    except (IntentError, NameError, SyntaxError, AttributeError, TypeError) as error:
        reason = error.message if isinstance(error, IntentError) else error
        raise IntentError(f"cannot read the annotation of parameter '{name}': {reason}", source) from None


def parameters_of(function: Any) -> tuple[Parameter, ...]:
    """Read once, when the kernel is defined: its source and the names around it may change later."""
    if _PARAMETERS not in vars(function):
        sources.pin(function)
        vars(function)[_PARAMETERS] = _read_parameters(function)
    return vars(function)[_PARAMETERS]


def _read_parameters(function: Callable[..., Any]) -> tuple[Parameter, ...]:
    source = Source(function.__code__.co_filename, function.__code__.co_firstlineno)
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise IntentError("a kernel cannot yield or be async: store its results into Out parameters", source)
    found = []
    for name, declared in inspect.signature(function).parameters.items():
        spec = _annotation(function, name, declared.annotation, source)
        spec = ConstexprSpec() if spec is Constexpr else spec
        if declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
            raise IntentError(f"a kernel names each of its parameters, so it cannot take *{name}", source)
        if not isinstance(spec, ArraySpec | ConstexprSpec | DType):
            given = "no annotation" if spec is REQUIRED else f"the annotation {spec!r}"
            kinds = "I.In[...], I.Out[...], I.InOut[...], I.Constexpr[...] or a dtype such as I.f32"
            raise IntentError(f"parameter '{name}' has {given}: it needs {kinds}", source)
        found.append(Parameter(name, spec, declared.default))
    return tuple(found)


def placed(array: Any) -> Any:
    """An array that Intent made on the host. Its move to the device is explicit where JAX guards against others."""
    config: Any = jax.config
    is_guarded = config.jax_transfer_guard_host_to_device not in (None, "allow")
    return jax.device_put(array) if is_guarded and isinstance(array, np.ndarray) else array


class Signature:
    def __init__(self, name: str, parameters: Sequence[Parameter]) -> None:
        self.name, self.parameters = name, tuple(parameters)
        self.passed = tuple(parameter for parameter in parameters if parameter.is_passed)
        self.arrays = {own.name: own.spec for own in parameters if isinstance(own.spec, ArraySpec)}
        self.symbols = list(dict.fromkeys(x for own in self.arrays.values() for x in own.shape if isinstance(x, str)))
        """Those that stand for lengths."""
        self._spellings: set[tuple[Any, ...]] = set()
        """Ways of passing the arguments that were checked: how many by position, then the keywords."""

    def error(self, message: str) -> IntentError:
        return IntentError(f"{self.name}: {message}")

    @functools.cached_property
    def _outs_note(self) -> str:
        outs = [parameter.name for parameter in self.parameters if not parameter.is_passed]
        return f"; the Out parameters ({', '.join(outs)}) are returned, not passed" if outs else ""

    def _check_spelling(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        names, note = [parameter.name for parameter in self.passed], self._outs_note
        if len(args) > len(names):
            raise self.error(f"takes {len(names)} arguments ({', '.join(names)}) but got {len(args)}{note}")
        for name in kwargs:
            if any(parameter.name == name and not parameter.is_passed for parameter in self.parameters):
                raise self.error(f"'{name}' is an Out: it is returned, not passed")
            if name not in names:
                raise self.error(f"there is no parameter '{name}'; {nearest(name, names)}")
            if names.index(name) < len(args):
                is_array = getattr(args[names.index(name)], "ndim", 0)
                raise self.error(f"'{name}' is given twice{note if is_array else ''}")
        for parameter in self.passed[len(args) :]:
            if parameter.name not in kwargs and parameter.default is REQUIRED:
                raise self.error(f"the argument '{parameter.name}' is missing")

    def arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """One value for each passed parameter, with runtime scalars as typed arrays."""
        if (spelling := (len(args), *kwargs)) not in self._spellings:
            self._check_spelling(args, kwargs)
            self._spellings.add(spelling)
        values = [*args, *[kwargs.get(parameter.name, parameter.default) for parameter in self.passed[len(args) :]]]
        for position, parameter in enumerate(self.passed):
            value, spec = values[position], parameter.spec
            if isinstance(spec, DType):
                convert = self._wide_scalar if storage(spec).bits == 64 and not has_x64() else self._scalar
                values[position] = placed(convert(parameter.name, spec, value, self._outs_note))
            elif isinstance(spec, ArraySpec):
                values[position] = self._array(parameter.name, spec, value)
        return values

    def _array(self, name: str, spec: ArraySpec, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return value
        if isinstance(value, np.ndarray) and not value.dtype.isnative:
            return value.astype(value.dtype.newbyteorder("="))
        if isinstance(value, np.ndarray | np.generic | jax.ShapeDtypeStruct):
            return value
        if hasattr(value, "__jax_array__"):
            return jnp.asarray(value)
        if not spec.shape and isinstance(spec.dtype, DType) and isinstance(value, int | float):
            return placed(self._scalar(name, spec.dtype, value, ""))
        raise self.error(f"'{name}' must be a JAX or NumPy array, {spec}, but got {kind_of(value)}")

    def _wide_scalar(self, name: str, dtype: DType, value: Any, note: str) -> Any:
        """Outside x64 mode no array can hold it, so it is passed as two words, the low one first.

        A traced float has no more than 32 bits, and stays a float so that it has a gradient.
        """
        if not isinstance(value, Tracer):
            number = self._scalar(name, dtype, jax.device_get(value) if isinstance(value, jax.Array) else value, note)
            if is_shape(number):
                return jax.ShapeDtypeStruct((2,), np.uint32)
            bits = int(np.asarray(number, dtype.numpy).view(np.uint64))
            return np.array([bits & 0xFFFFFFFF, bits >> 32], np.uint32)
        if dtype.is_float:
            return self._scalar(name, dtype, value, note, F32)
        low = self._scalar(name, dtype, value, note, U32 if dtype is U64 or value.dtype == np.uint32 else I32)
        return jnp.stack([low.astype(np.uint32), -(low < 0).astype(np.uint32)])

    def _scalar(self, name: str, dtype: DType, value: Any, note: str, stored: DType | None = None) -> Any:
        stored = stored or storage(dtype)
        if type(value) is float and stored.is_float and abs(value) <= _FITS_ANY_FLOAT:
            return np.asarray(value, stored.numpy)
        if is_from_pytorch(value):
            raise self.error(f"'{name}' must be a scalar {dtype}, but got {kind_of(value)}")
        if getattr(value, "shape", ()) != ():
            raise self.error(f"'{name}' must be a scalar {dtype}, but got an array of shape {value.shape}{note}")
        given = np.dtype(type(value)) if isinstance(value, bool | int | float) else getattr(value, "dtype", None)
        kind = FROM_NUMPY[given].kind if given in FROM_NUMPY else None
        if kind is None or (kind == "float" and not dtype.is_float) or (dtype is BOOL and kind != "bool"):
            raise self.error(f"'{name}' must be a scalar {dtype}, but got {value!r}")
        if isinstance(value, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((), stored.numpy)
        if isinstance(value, jax.Array):
            self._check_width(name, stored)
            if stored.is_integer and kind != "bool" and not np.can_cast(value.dtype, stored.numpy):
                return self._narrowed(name, dtype, value, stored.numpy)
            return value if given == stored.numpy and not value.weak_type else jnp.asarray(value, stored.numpy)
        if stored.is_integer:
            self._check_fits(name, dtype, int(value))
        if stored.is_float and isinstance(value, int) and abs(value) >= 1 << 1023:
            raise self.error(f"'{name}' must be a scalar {dtype}, and this integer does not fit")
        may_overflow = stored.is_float and abs(float(value)) > _FITS_ANY_FLOAT
        return np.asarray(stored.convert(value) if may_overflow else value, stored.numpy)

    def _check_fits(self, name: str, dtype: DType, *numbers: int) -> None:
        stored = storage(dtype)
        for number in numbers:
            if not stored.limits[0] <= number <= stored.limits[1]:
                raise self.error(f"'{name}' must be a scalar {dtype}, and {number} does not fit {stored}")

    def _narrowed(self, name: str, dtype: DType, value: jax.Array, stored: np.dtype[Any]) -> jax.Array:
        """An integer of a wider type. If it is traced, it is checked when the call runs."""

        def checked(numbers: Any) -> Any:
            self._check_fits(name, dtype, *np.ravel(jax.device_get(numbers)).tolist())
            return numbers.astype(stored)

        def on_the_host(number: jax.Array) -> jax.Array:
            return jax.pure_callback(checked, jax.ShapeDtypeStruct((), stored), number, vmap_method="expand_dims")

        if not isinstance(value, Tracer):
            return checked(value)
        narrow = value.astype(stored)
        fits = (narrow.astype(value.dtype) == value) & ((narrow < 0) == (value < 0))
        return jax.lax.cond(fits, lambda _: narrow, on_the_host, value)

    def _check_width(self, name: str, dtype: DType) -> None:
        if dtype.bits == 64 and not has_x64():
            switch = "jax.config.update('jax_enable_x64', True)"
            raise self.error(f"'{name}' is {dtype}, which needs JAX's x64 mode: {switch}")

    def key(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Equal for calls that run the same program."""
        parts: list[Any] = [has_x64()]
        for parameter, value in zip(self.passed, values):
            if not isinstance(parameter.spec, ConstexprSpec):
                parts.append((value.shape, value.dtype))
                continue
            try:
                hash(value)
            except TypeError:
                message = f"the Constexpr '{parameter.name}' must be hashable, and {type(value).__name__} is not"
                advice = ": under jax.jit, name it in static_argnames" if isinstance(value, Tracer) else ""
                raise self.error(message + advice) from None
            parts.append((value, exactly(value)))
        return tuple(parts)

    def bind(self, values: Sequence[Any], dims: Mapping[str, int]) -> Binding:
        arrays: dict[str, tuple[DType, tuple[int, ...]]] = {}
        constants: dict[str, Any] = {}
        symbols: dict[str, tuple[Any, str]] = {symbol: (size, "options(dims=...)") for symbol, size in dims.items()}

        def agree(symbol: str, value: Any, name: str) -> None:
            known, origin = symbols.setdefault(symbol, (value, f"'{name}'"))
            if known != value:
                raise self.error(f"'{name}' has {symbol} = {value}, but {origin} has {symbol} = {known}")

        for parameter, value in zip(self.passed, values):
            name, spec = parameter.name, parameter.spec
            if isinstance(spec, ConstexprSpec):
                constants[name] = self._constant(name, spec, value)
                continue
            dtype, shape = FROM_NUMPY.get(value.dtype), tuple(value.shape)
            if problem := unusable(name, value):
                raise self.error(problem)
            if isinstance(spec, ArraySpec):
                came = f"{dtype or value.dtype}{list(shape)} ({value.dtype}, rank {len(shape)})"
                wrong = self.error(f"'{name}' must be {spec}, but got {came}")
                allowed = (I32, I64) if spec.dtype is INDEX else (dtype if isinstance(spec.dtype, str) else spec.dtype,)
                if isinstance(spec.dtype, DType) and spec.dtype is not INDEX:
                    self._check_width(name, spec.dtype)
                if dtype is None or dtype not in allowed or len(shape) != len(spec.shape):
                    raise wrong
                if isinstance(spec.dtype, str):
                    agree(spec.dtype, dtype, name)
                for entry, size in zip(spec.shape, shape):
                    if isinstance(entry, str):
                        agree(entry, size, name)
                    elif entry != size:
                        raise wrong
            assert dtype is not None
            arrays[name] = dtype, shape

        sizes = {symbol: size for symbol, (size, _) in symbols.items()}
        for name, spec in self.arrays.items():
            if not spec.reads:
                arrays[name] = self._output(name, spec, {**constants, **sizes})
        for name, (dtype, shape) in arrays.items():
            self._check_width(name, dtype)
            if math.prod(max(size, 1) for size in shape) * dtype.bytes >= MAX_BYTES:
                raise self.error(f"'{name}' has the shape {list(shape)}, whose element count overflows")
        return Binding(arrays, constants, sizes)

    def bucketed(self, binding: Binding, dynamic: Mapping[str, str]) -> Binding:
        """The same for whole buckets. `dynamic` has the symbols, each with the one that stands for it."""
        arrays, symbols = dict(binding.arrays), {}
        for name, spec in self.arrays.items():
            symbols[name] = tuple(dynamic.get(entry, "") if isinstance(entry, str) else "" for entry in spec.shape)
            dtype, shape = arrays[name]
            arrays[name] = dtype, tuple(bucket(size) if own else size for size, own in zip(shape, symbols[name]))
        return Binding(arrays, binding.constants, binding.sizes, symbols)

    def _constant(self, name: str, spec: ConstexprSpec, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        expected = typing.get_origin(spec.type) or spec.type
        if isinstance(expected, type) and issubclass(expected, Enum) and value is not None:
            return self._member(name, expected, value)
        plain = expected in (bool, int, float, str, tuple)
        is_default = any(parameter.name == name and parameter.default is value for parameter in self.passed)
        if plain and not is_default and not isinstance(value, (int, float) if expected is float else expected):
            raise self.error(f"'{name}' must be a compile-time {expected.__name__}, but got {value!r}")
        return value

    def _member(self, name: str, kind: type[Enum], value: Any) -> Enum:
        """Given as itself, by its value or by its name."""
        for member in kind:
            if member == value or member.name == value:
                return member
        raise self.error(f"'{name}' must be one of {', '.join(map(str, kind))}, but got {value!r}")

    def _output(self, name: str, spec: ArraySpec, known: Mapping[str, Any]) -> tuple[DType, tuple[int, ...]]:
        dtype = known_dtype(known.get(spec.dtype)) if isinstance(spec.dtype, str) else spec.dtype
        if dtype is None:
            raise self.error(f"no argument gives the dtype '{spec.dtype}' of '{name}'")
        shape = tuple(known.get(entry) if isinstance(entry, str) else entry for entry in spec.shape)
        for entry, size in zip(spec.shape, shape):
            if not isinstance(size, int) or size < 0:
                advice = f"use options(dims={{'{entry}': ...}})"
                raise self.error(f"no argument gives the size '{entry}' of '{name}': {advice}")
        return storage(dtype), typing.cast(tuple[int, ...], shape)
