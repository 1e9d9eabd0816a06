"""Tracing a whole kernel."""

from __future__ import annotations

import dataclasses
import dis
import inspect
from collections.abc import Callable
from typing import Any

from intent.language.annotations import ConstexprSpec
from intent.language.math import bitcast, cast
from intent.runtime.signature import Binding, Signature
from intent.tracing import scopes
from intent.tracing.functions import return_line, traceable
from intent.tracing.indexing import Reference
from intent.tracing.tensor import Tensor
from intent.tracing.tracebacks import misuse
from lowering import build
from lowering.errors import Source
from lowering.ir.nodes import Program
from lowering.ir.types import INDEX, U64, Buffer, DType


def _check_rebinding(function: Callable[..., Any], unwritten: list[Buffer]) -> None:
    """`out = value` is legal Python that stores nothing, and would give zeros without a word."""
    names = {buffer.name for buffer in unwritten}
    for step in dis.get_instructions(function) if names else ():
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF")) and step.positions and step.positions.lineno:
            name = step.argval if isinstance(step.argval, str) else step.argval[0]
            if name in names:
                source = Source(function.__code__.co_filename, step.positions.lineno)
                scopes.fail(f"this rebinds the name '{name}' and stores nothing: write {name}[...] = value", source)


def _scalar(buffer: Buffer, declared: DType) -> Tensor:
    stored = Reference(buffer, buffer.dtype)
    if buffer.shape:  # 64 bits, as two words
        return bitcast(cast(stored[0], U64) | cast(stored[1], U64) << 32, declared)
    return cast(stored[()], declared)


def trace_kernel(function: Callable[..., Any], signature: Signature, binding: Binding) -> Program:
    """The logical program. Its inputs are the passed arrays and scalars, and its outputs the writable parameters."""
    inputs: list[Buffer] = []
    outputs: list[Buffer] = []
    arguments: dict[str, Any] = {}
    with scopes.tracing():
        build.open_region()
        for parameter in signature.parameters:
            name, spec = parameter.name, parameter.spec
            if isinstance(spec, ConstexprSpec):
                arguments[name] = binding.constants[name]
                continue
            dtype, shape = binding.arrays[name]
            buffer = Buffer(name, dtype, shape, symbols=binding.symbols.get(name, ()))
            if parameter.is_passed:
                inputs.append(buffer)
            if isinstance(spec, DType):
                arguments[name] = _scalar(buffer, spec)
                continue
            if spec.writes:
                buffer = dataclasses.replace(buffer, writable=True, initial=buffer if spec.reads else None)
                outputs.append(buffer)
            arguments[name] = Reference(buffer, INDEX if spec.dtype is INDEX else dtype)
        bound = inspect.BoundArguments(inspect.signature(function), arguments)  # type: ignore[arg-type]
        try:
            returned = traceable(function)(*bound.args, **bound.kwargs)
        except TypeError as error:
            raise misuse(error) or error from None
        _check_rebinding(function, [buffer for buffer in outputs if buffer not in scopes.trace().written])
        if returned is not None:
            scopes.fail("a kernel returns nothing: store its results into Out parameters", return_line(function))
        body = build.close_region(())
    return Program(signature.name, tuple(inputs), tuple(outputs), body)
