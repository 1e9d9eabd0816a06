"""A logical program bound to its options: the thing that JAX sees as one primitive."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from intent.runtime import records
from intent.runtime.errors import debugged, is_debugging, raise_out_of_bounds
from intent.runtime.primitives import bind
from lowering.backends import dispatch, host
from lowering.errors import IntentError
from lowering.ir.nodes import Program
from lowering.ir.types import DType
from lowering.jax_internals import Tracer
from lowering.limits import deep_recursion
from lowering.options import Options
from lowering.transforms.batching import batched
from lowering.transforms.gradients.custom import has_rules
from lowering.transforms.gradients.forward import tangent_program
from lowering.transforms.gradients.linearity import nonlinear_step
from lowering.transforms.gradients.reverse import Gradient
from lowering.transforms.index_checks import IndexCheck, index_check
from lowering.transforms.monoids import derive
from lowering.transforms.results import stored_as

_LONG_CHUNK = 128


def _is_traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(x, Tracer) for x in arrays)


class Call:
    """Compared by identity. What JAX's transforms derive from it is kept here, so that nothing compiles twice."""

    def __init__(
        self, program: Program, options: Options, written: Program | None = None, is_plan: bool = False
    ) -> None:
        self.program, self.options, self.is_plan = program, options, is_plan
        self.written = written
        """The author's program, whose indices are checked. Its inputs are the first of this one's."""
        self._plans: dict[str, Program] = {}
        self._compilable: set[str] = set()
        self._derived: dict[Any, Any] = {}
        self.with_long_chunks: Callable[[], Program] | None = None
        """The same computation, which a GPU may run faster."""
        self.final_dtypes: Sequence[DType] = ()
        """Those to which every caller rounds the results, if that is known."""

        def function(*arrays: Any) -> list[Any]:
            return bind(self, arrays)

        function.__name__ = function.__qualname__ = program.name
        self._compiled = jax.jit(function)

    def __repr__(self) -> str:
        return self.program.name

    @staticmethod
    def from_plan(plan: Program) -> Call:
        # A plan's text may have been edited, so its promise to write every element is not taken on trust.
        # And this call has the types of the plan's own arrays, in which 8-bit floats are bytes.
        settings = {name: value for name, value in plan.settings.items() if name not in ("filled", "float8")}
        trusted = Program(plan.name, plan.inputs, plan.outputs, plan.body, plan.notes, settings)
        return Call(trusted, Options(backend=str(settings["backend"])), is_plan=True)

    def plan(self, platform: str | None = None, to_run: bool = False) -> Program:
        """For a device that is not here, a plan rests on estimates until it is `to_run`. Then it is compiled."""
        if self.is_plan:
            return self.program
        platform = platform or jax.default_backend()
        device, planned = (
            self.options.target or dispatch.device_for(platform),
            functools.partial(self._planned, platform),
        )
        if device not in self._plans:
            self._plans[device] = planned(self.options)
        if device not in self._compilable and (to_run or (jax.default_backend() == "gpu" and not self.options.target)):
            self._plans[device] = dispatch.compilable(self._plans[device], planned, self.options)
            self._compilable.add(device)
        return self._plans[device]

    def _planned(self, platform: str, options: Options) -> Program:
        plan = dispatch.make_plan(self.program, options, platform)
        if self.with_long_chunks and not options.schedule:
            plan = dispatch.faster(plan, self.with_long_chunks, options, platform)
        if self.final_dtypes and plan.settings["backend"] == "gpu":
            with deep_recursion():
                plan = stored_as(plan, self.final_dtypes)
        return plan

    @functools.cached_property
    def _check(self) -> IndexCheck | None:
        if self.written is None or self.options.backend not in (None, "native", "xla") or self.options.interpret:
            return None
        with deep_recursion():
            return index_check(self.written)

    @property
    def has_check(self) -> bool:
        return self._check is not None

    @functools.cached_property
    def _checker(self) -> Call:
        assert self._check is not None
        return Call(self._check.program, Options(backend="xla" if self.options.backend == "xla" else None))

    @functools.cached_property
    def _unchecked(self) -> Call:
        call = Call(self.program, self.options)
        call._plans, call.final_dtypes = self._plans, self.final_dtypes
        return call

    def check_indices(self, arrays: Sequence[Any]) -> None:
        """While lowering for a CPU: raises, when the call runs, if it reads an integer or a boolean out of bounds."""
        assert self._check is not None
        run = dispatch.executable(self._checker.plan("cpu"), "cpu")
        raise_out_of_bounds(self._check, run(*arrays[: len(self._check.program.inputs)])[0])

    def check_known_indices(self, arrays: Sequence[Any]) -> bool:
        """The same at once, so that the error keeps its type. Says whether there was a check, and it could run."""
        if self._check is None or _is_traced(arrays) or jax.default_backend() != "cpu":
            return False
        codes = self._checker(*arrays[: len(self._check.program.inputs)])[0]
        if _is_traced([codes]):  # the arrays are constants of a function that is being traced
            return False
        raise_out_of_bounds(self._check, codes)
        return True

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        if self.options.backend == "reference" and not _is_traced(arrays):
            return [jnp.asarray(x) for x in host.run_now(self.plan(), *arrays)]  # so that errors keep their type
        if self.check_known_indices(arrays):
            return self._unchecked(*arrays)
        if is_debugging() and not _is_traced(arrays):
            return debugged(self.program, self._compiled, arrays)
        return self._compiled(*arrays)

    def derived(self, program: Program, written: Program | None = None) -> Call:
        """The call of a program that a transform made of this one. It has a schedule of its own."""
        return Call(program, records.for_derived(program, self.options), written or self.written)

    def _derive(self, key: tuple[Any, ...], make: Any) -> Any:
        if self.is_plan:
            raise IntentError(f"{self.program.name}: a plan cannot be {key[0]}; do that to its kernel")
        if key not in self._derived:
            with deep_recursion():
                self._derived[key] = make()
        return self._derived[key]

    def batched(self, size: int, mapped: tuple[bool, ...]) -> Call:
        """The mapped inputs and all the outputs gain a leading axis."""

        def make() -> Call:
            program = batched(self.program, size, mapped)
            if self.written is None or self._check is None:
                return self.derived(program)
            if self.written.body is self.program.body:
                return self.derived(program, program)
            return self.derived(program, batched(self.written, size, mapped[: len(self.written.inputs)]))

        return self._derive(("mapped", size, mapped), make)

    def derivative(self, active: tuple[bool, ...]) -> Derivative:
        return self._derive(("differentiated", active), lambda: Derivative(self, active))

    def check_linear(self, inputs: tuple[bool, ...]) -> None:
        moving = [buffer for buffer, own in zip(self.program.inputs, inputs) if own]
        problem = f"{self.program.name} cannot be transposed in {', '.join(repr(buffer.name) for buffer in moving)}"
        if not all(buffer.dtype.is_float for buffer in moving):
            raise IntentError(f"{problem}: only floats can be")
        if (step := self._derive(("transposed", inputs), lambda: nonlinear_step(self.program, inputs))) is not None:
            raise IntentError(f"{problem}: this {step.op} is not linear", step.source)

    def gradient(self) -> tuple[Call, Call]:
        """The forward and the backward call, for every float input and output."""
        program = self.program
        derivative = self.derivative(tuple(buffer.dtype.is_float for buffer in program.inputs))
        backward = derivative.backward(tuple(buffer.dtype.is_float for buffer in program.outputs))
        return derivative.forward, backward


class Derivative:
    """The programs that differentiate a call with respect to its `active` inputs."""

    def __init__(self, call: Call, active: tuple[bool, ...]) -> None:
        self.call, self.active = call, active
        self.folded = derive.derived(call.program, call.options)
        self.gradient = Gradient(self.folded, active, call.options)
        saves = len(self.gradient.forward.outputs) > len(call.program.outputs) or has_rules(call.program)
        self.forward = call.derived(self.gradient.forward) if saves else call
        """Gives the outputs, then the residuals."""
        self._backward: dict[tuple[bool, ...], Call] = {}

    def __repr__(self) -> str:
        return self.call.program.name

    @functools.cached_property
    def tangent(self) -> Call:
        """From the inputs and the active ones' tangents, to the tangents of the float outputs."""
        with deep_recursion():
            return self.call.derived(tangent_program(self.folded, self.active))

    def backward(self, given: tuple[bool, ...]) -> Call:
        """From the inputs, the residuals and the `given` outputs' cotangents, to those of the active inputs."""
        if given not in self._backward:
            with deep_recursion():
                call = self._backward[given] = self.call.derived(self.gradient.backward(given))
            call.final_dtypes = [buffer.dtype for buffer in self.gradient.chosen]
            if self.gradient.fixes_chunks:
                call.with_long_chunks = functools.partial(self.gradient.backward, given, _LONG_CHUNK)
        return self._backward[given]
