"""A kernel compiled for fixed shapes, as an object that can be read, drawn, saved and called."""

from __future__ import annotations

import dataclasses
import functools
import html
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from intent.inspection import blockmap
from intent.inspection.census import BlockCounts, Census, count_flops, take_census
from intent.language.annotations import ArraySpec
from intent.runtime.call import Call
from intent.runtime.signature import REQUIRED, Parameter, Signature, nearest
from intent.tracing.scopes import fail, is_tracing
from lowering.backends import dispatch, dynamic, float8
from lowering.devices import PLATFORMS
from lowering.errors import IntentError
from lowering.ir.nodes import Program
from lowering.ir.types import Buffer, DType
from lowering.jax_internals import Tracer
from lowering.ops.dynamic import lengths_in
from lowering.rewriting.dynamic import at_lengths
from lowering.text.printer import show


def _lengths(buffer: Buffer) -> tuple[int | str, ...]:
    return tuple(symbol or most for most, symbol in itertools.zip_longest(buffer.shape, buffer.symbols))


def _signature(program: Program, declared: Signature | None) -> Signature:
    """The kernel's contract at the plan's shapes. A text does not tell a scalar from an array of rank 0."""
    own = {parameter.name: parameter for parameter in declared.parameters} if declared else {}
    types = float8.true_types(program)
    updated = {buffer.initial: buffer for buffer in program.outputs if buffer.initial is not None}

    def passed(buffer: Buffer) -> Parameter:
        known = own.get(buffer.name)
        if known and isinstance(known.spec, DType) and buffer.shape:  # a 64-bit scalar, as two words
            return known
        is_array = isinstance(known.spec, ArraySpec) if known else buffer.shape or buffer in updated
        spec = ArraySpec(True, buffer in updated, types[buffer], _lengths(buffer)) if is_array else types[buffer]
        return Parameter(buffer.name, spec, known.default if known else REQUIRED)

    fresh = (x for x in program.outputs if x.initial is None)
    outs = [Parameter(x.name, ArraySpec(False, True, types[x], _lengths(x))) for x in fresh]
    return Signature(program.name, [*map(passed, dynamic.passed(program)), *outs])


class Plan:
    """What `kernel.lower` and `intent.parse_plan` return. Call it like its kernel, without the `Constexpr`s.

    `str(plan)` is the whole plan, and holds no array data.
    """

    def __init__(
        self,
        program: Program,
        arrays: Sequence[Any] | None = None,
        declared: Signature | None = None,
        origin: Call | None = None,
    ) -> None:
        self.program, self._origin = program, origin
        self._signature = _signature(program, declared)
        self._accepted: set[Any] = set()
        types = float8.true_types(program)
        known = {buffer: x for buffer, x in zip(program.inputs, arrays or ()) if x is not None}
        self._lengths = program.buckets | lengths_in(known, list(known.values()))
        self._arrays = [
            jax.ShapeDtypeStruct(own.shape_at(self._lengths), types[own].numpy)
            if isinstance(known.get(own), Tracer | None)
            else known[own]
            for own in dynamic.passed(program)
        ]

    @functools.cached_property
    def _exact(self) -> tuple[Program, list[Any]]:
        """The plan for the lengths of its arguments, and its inputs."""
        arrays = [*float8.packed_inputs(self.program, self._arrays), *dynamic.scalars_for(self.program, self._lengths)]
        return at_lengths(self.program, self._lengths), arrays

    @property
    def backend(self) -> str:
        """The back end that runs it: "reference", "xla", "native", "gpu" or "tpu"."""
        return str(self.program.settings["backend"])

    @property
    def settings(self) -> Mapping[str, str | int | bool]:
        """The back end and the target, and the tile and chunk that were chosen."""
        return dict(self.program.settings)

    @property
    def schedule(self) -> dict[str, int | str]:
        """The way that was taken at each site. `kernel.options(schedule=...)` makes the same plan of it."""
        return dict(self.program.schedule.choices)

    def backward(self) -> Plan:
        """The plan of the gradient for every float argument. It takes them, the residuals and the cotangents."""
        if self._origin is None:
            raise self._signature.error("only a plan from `lower`, for one device, knows its gradient")
        written = self._origin.program
        if not all(any(x.dtype.is_float for x in own) for own in (written.inputs, written.outputs)):
            raise self._signature.error("there is no gradient: it needs a float argument and a float result")
        program = self._origin.gradient()[1].plan()
        residuals = self._origin.float_derivative().gradient.residuals.schedule
        program = dataclasses.replace(program, schedule=program.schedule.after(*residuals))
        known = {buffer.name: array for buffer, array in zip(self.program.inputs, self._arrays)}
        return Plan(program, [known.get(buffer.name) for buffer in program.inputs])

    @property
    def notes(self) -> tuple[str, ...]:
        """What the compiler concluded, and why."""
        return self.program.notes

    @property
    def scratch_bytes(self) -> int:
        """The memory that a call needs beside its arguments and results."""
        return dispatch.scratch_bytes(self.program)

    @property
    def seconds(self) -> float | None:
        """What the cost model expects of a call on the plan's target. Nothing runs. None for the reference back end."""
        return dispatch.seconds(self._exact[0])

    @property
    def source(self) -> str:
        """Of a plan for a GPU: its Triton kernels, as a Python module."""
        return dispatch.source(self.program)

    @functools.cached_property
    def _census(self) -> Census:
        return take_census(*self._exact)

    @property
    def blocks(self) -> BlockCounts:
        """Summed over the grid and all folds. Raises if the mask depends on an array that was given as a shape."""
        return self._census.blocks

    @property
    def flops(self) -> int | None:
        """Of the contractions that run. None if that depends on values that a loop carries."""
        return count_flops(*self._exact)

    def block_map(self, width: int = 64) -> str:
        """The blocks of each fold, as lines of at most `width` characters."""
        return blockmap.text(self._census.folds, max(width // 2, 1))

    def svg(self) -> str:
        """The block map as a picture."""
        return blockmap.svg(self.program.name, self.blocks, self._census.folds)

    def given(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The same plan, with its blocks counted from these arguments."""
        return Plan(self.program, self._arranged(args, kwargs), self._signature, self._origin)

    def _arranged(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        values = self._signature.arrange(args, kwargs)
        key = self._signature.key(values)
        if key not in self._accepted:
            self._signature.bind(values, {})
            dynamic.lengths_of_call(self.program, values)
            self._accepted.add(key)
        return values

    @functools.cached_property
    def _call(self) -> Call:
        return Call.from_plan(self.program)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            fail(f"a kernel cannot call the plan of {self.program.name}: share code through an @intent.fn helper")
        arrays = self._arranged(args, kwargs)
        for buffer, array in zip(self.program.inputs, arrays):
            if isinstance(array, jax.ShapeDtypeStruct):
                raise self._signature.error(f"'{buffer.name}' is only a shape: pass an array")
        if self._origin is not None:
            self._origin.check_known_indices(arrays)
        outputs = float8.unpacked_outputs(self.program, self._call(*float8.packed_inputs(self.program, arrays)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __str__(self) -> str:
        return show(self.program)

    def __repr__(self) -> str:
        return f"<intent plan of {self.program.name} for {self.backend}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (str(self), self._arrays, self._signature)

    def _repr_svg_(self) -> str | None:
        try:
            return self.svg()
        except IntentError:
            return None

    def _repr_html_(self) -> str:
        try:
            picture = self.svg()
        except IntentError as error:
            picture = f"<p>No block map: {html.escape(str(error))}.</p>"
        settings = html.escape(", ".join(f"{name} {value}" for name, value in self.settings.items()))
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self.notes)
        text = f"<details><summary>The plan</summary><pre>{html.escape(str(self))}</pre></details>"
        return f"<div>{picture}<p>{settings}</p><ul>{notes}</ul>{text}</div>"


def _unpickled(text: str, arrays: Sequence[Any], declared: Signature) -> Plan:
    return Plan(parse_plan(text).program, arrays, declared)


def _check_settings(settings: Mapping[str, str | int | bool], name: str) -> None:
    named = ("backend", "back end", dispatch.BACKENDS), ("target", "target", tuple(PLATFORMS))
    for setting, what, known in named:
        if setting not in settings:
            raise IntentError(f"{name}: this text names no {what}, so it is a program that is not yet a plan")
        if settings[setting] not in known:
            raise IntentError(
                f"{name}: there is no {what} '{settings[setting]}'; {nearest(str(settings[setting]), known)}"
            )
    for setting in ("tile", "chunk"):
        if type(size := settings.get(setting, 1)) is not int or size < 1:
            raise IntentError(f"{name}: the setting {setting} must be a positive integer, not {size!r}")
    if settings["backend"] == "native" and PLATFORMS[str(settings["target"])] != "cpu":
        raise IntentError(f"{name}: the native back end runs on a CPU, not on '{settings['target']}'")


def parse_plan(text: str, name: str = "<plan>") -> Plan:
    """Reads what `str(plan)` wrote, and verifies it. Errors call the text `name`."""
    from lowering.text.parser import parse

    if not isinstance(text, str):
        raise IntentError(f"parse_plan takes the text of a plan, not {type(text).__name__}")
    program = parse(text, name)
    _check_settings(program.settings, name)
    dispatch.verify(program)
    return Plan(program)
