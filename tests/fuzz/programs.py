"""Random kernels, as Python text.

A program is grown from its outputs: each value asks for operands of the types that it needs. Every choice is seeded by
its path in that tree, so replacing one subtree by an input leaves the rest as it was, which is how a case shrinks.

Floats stay of order 1, and only those that no arithmetic has rounded are compared or cast to integers. So rounding
never decides a branch, and all back ends must agree closely.
"""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass, field

FLOAT, EXACT, INT, BOOL = "float", "exact", "int", "bool"
LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 19, 33)
LONG = (64, 70, 129, 300, 1100)
"""Lengths past the tiles that the compiler chooses by itself."""
MAX_ELEMENTS = 40_000
RAGGED = "R"
"""The one axis whose length is known only at run time. Its arrays have the length N."""
MASKS = ("{a} >= {b}", "{a} < {b} + 2", "abs({a} - {b}) < 3", "{a} // 4 == {b} // 4", "({a} - {b}) % 3 == 1")


@dataclass
class Scope:
    values: list = field(default_factory=list)
    chunk: str | None = None
    """In `summarize`: the name of the chunk's axis, the axis that it is cut from, and the sources so far."""
    axis: str | None = None
    sources: list = field(default_factory=list)
    counter: str | None = None
    """In a loop: a variable that stays within [0, K)."""


def items(parts):
    return "(" + "".join(f"{part}, " for part in parts).rstrip() + ")"


def replaced(shape, position, *dims):
    return (*shape[:position], *dims, *shape[position + 1 :])


class Program:
    def __init__(self, seed, pruned=frozenset()):
        self.seed, self.pruned, self.paths = seed, pruned, []
        rng = self.rng(())
        self.sizes = {dim: rng.choice(LENGTHS) for dim in "MNK"} | {"B": rng.randint(1, 3), 1: 1}
        if rng.random() < 0.3:
            self.sizes[rng.choice("MN")] = rng.choice(LONG)
        self.differentiable = rng.random() < 0.4
        self.integer = rng.choice(["i32"] * 4 + ["i8", "i16", "u8", "u16", "u32", "i64"])
        self.options = {name: rng.choice([1, 2, 3, 4, 8, 16]) for name in ("tile", "chunk") if rng.random() < 0.6}
        batched, ragged, depth = rng.random() < 0.4, rng.random() < 0.25, rng.randint(2, 5)
        self.batch = ["b"] if batched and self.kept(("batch",)) else []
        self.dims = ["M", "N", "K"] + [RAGGED] * (ragged and self.kept(("ragged",)))
        self.options = {name: value for name, value in self.options.items() if self.kept((name,))}
        self.parameters, self.lines, self.scopes, self.indent, self.count = [], [], [Scope()], 1, 0
        if self.batch:
            self.emit(f"for b in I.parallel({self.sizes['B']}):")
            self.indent += 1
        if RAGGED in self.dims:
            ends = [f"{self.load('i32', ())} % {self.sizes['N'] + 1}" for _ in "ab"]
            self.emit(f"ragged = I.domain({ends[0]} // 2, {ends[1]})")
        for output in range(rng.randint(1, 2)):
            if self.kept((output,)):
                self.store((output,), depth)

    def __str__(self):
        declared = "".join(f"    {name}: I.{role}[{dtype}, {shape}],\n" for name, role, dtype, shape in self.parameters)
        return f"@intent.kernel\ndef kernel(\n{declared}):\n" + "\n".join(self.lines or ["    pass"]) + "\n"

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

    def declare(self, role, dtype, shape):
        name = self.fresh("x" if role == "In" else "out")
        sizes = [self.size(dim) for dim in ("B",) * len(self.batch) + shape]
        self.parameters.append((name, role, dtype, tuple(sizes)))
        return name, self.batch + ["ragged" if dim == RAGGED else ":" for dim in shape]

    def load(self, dtype, shape, counter=None):
        name, key = self.declare("In", dtype if dtype == "F" else f"I.{dtype}", shape + ("K",) * bool(counter))
        return f"{name}[{', '.join([*key[:-1], counter] if counter else key) or '()'}]"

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
        stored = rng.choice(["F"] * 6 + ["f16", "bf16"] * (not self.differentiable))
        stored = {INT: self.integer.replace("i64", "i32"), BOOL: "bool"}.get(kind, stored)
        counted = rng.random() < 0.6

        def make(own):
            counters = [scope.counter for scope in self.scopes if scope.counter and counted]
            loaded = self.load(stored, own, counters[-1] if counters else None)
            return loaded if self.dtype(kind) in (stored, f"I.{stored}") else f"I.cast({loaded}, {self.dtype(kind)})"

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
            for production in grow.rng.sample(Growth.CHOICES[kind], 6):
                if expression := getattr(grow, production)():
                    break
        name = self.bind(expression or self.leaf(kind, shape, rng))
        self.scopes[-1].values.append((name, kind, shape))
        return name

    def store(self, path, depth):
        rng = self.rng(path)
        kind = FLOAT if self.differentiable else rng.choice([FLOAT] * 4 + [INT, INT, BOOL])
        shape = ()
        for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3])):
            shape += (self.another(shape, rng),)
        how = rng.choice(["plain"] * 4 + ["guarded", "updated", "scattered", "rows"])
        how = how if self.kept((*path, "store")) and (kind != BOOL or how == "guarded") else "plain"
        stored = self.dtype(kind).replace("i64", "i32")
        name, key = self.declare("InOut" if how == "updated" else "Out", stored, shape)
        whole = f"{name}[{', '.join(key) or '()'}]"

        def value(own=shape):
            found = self.value(kind, own, (*path, 0), depth)
            return found if stored == self.dtype(kind) else f"I.cast({found}, {stored})"

        if how == "guarded":
            with self.block(f"if {self.value(BOOL, (), (*path, 1), 1)}:"):
                self.emit(f"{whole} = {value()}")
        elif how == "scattered" and shape and shape[0] != RAGGED:
            source = self.another(shape[1:], rng)
            places = self.value(INT, (source,), (*path, 1), 1)
            key[len(self.batch)] = f"I.cast({places}, I.index) % {self.sizes[shape[0]]}"
            where = items(part.replace(":", "slice(None)") for part in key)
            combine = "add" if self.differentiable else rng.choice(["add", "max", "min"])
            self.emit(f"I.scatter_reduce({name}, {where}, {value((source, *shape[1:]))}, {combine!r})")
        elif how == "rows" and shape and shape[0] == "K":
            key[len(self.batch)] = "row"
            with self.block(f"for row in {rng.choice(['I.parallel', 'range'])}({self.sizes['K']}):", counter="row"):
                self.emit(f"{name}[{', '.join(key)}] = {value(shape[1:])}")
        else:
            self.emit(f"{whole} {'+=' if how == 'updated' else '='} {value()}")


class Growth:
    """The ways to make one value. Each gives an expression, or None where it does not apply."""

    MOVES = ("transposed", "flipped", "gathered", "rolled", "reshaped", "selected", "branched")
    CHOICES = {  # noqa: RUF012
        FLOAT: (
            *MOVES,
            *("arithmetic", "contracted", "reduced", "folded") * 3,
            *("function", "looped", "attended") * 2,
            *("converted", "cumulated", "scanned", "region_scanned"),
        ),
        EXACT: (*MOVES, "extreme"),
        INT: (*MOVES, *("bitwise",) * 5, "reduced", "cumulated", "converted", "placed", "looped", "folded"),
        BOOL: (*MOVES[:4], *("compared", "masked", "logical") * 3, "reduced"),
    }

    def __init__(self, program, kind, shape, path, depth):
        self.size = program.size
        self.p, self.kind, self.shape, self.path, self.depth = program, kind, shape, path, depth
        self.rng, self.children = program.rng((*path, "grow")), 0
        self.axis = self.rng.choice([k for k, dim in enumerate(shape) if dim in program.dims] or [None])
        self.dim, self.place = program.another(shape, self.rng), self.rng.randint(0, len(shape))
        self.longer = (*shape[: self.place], self.dim, *shape[self.place :])

    def sub(self, kind=None, shape=None, shallower=0):
        self.children += 1
        shape = self.shape if shape is None else shape
        return self.p.value(kind or self.kind, shape, (*self.path, self.children), self.depth - shallower)

    def narrow(self, kind=None, shape=None):
        """An operand that broadcasts to the shape."""
        shape = self.shape if shape is None else shape
        return self.sub(kind, tuple(dim if self.rng.random() < 0.7 else 1 for dim in shape)[self.rng.randint(0, 1) :])

    def pick(self, *forms, **operands):
        return self.rng.choice(forms).format(**operands)

    def function(self):
        forms = "I.tanh({a})", "I.sin({a})", "I.sigmoid({a})", "I.erf({a})", "-{a}", "I.exp(-{a} * {a})", "abs({a})"
        return self.pick(*forms, "I.log1p({a} ** 2)", "I.rsqrt(1 + {a} * {a})", "I.clamp({a}, -0.5, 1)", a=self.sub())

    def arithmetic(self):
        forms = "{a} + {b}", "{b} - {a}", "{a} * I.tanh({b})", "{a} / (1 + {b} * {b})", "I.maximum({a}, {b})"
        return self.pick(*forms, "I.fma(I.cos({a}), {b}, 0.5)", a=self.sub(), b=self.narrow())

    def extreme(self):
        return self.pick("I.maximum({a}, {b})", "I.minimum(-{a}, {b})", a=self.sub(), b=self.narrow())

    def bitwise(self):
        forms = [f"{{a}} {op} {{b}}" for op in ("+", "-", "*", "//", "%", "&", "|", "^", "<<")]
        forms += ["{a} >> {b} % 5", "I.div_trunc({a}, {b})", "I.minimum(~{a}, {b})", "{a} * 101 // 7 + {b} % 4"]
        return self.pick(*forms, a=self.sub(), b=self.narrow())

    def converted(self):
        if self.kind == FLOAT:
            return f"I.cast({self.sub(INT)} % 5, F) * 0.3"
        if self.rng.random() < 0.5 and len(self.shape) < 3:
            found = f"I.arg_reduce.{self.pick('max', 'min')}({self.sub(EXACT, self.longer)}, {self.place})[1]"
            return f"I.cast({found}, {self.p.dtype(INT)})"
        source = self.pick("{a} * 64", "I.floor({a} * 4)", "I.round({a} * 4)", a=self.sub(EXACT))
        return f"I.cast({source}, {self.p.dtype(INT)})"

    def placed(self):
        if self.axis is not None:
            return f"{self.sub()} + I.cast({self.p.coordinates(self.shape, self.axis)}, {self.p.dtype(INT)})"

    def compared(self):
        kind = self.rng.choice([INT, EXACT])
        return f"{self.sub(kind)} {self.pick('<', '<=', '>', '>=', '==', '!=')} {self.narrow(kind)}"

    def mask(self, shape, first, second):
        return self.pick(*MASKS, a=self.p.coordinates(shape, first), b=self.p.coordinates(shape, second))

    def masked(self):
        if len(self.shape) == 2 and 1 not in self.shape:
            return self.mask(self.shape, *self.rng.sample([0, 1], 2))

    def logical(self):
        return self.pick("{a} & {b}", "{a} | ~{b}", "{a} ^ {b}", a=self.sub(), b=self.narrow())

    def selected(self):
        other = "0" if self.rng.random() < 0.5 else self.narrow()
        return self.pick(
            "I.select({c}, {a}, {b})", "I.select({c}, {b}, {a})", c=self.narrow(BOOL), a=self.sub(), b=other
        )

    def transposed(self):
        if len(self.shape) > 1:
            order = self.rng.sample(range(len(self.shape)), len(self.shape))
            source = self.sub(shape=tuple(self.shape[order.index(k)] for k in range(len(order))))
            return f"I.transpose({source}, {items(order)})"

    def flipped(self):
        if self.axis is not None:
            return f"I.flip({self.sub()}, {self.axis})"

    def gathered(self):
        if self.axis is not None and self.dim != RAGGED:
            source = self.sub(shape=replaced(self.shape, self.axis, self.dim))
            places = self.sub(INT, self.shape[self.axis : self.axis + 1], 1)
            return f"{source}[{':, ' * self.axis}I.cast({places}, I.index) % {self.size(self.dim)}]"

    def rolled(self):
        if self.axis is not None and self.shape[self.axis] != RAGGED:
            before, cut = ":, " * self.axis, self.rng.randint(0, self.size(self.shape[self.axis]))
            widths = items((cut * (k == self.axis), 0) for k in range(len(self.shape)))
            forms = "I.concatenate([{a}[{s}{cut}:], {a}[{s}:{cut}]], {axis})", "I.pad({a}, {widths}, 1)[{s}:{size}]"
            size = self.size(self.shape[self.axis])
            return self.pick(*forms, a=self.sub(), s=before, cut=cut, axis=self.axis, widths=widths, size=size)

    def reshaped(self):
        if len(self.shape) > 1 and all(dim in self.p.sizes for dim in self.shape):
            return f"I.reshape({self.sub(shape=self.shape[::-1])}, {items(map(self.size, self.shape))})"

    def reduced(self):
        if len(self.shape) < 3:
            forms = {
                FLOAT: [
                    "{a}.sum({k}) / {n}",
                    "I.tanh({a}.max({k}))",
                    "I.tanh({a}.min({k}))",
                    "I.cos({a} / 4).prod({k})",
                ],
                INT: ["I.cast({a}.sum({k}), {t})", "{a}.max({k})", "{a}.min({k})"],
                BOOL: ["{a}.any({k})", "{a}.all({k})"],
            }[self.kind]
            source = self.sub(shape=self.longer)
            return self.pick(*forms, a=source, k=self.place, n=self.size(self.dim), t=self.p.dtype(self.kind))

    def contracted(self):
        if len(self.shape) > 3:
            return None
        labels = dict(zip("abc", self.shape)) | {"k": self.dim}
        sides = {label: self.rng.choice(["l", "l", "r", "r", "lr"]) for label in labels} | {"k": "lr"}
        terms = [
            [label for label in self.rng.sample(list(labels), len(labels)) if side in sides[label]] for side in "lr"
        ]
        a, b = (self.sub(shape=tuple(map(labels.get, term))) for term in terms)
        spec = f"{''.join(terms[0])},{''.join(terms[1])}->{'abc'[: len(self.shape)]}"
        return f"I.einsum({spec!r}, {a}, {self.pick('{b}', 'I.tanh({b})', b=b)}) / {self.size(self.dim)}"

    def order(self):
        return f"inclusive={self.rng.random() < 0.6}, reverse={self.rng.random() < 0.3}"

    def cumulated(self):
        if self.axis is not None:
            forms = [
                "I.cumsum({a}, {k}, {o}) / 8",
                "I.tanh(I.cummax({a}, {k}, {o}))",
                "I.cumprod(I.cos({a}), {k}, {o})",
            ]
            if self.kind == INT:
                forms = ["I.cast(I.cumsum({a}, {k}, {o}), {t})", "I.cummin({a}, {k}, {o})"]
            return self.pick(*forms, a=self.sub(), k=self.axis, o=self.order(), t=self.p.dtype(INT))

    def scanned(self):
        if self.axis is not None:
            steps = f"(I.sigmoid({self.sub()}), {self.sub()})"
            return f"I.scan({steps}, {self.axis}, (1.0, 0.0), compose, {self.order()})[1] / 2"

    def region(self, dim, body):
        """Defines `summarize` from what `body(chunk)` returns. Gives its name, parameters, and (source, axis)."""
        name, start = self.p.fresh("summarize"), len(self.p.lines)
        with self.p.block(f"def {name}(CHUNKS):", chunk=name, axis=dim) as scope:
            self.p.emit(f"return {body(name)}")
        names, sources, axes = zip(*scope.sources)
        self.p.lines[start] = self.p.lines[start].replace("CHUNKS", ", ".join(names))
        return name, f"{items(sources)}, {items(axes)}"

    def folded(self):
        if len(self.shape) > 2:
            return None
        k, size = self.place, self.size(self.dim)
        forms = [
            ("{a}.sum({k})", "lambda a, b: a + b, 0.0", f"{{}} / {size}"),
            ("{a}.max({k})", "I.maximum, -I.inf", "I.tanh({})"),
            ("I.reduce((I.sigmoid({a}), {a}), {k}, (1.0, 0.0), compose)", "compose, (1.0, 0.0)", "{}[1] / 2"),
            ("I.log(I.exp(I.sin({a})).sum({k}))", "log_add, -I.inf", "I.tanh({} / 4)"),
        ]
        if self.kind == INT:
            forms = [("I.reduce({a}, {k}, 0, lambda a, b: a ^ b)", "lambda a, b: a ^ b, 0", "{}")]
        summary, monoid, finish = self.rng.choice(forms)
        name, sources = self.region(
            self.dim, lambda c: summary.format(a=self.sub(shape=replaced(self.longer, k, c)), k=k)
        )
        return finish.format(f"I.region_fold({sources}, {name}, {monoid})")

    def attended(self):
        if len(self.shape) != 2 or 1 in self.shape:
            return None

        def summary(chunk):
            pairs = self.shape[0], chunk
            scores, values = self.sub(shape=pairs), self.sub(shape=(chunk, self.shape[1]))
            visible = self.mask(pairs, 0, 1) if self.rng.random() < 0.8 else self.sub(BOOL, pairs)
            return f"weigh({scores}, {visible}, {values})"

        name, sources = self.region(self.dim, summary)
        return f"average(I.region_fold({sources}, {name}, merge, (-I.inf, 0.0, 0.0)))"

    def region_scanned(self):
        if self.axis is not None:
            return f"running({self.sub()}, {self.sub()}, {self.axis}) / 2"

    def branched(self):
        name = self.p.fresh("v")
        condition = self.pick("{a}", "{a} and not {b}", "{a} or {b}", a=self.sub(BOOL, (), 1), b=self.sub(BOOL, (), 2))
        for header in (f"if {condition}:", "else:"):
            with self.p.block(header):
                self.p.emit(f"{name} = {self.sub()}")
        return name

    def looped(self):
        p, length = self.p, self.p.sizes["K"]
        name, i = p.bind(self.sub(shallower=1)), p.fresh("i")
        end = length if self.rng.random() < 0.5 else p.bind(f"I.cast({self.sub(INT, (), 2)}, I.index) % {length + 1}")
        header = self.pick(
            "for {i} in I.domain(0, {n}):", "for {i} in reversed(range({n})):", "while {i} < {n} - 1:", i=i, n=end
        )
        if header.startswith("while"):
            p.emit(f"{i} = I.cast(-1, I.index)")
        with p.block(header, counter=i) as scope:
            scope.values.append((name, self.kind, self.shape))
            if header.startswith("while"):
                p.emit(f"{i} += 1")
            if self.rng.random() < 0.4:
                p.emit(f"if {self.sub(BOOL, (), 1)}:", f"    {self.pick('break', 'continue')}")
            step = "{a} * 3 + {b}" if self.kind == INT else "{a} * 0.5 + I.tanh({b}) / 4"
            p.emit(f"{name} = {step.format(a=name, b=self.sub())}")
        return name
