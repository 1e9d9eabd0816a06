"""Random kernels and their backward programs, split along every axis. The devices are played in turn, on NumPy."""

import collections
import functools
import os

import jax
import numpy as np
import pytest
from fuzz.kernels import define
from fuzz.oracle import assert_close, direction
from fuzz.programs import Program

from intent import IntentError
from lowering.backends import reference
from lowering.limits import deep_recursion
from lowering.transforms.sharding.axes import parallel_axes
from lowering.transforms.sharding.partition import Partition, Split


def run_split(partition, split, arrays):
    totals = {}

    def run(program, shard, *first):
        known = {**totals, **dict(zip(program.inputs, first)), split.number: np.int32(shard)}
        return reference.run(program, [known[x] if x in known else part(x, shard) for x in program.inputs])

    def part(buffer, shard):
        whole, splits = arrays[partition.pieces[buffer].whole], partition.pieces[buffer].splits
        return np.split(whole, split.count, splits.index(split))[shard] if split in splits else whole

    def joined(buffer, parts):
        piece = partition.pieces[buffer]
        if split in piece.splits:
            return np.concatenate(parts, piece.splits.index(split))
        return np.sum(parts, axis=0, dtype=parts[0].dtype) if piece.whole in partition.summed else parts[-1]

    for exchange in partition.exchanges:
        summaries = (run(exchange.summarize, shard) for shard in range(split.count))
        totals.update(zip(exchange.total, functools.reduce(lambda a, b: run(exchange.combine, 0, *a, *b), summaries)))
    results = zip(*(run(partition.program, shard) for shard in range(split.count)))
    return [joined(buffer, parts) for buffer, parts in zip(partition.program.outputs, results)]


def check(program, arrays, ways, counts):
    expected = reference.run(program, arrays)
    for way, dimensions in ways:
        for count in [n for n in (2, 3, 5) if all(x.shape[k] % n == 0 for x, k in dimensions)][:1]:
            partition, split = Partition(program), Split("devices", count)
            try:
                way(partition, split, dimensions)
            except IntentError:
                counts["refused"] += 1
                continue
            found = run_split(partition, split, dict(zip(program.inputs, arrays)))
            assert_close(f"split of {program.name} on {dimensions}", found, expected, 1e-3)
            counts["exchanges" if partition.exchanges else "windows"] += 1
    return expected


def check_seed(seed, counts):
    random = Program(seed)
    call, arrays = define(random.case.text)._prepare(random.case.arrays, {})

    def parallel(program):
        return [(Partition.split_outputs, axis) for axis in parallel_axes(program)]

    folded = [(Partition.split_sources, [(x, k)]) for x in call.program.inputs for k in range(len(x.shape))]
    outputs = check(call.program, arrays, parallel(call.program) + folded, counts)
    if random.differentiable:
        forward, backward = (own.program for own in call.gradient())
        residuals = check(forward, arrays, parallel(forward), counts)[len(outputs) :]
        cotangents = [direction(x).astype(x.dtype) for x in outputs if x.dtype.kind == "f"]
        check(backward, [*arrays, *residuals, *cotangents], parallel(backward), counts)


@pytest.mark.one_jax
def test_splits_keep_the_results():
    counts = collections.Counter()
    for seed in range(int(os.environ.get("INTENT_FUZZ_COUNT", "40"))):
        with deep_recursion(), jax.enable_x64():
            check_seed(seed, counts)
    assert counts["windows"] > 10 and counts["exchanges"] > 0
