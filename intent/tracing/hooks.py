"""What rewritten code calls. On static values, each hook does exactly what the Python that it replaces would."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from intent.tracing import scopes
from intent.tracing.domain import Domain, LoopSteps
from intent.tracing.flow import VALUE, Flow, Thunk
from intent.tracing.joining import ArmVariables, Unusable, join, run_arm, truth
from intent.tracing.loops import for_loop, while_loop
from intent.tracing.scopes import fail
from intent.tracing.tensor import LANGUAGE, Tensor, elementwise, is_dynamic_number
from lowering import ops
from lowering.ir.types import BOOL

__all__ = [
    "Flow", "asserted", "both", "chain", "conditional", "contains", "either", "for_loop", "negate",
    "while_loop",
]  # fmt: skip


def choose(condition: Any, taken: Thunk, otherwise: Thunk, plain: Callable[[Any, Any], Any] | None = None) -> Any:
    """`plain` gives the same value without a branch, for booleans whose evaluation touched no memory."""
    condition = truth(condition)
    if not isinstance(condition, Tensor):
        return (taken if condition else otherwise)()
    accesses = scopes.trace().accesses
    arms = [run_arm(condition, lambda: ArmVariables({VALUE: block()})) for block in (taken, otherwise)]
    values = [outcome.values[VALUE] for outcome, _ in arms]
    harmless = accesses == scopes.trace().accesses and not any(region.effects for _, region in arms)
    if plain and harmless and all(isinstance(x, bool) or (isinstance(x, Tensor) and x.dtype is BOOL) for x in values):
        return plain(*values)
    value = join(condition, arms, [VALUE])[VALUE]
    return fail(value.reason) if isinstance(value, Unusable) else value


def conditional(condition: Any, taken: Thunk, otherwise: Thunk) -> Any:
    """`a if c else b`. Where `c` has axes, both sides are computed, and each element chooses."""
    if isinstance(condition, Tensor) and condition.shape:
        return LANGUAGE["select"](condition if condition.dtype is BOOL else condition != 0, taken(), otherwise())
    return choose(condition, taken, otherwise)


def _is_flag(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype is BOOL


def both(left: Any, right: Thunk) -> Any:
    if _is_flag(left):
        return choose(left, lambda: truth(right()), lambda: False, lambda value, _: left & value)
    return choose(left, right, lambda: left) if not isinstance(left, Tensor) else _numeric(left, right, True)


def either(left: Any, right: Thunk) -> Any:
    if _is_flag(left):
        return choose(left, lambda: True, lambda: truth(right()), lambda _, value: left | value)
    return choose(left, lambda: left, right) if not isinstance(left, Tensor) else _numeric(left, right, False)


def _numeric(left: Tensor, right: Thunk, is_and: bool) -> Any:
    """`n or 1` gives a number, as in Python. Beside a boolean, `n` stands for its truth."""
    kinds = []

    def evaluated() -> Any:
        value = right()
        kinds.append(isinstance(value, bool) or _is_flag(value))
        return value

    condition = truth(left) if is_and else negate(left)
    return choose(condition, evaluated, lambda: not is_and if kinds[0] else left)


def negate(value: Any) -> bool | Tensor:
    value = truth(value)
    return ~value if isinstance(value, Tensor) else not value


def chain(left: Any, *links: tuple[Callable[[Any, Any], Any], Thunk]) -> Any:
    (compare, following), *rest = links
    right = following()
    result = compare(left, right)
    if rest and isinstance(result, Tensor) and result.shape:
        return result & chain(right, *rest)
    return both(result, lambda: chain(right, *rest)) if rest else result


def contains(item: Any, container: Any) -> Any:
    if isinstance(container, range) and container.step == 1 and isinstance(item, Tensor):
        container = Domain(container.start, container.stop)
    if isinstance(container, Domain):
        return (container.begin <= item) & (item < container.end)
    if isinstance(container, Tensor):
        fail("`in` does not search a tensor: use I.reduce.any(x == value)")
    if isinstance(item, Tensor):
        return functools.reduce(operator.or_, (item == other for other in container), False)
    return item in container


def asserted(condition: Any) -> Any:
    if isinstance(condition, Tensor):
        fail("`assert` takes only compile-time conditions: use I.print, or store a flag into an Out parameter")
    return condition


def _range(*args: Any) -> range | LoopSteps:
    if not any(isinstance(arg, Tensor) for arg in args) or len(args) > 3:
        return range(*args)
    return LoopSteps.of_range(*((0, *args, 1) if len(args) == 1 else (*args, 1)[:3]))


def _len(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.shape and is_dynamic_number(x.shape[0]) else len(x)


def _extreme(builtin: Callable[..., Any], op: ops.Function) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Tensor):
            return getattr(args[0], builtin.__name__)(axis=0)
        values = list(args[0]) if len(args) == 1 else args
        if kwargs or not any(isinstance(value, Tensor) for value in values):
            return builtin(values, **kwargs)
        return functools.reduce(functools.partial(elementwise, op), values)

    return extreme


def reversed_steps(sequence: Any) -> Any:
    if isinstance(sequence, range):
        return sequence[::-1]
    steps = LoopSteps(*sequence.bounds, unrolls=False) if isinstance(sequence, Domain) else sequence
    return steps.reversed() if isinstance(steps, LoopSteps) else reversed(sequence)


BUILTINS: dict[int, Callable[..., Any]] = {
    id(range): _range,
    id(len): _len,
    id(min): _extreme(min, ops.MINIMUM),
    id(max): _extreme(max, ops.MAXIMUM),
}
