"""The hot loops of a GPU kernel, from its machine code (SASS).

A loop's *load* is its instructions for each clock of work that it gives to an H100's tensor core, along its cheapest
path that has a product. Above 1, the warp scheduler is the limit and the tensor core waits.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
_FLOPS_A_CLOCK = 1024
"""Of one warp's tensor core on 16-bit operands. TF32 has half as many."""
_WARPS_A_GROUP = 4
PRODUCTS = r"[HQIB]GMMA|[HIDQ]MMA|UTC\w*MMA"
COPIES = r"UTMALDG|UBLKCP|LDGSTS"
"""The instructions that start a load into shared memory, and do not wait for it."""


@dataclass(frozen=True)
class Instruction:
    address: int
    is_predicated: bool
    opcode: str
    operands: str

    @property
    def flops(self) -> int:
        """Of one warp, on the tensor core."""
        if shape := re.match(r"HGMMA\.(\d+)x(\d+)x(\d+)", self.opcode):
            return 2 * math.prod(map(int, shape.groups())) // _WARPS_A_GROUP
        if depth := re.match(r"HMMA\.168(\d+)", self.opcode):
            return 2 * 16 * 8 * int(depth[1])
        return 0

    @property
    def clocks(self) -> float:
        return self.flops * (2 if "TF32" in self.opcode else 1) / _FLOPS_A_CLOCK

    @property
    def target(self) -> int | None:
        """Of a jump."""
        return int(re.findall(r"0x[0-9a-f]+", self.operands)[-1], 16) if self.opcode.startswith("BRA") else None

    @property
    def falls_through(self) -> bool:
        is_jump = self.target is not None or self.opcode == "EXIT"
        return not is_jump or self.is_predicated or "," in self.operands


Code = Sequence[Instruction]


def parse(listing: str) -> list[Instruction]:
    """From the output of `cuobjdump -sass`."""
    return [Instruction(int(at, 16), bool(mask), *rest) for at, mask, *rest in _LINE.findall(listing)]


def count(code: Code, opcodes: str) -> int:
    return sum(bool(re.match(opcodes, instruction.opcode)) for instruction in code)


@dataclass(frozen=True)
class HotLoop:
    """An innermost loop that uses the tensor core."""

    path: Code

    @property
    def load(self) -> float:
        return len(self.path) / sum(instruction.clocks for instruction in self.path)

    @property
    def flops(self) -> int:
        """Of one warp in one iteration."""
        return sum(instruction.flops for instruction in self.path)

    @property
    def products(self) -> set[str]:
        return {instruction.opcode for instruction in self.path if instruction.flops}

    @property
    def mix(self) -> Counter[str]:
        return Counter(instruction.opcode.split(".")[0] for instruction in self.path)


class _Graph:
    """The basic blocks, each named by the address of its first instruction."""

    def __init__(self, code: Code) -> None:
        targets = {instruction.target for instruction in code}
        self.blocks: dict[int, list[Instruction]] = {}
        starts_block = True
        for instruction in code:
            if starts_block or instruction.address in targets:
                current = self.blocks[instruction.address] = []
            current.append(instruction)
            starts_block = instruction.target is not None or instruction.opcode == "EXIT"
        self.successors: dict[int, list[int]] = {}
        for start, following in zip(self.blocks, [*list(self.blocks)[1:], None]):
            last = self.blocks[start][-1]
            ways = last.target, following if last.falls_through else None
            self.successors[start] = [way for way in ways if way is not None]
        self.order: list[int] = []
        """Each block stands before those that it leads to, but for the jumps back."""
        self.latches: dict[int, set[int]] = defaultdict(set)
        """For the head of each loop, the blocks that jump back to it."""
        self.search(code[0].address)

    def search(self, entry: int) -> None:
        seen, open_blocks = {entry}, {entry: iter(self.successors[entry])}
        while open_blocks:
            block = next(reversed(open_blocks))
            following = next(open_blocks[block], None)
            if following is None:
                del open_blocks[block]
                self.order.insert(0, block)
            elif following in open_blocks:
                self.latches[following].add(block)
            elif following not in seen:
                seen.add(following)
                open_blocks[following] = iter(self.successors[following])

    def multiplies(self, block: int) -> bool:
        return any(instruction.flops for instruction in self.blocks[block])

    def body(self, head: int) -> set[int]:
        found, pending = {head}, list(self.latches[head])
        while pending:
            if (block := pending.pop()) not in found:
                found.add(block)
                pending += [earlier for earlier in self.order if block in self.successors[earlier]]
        return found

    def cheapest_path(self, head: int, body: set[int]) -> list[Instruction]:
        """Once round the loop, through a product."""
        best = {(head, self.multiplies(head)): self.blocks[head]}
        for block in self.order:
            forward = [to for to in self.successors[block] if to in body and block not in self.latches.get(to, ())]
            for has_product in (False, True):
                for to in forward if (block, has_product) in best else ():
                    state, path = (to, has_product or self.multiplies(to)), best[block, has_product] + self.blocks[to]
                    best[state] = min(best.get(state, path), path, key=len)
        return min((best[latch, True] for latch in self.latches[head] if (latch, True) in best), key=len)


def hot_loops(code: Code) -> Iterator[HotLoop]:
    graph = _Graph(code)
    bodies = {head: graph.body(head) for head in sorted(graph.latches)}
    bodies = {head: body for head, body in bodies.items() if any(map(graph.multiplies, body))}
    for head, body in bodies.items():
        if not any(other < body for other in bodies.values()):
            yield HotLoop(graph.cheapest_path(head, body))
