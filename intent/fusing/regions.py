"""A group of equations as a kernel."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
from jax import lax

from intent.fusing.groups import Group
from intent.fusing.kept import with_products_kept
from intent.fusing.reasons import TooLong
from intent.fusing.sequences import RegionImporter
from intent.importing.flows import read_whole
from intent.importing.graph import Value
from intent.importing.nans import Watched
from intent.importing.reshapes import unmerged
from intent.importing.types import NotImportable, dtype_of
from intent.runtime.call import Call
from intent.runtime.dynamic import is_free
from intent.runtime.keys import Traces, matmul_precision, precision_for
from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.buckets import bucket
from lowering.errors import Source
from lowering.ir.fingerprint import fingerprint
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.types import Buffer
from lowering.limits import deep_recursion
from lowering.ops.dynamic import lengths_in
from lowering.options import Options
from lowering.passes.canonical.specialize import without_rules
from lowering.rewriting.layouts import PlainLayouts
from lowering.thresholds import ENOUGH_ITEMS, VECTOR
from lowering.transforms.generalising import generalised

_MOST_INSTRUCTIONS = 1000
"""Of arithmetic on floats. Functions are inlined, and LLVM is slow over long runs of them."""
_calls = Traces("intent.fuse")
"""By what their programs compute, so that equal layers compile once."""


@dataclass(eq=False)
class Region:
    call: Call
    operands: list[Value]
    results: list[Value]
    sources: list[Source]
    saved_bytes: int
    """Of the largest value that is no longer stored."""
    keeps_products: bool
    share: float
    """Of the pairs of its buckets' longest lengths, for which the cost model sees its plans."""
    site: str = ""
    reason: str = ""

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        return [_typed(x.reshape(own.shape), own.aval) for x, own in zip(self.call(*map(plain, arrays)), self.results)]


def plain(x: Any) -> Any:
    """A kernel takes a random key as its words."""
    return jax.random.key_data(x) if _is_key(jax.typeof(x)) else x


def _is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


def passed_as(value: Value) -> Any:
    return jax.eval_shape(plain, value.aval) if _is_key(value.aval) else value.aval


def _buffer(name: str, value: Value) -> Buffer:
    return Buffer(name, dtype_of(passed_as(value).dtype), passed_as(value).shape)


def _varying(aval: Any) -> frozenset[Any]:
    return frozenset(aval.manual_axis_type.varying)


def _typed(x: Any, aval: Any) -> Any:
    """A result, as weakly typed and as spread over a mesh as the equations after it expect."""
    if aval.weak_type:
        x = lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)
    if missing := _varying(aval) - _varying(jax.typeof(x)):
        x = lax.pcast(x, tuple(missing), to="varying")
    return x if jax.typeof(x).sharding.spec == aval.sharding.spec else jax.sharding.reshard(x, aval.sharding)


def program_of(
    operands: Sequence[Value], results: Sequence[Value], watched: Watched, compared: Collection[Value] = ()
) -> Program:
    inputs = {x: _buffer(f"x{k}", x) for k, x in enumerate(operands)}
    outputs: list[Buffer] = []

    def leaf(value: Value) -> Node | None:
        buffer = inputs.get(value)
        return None if buffer is None else read_whole(buffer)

    def body() -> None:
        importer = RegionImporter(leaf, watched=watched, compared=compared)
        values = [y if compared or importer.scan else unmerged(y) for y in list(map(importer, results))]
        outputs.extend(Buffer(f"y{k}", y.dtype, cast(Any, y.shape), writable=True) for k, y in enumerate(values))
        importer.store(values, outputs)

    with deep_recursion():
        stores = build.region((), body)
        return PlainLayouts().program(Program("fused", tuple(inputs.values()), tuple(outputs), stores))


def _varying_lengths(shape: Sequence[int]) -> list[int]:
    """A short axis is one of heads or coordinates, and a power of two is most often a length that stays.

    So does that of triples: each nested loop has code of its own for a last chunk, which multiplies what LLVM compiles.
    """
    return [length for length in shape if ENOUGH_ITEMS < length < bucket(length) and shape.count(length) <= 2]


def region_of(
    group: Group, results: list[Value], seed: Value, options: Options, watched: Watched, compared: set[Value]
) -> Region:
    computed, operands = group.reach(results)
    makers = [value.maker for value in computed if value.maker]
    if not all(_varying(x.aval) <= _varying(y.aval) for x in operands for y in results):
        raise NotImportable("its results differ in the axes of the mesh along which they vary")
    program = program_of(operands, results, watched, compared.intersection(computed))
    asked = [maker.params["precision"] for maker in makers if maker.name == "dot_general"]
    options = dataclasses.replace(options, precision=options.precision or precision_for(matmul_precision(), asked))
    with deep_recursion():
        values = without_rules(program)
    functions = (node for node in postorder(values.body.roots) if isinstance(node.op, ops.Function))
    if sum(node.op.cost for node in functions if node.dtype.is_float) > _MOST_INSTRUCTIONS:
        raise TooLong(f"its chain needs more than the {_MOST_INSTRUCTIONS:,} instructions that a kernel takes")
    program = with_products_kept(program) if group.keeps_products else program
    # Without a product, a plan for the exact length holds whole rows, and was measured at up to three times the speed.
    if is_free(options) and has_large_product(values.body.roots, VECTOR):
        with deep_recursion():
            program = generalised(program, _varying_lengths(seed.shape))
    key = fingerprint(program), options
    if (call := _calls.known.get(key)) is None:
        call = _calls.known[key] = Call(program, options)
    sources = sorted({maker.source for maker in makers if maker.source}, key=dataclasses.astuple)
    saved_bytes = 0 if group.keeps_products else math.prod(seed.shape) * seed.aval.dtype.itemsize
    lengths = lengths_in(program.inputs, list(map(passed_as, operands))).values()
    share = math.prod(length / bucket(length) for length in seed.shape if length in lengths)
    return Region(call, operands, results, sources, saved_bytes, group.keeps_products, share)
