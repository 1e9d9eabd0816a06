"""The two JAX primitives behind a call.

`intent_kernel` runs a program. Its JVP binds `intent_tangent`, which is linear in the tangents: lowered, it runs the
forward derivative; transposed, the backward program. So `jvp` and `grad` both work, which `custom_vjp` would not allow.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import ManualAxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from intent.runtime.persistence import NativeCode, lower_split
from intent.runtime.sharding_inferred import on_explicit_mesh, partitioner, partitioning_context
from lowering.backends import dispatch
from lowering.errors import IntentError
from lowering.ir.types import Buffer
from lowering.jax_internals import Primitive, ShapedArray, ad, batching, mlir, stablehlo
from lowering.ops.dynamic import lengths_in

if TYPE_CHECKING:
    from intent.runtime.call import Call, Derivative

kernel_p, tangent_p = Primitive("intent_kernel"), Primitive("intent_tangent")
kernel_p.multiple_results = tangent_p.multiple_results = True
RESIDUALS = "intent_residuals"
"""The name by which a checkpoint policy can keep what a forward kernel saves for its backward one."""


def _varying(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def _aligned(arrays: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, every operand must vary along the same axes of the mesh."""
    axes = frozenset().union(*map(_varying, arrays))
    return [jax.lax.pcast(x, tuple(axes - _varying(x)), to="varying") if axes - _varying(x) else x for x in arrays]


def bind(call: Call, arrays: Sequence[Any]) -> list[Any]:
    if (outputs := on_explicit_mesh(call, arrays)) is not None:
        return outputs
    whole = functools.partial(kernel_p.bind, call=call, split=None)
    return whole(*_aligned(arrays), split=partitioner(call, arrays, whole))


def _types(call: Call, buffers: Sequence[Buffer], operands: Sequence[Any], batch: tuple[int, ...] = ()) -> list[Any]:
    name, lengths = call.program.name, lengths_in(call.program.inputs, operands)
    types = [(batch + buffer.shape_at(lengths), buffer.dtype.numpy) for buffer in buffers]
    for operand in operands:
        if any(axis is not None for axis in operand.sharding.spec):
            raise IntentError(f"{name}: an argument is sharded over an Explicit mesh axis: use options(mesh=, shard=)")
    if not operands:
        return [ShapedArray(*type) for type in types]
    whole = operands[0].sharding.update(spec=P())
    return [operands[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=whole) for shape, dtype in types]


def _with_default_index(context: Any) -> Any:
    """A module for several platforms hands their index to each function, as the mode's default integer."""
    index = mlir.aval_to_ir_type(context.module_context, ShapedArray((), jax.dtypes.canonicalize_dtype(int)))
    return context.replace(dim_var_values=[stablehlo.convert(index, x) for x in context.dim_var_values])


def _lower_on_cpu(context: Any, *operands: Any, call: Call, split: Any) -> Any:
    outputs, checker = _lower_kernel("cpu", context, *operands, call=call, split=split), call.checker
    if checker is None:
        return outputs
    # An export can hold no callback. And if one of several devices raised, the others would wait for it for ever.
    module, count = context.module_context, call.result_count
    axes = module.axis_context
    is_alone = (axes.mesh.size if hasattr(axes, "mesh") else axes.num_devices) == 1
    may_raise = is_alone and not module.lowering_parameters.for_export

    def checked(*arrays: Any) -> list[Any]:
        return checker.checked(arrays[: len(operands)], arrays[len(operands) :], may_raise)

    types = [x.update(manual_axis_type=ManualAxisType()) for x in (*context.avals_in, *context.avals_out[:count])]
    context = context.replace(avals_in=types, avals_out=types[len(operands) :], tokens_out=None)
    with jax.enable_x64(True):
        lower = mlir.lower_fun(checked, multiple_results=True)
        return [*lower(_with_default_index(context), *operands, *outputs[:count]), *outputs[count:]]


def _lower_kernel(platform: str, context: Any, *operands: Any, call: Call, split: Any) -> Any:
    if split is not None and (spread := partitioning_context(context)) is not None:
        return lower_split(spread, operands, call, split, platform)
    # Inside `shard_map`, a back end's loops would otherwise have to mark each carried value as varying.
    context = context.replace(avals_in=[x.update(manual_axis_type=ManualAxisType()) for x in context.avals_in])
    plan = call.plan_for(platform, to_run=platform in ("cuda", "rocm"))
    execute = dispatch.executable(plan, platform)
    if plan.settings["backend"] == "native" and not context.module_context.lowering_parameters.for_export:
        context.module_context.add_keepalive(NativeCode(plan.name))  # an export refuses such a call by itself

    def run(*arrays: Any) -> list[Any]:
        """A plan may store a result in the type to which it is then rounded. XLA drops the two conversions."""
        return [x.astype(aval.dtype) for x, aval in zip(execute(*arrays), context.avals_out)]

    mesh = jax.sharding.get_abstract_mesh()
    is_for_absent_device = platform != "cpu" and mesh.abstract_device and mesh.abstract_device.platform == "cpu"
    if is_for_absent_device and mesh.are_all_axes_manual:
        # The mesh names the wrong device, and one device's program has no use for it.
        mesh = jax.sharding.AbstractMesh((), ())
        context = context.replace(avals_in=[x.update(sharding=NamedSharding(mesh, P())) for x in context.avals_in])
    # Mosaic TPU's lowering makes 64-bit values of its own in that mode, and then refuses them.
    with jax.enable_x64(plan.settings["backend"] != "tpu"), jax.sharding.use_abstract_mesh(mesh):
        context = _with_default_index(context)
        if plan.settings.get("interpret") and plan.settings["backend"] == "tpu":
            # The TPU's checking interpreter orders its callbacks by a token, which need not leave the kernel.
            run = jax.jit(run)
            effects = list(run.trace(*context.avals_in).jaxpr.effects)
            context = context.replace(tokens_in=mlir.TokenSet.create(effects))
        return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _leading(arrays: Sequence[Any], dims: Sequence[int | None]) -> tuple[int, list[Any]]:
    size = next(x.shape[dim] for x, dim in zip(arrays, dims) if dim is not None)
    return size, [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(arrays, dims)]


def _batch_kernel(
    arrays: Sequence[Any], dims: Sequence[int | None], *, call: Call, **_: Any
) -> tuple[list[Any], list[int]]:
    size, arrays = _leading(arrays, dims)
    outputs = bind(call.batched(size, tuple(dim is not None for dim in dims)), arrays)
    return outputs, [0] * len(outputs)


def _zero_like(x: Any) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _jvp_kernel(
    primals: Sequence[Any], tangents: Sequence[Any], *, call: Call, **_: Any
) -> tuple[list[Any], list[Any]]:
    active = tuple(type(t) is not ad.Zero and b.dtype.is_float for t, b in zip(tangents, call.program.inputs))
    if not any(active) or not _floats(call):
        outputs = bind(call, primals)
        return outputs, list(map(_zero_like, outputs))
    derivative, count = call.derivative(active), len(call.program.outputs)
    results = bind(derivative.forward, primals)
    moving = [tangent for tangent, own in zip(tangents, active) if own]
    residuals = [checkpoint_name(x, RESIDUALS) for x in results[count:]]
    found = iter(tangent_p.bind(*primals, *residuals, *moving, derivative=derivative, mapped=()))
    changes = [next(found) if buffer.dtype.is_float else None for buffer in call.program.outputs]
    # A later step's rule may insist that an operand has no tangent.
    return results[:count], [
        own if moves else _zero_like(x) for own, moves, x in zip(changes, derivative.moves, results)
    ]


def _transpose_kernel(cotangents: Sequence[Any], *operands: Any, call: Call, **_: Any) -> list[Any]:
    """A kernel that is linear in some inputs is its own derivative, at zero as anywhere."""
    linear = tuple(map(ad.is_undefined_primal, operands))
    call.check_linear(linear)

    def function(*moving: Any) -> list[Any]:
        given = iter(moving)
        outputs = bind(call, [next(given) if own else x for x, own in zip(operands, linear)])
        return [x for x, cotangent in zip(outputs, cotangents) if type(cotangent) is not ad.Zero]

    zeros = [ad.zeros_like_aval(x.aval) for x, own in zip(operands, linear) if own]
    found = iter(jax.vjp(function, *zeros)[1]([x for x in cotangents if type(x) is not ad.Zero]))
    return [next(found) if own else None for own in linear]


def _floats(call: Call) -> list[Buffer]:
    return [buffer for buffer in call.program.outputs if buffer.dtype.is_float]


Mapped = tuple[tuple[int, tuple[bool, ...]], ...]
"""For each `vmap` around a tangent, innermost first: its size, and which of the inputs and residuals it maps."""


def _under(call: Call, mapped: Mapped, used: slice, linear: int) -> Call:
    for size, flags in mapped:
        call = call.batched(size, flags[used] + (True,) * linear)
    return call


def _tangent(*operands: Any, derivative: Derivative, mapped: Mapped) -> list[Any]:
    inputs, moving = len(derivative.active), sum(derivative.active)
    call = _under(derivative.tangent, mapped, slice(inputs), moving)
    return list(call(*operands[:inputs], *operands[-moving:]))


def _tangent_types(*operands: Any, derivative: Derivative, mapped: Mapped) -> list[Any]:
    return _types(derivative.call, _floats(derivative.call), operands, tuple(size for size, _ in reversed(mapped)))


def _transpose_tangent(cotangents: Sequence[Any], *operands: Any, derivative: Derivative, mapped: Mapped) -> list[Any]:
    moving = sum(derivative.active)
    fixed, linear = operands[:-moving], operands[-moving:]
    given = [x for x in cotangents if type(x) is not ad.Zero]
    if not given:
        return [None] * len(operands)
    present = iter(type(x) is not ad.Zero for x in cotangents)
    flags = tuple(buffer.dtype.is_float and next(present) for buffer in derivative.call.program.outputs)
    found = _under(derivative.backward(flags), mapped, slice(None), len(given))(*fixed, *given)
    return [None] * len(fixed) + [
        x.astype(own.aval.dtype) if ad.is_undefined_primal(own) else None for x, own in zip(found, linear)
    ]


def _batch_tangent(arrays: Sequence[Any], dims: Sequence[int | None], *, derivative: Derivative, mapped: Mapped) -> Any:
    (size, arrays), fixed = _leading(arrays, dims), len(dims) - sum(derivative.active)
    arrays[fixed:] = [
        jnp.broadcast_to(x, (size, *x.shape)) if dim is None else x for x, dim in zip(arrays[fixed:], dims[fixed:])
    ]
    level = (size, tuple(dim is not None for dim in dims[:fixed]))
    outputs = tangent_p.bind(*arrays, derivative=derivative, mapped=(*mapped, level))
    return outputs, [0] * len(outputs)


def _jvp_tangent(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [k for k, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def function(*changed: Any) -> list[Any]:
        known = dict(zip(moving, changed))
        return _tangent(*(known.get(k, x) for k, x in enumerate(primals)), **params)

    return jax.jvp(function, [primals[k] for k in moving], [tangents[k] for k in moving])


def _run_kernel(*arrays: Any, call: Call, **_: Any) -> Sequence[Any]:
    with jax.disable_jit(False):
        return call(*arrays)


kernel_p.def_impl(_run_kernel)
kernel_p.def_abstract_eval(lambda *operands, call, **_: _types(call, call.program.outputs, operands))
mlir.register_lowering(kernel_p, functools.partial(_lower_kernel, "other"))
mlir.register_lowering(kernel_p, _lower_on_cpu, platform="cpu")
for _platform in ("cuda", "rocm", "tpu"):
    mlir.register_lowering(kernel_p, functools.partial(_lower_kernel, _platform), platform=_platform)
batching.primitive_batchers[kernel_p] = _batch_kernel
ad.primitive_jvps[kernel_p] = _jvp_kernel
ad.primitive_transposes[kernel_p] = _transpose_kernel

tangent_p.def_impl(_tangent)
tangent_p.def_abstract_eval(_tangent_types)
mlir.register_lowering(tangent_p, mlir.lower_fun(_tangent, multiple_results=True))
batching.primitive_batchers[tangent_p] = _batch_tangent
ad.primitive_jvps[tangent_p] = _jvp_tangent
ad.primitive_transposes[tangent_p] = _transpose_tangent
