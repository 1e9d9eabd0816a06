"""A program as PyTorch sees it: a function with a gradient when eager, and two operators under `torch.compile`."""

from __future__ import annotations

from typing import Any

import torch

from intent.torch.programs import Program, Tensors

COMPILED: dict[str, Program] = {}
"""The programs that compiled graphs refer to, by name."""


def _save(context: Any, program: Program, inputs: Tensors, outputs: Tensors) -> None:
    context.program = program
    context.save_for_backward(*inputs, *outputs[program.count :])
    context.mark_non_differentiable(*(own for place, own in enumerate(outputs) if place not in program.moving))
    context.set_materialize_grads(False)


def _saved(context: Any, given: Any) -> tuple[list[torch.Tensor], list[torch.Tensor], list[torch.Tensor]]:
    """The inputs, the residuals, and the cotangents of the moving results."""
    program, saved = context.program, list(context.saved_tensors)

    def cotangent(place: int) -> torch.Tensor:
        shape, dtype = program.forward_types[place]
        return torch.zeros(shape, dtype=dtype, device=program.device) if given[place] is None else given[place]

    return saved[: len(program.names)], saved[len(program.names) :], list(map(cotangent, program.moving))


def _for_each_input(program: Program, gradients: Tensors) -> list[torch.Tensor | None]:
    found = dict(zip(program.active, gradients))
    return [found.get(place) for place in range(len(program.names))]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, program: Program, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = program.forward(inputs)
        _save(context, program, inputs, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        program, (inputs, residuals, cotangents) = context.program, _saved(context, given)
        if torch.is_grad_enabled():  # under `create_graph`
            gradients = run_eagerly(program.differentiated, [*inputs, *cotangents])
        else:
            gradients = program.backward(inputs, residuals, cotangents)
        return None, *_for_each_input(program, gradients)


def run_eagerly(program: Program, inputs: Tensors) -> Tensors:
    return _Eager.apply(program, *inputs) if program.active and program.moving else program.forward(inputs)


@torch.library.custom_op("intent::forward", mutates_args=())
def run_compiled(name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return COMPILED[name].forward(inputs)


@torch.library.custom_op("intent::backward", mutates_args=())
def _backward(
    name: str, inputs: list[torch.Tensor], residuals: list[torch.Tensor], cotangents: list[torch.Tensor]
) -> list[torch.Tensor]:
    return COMPILED[name].backward(inputs, residuals, cotangents)


@run_compiled.register_fake
def _forward_shapes(name: str, *_: Any) -> list[torch.Tensor]:
    program = COMPILED[name]
    return [torch.empty(shape, dtype=dtype, device=program.device) for shape, dtype in program.forward_types]


@_backward.register_fake
def _backward_shapes(name: str, *_: Any) -> list[torch.Tensor]:
    program = COMPILED[name]
    return [torch.empty(shape, dtype=dtype, device=program.device) for shape, dtype in program.backward_types]


def _set_up(ctx: Any, inputs: tuple[str, Tensors], output: Tensors) -> None:
    ctx.name_of_program = inputs[0]
    _save(ctx, COMPILED[inputs[0]], inputs[1], output)


def _differentiate(context: Any, given: Tensors) -> tuple[None, list[torch.Tensor | None]]:
    return None, _for_each_input(context.program, _backward(context.name_of_program, *_saved(context, given)))


run_compiled.register_autograd(_differentiate, setup_context=_set_up)
