"""The symbolic tensor that user code sees, and how its operands are promoted."""

from __future__ import annotations

import contextlib
import difflib
import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn, TypeAlias, cast

import jax
import numpy as np

from intent.tracing.scopes import MAX_OPERATIONS, NoSuchName, fail, refuse, trace, user_line
from lowering import build, ops
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, constant, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import BOOL, F32, F64, FROM_NUMPY, I32, I64, INDEX, U64, Dim, DType
from lowering.jax_internals import Tracer
from lowering.ops import strong

Number: TypeAlias = bool | int | float
DTypeLike: TypeAlias = Any
"""A dtype of the language, or NumPy's or JAX's for the same type. Type checkers see `I.f32` as a class."""
LANGUAGE: dict[str, Any] = {}
"""The `I.*` names, which a tensor's methods call. `intent.language` fills it."""
MAX_DEPTH = 4000
NEEDS_SOURCE = (
    "in a function whose source Intent can read: one in a file or a notebook, not in `exec` or Python's plain prompt"
)
FOREIGN_FUNCTION = (
    "NumPy and JAX functions, and layers made of them, do not take a kernel's values: "
    "use the functions of intent.language, or make a helper of a JAX function with I.from_jax"
)


def kind_of(value: Any) -> str:
    """For a message about a value that is no array of JAX's or NumPy's."""
    if is_from_pytorch(value):
        return "a PyTorch tensor: call through intent.torch.wrap"
    return "a kernel's value" if isinstance(value, Tensor) else type(value).__name__


def is_from_pytorch(value: Any) -> bool:
    return any((kind.__module__, kind.__name__) == ("torch", "Tensor") for kind in type(value).__mro__)


def _operator(op: ops.Function, swapped: bool = False) -> Callable[..., Tensor]:
    def method(*operands: Any) -> Tensor:
        return elementwise(op, *(operands[::-1] if swapped else operands))

    return method


def _comparison(op: ops.Function, swapped: bool = False) -> Callable[..., Any]:
    return lambda *operands: _decided(_operator(op, swapped)(*operands))


def _decided(condition: Tensor) -> Any:
    """A Python bool, if the buckets of dynamic lengths decide it, as they do `n > 0`."""
    if condition.shape or not _is_dynamic(condition.node):
        return condition
    with build.setting(simplifying=True):
        known = constant(Rewriter()(condition.node))
    return condition if known is None else known


def _method(path: str) -> Callable[..., Tensor]:
    """A function of the language, as a method."""

    def method(*args: Any, **kwargs: Any) -> Any:
        name, *attributes = path.split(".")
        return functools.reduce(getattr, attributes, LANGUAGE[name])(*args, **kwargs)

    method.__doc__ = f"`I.{path}` of this value."
    return method


class Tensor:
    """A value inside a kernel. It is immutable, and takes NumPy's operators and indexing.

    It has `shape`, `dtype`, `ndim`, `size`, `T` and `mT`, and the methods `astype`, `reshape`, `transpose`, `swapaxes`,
    `repeat`, `sum`, `prod`, `mean`, `var`, `max`, `min`, `argmax`, `argmin`, `any` and `all`. A `weak` one came from
    Python numbers alone, and takes the type of what it meets.
    """

    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators
    read_value: ClassVar[Callable[[Tensor, Any], Tensor]]
    """Set by `indexing`, which is written in terms of tensors."""

    def __init__(self, node: Node, weak: bool = False) -> None:
        state = trace()
        state.operations += 1
        if node.depth > MAX_DEPTH:
            refuse(f"this value ends a chain of more than {MAX_DEPTH} operations: loop over an I.domain, do not unroll")
        if state.operations > MAX_OPERATIONS:
            refuse(f"this kernel has more than {MAX_OPERATIONS} operations: loop over an I.domain, do not unroll")
        self._node, self.weak, self._scope = node, weak, state.scopes[-1]

    @property
    def node(self) -> Node:
        if not self._scope.open:
            made = self._scope
            if made.what == "kernel":
                fail("this value belongs to another call of a kernel")
            advice = ". Store it, or use a reduction or an ordered loop" if made.what == "parallel loop" else ""
            fail(f"a value made in the {made.what} at {made.source} cannot be carried out of it{advice}")
        return self._node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """Numbers, and `index` scalars for the lengths that are known only at run time."""
        return tuple(map(exposed, self.node.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Tensor:
        return Tensor(build.view(self.node, reversed(range(self.ndim))), self.weak)

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-2, -1) if self.ndim > 1 else fail(f"a {self.node.type} is no matrix, so it has no .mT")

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return Tensor(convert(self, as_dtype(dtype)))

    def reshape(self, *shape: Any) -> Tensor:
        return _method("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return _method("transpose")(self, axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None)

    sum, prod, mean = _method("reduce.sum"), _method("reduce.prod"), _method("reduce.mean")
    max, min, any, all = _method("reduce.max"), _method("reduce.min"), _method("reduce.any"), _method("reduce.all")
    argmax, argmin, var = _method("argmax"), _method("argmin"), _method("var")
    swapaxes, repeat = _method("swapaxes"), _method("repeat")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        near = difflib.get_close_matches(name, LANGUAGE, 1, 0.75)
        advice = f"use I.{near[0]}" if near else "use the functions of intent.language"
        raise NoSuchName(f"a kernel's value has no attribute '{name}': {advice}", user_line())

    def __repr__(self) -> str:
        return f"<traced {self._node.type}>"

    def __format__(self, spec: str) -> str:
        return fail("a runtime value cannot be formatted: pass it to I.print") if spec else repr(self)

    def __getitem__(self, key: Any) -> Tensor:
        return Tensor.read_value(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        fail("values are immutable: build a new one with I.select, or store into an Out parameter")

    def __len__(self) -> int:
        return int(self.shape[0]) if self.shape else fail("a scalar has no length")

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self[position] for position in range(len(self))])

    def __bool__(self) -> bool:
        if self.shape:
            fail(f"a {self.node.type} has no single truth value: use I.select, or &, | and ~")
        if _is_dynamic(self.node):
            self._not_a_number()
        fail(
            "a runtime value cannot become a Python bool: use I.select. It can decide an `if` statement, `while`, "
            f"`and`, `or`, `not` or `a if c else b`, but only {NEEDS_SOURCE}"
        )

    def _not_a_number(self, *_: Any, **__: Any) -> NoReturn:
        if _is_dynamic(self.node):
            symbol = next(own.op.symbol for own in postorder([self.node]) if isinstance(own.op, ops.Length))
            fail(f"{symbol} is dynamic, so it has no number while tracing: use it as a value, or keep it fixed")
        if self.node.name == "chunk":
            fail("a chunk's length is the compiler's choice and cannot become a Python number: use it as a value")
        fail("a runtime value cannot become a Python or NumPy number: use I.cast and the functions of intent.language")

    def __index__(self) -> NoReturn:
        if self.node.name == "chunk" or _is_dynamic(self.node):
            self._not_a_number()
        fail(
            "a runtime value cannot become a Python integer, as a list's index or an axis must be: use an I.Constexpr. "
            f"`range` takes runtime bounds only {NEEDS_SOURCE}"
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        fail(FOREIGN_FUNCTION)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        fail(
            "a kernel cannot use PyTorch's functions, layers or tensors: use the functions of intent.language, "
            "take each tensor as a parameter, and call the kernel through intent.torch.wrap"
        )

    __int__ = __float__ = item = _not_a_number
    __hash__ = object.__hash__

    __add__, __radd__ = _operator(ops.ADD), _operator(ops.ADD, True)
    __sub__, __rsub__ = _operator(ops.SUB), _operator(ops.SUB, True)
    __mul__, __rmul__ = _operator(ops.MUL), _operator(ops.MUL, True)
    __truediv__, __rtruediv__ = _operator(ops.DIV), _operator(ops.DIV, True)
    __floordiv__, __rfloordiv__ = _operator(ops.FLOORDIV), _operator(ops.FLOORDIV, True)
    __mod__, __rmod__ = _operator(ops.MOD), _operator(ops.MOD, True)
    __and__, __rand__ = _operator(ops.AND), _operator(ops.AND, True)
    __or__, __ror__ = _operator(ops.OR), _operator(ops.OR, True)
    __xor__, __rxor__ = _operator(ops.XOR), _operator(ops.XOR, True)
    __lshift__, __rlshift__ = _operator(ops.SHL), _operator(ops.SHL, True)
    __rshift__, __rrshift__ = _operator(ops.SHR), _operator(ops.SHR, True)
    __lt__, __gt__ = _comparison(ops.LT), _comparison(ops.LT, True)
    __le__, __ge__ = _comparison(ops.LE), _comparison(ops.LE, True)
    __neg__, __invert__, __abs__ = _operator(ops.NEG), _operator(ops.NOT), _operator(ops.ABS)
    __floor__, __ceil__ = _operator(ops.FLOOR), _operator(ops.CEIL)
    __matmul__ = _method("matmul")

    def __round__(self, digits: None = None) -> Tensor:
        return (
            elementwise(ops.ROUND, self) if digits is None else fail("round takes no digits: scale, then use I.round")
        )

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rpow__(self, base: Any) -> Tensor:
        return _power(operand(base), self)

    def __pos__(self) -> Tensor:
        return self

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return _decided(elementwise(ops.EQ, self, other))

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return _decided(~elementwise(ops.EQ, self, other))

    def __pow__(self, exponent: Any) -> Tensor:
        exponent = operand(exponent)
        whole = not isinstance(exponent, Tensor) and abs(exponent) <= 64 and exponent == int(exponent)
        if not whole or (isinstance(exponent, float) and not self.dtype.is_float):
            return _power(self, exponent)
        if exponent < 0 and is_dynamic_number(self):
            return (1 / self) ** -exponent
        if exponent < 0:
            return 1 / self**-exponent if self.dtype.is_float else fail("an integer has no negative powers")
        if exponent < 2:
            return self if exponent else Tensor(build.full(self.node.type, 1), self.weak)
        half = self ** (int(exponent) // 2)
        return half * half * self if exponent % 2 else half * half


def exposed(length: Dim) -> int | Tensor:
    """A dynamic length is weak, as the Python integer is for which it stands."""
    return length if isinstance(length, int) else Tensor(length, weak=_is_dynamic(length))


def _is_dynamic(node: Node) -> bool:
    """Whether it comes from dynamic lengths, and otherwise from constants alone."""
    return node.is_shared and any(isinstance(own.op, ops.Length) for own in postorder([node]))


def is_dynamic_number(value: Any) -> bool:
    """Whether it is a tensor that would be one of Python's own numbers, were no length dynamic."""
    return isinstance(value, Tensor) and value.weak and not value.shape and _is_dynamic(value.node)


def _is_python_arithmetic(values: Sequence[Tensor | Number]) -> bool:
    """Whether Python would combine them, were no length dynamic. `1 / n` has 64 bits until it is used."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    return bool(tensors) and all(map(is_dynamic_number, tensors))


def _power(base: Tensor | Number, exponent: Tensor | Number) -> Tensor:
    """Integers square and multiply, so they wrap as their products do. A negative exponent gives 0."""
    dtype = common_dtype(base, exponent)
    if not dtype.is_integer:
        return elementwise(ops.POW, base, exponent)
    if _is_python_arithmetic([base, exponent]) and bounds(tensor(exponent).node)[0] < 0:
        return elementwise(ops.POW, base * 1.0, exponent)
    wrapping = I64 if dtype is INDEX else dtype  # the last squares may overflow, which `index` must not
    square, count = aligned(build.cast(convert(base, dtype), wrapping), convert(exponent, dtype))
    result = build.select(count < 0, build.const(0, wrapping), 1)
    for bit in range(max(bounds(count)[1], 1).bit_length()):
        result = build.select(build.equal((count >> bit) & 1, 1), result * square, result)
        square = square * square
    return Tensor(build.cast(ops.OPAQUE(result), dtype), is_weak(base) and is_weak(exponent))


def operand(value: Any) -> Tensor | Number:
    """What the user passed, as a tensor or a Python number."""
    if isinstance(value, Tensor | bool | int) or type(value) is float:
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, enum.Enum):
        return operand(value.value)
    concrete = isinstance(value, np.generic | np.ndarray | jax.Array) and not isinstance(value, Tracer)
    if concrete and value.ndim == 0 and value.dtype in FROM_NUMPY:
        return Tensor(build.const(value.item(), FROM_NUMPY[value.dtype]))
    if is_from_pytorch(value):
        fail("a kernel cannot capture a PyTorch tensor: take it as a parameter, and call through intent.torch.wrap")
    if hasattr(value, "__array__"):
        fail("a kernel cannot capture an array: pass it as a parameter")
    hint = ": use I.indices(domain) for its coordinates" if type(value).__name__ == "Domain" else ""
    fail(f"expected a tensor or a number, but got {type(value).__name__}{hint}")


def known_dtype(dtype: Any) -> DType | None:
    """The language's dtype for one of its own, or of NumPy or JAX."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, type) and (dtype is bool or issubclass(dtype, np.generic) or hasattr(dtype, "dtype")):
        with contextlib.suppress(TypeError, ValueError):
            dtype = np.dtype(dtype)
    return FROM_NUMPY.get(dtype) if isinstance(dtype, np.dtype) else None


def as_dtype(dtype: DTypeLike) -> DType:
    return known_dtype(dtype) or fail(f"expected a dtype such as I.f32 or x.dtype, but got {dtype!r}")


def has_x64() -> bool:
    return jax.config.jax_enable_x64  # type: ignore[attr-defined]


def storage(dtype: DType) -> DType:
    """Arrays of `index` are stored in JAX's default integer."""
    return dtype if dtype is not INDEX else I64 if has_x64() else I32


def is_weak(value: Tensor | Number) -> bool:
    return value.weak if isinstance(value, Tensor) else not isinstance(value, bool)


def dtype_of(value: Tensor | Number) -> DType:
    if isinstance(value, Tensor):
        return F32 if value.dtype is F64 and _is_python_arithmetic([value]) else value.dtype
    if isinstance(value, int):
        return BOOL if isinstance(value, bool) else I32 if -(1 << 31) <= value < 1 << 31 else INDEX
    return F32


def _join(a: DType, b: DType) -> DType:
    """JAX's lattice as it is in x64 mode. Asking JAX would make a kernel's types depend on that mode."""
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a is not b and a.is_float and a.bits == b.bits:
        return F32
    if INDEX in (a, b):
        return INDEX
    return max(a, b, key=lambda own: own.bits) if a.is_float else FROM_NUMPY[np.promote_types(a.numpy, b.numpy)]


def common_dtype(*values: Tensor | Number) -> DType:
    """JAX's promotion: weak values decide only between bool, integer and float."""
    firm = [dtype_of(value) for value in values if not is_weak(value)]
    weak = [dtype_of(value) for value in values if is_weak(value)]
    dtype = functools.reduce(_join, firm, BOOL)
    if dtype is BOOL or (not dtype.is_float and any(own.is_float for own in weak)):
        return functools.reduce(_join, weak, BOOL)
    return dtype


def stays_weak(*values: Tensor | Number) -> bool:
    """Whether weak values decide the common dtype, as `0.5` does beside integers. As in JAX, the result is weak too."""
    firm = functools.reduce(_join, (dtype_of(value) for value in values if not is_weak(value)), BOOL)
    return common_dtype(*values) is not firm


def convert(value: Tensor | Number, dtype: DType) -> Node:
    if isinstance(value, Tensor):
        return build.cast(value.node, dtype)
    if dtype.is_integer and isinstance(value, float):
        return build.cast(build.const(value, F64), dtype)
    if dtype.is_float and isinstance(value, int) and abs(value) >= 1 << 1023:
        fail(f"this number does not fit {dtype}")
    if dtype.is_integer and not dtype.limits[0] <= value <= dtype.limits[1]:
        fail(f"the number {value} does not fit {dtype}")
    return build.const(value, dtype)


def tensor(value: Any) -> Tensor:
    value = operand(value)
    is_as_it_is = isinstance(value, Tensor) and value.dtype is dtype_of(value)
    return cast(Tensor, value) if is_as_it_is else Tensor(convert(value, dtype_of(value)), is_weak(value))


def aligned(*nodes: Node) -> list[Node]:
    """Give tensors one rank by adding leading dimensions, as NumPy does. Scalars stay scalars."""
    rank = max(node.rank for node in nodes)
    return [build.view(x, (*[None] * (rank - x.rank), *range(x.rank))) if x.rank else x for x in nodes]


def as_float(dtype: DType) -> DType:
    return dtype if dtype.is_float else F64 if dtype in (I64, U64) else F32


_ROUNDINGS = (ops.FLOOR, ops.CEIL, ops.ROUND)
_ON_BOOLS = {ops.ADD: ops.OR, ops.MUL: ops.AND, ops.MAXIMUM: ops.OR, ops.MINIMUM: ops.AND}


def elementwise(op: ops.Function, *operands: Any) -> Tensor:
    values = [operand(value) for value in operands]
    dtype = common_dtype(*values)
    if op.kinds == ("float",) and op not in _ROUNDINGS:
        dtype = as_float(dtype)
    elif dtype is BOOL:
        op, dtype = (
            _ON_BOOLS.get(op, op),
            I32 if op in (ops.LT, ops.LE, ops.SHL, ops.SHR, ops.FLOORDIV, ops.MOD) else BOOL,
        )
    elif dtype.is_integer and op in _ROUNDINGS:
        return tensor(values[0])
    dtype = F64 if dtype.is_float and _is_python_arithmetic(values) else dtype
    nodes = aligned(*(convert(value, dtype) for value in values))
    if op is ops.MUL:
        node = build.multiply(*nodes)
    elif op is ops.DIV:
        node = build.divide(*nodes)
    elif op is ops.FLOORDIV and dtype.is_float:
        node = ops.ROUND((nodes[0] - nodes[0] % nodes[1]) / nodes[1])
    elif op is ops.FMA and any(strong.live(factor) is not None for factor in nodes[:2]):
        node = build.multiply(nodes[0], nodes[1]) + nodes[2]
    else:
        node = build.emit(op, *nodes)
    return Tensor(node, node.dtype is not BOOL and stays_weak(*values))


def select(condition: Any, a: Any, b: Any) -> Tensor:
    """`a` where `condition` holds, else `b`. A compile-time zero chosen here is a strong zero."""
    a, b = operand(a), operand(b)
    dtype = common_dtype(a, b)
    condition = tensor(condition)
    if condition.dtype is not BOOL:
        fail(f"the condition of select must be bool, not {condition.dtype}: compare it with 0")
    nodes = aligned(condition.node, convert(a, dtype), convert(b, dtype))
    return Tensor(build.select(*nodes), stays_weak(a, b))


def axis_of(axis: Any, rank: int) -> int:
    if not isinstance(axis, int | np.integer) or isinstance(axis, bool) or not -rank <= axis < rank:
        fail(f"axis {axis!r} does not exist in a tensor of rank {rank}")
    return int(axis) % rank
