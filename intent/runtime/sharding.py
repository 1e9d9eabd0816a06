"""`options(mesh=, shard=)`: a kernel as smaller programs under `shard_map`, joined by JAX's collectives.

Each program runs through an ordinary `Call`, so JAX differentiates and batches the whole.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from intent.runtime.sharding_exchange import DeviceArrays, exchanged
from intent.runtime.signature import Signature
from lowering.errors import IntentError
from lowering.ir.nodes import Program
from lowering.ir.types import Buffer
from lowering.jax_internals import Tracer
from lowering.limits import deep_recursion
from lowering.transforms.sharding.axes import Dimension
from lowering.transforms.sharding.partition import Partition, Split

Symbols: TypeAlias = Mapping[str, Sequence[Dimension]]
"""Where each shape symbol stands."""
MeshAxes: TypeAlias = tuple[str, ...]
"""Axes of the mesh that count as one."""


def as_group(axes: Any) -> MeshAxes:
    return () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)


def is_assignment(shard: Any) -> bool:
    def names_axes(axes: Any) -> bool:
        return axes is None or isinstance(axes, str) or (type(axes) is tuple and all(isinstance(x, str) for x in axes))

    return shard is None or (isinstance(shard, Mapping) and all(map(names_axes, shard.values())))


def _symbols(program: Program, signature: Signature) -> Symbols:
    shapes = {name: spec.shape for name, spec in signature.arrays.items()}
    symbols: dict[str, list[Dimension]] = {}
    for buffer in (*program.inputs, *program.outputs):
        for k, entry in enumerate(shapes.get(buffer.name, ())):
            if isinstance(entry, str):
                symbols.setdefault(entry, []).append((buffer, k))
    return symbols


def _groups(name: str, mesh: Mesh, shard: Mapping[str, Any]) -> dict[MeshAxes, list[str]]:
    """The symbols that go over each group of more than one device."""
    groups: dict[MeshAxes, list[str]] = {}
    for symbol, axes in shard.items():
        for axis in as_group(axes):
            if axis not in mesh.axis_names:
                raise IntentError(f"{name}: shard puts {symbol} on '{axis}', but the mesh has {list(mesh.axis_names)}")
        if group := tuple(axis for axis in as_group(axes) if mesh.shape[axis] > 1):
            groups.setdefault(group, []).append(symbol)
    used = [axis for group in groups for axis in group]
    if len(set(used)) < len(used):
        raise IntentError(f"{name}: symbols that share an axis of the mesh must share all their axes, unlike {shard}")
    return groups


def _partitioned(program: Program, symbols: Symbols, mesh: Mesh, groups: Mapping[MeshAxes, Sequence[str]]) -> Partition:
    """A symbol of an output is a parallel axis. Wherever else it is still read whole, it must be a fold's."""
    partition = Partition(program)
    steps: list[tuple[Sequence[str], Callable[..., None], Split, list[Dimension]]] = []
    for group, names in groups.items():
        count = math.prod(mesh.shape[axis] for axis in group)
        for name in names:
            buffer, k = symbols[name][0]
            if buffer.shape[k] % count:
                devices = f"the {count} devices along {' and '.join(map(repr, group))}"
                raise IntentError(
                    f"{program.name}: '{buffer.name}' has {name} = {buffer.shape[k]}, which {devices} do not divide"
                )
        places = [(buffer, k) for name in names for buffer, k in symbols[name] if buffer.shape[k]]
        written = [(buffer, k) for buffer, k in places if buffer.writable]
        for buffer in dict(written):
            if sum(own is buffer for own, _ in written) > 1:
                raise IntentError(f"{program.name}: two axes of '{buffer.name}' cannot both go over '{group[0]}'")
        steps.insert(0, (names, partition.split_outputs, Split(group, count), written))
        steps.append((names, partition.split_sources, Split(group, count), [x for x in places if x not in written]))
    for names, step, split, dimensions in steps:
        try:
            with deep_recursion():
                if dimensions:
                    step(split, dimensions)
        except IntentError as error:
            raise IntentError(
                f"{program.name} cannot be sharded on {' and '.join(names)}: {error.message}", error.source
            ) from None
    return partition


class DeviceProgram:
    """What each device runs: a function from its `pieces` of the inputs to its pieces of the outputs.

    `compiled` makes the `Call` of a program.
    """

    def __init__(self, partition: Partition, compiled: Callable[[Program], Any]) -> None:
        self.partition, self._compiled = partition, functools.cache(compiled)
        summaries = (own for step in partition.exchanges for own in (step.summarize, step.combine))
        self.programs = [*summaries, partition.program]
        read = dict.fromkeys(buffer for own in self.programs for buffer in own.inputs)
        self.pieces = [buffer for buffer in read if buffer in partition.pieces]
        self.output_specs = [*map(self.spec, partition.program.outputs)]

    def spec(self, buffer: Buffer) -> PartitionSpec:
        return PartitionSpec(*(split and split.group for split in self.partition.pieces[buffer].splits))

    def _apply(self, program: Program, values: DeviceArrays) -> list[jax.Array]:
        return list(self._compiled(program)(*(values[buffer] for buffer in program.inputs)))

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        partition, values = self.partition, dict(zip(self.pieces, arrays))
        values.update({split.number: lax.axis_index(split.group) for split in partition.splits})
        for exchange in partition.exchanges:
            values.update(zip(exchange.total, exchanged(partition, exchange, values, self._apply)))
        outputs = self._apply(partition.program, values)
        for n, buffer in enumerate(partition.program.outputs):
            for split in partition.summed.get(partition.pieces[buffer].whole, ()):
                outputs[n] = lax.psum(outputs[n], split.group)
        return outputs

    @property
    def is_typed(self) -> bool:
        """Whether JAX can infer along which axes each output varies. It then sums no cotangent needlessly."""
        partition = self.partition
        pieces = (partition.pieces[buffer] for buffer in partition.program.outputs)
        covering = ({*piece.splits, *partition.summed.get(piece.whole, ())} for piece in pieces)
        active = {split for buffer in self.pieces for split in partition.pieces[buffer].splits if split}
        active |= {split for split in partition.splits if split.number in partition.program.inputs}
        return not partition.exchanges and all(active <= own for own in covering)


class ShardedCall:
    """Called like the `Call` of the whole program."""

    def __init__(self, program: Program, local: DeviceProgram, mesh: Mesh | AbstractMesh, whole: Any = None) -> None:
        self.program, self._local, self._mesh, self._whole = program, local, mesh, whole
        specs = tuple(map(local.spec, local.pieces))
        self._run = jax.jit(
            jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=local.output_specs, check_vma=local.is_typed)
        )

    def _placed(self, array: Any, buffer: Buffer) -> jax.Array:
        spec, mesh = self._local.spec(buffer), self._mesh
        if not isinstance(array, Tracer) and isinstance(mesh, Mesh):
            return jax.device_put(array, NamedSharding(mesh, spec))
        # `shard_map` moves a traced array along Auto axes by itself, but along Explicit ones only when told.
        explicit = set(mesh.explicit_axes)
        kept = PartitionSpec(*(tuple(axis for axis in as_group(entry) if axis in explicit) or None for entry in spec))
        return jax.sharding.reshard(array, NamedSharding(mesh, kept)) if explicit else array

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        if self._whole is not None:
            self._whole.check_known_indices(arrays)
        given, known = dict(zip(self.program.inputs, arrays)), self._local.partition.pieces
        return self._run(*(self._placed(given[known[piece].whole], piece) for piece in self._local.pieces))

    def plan(self) -> NoReturn:
        raise IntentError(f"{self.program.name}: a plan is for one device, so lower the kernel without mesh and shard")


def sharded(
    program: Program,
    signature: Signature,
    mesh: Mesh | None,
    shard: Mapping[str, Any] | None,
    compiled: Callable[[Program], Any],
) -> ShardedCall:
    if mesh is None or shard is None:
        raise signature.error("the options mesh and shard go together, as in shard={'B': 'data'}")
    partition = _partitioned(program, _symbols(program, signature), mesh, _groups(program.name, mesh, shard))
    return ShardedCall(program, DeviceProgram(partition, compiled), mesh, compiled(program))
