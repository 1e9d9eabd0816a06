"""A logical program bound to its options: the thing that JAX sees as one primitive."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from intent.runtime import records
from intent.runtime.indices import Checker
from intent.runtime.primitives import bind
from intent.runtime.reuse import result_of, reused
from lowering.backends import dispatch, host
from lowering.backends.circumstances import circumstances
from lowering.devices import PLATFORMS
from lowering.errors import IntentError
from lowering.ir.nodes import Program
from lowering.ir.types import DType
from lowering.jax_internals import Tracer, is_in_branch, register_backend_cache
from lowering.limits import deep_recursion
from lowering.ops.dynamic import lengths_in
from lowering.options import Options
from lowering.transforms.batching import batched
from lowering.transforms.gradients.activity import Activity, nonlinear_step
from lowering.transforms.gradients.custom import has_rules
from lowering.transforms.gradients.forward import tangent_program
from lowering.transforms.gradients.loops import CHUNKS
from lowering.transforms.gradients.reverse import Gradient
from lowering.transforms.index_checks import IndexCheck, index_check
from lowering.transforms.monoids import derive
from lowering.transforms.results import stored_as

_MOST_JITTED, _MOST_LENGTHS = 256, 64
"""Calls whose executables are kept, among those of all kernels; and pairs of a call and its dynamic lengths."""


def _is_traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(x, Tracer) for x in arrays)


def _debugged(program: Program, run: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> Sequence[Any]:
    """JAX would look for the cause by running the call again, step by step. But the call is its only step."""
    searches = ("nan", jax.debug_nans.value, jnp.isnan), ("inf", jax.debug_infs.value, jnp.isinf)
    with jax.debug_nans(False), jax.debug_infs(False):
        outputs = run(*arrays)
    for kind, is_wanted, find in searches:
        for buffer, x in zip(program.outputs, outputs):
            if is_wanted and not isinstance(x, Tracer) and find(x).any():
                raise FloatingPointError(f"invalid value ({kind}) encountered in '{buffer.name}' of {program.name}")
    return outputs


def _jit(call: Call, *lengths: int) -> Callable[..., Sequence[Any]]:
    """JAX keeps a function's jaxprs, and so their calls, while the function lives. So no call may hold its own."""

    def function(*arrays: Any) -> list[Any]:
        return bind(call, arrays)

    function.__name__ = function.__qualname__ = call.program.name
    return jax.jit(function)


_jitted, _jitted_at = functools.lru_cache(_MOST_JITTED)(_jit), functools.lru_cache(_MOST_LENGTHS)(_jit)
register_backend_cache(_jitted, "calls of kernels")
register_backend_cache(_jitted_at, "calls of kernels with dynamic lengths")


class Call:
    """Compared by identity. What JAX's transforms derive from it is kept here, so that nothing compiles twice."""

    def __init__(
        self, program: Program, options: Options, written: Program | None = None, is_plan: bool = False
    ) -> None:
        """`written` is the author's program, whose indices are checked. Its inputs are the first of this one's."""
        self.program, self.options, self.is_plan = program, options, is_plan
        self._find_checker: Callable[[], Checker | None] = functools.partial(self._checker_of, written)
        self.result_count = len(program.outputs)
        """Any further outputs are residuals."""
        self._plans: dict[str, Program] = {}
        self._compilable: set[str] = set()
        self._derived: dict[Any, Any] = {}
        self.with_long_chunks: Callable[[], Program] | None = None
        """The same computation, which a GPU may run faster."""
        self.final_dtypes: Sequence[DType] = ()
        """Those to which every caller rounds the results, if that is known."""

    def _compiled(self, *arrays: Any) -> Sequence[Any]:
        if self.program.buckets:
            return _jitted_at(self, *lengths_in(self.program.inputs, arrays).values())(*arrays)
        return _jitted(self)(*arrays)

    def __repr__(self) -> str:
        return self.program.name

    @staticmethod
    def from_plan(plan: Program) -> Call:
        # A plan's text may have been edited, so its promise to write every element is not taken on trust.
        # And this call has the types of the plan's own arrays, in which 8-bit floats are bytes.
        settings = {name: value for name, value in plan.settings.items() if name != "float8"}
        trusted = dataclasses.replace(plan, settings=settings, filled=())
        return Call(trusted, Options(backend=str(settings["backend"])), is_plan=True)

    def plan(self) -> Program:
        """For the default platform. It holds the test of its indices, which no reader could derive from it."""
        plan = self.plan_for(jax.default_backend())
        if self.is_plan or PLATFORMS.get(str(plan.settings["target"])) != "cpu" or self.checker is None:
            return plan
        with deep_recursion():
            return dataclasses.replace(plan, settings={**plan.settings, "indices": str(self.checker.check)})

    def plan_for(self, platform: str, to_run: bool = False) -> Program:
        """For a device that is not here, a plan rests on estimates until it is `to_run`. Then it is compiled."""
        if self.is_plan:
            return self.program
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

    def start_compiling(self) -> None:
        """Tracing its launches hands their code to LLVM's threads, which otherwise idle until JAX lowers the call."""
        plan = self.plan_for(jax.default_backend())
        if plan.settings["backend"] == "native" and not self.options.target:
            types = (jax.ShapeDtypeStruct(x.shape, x.dtype.numpy) for x in self.program.inputs)
            with jax.enable_x64(True):
                jax.eval_shape(dispatch.executable(plan, "cpu"), *types)

    def _planned(self, platform: str, options: Options) -> Program:
        if options.residuals:
            self.float_derivative()  # it raises for an entry that does not fit

        def make() -> tuple[Program, Any]:
            plan = dispatch.make_plan(self.program, options, platform, with_long_chunks=self.with_long_chunks)
            if self.final_dtypes and plan.settings["backend"] == "gpu":
                with deep_recursion():
                    plan = stored_as(plan, self.final_dtypes)
            return plan, dispatch.code(plan)

        basis = "plan", self.program, options, self.final_dtypes, self.with_long_chunks is None
        found = reused((*basis, circumstances(options, platform)), make, lambda made: dispatch.is_passing(made[0]))
        return dispatch.with_code(*found)

    def _checker_of(self, written: Program | None) -> Checker | None:
        program, check = self.program, None
        with deep_recursion():
            if self.is_plan and "indices" in program.settings:
                check = IndexCheck.parse(
                    str(program.settings["indices"]), [x.shape for x in program.inputs], repr(self)
                )
            elif written and self.options.backend in (None, "native", "xla") and not self.options.interpret:
                check = result_of(index_check, written)
        options = Options(backend="xla" if self.options.backend == "xla" else None)
        return None if check is None else Checker(check, Call(check.program, options))

    @functools.cached_property
    def checker(self) -> Checker | None:
        """None if every read of integers and booleans is proved to be in bounds, or is not for a CPU to check."""
        return self._find_checker()

    def _checked_by(self, checker: Checker | None) -> Call:
        call = Call(self.program, self.options, is_plan=self.is_plan)
        call._plans, call.final_dtypes, call.checker = self._plans, self.final_dtypes, checker
        call.result_count, call.with_long_chunks = self.result_count, self.with_long_chunks
        return call

    @functools.cached_property
    def _unchecked(self) -> Call:
        return self._checked_by(None)

    @functools.cached_property
    def _in_branch(self) -> Call:
        if self.checker is None or self.checker.is_in_branch:
            return self
        return self._checked_by(dataclasses.replace(self.checker, is_in_branch=True))

    def check_known_indices(self, arrays: Sequence[Any]) -> bool:
        """Raises at once, so that the error keeps its type. Says whether there was a check, and it could run."""
        if _is_traced(arrays) or jax.default_backend() != "cpu" or self.checker is None:
            return False
        codes = self.checker.call(*self.checker.inputs(arrays))[0]
        if _is_traced([codes]):  # the arrays are constants of a function that is being traced
            return False
        self.checker.report(codes)
        return True

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        if self.options.backend == "reference" and not _is_traced(arrays):
            return [jnp.asarray(x) for x in host.run_now(self.plan(), *arrays)]  # so that errors keep their type
        if self.check_known_indices(arrays):
            return self._unchecked(*arrays)
        if (jax.debug_nans.value or jax.debug_infs.value) and not _is_traced(arrays):
            return _debugged(self.program, self._compiled, arrays)
        return (self._in_branch if is_in_branch() else self)._compiled(*arrays)

    def derived(self, program: Program, repeats_scores: bool = False) -> Call:
        """The call of a program that a transform made of this one. It has a schedule of its own."""
        options = dataclasses.replace(self.options, repeats_scores=True) if repeats_scores else self.options
        call = Call(program, records.for_derived(program, options))
        call._find_checker = lambda: self.checker
        return call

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
            call = self.derived(result_of(batched, self.program, size, mapped))
            call._find_checker = lambda: self.checker and self.checker.batched(size, mapped)
            call.result_count = self.result_count
            return call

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

    def float_derivative(self) -> Derivative:
        return self.derivative(tuple(buffer.dtype.is_float for buffer in self.program.inputs))

    def gradient(self) -> tuple[Call, Call]:
        """The forward and the backward call, for every float input and output."""
        derivative = self.float_derivative()
        return derivative.forward, derivative.backward(tuple(buffer.dtype.is_float for buffer in self.program.outputs))


def _differentiated(program: Program, active: tuple[bool, ...], options: Options) -> tuple[Program, Gradient]:
    folded = derive.derived(program, options)
    gradient = Gradient(folded, active, options)
    _ = gradient.repeats_scores  # so that the answer is kept too
    return folded, gradient


class Derivative:
    """The programs that differentiate a call with respect to its `active` inputs."""

    def __init__(self, call: Call, active: tuple[bool, ...]) -> None:
        self.call, self.active = call, active
        self.folded, self.gradient = result_of(_differentiated, call.program, active, call.options)
        saves = len(self.gradient.forward.outputs) > len(call.program.outputs) or has_rules(call.program)
        self.forward = call.derived(self.gradient.forward, self.gradient.repeats_scores) if saves else call
        """Gives the outputs, then the residuals."""
        self.forward.result_count = call.result_count
        self._backward: dict[tuple[bool, ...], Call] = {}
        activity = Activity(call.program, itertools.compress(call.program.inputs, active))
        self.moves = [buffer.dtype.is_float and buffer in activity for buffer in call.program.outputs]
        """Whether each output has a tangent."""

    def __repr__(self) -> str:
        return self.call.program.name

    @functools.cached_property
    def tangent(self) -> Call:
        """From the inputs and the active ones' tangents, to the tangents of the float outputs."""
        with deep_recursion():
            return self.call.derived(result_of(tangent_program, self.folded, self.active))

    def _backward_program(self, given: tuple[bool, ...], chunk: int | None = None) -> Program:
        """The forward program is part of the key, since the two must agree on the residuals."""
        basis = "backward", self.call.program, self.active, self.call.options, self.forward.program, given, chunk
        return reused(basis, functools.partial(self.gradient.backward, given, chunk))

    def backward(self, given: tuple[bool, ...]) -> Call:
        """From the inputs, the residuals and the `given` outputs' cotangents, to those of the active inputs."""
        if given not in self._backward:
            with deep_recursion():
                call = self.call.derived(self._backward_program(given), self.gradient.repeats_scores)
            self._backward[given] = call
            call._find_checker = lambda: self.call.checker and self.call.checker.backward(self.active)
            call.final_dtypes = [buffer.dtype for buffer in self.gradient.chosen]
            if self.gradient.fixes_chunks:
                call.with_long_chunks = functools.partial(self._backward_program, given, CHUNKS[-1])
        return self._backward[given]
