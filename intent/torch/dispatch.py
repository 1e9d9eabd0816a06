"""`intent::call`, the one operator through which every program runs, with its rules for PyTorch's transforms.

Each rule calls the operator again on a derived program, so transforms nest, and tracers record them. The rule for
autograd is written as a built-in operator's is: `torch.library.register_autograd` drops tangents, and fails under
`torch.func`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from intent.torch.families import Family
from intent.torch.programs import Positions, Recording, Tensors, named

Program = Recording | Family

_RECORDED: set[Program] = set()
"""A graph holds only a program's name, so these are kept for ever."""

_library = torch.library.Library("intent", "DEF")
_library.define("call(str program, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.cudagraph_unsafe])
operator = torch.ops.intent.call.default


def is_recording() -> bool:
    return get_proxy_mode() is not None or torch.jit.is_tracing()


def call(program: Program, inputs: Tensors) -> list[torch.Tensor]:
    if is_recording():
        _RECORDED.add(program)
    return operator(program.name, list(inputs))


@torch.compiler.disable
def _run(name: str, inputs: Tensors) -> list[torch.Tensor]:
    return named(name).run(inputs)


def _shapes(name: str, inputs: Tensors) -> list[torch.Tensor]:
    program = named(name)
    device = program.device_of(inputs)
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in program.results_for(inputs)]


@torch.compiler.disable
def _mapped(info: Any, axes: Any, name: str, inputs: Tensors) -> tuple[list[torch.Tensor], list[int]]:
    program, own = named(name), tuple(axes[1])
    is_family = isinstance(program, Family)
    results = call(program.mapped(own) if is_family else program.mapped(int(info.batch_size), own), inputs)
    return results, [0] * len(results)


def _present(values: Any) -> tuple[Positions, list[torch.Tensor]]:
    found = {place: value for place, value in enumerate(values) if value is not None}
    return tuple(found), list(found.values())


def _spread(places: Positions, values: Tensors, count: int) -> tuple[torch.Tensor | None, ...]:
    return tuple(map(dict(zip(places, values)).get, range(count)))


class _Differentiable(_SingleLevelFunction):
    """Differentiates at the innermost of `torch.func`'s levels. Those around it see the calls that this makes."""

    @staticmethod
    def forward(context: Any, program: Program, modes: tuple[bool, bool], *inputs: torch.Tensor) -> Any:
        active = tuple(place for place, own in enumerate(inputs) if own.requires_grad and modes[0])
        context.has_residuals = bool(active) and program.saves_residuals(inputs)
        context.program, context.active, context.count = program, active, len(inputs)
        context.forms = program.results_for(inputs)
        first = program.forward(active) if context.has_residuals else program
        with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
            outputs = _below_autograd(first, inputs)
        results, residuals = outputs[: len(context.forms)], outputs[len(context.forms) :]
        context.save_for_backward(*inputs, *residuals)
        context.save_for_forward(*inputs)
        context.mark_non_differentiable(*(own for own in results if not _is_inexact(own)))
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *given: torch.Tensor | None) -> Any:
        program, saved, (used, cotangents) = context.program, context.saved_tensors, _present(given)
        count = context.count
        if not used:
            gradients = []
        elif context.has_residuals and not torch.is_grad_enabled():
            gradients = call(program.backward(context.active, used), [*saved, *cotangents])
        else:
            gradients = call(program.vjp(context.active, used), [*saved[:count], *cotangents])
        return None, None, *_spread(context.active, gradients, count)

    @staticmethod
    def jvp(context: Any, _program: None, _modes: None, *given: torch.Tensor | None) -> Any:
        program, (active, tangents) = context.program, _present(given)
        context.has_residuals = False  # they lack tangents, which a backward pass must now carry
        with forward_ad._set_fwd_grad_enabled(True):  # for the levels around this one
            primals = [forward_ad.unpack_dual(own, level=0).primal for own in context.saved_tensors]
            found = call(program.jvp(active), [*primals, *tangents])
        moving = tuple(place for place, form in enumerate(context.forms) if form.dtype.is_floating_point)
        return _spread(moving, found, len(context.forms))


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _below_autograd(program: Program, inputs: Tensors) -> list[torch.Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return call(program, inputs)


@torch.compiler.disable
def _differentiable(name: str, inputs: Tensors) -> list[torch.Tensor]:
    program = named(name)
    if not any(form.dtype.is_floating_point or form.dtype.is_complex for form in program.results_for(inputs)):
        return _below_autograd(program, inputs)
    modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
    with enable_single_level_autograd_function():
        return list(_Differentiable.apply(program, modes, *inputs))  # type: ignore[attr-defined]


_library.impl("call", _run, "CompositeExplicitAutograd")
_library.impl("call", _differentiable, "Autograd")
torch.library.register_fake(operator, _shapes, lib=_library)
torch.library.register_vmap(operator, _mapped, lib=_library)
