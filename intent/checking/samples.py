"""Arrays for the parameters of which only a shape was given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from intent.runtime.signature import is_shape
from lowering.ir.nodes import Program
from lowering.ir.types import Buffer, NumpyArray
from lowering.ops.dynamic import lengths_in
from lowering.rewriting.dynamic import Fixer

Floats = Callable[[np.random.Generator, tuple[int, ...]], Any]

FLOATS: dict[str, Floats] = {
    # First, since it suits nearly every kernel: weights, decays and arguments of a logarithm alike.
    "values between 0 and 1": lambda random, shape: random.uniform(0.1, 1, shape),
    "values of both signs": lambda random, shape: random.standard_normal(shape),
    "negative values": lambda random, shape: -random.uniform(0.1, 2, shape),
    "ties and zeros": lambda random, shape: random.integers(-1, 3, shape),
    "large values": lambda random, shape: 8 * random.standard_normal(shape),
}
ORDINARY = next(iter(FLOATS))


@dataclass(frozen=True)
class Sample:
    """One array for each of a program's inputs."""

    name: str
    arrays: list[NumpyArray]
    awkward: bool = False
    """Whether the values may lie outside the kernel's domain, so that NaN and infinity prove nothing."""


def _array(buffer: Buffer, random: np.random.Generator, floats: Floats, limit: int, distinct: bool) -> NumpyArray:
    dtype, shape = buffer.dtype, buffer.shape
    if dtype.is_float:
        values = floats(random, shape)
    elif not dtype.is_integer:
        values = random.random(shape) < 0.6
    elif distinct:
        values = random.permutation(buffer.size).reshape(shape) % limit
    else:
        values = random.integers(0, min(limit, dtype.limits[1]), shape)
    return np.asarray(values).astype(dtype.numpy)


def candidates(program: Program, given: Sequence[Any], kind: str = ORDINARY) -> Iterator[Sample]:
    """Samples with one kind of floats. Integers may be places, so each sample keeps them below a shorter length."""
    missing = [buffer for buffer, value in zip(program.inputs, given) if is_shape(value)]
    if not missing:
        yield Sample("the given arrays", [np.asarray(value) for value in given])
        return
    exact = Fixer(lengths_in(program.inputs, given)).buffer
    lengths = {max(length, 1) for buffer in program.inputs + program.outputs for length in exact(buffer).shape}
    limits = sorted({*lengths, 1}, reverse=True) if any(buffer.dtype.is_integer for buffer in missing) else [1]
    for limit in limits:
        for distinct in (False, True) if limit > 1 else (False,):
            random = np.random.default_rng(list(FLOATS).index(kind))
            arrays = [
                _array(exact(buffer), random, FLOATS[kind], limit, distinct) if is_shape(value) else np.asarray(value)
                for buffer, value in zip(program.inputs, given)
            ]
            yield Sample(f"generated arrays ({kind})", arrays, kind != ORDINARY)
