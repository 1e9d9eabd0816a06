"""A call with no `shard` option follows its inputs along whatever parallel axes they are sharded on.

This sits beneath differentiation and batching, so it sees backward programs like any other. On an Explicit mesh the
shardings are known while tracing. On an Auto mesh they are known only when XLA compiles, and it asks by callback.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from intent.runtime.persistence import note_parts
from intent.runtime.sharding import DeviceProgram, ShardedCall, as_group
from lowering.errors import IntentError
from lowering.ir.nodes import Program
from lowering.ir.types import Buffer
from lowering.jax_internals import mlir
from lowering.limits import deep_recursion
from lowering.ops.dynamic import lengths_in
from lowering.rewriting.dynamic import at_lengths
from lowering.transforms.sharding.axes import parallel_axes
from lowering.transforms.sharding.partition import Partition, Split

if TYPE_CHECKING:
    from intent.runtime.call import Call


class _Follower:
    """The ways to run one program, by how its arrays are sharded."""

    def __init__(self, program: Program, compiled: Callable[..., Any], is_plan: bool, is_checked: bool) -> None:
        self.program, self.compiled, self.is_checked = program, compiled, is_checked
        with deep_recursion():
            self.axes = [] if is_plan else parallel_axes(program)
        self.local = functools.cache(self._local)
        self.sharded = functools.cache(self._sharded)

    def _sharded(self, mesh: Any, specs: tuple[PartitionSpec, ...]) -> ShardedCall:
        """It takes the whole call's place, so each device checks its own indices."""

        def compiled(part: Program) -> Any:
            return self.compiled(part, written=part if self.is_checked else None)

        return ShardedCall(self.program, DeviceProgram(self.local(mesh, specs).partition, compiled), mesh)

    def _local(self, mesh: Any, specs: tuple[PartitionSpec, ...]) -> DeviceProgram:
        """`specs` are the inputs' and, where they are known, the outputs'."""
        partition, remaining, used = Partition(self.program), list(self.axes), set[str]()
        for buffer, spec in zip((*self.program.inputs, *self.program.outputs), specs):
            for k, entry in enumerate(spec):
                group = tuple(name for name in as_group(entry) if mesh.shape[name] > 1)
                count = math.prod(mesh.shape[name] for name in group)
                axis = next((axis for axis in remaining if (buffer, k) in axis), None)
                if axis is None or count == 1 or buffer.shape[k] % count or not used.isdisjoint(group):
                    continue
                remaining.remove(axis)
                # If it is no parallel axis after all, the input is gathered.
                with contextlib.suppress(IntentError), deep_recursion():
                    partition.split_outputs(Split(group, count), [(x, n) for x, n in axis if x.shape[n] % count == 0])
                    used.update(group)
        return DeviceProgram(partition, self.compiled)

    def rule(self, *_: Any) -> str:
        """For XLA's propagation of shardings: dimensions of one axis and one length share a factor."""
        factors = {own: f"a{n}_{own[0].shape[own[1]]}" for n, axis in enumerate(self.axes) for own in axis}

        def term(position: str, buffer: Buffer) -> str:
            return " ".join(factors.get((buffer, k), f"{position}_{k}") for k in range(len(buffer.shape)))

        inputs = ", ".join(term(f"i{n}", buffer) for n, buffer in enumerate(self.program.inputs))
        return f"{inputs} -> " + ", ".join(term(f"o{n}", buffer) for n, buffer in enumerate(self.program.outputs))

    def following(self, mesh: Any, arguments: Sequence[Any], results: Sequence[Any] = ()) -> DeviceProgram:
        shardings = [getattr(x, "sharding", None) for x in (*arguments, *results)]
        return self.local(mesh, tuple(getattr(own, "spec", PartitionSpec()) for own in shardings))

    def partition(self, mesh: Any, arguments: Sequence[Any], results: Sequence[Any] = ()) -> tuple[Any, ...]:
        local, shardings = self.following(mesh, arguments, results), [getattr(x, "sharding", None) for x in arguments]
        known = local.partition.pieces
        # XLA hands over each input once. Where several pieces of it are read, they are cut from what they share.
        shared = {}
        for buffer in self.program.inputs:
            pieces = [known[piece].splits for piece in local.pieces if known[piece].whole is buffer]
            shared[buffer] = [own[0] if len(set(own)) == 1 else None for own in zip(*pieces)]

        def cut(arrays: Mapping[Buffer, jax.Array], piece: Buffer) -> jax.Array:
            array = arrays[known[piece].whole]
            for k, split in enumerate(known[piece].splits):
                if split is not None and shared[known[piece].whole][k] is None:
                    array = lax.dynamic_slice_in_dim(
                        array, lax.axis_index(split.group) * piece.shape[k], piece.shape[k], k
                    )
            return array

        def on_device(*arrays: jax.Array) -> list[jax.Array]:
            return local(*(cut(dict(zip(self.program.inputs, arrays)), piece) for piece in local.pieces))

        # An input that nothing reads stays where it is.
        inputs = tuple(
            NamedSharding(mesh, PartitionSpec(*(split and split.group for split in splits)))
            if splits or not buffer.shape or own is None
            else own
            for (buffer, splits), own in zip(shared.items(), shardings)
        )
        return mesh, on_device, [NamedSharding(mesh, spec) for spec in local.output_specs], inputs


_followers: weakref.WeakKeyDictionary[Call, dict[Any, _Follower]] = weakref.WeakKeyDictionary()


def _follower(call: Call, lengths: Mapping[str, int]) -> _Follower:
    """How a length is divided among devices depends on its number, so on a mesh none is dynamic."""
    known, key = _followers.setdefault(call, {}), tuple(lengths.items())
    if key not in known:
        compiled = functools.partial(type(call), options=call.options, is_plan=call.is_plan)
        known[key] = _Follower(at_lengths(call.program, lengths), compiled, call.is_plan, call.checker is not None)
    return known[key]


def on_explicit_mesh(call: Call, arrays: Sequence[Any]) -> list[Any] | None:
    """The call's results, if the type of some input says that it is sharded."""
    shardings = [jax.typeof(x).sharding for x in arrays]
    mesh = next((own.mesh for own in shardings if any(own.spec)), None)
    if mesh is None:
        return None
    follower = _follower(call, lengths_in(call.program.inputs, arrays))
    return follower.sharded(mesh, tuple(own.spec for own in shardings))(*arrays)


def partitioner(call: Call, arrays: Sequence[Any], whole: Callable[..., list[Any]]) -> Any:
    """The jaxpr that lets XLA split the call, or None where there is nothing to split it over.

    It is made while tracing because JAX tells a lowering rule its devices only if it finds such a jaxpr beforehand.
    """
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]
    is_manual = any(mesh.manual_axes and all(mesh.shape[name] == 1 for name in mesh.auto_axes) for mesh in meshes)
    if call.is_plan or call.options.backend == "reference" or is_manual:
        return None
    if not arrays or (jax.device_count() == 1 and all(mesh.size <= 1 for mesh in meshes)):
        return None
    manual = next((mesh for mesh in meshes if mesh.manual_axes), None)
    follower = functools.partial(_follower, call, lengths_in(call.program.inputs, arrays))

    def partition(*given: Any) -> tuple[Any, ...]:
        group, *rest = follower().partition(*given)
        note_parts(call, group.size, follower().following(*given).programs)
        # A device's number, and the groups of a collective, count along the manual axes too.
        return group if manual is None else manual, *rest

    split = custom_partitioning(lambda *arrays: whole(*arrays))
    split.def_partition(
        partition=partition,
        infer_sharding_from_operands=lambda mesh, arguments, _: follower().partition(mesh, arguments)[2],
        sharding_rule=lambda *_: follower().rule(),
    )
    return jax.make_jaxpr(lambda *arrays: split(*arrays))(*arrays)


def partitioning_context(context: Any) -> Any:
    """The context in which to lower a partitioner, or None unless XLA will spread the call over a mesh.

    Where some axes are manual, XLA partitions within one group of the devices along the others, so that is the mesh.
    """
    module, axes = context.module_context, context.module_context.axis_context
    if module.lowering_parameters.for_export:  # an export must stay free of callbacks
        return None
    if manual := getattr(axes, "manual_axes", None):
        names = [name for name in axes.mesh.axis_names if name not in manual]
        if all(axes.mesh.shape[name] == 1 for name in names):
            return None
        devices = axes.mesh.devices[tuple(0 if name in manual else slice(None) for name in axes.mesh.axis_names)]
        group = Mesh(devices, tuple(names))
        axes = mlir.ShardingContext(group.size, tuple(devices.flat), group.abstract_mesh)
        return context.replace(module_context=module.replace(axis_context=axes))
    on_mesh = getattr(axes, "abstract_mesh", None) is not None and len(axes.device_assignment or ()) > 1
    return context if on_mesh else None
