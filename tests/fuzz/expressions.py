"""The expressions of random kernels. Floats stay of order 1, so that all back ends must agree closely."""

from fuzz.kinds import BOOL, EXACT, FLOAT, INT, RAGGED, items, replaced

MASKS = ("{a} >= {b}", "{a} < {b} + 2", "abs({a} - {b}) < 3", "{a} // 4 == {b} // 4", "({a} - {b}) % 3 == 1")
NARROW = ("I.f16", "I.bf16") * 2 + ("I.f8e4m3fn", "I.f8e5m2")


class Growth:
    """The ways to make one value. Each gives an expression, or None where it does not apply."""

    MOVES = ("transposed", "flipped", "gathered", "rolled", "reshaped", "selected", "branched")
    LOOPS = ("folded", "looped", "attended", "scanned", "region_scanned")
    CHOICES = {  # noqa: RUF012
        FLOAT: (
            *MOVES,
            *("arithmetic", "contracted", "reduced", "folded") * 3,
            *("function", "looped", "attended", "attended", "nearest", "multiplied") * 2,
            *("converted", "cumulated", "scanned", "region_scanned", "won", "guarded", "sorted", "solved"),
        ),
        EXACT: (*MOVES, "extreme", "narrowed", "narrowed", "sorted"),
        INT: (
            *MOVES,
            *("bitwise",) * 5,
            *("reduced", "cumulated", "converted", "placed", "looped", "folded", "contracted", "nearest", "guarded"),
            "sorted",
        ),
        BOOL: (*MOVES[:4], *("compared", "masked", "logical") * 3, "reduced"),
    }

    def __init__(self, program, kind, shape, path, depth):
        self.size = program.size
        self.p, self.kind, self.shape, self.path, self.depth = program, kind, shape, path, depth
        self.rng, self.children = program.rng((*path, "grow")), 0
        self.axis = self.rng.choice([k for k, dim in enumerate(shape) if dim in program.dims] or [None])
        self.dim, self.place = program.another(shape, self.rng), self.rng.randint(0, len(shape))
        self.is_short = self.axis is not None and self.size(shape[self.axis]) <= (9 if program.differentiable else 19)
        """Whether a scan along the axis, element by element, is quick to interpret."""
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

    def narrowed(self):
        """One operation in 8 or 16 bits, which rounds once."""
        half = self.pick(*NARROW)
        a, b = f"I.cast({self.sub()}, {half})", f"I.cast({self.narrow()}, {half})"
        return self.pick("I.cast({a} + {b}, F)", "I.cast({a} * {b}, F)", "I.cast(I.maximum({a}, {b}), F)", a=a, b=b)

    def bitwise(self):
        forms = [f"{{a}} {op} {{b}}" for op in ("+", "-", "*", "//", "%", "&", "|", "^", "<<")]
        forms += ["{a} >> {b} % 5", "I.div_trunc({a}, {b})", "I.minimum(~{a}, {b})", "{a} * 101 // 7 + {b} % 4"]
        return self.pick(*forms, a=self.sub(), b=self.narrow())

    def converted(self):
        if self.kind == FLOAT:
            return f"I.cast({self.sub(INT)} % 5, F) * 0.3" if self.p.differentiable else f"{self.sub(EXACT)} * 0.3"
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

    def guarded(self):
        """A gather whose indices may be out of bounds where they are not valid."""
        if self.shape[:1] and self.shape[0] in self.p.dims and self.dim != RAGGED:
            source = self.sub(shape=replaced(self.shape, 0, self.dim))
            places = self.p.bind(f"I.cast({self.sub(INT, self.shape[:1], 1)} % 50, I.index) - 3")
            valid = f"(({places} >= 0) & ({places} < {self.size(self.dim)}))"
            if len(self.shape) == 1:
                return f"I.gather({source}, {places}, {valid}, 1)"
            return f"{source}[I.select({valid}, {places}, 0)]"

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

    def nearest(self):
        """An extreme, or its place, among values that are sums: computed twice, they may differ in their last bits."""
        if len(self.shape) > 1:
            return None
        width = self.p.another(self.longer, self.rng)
        points, others = self.sub(FLOAT, (*self.shape, width), 1), self.sub(FLOAT, (self.dim, width), 1)
        forms = "(({a}[..., None, :] - {b}) ** 2).sum({k})", "({a} @ {b}.T)"
        pairs = self.pick(*forms, a=points, b=others, k=len(self.shape) + 1)
        way, axis = self.pick("min", "max"), len(self.shape)
        if self.kind == INT:
            return f"I.cast(I.arg_reduce.{way}({pairs}, {axis})[1], {self.p.dtype(INT)})"
        return f"I.tanh({pairs}.{way}({axis}) / {self.size(width)})"

    def won(self):
        """A value where another is at its extreme."""
        if self.axis is not None:
            x, way = self.sub(), self.pick("min", "max")
            best = f"I.arg_reduce.{way}({x}, {self.axis})[0][{':, ' * self.axis}None]"
            return f"I.select({x} {self.pick('==', '<=' if way == 'min' else '>=')} {best}, {self.narrow()}, 0.5)"

    def multiplied(self):
        """Products of factors that may be exactly zero."""
        if self.is_short and self.rng.random() < 0.7:
            return f"I.cumprod(I.sin({self.sub()}), {self.axis}, {self.order()})"
        if len(self.shape) < 3:
            return f"I.sin({self.sub(shape=self.longer)}).prod({self.place})"

    def contracted(self):
        if len(self.shape) > 3:
            return None
        labels = dict(zip("abc", self.shape)) | {"k": self.dim}
        sides = {label: self.rng.choice(["l", "l", "r", "r", "lr"]) for label in labels} | {"k": "lr"}
        terms = [
            [label for label in self.rng.sample(list(labels), len(labels)) if side in sides[label]] for side in "lr"
        ]
        spec = f"{''.join(terms[0])},{''.join(terms[1])}->{'abc'[: len(self.shape)]}"
        if self.kind == FLOAT and not self.p.differentiable and self.rng.random() < 0.25:
            half = self.pick(*NARROW)
            a, b = (f"I.cast({self.sub(EXACT, tuple(map(labels.get, term)))}, {half})" for term in terms)
            return f"I.cast(I.einsum({spec!r}, {a}, {b}), F) / {self.size(self.dim)}"
        a, b = (self.sub(shape=tuple(map(labels.get, term))) for term in terms)
        if self.kind == INT:
            return f"I.cast(I.einsum({spec!r}, {a}, {b}), {self.p.dtype(INT)})"
        return f"I.einsum({spec!r}, {a}, {self.pick('{b}', 'I.tanh({b})', b=b)}) / {self.size(self.dim)}"

    def sorted(self):
        """The values in order or the greatest few, or for integers their places."""
        if self.axis is None:
            return None
        gives_places = self.kind == INT and self.rng.random() < 0.7
        kind, dim, k = self.rng.choice([EXACT, INT]) if gives_places else self.kind, self.shape[self.axis], self.axis
        if RAGGED not in (dim, self.dim) and self.size(dim) <= self.size(self.dim) and self.rng.random() < 0.7:
            source = self.sub(kind, replaced(self.shape, k, self.dim))
            found = f"I.top_k({source}, {self.size(dim)}, {k})[{int(gives_places)}]"
        else:
            found = f"I.{'arg' * gives_places}sort({self.sub(kind)}, {k}, {self.rng.random() < 0.5})"
        return f"I.cast({found}, {self.p.dtype(INT)})" if gives_places else found

    def solved(self):
        if len(self.shape) in (1, 2) and self.shape[0] in self.p.sizes and self.size(self.shape[0]) < 130:
            square = self.shape[:1] * 2
            diagonal = " == ".join(self.p.coordinates(square, k) for k in (0, 1))
            matrix = f"I.tanh({self.sub(shape=square)}) / {self.size(square[0]) + 1} + I.cast({diagonal}, F) * 2"
            return f"I.solve_triangular({matrix}, {self.sub()}, {self.rng.random() < 0.5}, {self.rng.random() < 0.3})"

    def order(self):
        return f"inclusive={self.rng.random() < 0.6}, reverse={self.rng.random() < 0.3}"

    def cumulated(self):
        if self.axis is not None:
            forms = [
                "I.cumsum({a}, {k}, {o}) / 8",
                "I.tanh(I.cummax({a}, {k}, {o}))",
            ]
            if self.kind == INT:
                forms = ["I.cast(I.cumsum({a}, {k}, {o}), {t})", "I.cummin({a}, {k}, {o})"]
            return self.pick(*forms, a=self.sub(), k=self.axis, o=self.order(), t=self.p.dtype(INT))

    def scanned(self):
        if self.is_short:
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
            ("I.log(I.exp(I.sin({a})).sum({k}))", "log_add, -I.inf", "I.tanh({} / 4)"),
        ]
        if size < 20:
            forms.append(("I.reduce((I.sigmoid({a}), {a}), {k}, (1.0, 0.0), compose)", "compose, (1.0, 0.0)", "{}[1]"))
            forms.append(("log_sum(I.sin({a}), {k})", "log_add, -I.inf", "I.tanh({} / 4)"))
        if not (self.p.tied and self.p.differentiable):  # an author's maximum shares a tie's gradient by chunk
            forms.append(("{a}.max({k})", "I.maximum, -I.inf", "I.tanh({})"))
        if self.kind == INT:
            form = "I.reduce({a}, {k}, 0, lambda a, b: a ^ b)", "lambda a, b: a ^ b, 0", "{}"
            forms = [
                form if size < 34 else (f"I.cast({{a}}.sum({k}), {self.p.dtype(INT)})", "lambda a, b: a + b, 0", "{}")
            ]
        summary, monoid, finish = self.rng.choice(forms)
        name, sources = self.region(
            self.dim, lambda c: summary.format(a=self.sub(shape=replaced(self.longer, k, c)), k=k)
        )
        return finish.format(f"I.region_fold({sources}, {name}, {monoid})")

    def attended(self):
        if len(self.shape) != 2 or 1 in self.shape:
            return None
        guard, empty = self.rng.choice([("finite", "-I.inf"), ("clamped", "-I.inf"), ("clamped", "-1e30")])
        fill, spread = self.rng.choice([empty, None]), self.pick("2", "2", "16")
        # Hidden scores that tower over the visible ones make the total tiny, so that a floor binds.
        excess = self.pick("0.0", "18.0", "18.0")
        finish = self.rng.choice(["average({})", "floored({}, 1e-6)", "floored({}, 1e-6)", "damped({})"])
        if self.p.tied and self.p.differentiable:  # only an average is sure not to depend on who wins a tie
            finish = "average({})"

        def summary(chunk):
            pairs = self.shape[0], chunk
            scores, values = self.sub(shape=pairs), self.sub(shape=(chunk, self.shape[1]))
            visible = self.mask(pairs, 0, 1) if self.rng.random() < 0.8 else self.sub(BOOL, pairs)
            visible = self.p.bind(visible)
            scores = f"I.tanh({scores}) * {spread} + I.cast(~{visible}, F) * {excess}"
            return f"weigh({scores}, {visible}, {values}, {guard}, {fill})"

        name, sources = self.region(self.dim, summary)
        return finish.format(f"I.region_fold({sources}, {name}, merging({guard}), ({empty}, 0.0, 0.0))")

    def region_scanned(self):
        if self.is_short:
            return f"running({self.sub()}, {self.sub()}, {self.axis}) / 2"

    def branched(self):
        name = self.p.fresh("v")
        condition = self.pick("{a}", "{a} and not {b}", "{a} or {b}", a=self.sub(BOOL, (), 1), b=self.sub(BOOL, (), 2))
        for header in (f"if {condition}:", "else:"):
            with self.p.block(header):
                self.p.emit(f"{name} = {self.sub()}")
        return name

    def looped(self):
        p, length = self.p, min(self.p.sizes["K"], self.p.steps_left)
        name, i = p.bind(self.sub(shallower=1)), p.fresh("i")
        end = length if self.rng.random() < 0.5 else p.bind(f"I.cast({self.sub(INT, (), 2)}, I.index) % {length + 1}")
        header = self.pick(
            "for {i} in I.domain(0, {n}):", "for {i} in reversed(range({n})):", "while {i} < {n} - 1:", i=i, n=end
        )
        if header.startswith("while"):
            p.emit(f"{i} = I.cast(-1, I.index)")
        with p.block(header, counter=(i, "K"), steps=length, unbounded=header.startswith("while")) as scope:
            scope.values.append((name, self.kind, self.shape))
            if header.startswith("while"):
                p.emit(f"{i} += 1")
            if self.rng.random() < 0.4:
                p.emit(f"if {self.sub(BOOL, (), 1)}:", f"    {self.pick('break', 'continue')}")
            step = "{a} * 3 + {b}" if self.kind == INT else "{a} * 0.5 + I.tanh({b}) / 4"
            p.emit(f"{name} = {step.format(a=name, b=self.sub())}")
        return name
