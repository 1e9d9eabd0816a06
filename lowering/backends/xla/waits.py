"""Fewer waits. On a GPU, the host waits for the device at every branch, and at every step of a loop of unknown length.

A short loop is unrolled if its counter decides the lengths of the loops inside it, as a tile does under a causal mask.
Loop unswitching tests once, before a stage, whether all its likely branches will be taken.

    for tile, chunk:                          if all(finite(v)):
      if all(finite(v[chunk])): a     ->        for tile, chunk: a
      else:                     b             else: the loops as they were

XLA reserves memory for the rare side of a branch too. The test covers every value that the counters can have, so it may
fail needlessly, but it never passes wrongly.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.placement import holds_stages
from lowering.analysis.predicates import conjuncts
from lowering.analysis.work import elements
from lowering.backends.xla.target import ELEMENTS_ON_XLA
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, buffers, constant, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import BOOL
from lowering.ops import control
from lowering.rewriting.batching import Batcher

_MOST_COPIES = 4
"""More would run no slower, but XLA compiles each."""


def _fixes_lengths(loop: Node) -> bool:
    inner = (node for node in postorder(loop.regions[0].roots) if isinstance(node.op, ops.Loop))
    return any(control.length(node).free == {loop.regions[0].params[0]} for node in inner)


class Unroller(Rewriter):
    def control(self, node: Node) -> Sequence[Node]:
        count = constant(control.length(node)) if isinstance(node.op, ops.Loop) and not node.types else None
        if count is None or count > _MOST_COPIES or not _fixes_lengths(node):
            return super().control(node)
        for step in range(count):
            # As a loop of one step, each copy is kept apart from the next.
            build.parallel(0, 1, lambda _: self.inline(node.regions[0], [self(node.args[0]) + step]))
        return ()


def is_likely(node: Node) -> bool:
    return isinstance(node.op, ops.If) and node.op.likely


def _everywhere(test: Node, counters: set[Node]) -> Node | None:
    """Whether it holds in every iteration. None if that is not known beforehand, or is much work."""
    nodes = list(postorder([test]))
    if not test.free <= counters or any(node.regions or isinstance(node.op, ops.Contract) for node in nodes):
        return None
    ranges = {counter: bounds(counter) for counter in sorted(test.free, key=lambda counter: counter.serial)}
    batch = tuple(high - low + 1 for low, high in ranges.values())
    size = math.prod(batch) * max(elements(node.shape) for node in nodes)
    if size > ELEMENTS_ON_XLA + sum(buffer.size for buffer in buffers([test])):
        return None
    spans = (build.span(low, high - low + 1) for low, high in ranges.values())
    every = {counter: build.along(span, k, len(batch)) for k, (counter, span) in enumerate(zip(ranges, spans))}
    return build.reduce(Batcher(every, batch)(test), ops.AND)


def early_test(stage: Node) -> tuple[Node, dict[Node, Node]]:
    """The test, and the conditions that are true where it passes."""
    nodes = [] if holds_stages(stage) else list(postorder([stage]))
    counters = {node.regions[0].params[0] for node in nodes if isinstance(node.op, ops.Loop)}
    true, tests, known = build.const(True, BOOL), [], {}
    for condition in (node.args[0] for node in nodes if is_likely(node)):
        parts = [_everywhere(part, counters) for part in conjuncts(condition)]
        if None not in parts:
            tests += [part for part in parts if part is not None]
            known[condition] = true
    return functools.reduce(operator.and_, dict.fromkeys(tests), true), known
