"""A program for tensors of many shapes, which picks one of fixed shapes when it runs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch

from intent.torch.exchange import TensorSpec, common_device
from intent.torch.programs import Positions, Recording, Tensors, register

Forms = tuple[TensorSpec, ...]


def forms_of(tensors: Tensors) -> Forms:
    return tuple([TensorSpec(tuple(own.shape), own.dtype) for own in tensors])


def _are_known(forms: Forms) -> bool:
    return all(isinstance(length, int) for form in forms for length in form.shape)


def resized(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Either cut off, or padded with zeros, at the end of each axis."""
    if tensor.shape == shape:
        return tensor
    shared = tuple(map(slice, map(min, tensor.shape, shape)))
    result = tensor.new_empty(shape)
    result[shared] = tensor[shared]
    for axis, length in enumerate(tensor.shape):
        if length < shape[axis]:
            result[(*shared[:axis], slice(length, None))] = 0
    return result


class Family:
    """`member` gives the program for inputs of some forms, and `results` the forms of its results. Only the second
    must take lengths that `torch.compile` leaves open.

    A member may be made for greater lengths. Its inputs are then padded, and its results cut off.
    """

    def __init__(
        self,
        names: Sequence[str],
        member: Callable[[Forms], Recording],
        results: Callable[[Forms], list[TensorSpec]],
        is_derivative: bool = False,
    ) -> None:
        self.names, self.member, self.results, self.is_derivative = names, member, results, is_derivative
        self._derived: dict[Hashable, Family] = {}
        self.name = register(self)

    def device_of(self, tensors: Tensors) -> torch.device:
        return common_device(self.names, tensors)

    def results_for(self, tensors: Tensors) -> list[TensorSpec]:
        return self.results(forms_of(tensors))

    def saves_residuals(self, tensors: Tensors) -> bool:
        """Their shapes are a member's own, so a graph for open lengths cannot hold them."""
        return not self.is_derivative and _are_known(forms_of(tensors))

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        forms = forms_of(tensors)
        member = self.member(forms)
        results = member.run([resized(tensor, own.form.shape) for tensor, own in zip(tensors, member.inputs)])
        return [resized(result, form.shape) for result, form in zip(results, self.results(forms), strict=True)]

    def _derivative(
        self, key: Hashable, member: Callable[[Forms], Recording], results: Callable[[Forms], list[TensorSpec]]
    ) -> Family:
        return self._derived.get(key) or self._derived.setdefault(key, Family(self.names, member, results, True))

    def forward(self, active: Positions) -> Family:
        def results(forms: Forms) -> list[TensorSpec]:
            own = self.results(forms)
            return [*own, *self.member(forms).forward(active).results[len(own) :]]

        return self._derivative(("forward", active), lambda forms: self.member(forms).forward(active), results)

    def backward(self, active: Positions, used: Positions) -> Family:
        return self._derivative(
            ("backward", active, used),
            lambda forms: self.member(forms[: len(self.names)]).backward(active, used),
            lambda forms: [forms[place] for place in active],
        )

    def vjp(self, active: Positions, used: Positions) -> Family:
        return self._derivative(
            ("vjp", active, used),
            lambda forms: self.member(forms[: -len(used)]).vjp(active, used),
            lambda forms: [forms[place] for place in active],
        )

    def jvp(self, active: Positions) -> Family:
        return self._derivative(
            ("jvp", active),
            lambda forms: self.member(forms[: -len(active)]).jvp(active),
            lambda forms: [form for form in self.results(forms[: -len(active)]) if form.dtype.is_floating_point],
        )

    def mapped(self, axes: tuple[int | None, ...]) -> Family:
        def size(forms: Forms) -> int:
            return next(form.shape[axis] for form, axis in zip(forms, axes) if axis is not None)

        def single(forms: Forms) -> Forms:
            return tuple(
                TensorSpec(shape if axis is None else (*shape[:axis], *shape[axis + 1 :]), dtype)
                for (shape, dtype), axis in zip(forms, axes)
            )

        def member(forms: Forms) -> Recording:
            return self.member(single(forms)).mapped(size(forms), axes)

        def results(forms: Forms) -> list[TensorSpec]:
            return [TensorSpec((size(forms), *shape), dtype) for shape, dtype in self.results(single(forms))]

        key = "mapped", axes
        if key not in self._derived:
            self._derived[key] = Family(self.names, member, results, self.is_derivative)
        return self._derived[key]
