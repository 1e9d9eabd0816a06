"""From `NAME=VALUE` words to the arguments of a call."""

from __future__ import annotations

import ast
import contextlib
import functools
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from intent.cli.loading import load
from intent.files import ARRAY_FORMATS, read_array, split_member
from intent.kernels import Kernel
from intent.language.annotations import ArraySpec, ConstexprSpec
from intent.plans import Plan
from intent.runtime.signature import REQUIRED, Parameter, Signature, nearest
from lowering.errors import IntentError
from lowering.ir.types import BF16, BOOL, DTYPES, F32, FROM_NUMPY, I32, INDEX, DType, NumpyArray

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_DTYPES = {
    **{dtype.name: own for dtype, own in FROM_NUMPY.items()},
    **{k: x for k, x in DTYPES.items() if x is not INDEX},
}


@dataclass(frozen=True)
class Request:
    """A kernel or a plan with its arguments by name. An array that was not given is a `jax.ShapeDtypeStruct`."""

    subject: Kernel | Plan
    arguments: dict[str, Any]
    assumed: dict[str, int]
    """Shape symbols that nothing bound."""

    @property
    def kernel(self) -> Kernel:
        if not isinstance(self.subject, Kernel):
            raise IntentError("this needs a kernel, as FILE:KERNEL: a plan no longer has its folds")
        return self.subject

    @property
    def absent(self) -> list[str]:
        return [name for name, value in self.arguments.items() if isinstance(value, jax.ShapeDtypeStruct)]

    @functools.cached_property
    def plan(self) -> Plan:
        subject = self.subject
        return subject.lower(**self.arguments) if isinstance(subject, Kernel) else subject.given(**self.arguments)


def _number(name: str, text: str, kind: type) -> Any:
    try:
        if kind is bool:
            return _TRUTH[text.strip().lower()]
        return kind(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "an integer", float: "a number"}[kind]
        raise IntentError(f"{name} must be {expected}, but got '{text}'") from None


def _constant(name: str, text: str, spec: ConstexprSpec, namespace: Mapping[str, Any]) -> Any:
    """By the declared type, or else as a literal, a name in the kernel's file, a dtype, or the word itself."""
    declared = typing.get_origin(spec.type) or spec.type
    if declared in (bool, int, float):
        return _number(name, text, declared)
    if declared is str:
        return text
    words = {"true": True, "false": False, "none": None, "inf": np.inf, "-inf": -np.inf}
    if text.lower() in words:
        return words[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return namespace.get(text, _DTYPES.get(text, text))
    return tuple(value) if isinstance(value, list) else value


def _scalar(name: str, text: str, dtype: DType) -> Any:
    if split_member(text)[0].suffix.lower() in ARRAY_FORMATS:
        return read_array(text, name)
    return _number(name, text, bool if dtype is BOOL else float if dtype.is_float else int)


def _converted(name: str, array: NumpyArray, dtype: DType) -> NumpyArray:
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
        lost = np.isinf(converted) & np.isfinite(array) if dtype.is_float else converted != array
    if lost.any():
        raise IntentError(f"'{name}' holds {array[lost].flat[0]}, which does not fit {dtype}")
    return converted


def _array(name: str, text: str, spec: ArraySpec, wanted: DType | None, cast: bool) -> Any:
    if not spec.shape and wanted is not None and not split_member(text)[0].exists():
        return _scalar(name, text, wanted)
    array = read_array(text, name)
    if array.dtype == np.dtype("V2") and wanted in (BF16, None):  # how np.save writes bf16
        array = array.view(BF16.numpy)
    found = FROM_NUMPY.get(array.dtype)
    if found is None:
        raise IntentError(f"'{name}' must be {spec}, but '{text}' holds {array.dtype}")
    if wanted is None or found is wanted or (wanted is INDEX and found.kind == "signed" and found.bits >= 32):
        return array
    if not cast:
        raise IntentError(f"'{name}' must be {wanted}, but '{text}' holds {found} ({array.dtype}); --cast converts it")
    return _converted(name, array, I32 if wanted is INDEX else wanted)


def _words(bindings: Sequence[str]) -> dict[str, str]:
    words: dict[str, str] = {}
    for binding in bindings:
        name, sign, text = binding.partition("=")
        if not (name and sign and text):
            raise IntentError(f"expected NAME=VALUE, with no spaces around the =, but got '{binding}'")
        if name in words:
            raise IntentError(f"{name} is given twice")
        words[name] = text
    return words


class _Binder:
    def __init__(self, signature: Signature, words: Mapping[str, str]) -> None:
        self.symbols = signature.symbols
        dtypes = [spec.dtype for spec in signature.arrays.values() if isinstance(spec.dtype, str)]
        self.sizes: dict[str, int] = {}
        self.dtypes: dict[str, DType] = {}
        passed = [parameter.name for parameter in signature.passed]
        for name, text in words.items():
            if name in passed:
                continue
            if name in self.symbols:
                self.sizes[name] = _number(name, text, int)
                if self.sizes[name] < 0:
                    raise IntentError(f"{name} is a length, and cannot be {text}")
            elif name in dtypes:
                if text not in _DTYPES:
                    raise IntentError(f"{name} must be a dtype, but got '{text}'; {nearest(text, _DTYPES)}")
                self.dtypes[name] = _DTYPES[text]
            elif name in signature.arrays:
                raise signature.error(f"'{name}' is an Out: it is a result, which -o stores")
            else:
                known = dict.fromkeys([*passed, *self.symbols, *dtypes])
                raise signature.error(f"there is no parameter or symbol '{name}'; {nearest(name, known)}")
        self.stated = dict(self.sizes)

    def dtype(self, spec: ArraySpec) -> DType | None:
        return self.dtypes.get(spec.dtype) if isinstance(spec.dtype, str) else spec.dtype

    def read(self, parameter: Parameter, text: str, namespace: Mapping[str, Any], cast: bool) -> Any:
        name, spec = parameter.name, parameter.spec
        if isinstance(spec, DType):
            return _scalar(name, text, spec)
        if isinstance(spec, ConstexprSpec):
            value = _constant(name, text, spec, namespace)
            if name in self.symbols and type(value) is int:
                self.sizes.setdefault(name, value)
            return value
        array = _array(name, text, spec, self.dtype(spec), cast)
        if isinstance(spec.dtype, str):
            self.dtypes.setdefault(spec.dtype, FROM_NUMPY.get(np.asarray(array).dtype, F32))
        for entry, size in zip(spec.shape, np.shape(array)):
            if isinstance(entry, str):
                self.sizes.setdefault(entry, size)
        return array

    def shape_only(self, spec: ArraySpec | DType) -> jax.ShapeDtypeStruct:
        dtype = spec if isinstance(spec, DType) else self.dtype(spec) or F32
        shape = () if isinstance(spec, DType) else tuple(self.sizes[x] if isinstance(x, str) else x for x in spec.shape)
        return jax.ShapeDtypeStruct(shape, (I32 if dtype is INDEX else dtype).numpy)


def _is_wide(signature: Signature, arguments: Mapping[str, Any]) -> bool:
    declared = [p.spec.dtype if isinstance(p.spec, ArraySpec) else p.spec for p in signature.parameters]
    arrays = [arguments.get(p.name) for p in signature.passed if isinstance(p.spec, ArraySpec)]
    return any(isinstance(x, DType) and x is not INDEX and x.bits == 64 for x in declared) or any(
        hasattr(x, "dtype") and x.dtype.itemsize == 8 for x in arrays if x is not None
    )


@contextlib.contextmanager
def request(
    spec: str,
    bindings: Sequence[str] | None,
    options: Mapping[str, Any],
    cast: bool,
    *,
    complete: bool = False,
    assume: int | None = None,
) -> Iterator[Request]:
    """What a command asks for, with JAX's x64 mode on if the parameters need it.

    With `complete`, every argument must be given. Otherwise shapes will do, and `assume` stands in for a missing one.
    """
    words, subject = _words(bindings or ()), load(spec)
    signature = subject._signature
    binder = _Binder(signature, words)
    namespace = subject._function.__globals__ if isinstance(subject, Kernel) else {}
    arguments = {p.name: binder.read(p, words[p.name], namespace, cast) for p in signature.passed if p.name in words}
    rest = [p for p in signature.passed if p.name not in words and p.default is REQUIRED]
    needed = [p.name for p in rest if complete or isinstance(p.spec, ConstexprSpec)]
    constants = [p.name for p in signature.passed if isinstance(p.spec, ConstexprSpec)]
    unbound = [symbol for symbol in binder.symbols if symbol not in binder.sizes and symbol not in constants]
    if assume is None and not (complete and needed):
        needed += unbound
    if needed:
        raise signature.error(f"missing {' '.join(f'{name}=...' for name in needed)}")
    assumed = dict.fromkeys(unbound, assume or 0)
    defaults = {p.name: p.default for p in signature.passed if p.name in binder.symbols and p.name in constants}
    binder.sizes = {**defaults, **binder.sizes, **assumed}
    arguments |= {p.name: binder.shape_only(p.spec) for p in rest if not isinstance(p.spec, ConstexprSpec)}

    chosen = {name: value for name, value in options.items() if value is not None}
    if isinstance(subject, Kernel):
        dims = {**subject._settings.get("dims", {}), **binder.stated, **assumed}
        subject = subject.options(**chosen, dims=dims)
    elif chosen:
        raise IntentError(f"--{next(iter(chosen))} needs a kernel: in a plan that choice is already made")
    with jax.enable_x64(True) if _is_wide(signature, arguments) else contextlib.nullcontext():
        yield Request(subject, arguments, assumed)
