"""Executables beyond their process: in JAX's persistent cache, and in a pickle.

JAX keys an executable by its lowered module. On an Auto mesh, that module holds no kernel, but only the address of
the callback which XLA will ask for each device's part. So the address gives way to a name for all that the callback can
answer. And since XLA asks nothing when it finds the executable, the parts that it was once given are loaded beforehand.
"""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax

from intent.runtime import reuse
from lowering.backends import dispatch
from lowering.backends.circumstances import circumstances
from lowering.errors import IntentError
from lowering.ir.nodes import Program
from lowering.jax_internals import lower_partitioner

if TYPE_CHECKING:
    from intent.runtime.call import Call


@dataclass(frozen=True)
class NativeCode:
    """An executable holds one of these, and pickles it with itself."""

    name: str

    def __reduce__(self) -> Any:
        raise IntentError(
            f"{self.name}: an executable with native code cannot leave its process. Set JAX_COMPILATION_CACHE_DIR, so "
            "that another process need not compile it, or give the kernel the option backend='xla'"
        )


@dataclass(frozen=True)
class _WhileCompiling:
    """Keeps alive what only XLA's compiler needs, and leaves it out of a pickle."""

    held: Any

    def __reduce__(self) -> Any:
        return tuple, ()


def _parts(call: Call, devices: int) -> tuple[reuse.Key | None, dict[str, Program]]:
    """What devices have run of a call, in any process, and the key of that list."""
    is_kept = jax.config.values["jax_compilation_cache_dir"] and call.options.backend != "xla"
    key = reuse.key_of("parts", call.program, call.options, devices) if is_kept else None
    return key, (key and reuse.load(key)) or {}


def note_parts(call: Call, devices: int, parts: Sequence[Program]) -> None:
    key, known = _parts(call, devices)
    if key and (given := {reuse.Key(part).text: part for part in parts}).keys() - known.keys():
        reuse.store(key, known | given)


def _load(call: Call, platform: str) -> None:
    """Tracing a plan makes its custom calls known to XLA."""
    shapes = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype.numpy) for buffer in call.program.inputs]
    run = dispatch.executable(call.plan_for(platform), platform)
    with jax.enable_x64(True), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jax.eval_shape(run, *shapes)


def lower_split(context: Any, operands: Sequence[Any], call: Call, split: Any, platform: str) -> Any:
    """Lowers a partitioner alike in every process."""
    module, axes = context.module_context, context.module_context.axis_context
    devices = [device.id for device in axes.device_assignment]
    meshes = repr(axes.abstract_mesh), repr(split.in_avals[0].sharding.mesh), devices, module.platforms
    key = reuse.key_of("split", call.program, call.options, meshes, circumstances(call.options, platform))
    for part in _parts(call, len(devices))[1].values():
        _load(type(call)(part, call.options), platform)
    name = key.text if key and platform != "rocm" else uuid.uuid4().hex  # AMD's kernels lie in temporary files
    results, callbacks = lower_partitioner(context, operands, split, name)
    module.add_keepalive(_WhileCompiling(callbacks))
    if platform == "cpu" and call.options.backend in (None, "native"):
        module.add_keepalive(NativeCode(call.program.name))
    return results
