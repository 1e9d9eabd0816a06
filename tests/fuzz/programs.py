"""Random kernels, as Python text.

A program is grown from its stores: each value asks for operands of the types that it needs. Every choice is seeded by
its path in that tree, so pruning one subtree leaves the rest as it was, which is how a case shrinks.
"""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass, field

from fuzz.expressions import NARROW, Growth
from fuzz.kinds import BOOL, EXACT, FLOAT, INT, RAGGED, replaced
from fuzz.oracle import FORWARD, REVERSE, SECOND, VALUES, Case
from fuzz.statements import Memory, Statement

LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 19, 33)
LONG = (64, 70, 129, 300, 1100)
"""Lengths past the tiles that the compiler chooses by itself."""
MAX_ELEMENTS = 40_000
INTEGERS = ("i32",) * 5 + ("i8", "i16", "i64", "u8", "u16", "u32", "u64")
HEADER = """import intent
import intent.language as I
from fuzz.monoids import average, clamped, compose, damped, finite, floored, log_add, log_sum, merging, running, weigh

"""


@dataclass
class Scope:
    values: list = field(default_factory=list)
    kept: list = field(default_factory=list)
    """The values that were read from writable memory."""
    chunk: str | None = None
    """In `summarize`: the name of the chunk's axis, the axis that it is cut from, and the sources so far."""
    axis: str | None = None
    sources: list = field(default_factory=list)
    counter: tuple | None = None
    """In a loop: its variable, and an axis that it stays within."""
    steps: int = 1
    unbounded: bool = False
    readable: list | None = None
    writable: list | None = None
    """The memory that can be touched without a race, where that is less than around the block."""


class Program:
    def __init__(self, seed, pruned=frozenset()):
        self.seed, self.pruned, self.paths = seed, pruned, []
        rng = self.rng(())
        self.order = rng.choice([VALUES] * 22 + [REVERSE] * 5 + [SECOND] * 2 + [FORWARD] * 2)
        self.differentiable, self.tied = self.order != VALUES, rng.random() < 0.3
        self.theme = rng.choice(
            ["attended", "attended", "nearest", "multiplied", "multiplied", None, None]
            if self.differentiable
            else ["won", None, None]
        )
        """A way to make values that this program favours, so that faults which need several things at once are met."""
        if self.theme == "multiplied":  # factors of exactly zero, which the first derivative alone may get right
            self.tied, self.order = True, SECOND if self.order == REVERSE else self.order
        self.float, self.integer = rng.choice(["f32"] * 15 + ["f64"]), rng.choice(INTEGERS)
        self.sizes = {"M": rng.choice(LENGTHS), "N": rng.choice(LENGTHS), "K": rng.choice(LENGTHS[:8])}
        self.sizes |= {"B": rng.choice([1, 2, 2, 3]), 1: 1}
        if rng.random() < 0.25:
            self.sizes[rng.choice("MN")] = rng.choice(LONG)
        self.is_small = max(self.sizes.values()) < 10
        # A few tiles are enough, and many are slow to interpret.
        sizes = {name: max(self.sizes.values()) // rng.randint(2, 3) + 1 for name in ("tile", "chunk")}
        self.options = {name: size for name, size in sizes.items() if rng.random() < 0.6 and self.kept((name,))}
        batched, ragged, has_state = (
            rng.random() < 0.15,
            rng.random() < 0.25,
            rng.random() < (0.2 if self.theme else 0.7),
        )
        self.depth = rng.choice([0, 0, 1, 1, 2] if has_state else [1, 2, 2, 2, 3])
        if self.differentiable:  # each derivative is several times the size of its program
            self.depth = min(self.depth, rng.choice([1, 1, 1, 2]) - has_state)
        self.loop_share, self.deepest_loop = 0.25 if has_state else 0.9, rng.choice([2, 2, 2, 3, 4])
        self.batch = ("b",) if batched and self.kept(("batch",)) else ()
        self.dims = ["M", "N", "K"] + [RAGGED] * (ragged and self.kept(("ragged",)))
        self.parameters, self.lines, self.indent, self.count = [], [], 1, 0
        self.scopes = [Scope(readable=[], writable=[], steps=self.sizes["B"] if self.batch else 1)]
        if self.batch:
            self.emit(f"for b in I.parallel({self.sizes['B']}):")
            self.indent += 1
        self.emit("pass")
        if RAGGED in self.dims:
            ends = [f"{self.load('I.i32', ())} % {self.sizes['N'] + 1}" for _ in "ab"]
            self.emit(f"ragged = I.domain({ends[0]} // 2, {ends[1]})")
        memories = [
            self.memory(self.rng(("memory", k)), has_state)
            for k in range(1 if self.differentiable else rng.choice([1, 1, 1, 2]))
        ]
        if has_state:
            buffers = {
                own: self.buffer(own, k) for k, own in enumerate(memories) if self.rng(("buffer", k)).random() < 0.2
            }
            self.scopes[0].readable = self.scopes[0].writable = [buffers.get(own, own) for own in memories]
            for step in range(rng.randint(2, 3)):
                self.statement((step,), 1 if self.differentiable else rng.choice([1, 1, 2]))
            self.emit(*(f"{memory.at()} = {buffer.at()}" for memory, buffer in buffers.items()))
        else:
            for step, memory in enumerate(memories):
                self.output((step,), memory)

    @property
    def case(self):
        declared = "".join(f"    {name}: I.{role}[{dtype}, {shape}],\n" for name, role, dtype, shape in self.parameters)
        text = f"{HEADER}F = I.{self.float}\n\n\n@intent.kernel\ndef kernel(\n{declared}):\n" + "\n".join(self.lines)
        return Case(text + "\n", self.seed, self.order, self.tied, self.options)

    def rng(self, path):
        return random.Random(repr((self.seed, path)))

    def kept(self, path):
        self.paths.append(path)
        return path not in self.pruned

    def emit(self, *lines):
        self.lines += ["    " * self.indent + line for line in lines]

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def bind(self, expression):
        name = self.fresh("v")
        self.emit(f"{name} = {expression}")
        return name

    @contextmanager
    def block(self, header, **scope):
        self.emit(header)
        self.indent += 1
        self.scopes.append(Scope(**scope))
        yield self.scopes[-1]
        self.scopes.pop()
        self.indent -= 1

    @property
    def steps_left(self):
        """How long one more loop may be. JAX traces each step of a program that is differentiated."""
        return max((5 if self.differentiable else 9) // math.prod(scope.steps for scope in self.scopes), 1)

    @property
    def readable(self):
        return next(scope.readable for scope in reversed(self.scopes) if scope.readable is not None)

    @property
    def may_read(self):
        return not (self.differentiable and any(scope.unbounded for scope in self.scopes))

    @property
    def kept_values(self):
        return [own for scope in self.scopes for own in scope.kept]

    def dtype(self, kind):
        return {INT: f"I.{self.integer}", BOOL: "I.bool"}.get(kind, "F")

    def domain(self, dim):
        return "ragged" if dim == RAGGED else f"I.domain(0, {self.sizes[dim]})"

    def size(self, dim):
        if dim not in self.sizes and dim != RAGGED:
            return self.size(next(scope.axis for scope in self.scopes if scope.chunk == dim))
        return self.sizes["N" if dim == RAGGED else dim]

    def another(self, shape, rng):
        """An axis to add to a shape, without making it huge."""
        room = MAX_ELEMENTS / math.prod(map(self.size, shape))
        return rng.choice([dim for dim in self.dims if self.size(dim) <= room] or [min(self.dims, key=self.size)])

    def declare(self, role, dtype, kind, shape):
        whole = Memory(self.fresh("x" if role == "In" else "out"), kind, ("B",) * len(self.batch) + shape)
        self.parameters.append((whole.name, role, dtype, tuple(map(self.size, whole.shape))))
        return whole.part(0, "b") if self.batch else whole

    def memory(self, rng, has_state):
        kinds = [FLOAT] * 4 + [INT, INT] + [BOOL, EXACT] * (not has_state)
        kind, shape = FLOAT if self.differentiable else rng.choice(kinds), ()
        favoured = {"attended": [2], "nearest": [0, 1, 1], "multiplied": [1, 1, 2]}
        ranks = favoured.get(self.theme, [0, 1, 1, 2, 2, 2, 3])
        for _ in range(rng.choice([1, 2, 2] if has_state else ranks)):
            shape += (self.another(shape, rng),)
        dtype = rng.choice(["I.f16", "I.bf16"]) if kind == EXACT else self.dtype(kind)
        return self.declare("InOut" if rng.random() < 0.2 + 0.5 * has_state else "Out", dtype, kind, shape)

    def buffer(self, like, number):
        """Stands in for a parameter, which gets its contents at the end."""
        name, shape = self.fresh("buffer"), tuple(map(self.size, like.shape))
        first = "" if RAGGED in like.shape or number else f", {self.value(like.kind, like.shape, ('init', 0), 0)}"
        self.emit(f"{name} = I.buffer({shape}, {self.dtype(like.kind)}{first})")
        return Memory(name, like.kind, like.shape)

    def load(self, dtype, shape, counter=None, first=False):
        if counter is None:
            return self.declare("In", dtype, None, shape).at()
        axis = 0 if first else len(shape)
        return self.declare("In", dtype, None, (*shape[:axis], counter[1], *shape[axis:])).part(axis, counter[0]).at()

    def cut(self, shape, make):
        """Something of this shape. Along a chunk's axis it must come in as a source of that fold."""
        for level, scope in reversed(list(enumerate(self.scopes))):
            if scope.chunk in shape:
                position, saved = shape.index(scope.chunk), self.scopes
                self.scopes = saved[:level]
                scope.sources.append((self.fresh("c"), self.cut(replaced(shape, position, scope.axis), make), position))
                self.scopes = saved
                return scope.sources[-1][0]
        return make(shape)

    def coordinates(self, shape, position):
        vector = self.cut(shape[position : position + 1], lambda own: f"I.indices({self.domain(own[0])})")
        return f"{vector}[{', '.join(':' if k == position else 'None' for k in range(len(shape)))}]"

    def leaf(self, kind, shape, rng):
        stored = self.dtype(kind)
        if stored == "F" and not self.differentiable:
            stored = rng.choice(["F"] * 18 + [*NARROW])
        counted, first, reads_back = rng.random() < 0.6, rng.random() < 0.5, rng.random() < 0.6

        def make(own):
            written = [memory for memory in self.readable if (memory.kind, memory.shape) == (kind, own)]
            if written and reads_back and self.may_read:
                return written[0].at() if kind == INT else f"I.tanh({written[0].at()})"
            counters = [scope.counter for scope in self.scopes if scope.counter and counted]
            counters = [own for own in counters if self.size(own[1]) < 64]
            loaded = self.load(stored, own, counters[-1] if counters else None, first)
            return loaded if stored == self.dtype(kind) else f"I.cast({loaded}, F)"

        return self.cut(shape, make)

    def value(self, kind, shape, path, depth):
        """The name of a value of this kind and shape."""
        rng = self.rng(path)
        known = [name for scope in self.scopes for name, *type in scope.values if type == [kind, shape]]
        if rng.random() < 0.25 and known:
            return rng.choice(known)
        expression = None
        if depth > 0 and self.kept(path):
            grow = Growth(self, kind, shape, path, depth - 1)
            is_favoured = self.theme in Growth.CHOICES[kind] and grow.rng.random() < 0.8 * 0.25 ** len(path[2:])
            favoured = [self.theme] if is_favoured else []
            for production in favoured + grow.rng.sample(Growth.CHOICES[kind], 6):
                if production in Growth.LOOPS and not self.affords_loop(path):
                    continue
                if expression := getattr(grow, production)():
                    break
        name = self.bind(expression or self.leaf(kind, shape, rng))
        self.scopes[-1].values.append((name, kind, shape))
        return name

    def affords_loop(self, path):
        """Loops take most of the time, so only some of a program's subtrees may have them."""
        return self.rng((path[:1], "loops")).random() < self.loop_share and len(path) <= self.deepest_loop

    def keep(self, memory, rng):
        """Read something now that a later statement may use, after more stores."""
        forms = [(memory.at(), memory.shape)]
        if memory.shape and memory.shape[0] != RAGGED:
            length = self.size(memory.shape[0])
            total = f"I.cast({{}}, {self.dtype(INT)})" if memory.kind == INT else f"{{}} / {length}"
            forms += [(memory.at(str(rng.randrange(length))), memory.shape[1:])] * 2
            forms += [(total.format(f"{memory.at()}.sum(0)"), memory.shape[1:])] * 2
        expression, shape = rng.choice(forms)
        self.scopes[-1].kept.append((self.bind(expression), memory.kind, shape))

    def statement(self, path, depth):
        rng = self.rng((*path, "statement"))
        writable = next(scope.writable for scope in reversed(self.scopes) if scope.writable is not None)
        memory, source, keeps = rng.choice(writable), rng.choice(self.readable), rng.random() < 0.7
        if keeps and self.kept((*path, "keep")):
            self.keep(source, rng)
        if self.kept(path):
            Statement(self, memory, path, depth).emit()

    def output(self, path, memory):
        """One store of a large expression."""
        if self.kept(path):
            value = self.value(memory.kind, memory.shape, (*path, 0), self.depth)
            self.emit(f"{memory.at()} = I.cast({value}, {memory.name}.dtype)")
