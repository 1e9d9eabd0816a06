"""The statements of random kernels: stores, the control flow around them, and values that are kept across them."""

from dataclasses import dataclass

from fuzz.kinds import BOOL, FLOAT, INT, RAGGED, items


@dataclass(frozen=True)
class Memory:
    """A writable parameter, or the part of one that a parallel iteration owns."""

    name: str
    kind: str
    shape: tuple
    fixed: tuple = ()
    """Pairs of a position among the parameter's indices, and the scalar that stands there."""

    def key(self, *parts):
        parts = [*parts, *["ragged" if dim == RAGGED else ":" for dim in self.shape[len(parts) :]]]
        for position, scalar in reversed(self.fixed):
            parts.insert(position, scalar)
        return parts

    def at(self, *parts):
        return f"{self.name}[{', '.join(self.key(*parts)) or '()'}]"

    def part(self, axis, scalar):
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        return Memory(self.name, self.kind, shape, (*self.fixed, (axis, scalar)))


class Statement:
    """The ways to change some memory. Each emits its lines and returns true, unless it does not apply."""

    PLAIN = ("assigned", "assigned", "updated", "shifted", "mirrored", "poked", "scattered", "permuted", "ranged")
    NESTED = ("parallel", "parallel", "parallel", "ordered", "guarded", "repeated", "gathering", "grouped")

    def __init__(self, program, memory, path, depth):
        self.p, self.memory, self.path, self.depth = program, memory, path, depth
        self.kind, self.shape, self.rng, self.children = memory.kind, memory.shape, program.rng(path), 0
        self.axis = self.rng.choice([k for k, dim in enumerate(self.shape) if dim != RAGGED] or [None])
        self.length = None if self.axis is None else program.size(self.shape[self.axis])

    def emit(self):
        for way in self.rng.sample(self.PLAIN + self.NESTED * (self.depth > 0), 4):
            if getattr(self, way)():
                return
        self.assigned()

    def child(self):
        self.children += 1
        return (*self.path, self.children)

    def value(self, kind=None, shape=None, depth=None):
        shape = self.shape if shape is None else shape
        return self.p.value(kind or self.kind, shape, self.child(), self.p.depth if depth is None else depth)

    def mixed(self, old, shape):
        """`old` with something new, and with a value that was read from memory earlier, if one fits."""
        kept = [name for name, kind, own in self.p.kept_values if kind == self.kind and own in (shape, shape[1:], ())]
        new = self.value(shape=shape) if self.rng.random() < 0.6 or not kept else "1"
        other = self.rng.choice(kept) if kept else "1"
        return f"{old} * 3 + {new} - {other}" if self.kind == INT else f"{old} * 0.5 + {new} - I.sin({other} * 1.0)"

    def along(self, part):
        return self.memory.at(*self.whole_axes(self.axis), part)

    def whole_axes(self, count):
        return ["ragged" if dim == RAGGED else ":" for dim in self.shape[:count]]

    def inner(self):
        """A block's statements."""
        self.p.emit("pass")
        for _ in range(self.rng.randint(1, 2)):
            self.p.statement(self.child(), self.depth - 1)

    def assigned(self):
        self.p.emit(f"{self.memory.at()} = {self.value()}")
        return True

    def updated(self):
        whole = self.memory.at()
        self.p.emit(self.rng.choice([f"{whole} = {{}}", f"{whole} -= {{}}"]).format(self.mixed(whole, self.shape)))
        return True

    def shifted(self):
        """The source and the target overlap."""
        if self.axis is not None and self.length > 1:
            step = self.rng.choice([1, self.length // 2])
            target, source = self.rng.sample([f"{step}:", f":{self.length - step}"], 2)
            new = self.p.bind(self.mixed(self.memory.at(), self.shape))
            source = self.rng.choice([self.along(source), f"{new}[{':, ' * self.axis}{source}]"])
            self.p.emit(f"{self.along(target)} {self.rng.choice(['=', '+='])} {source}")
            return True

    def mirrored(self):
        if self.axis is not None:
            is_square = len(self.shape) == 2 and self.shape[0] == self.shape[1]
            old = f"{self.memory.at()}.T" if is_square else self.along("::-1")
            self.p.emit(f"{self.memory.at()} = {self.mixed(old, self.shape)}")
            return True

    def place(self):
        """A position along the axis, static or not."""
        if self.rng.random() < 0.5:
            return str(self.rng.randrange(self.length))
        return self.p.bind(f"I.cast({self.value(INT, (), 1)} % 100, I.index) % {self.length}")

    def poked(self):
        if self.axis is not None:
            target, source = (self.memory.part(self.axis, self.place()) for _ in "ab")
            self.p.emit(f"{target.at()} = {self.mixed(source.at(), source.shape)}")
            return True

    def ranged(self):
        """A slice of runtime length."""
        if self.axis is not None:
            part = f"I.domain({self.place()} // 2, {self.place()} + 1)"
            self.p.emit(f"{self.along(part)} = {self.mixed(self.along(part), ())}")
            return True

    def key(self, places):
        return items(part.replace(":", "slice(None)") for part in self.memory.key(places))

    def scatter(self, combine):
        source = self.p.another(self.shape[1:], self.rng)
        shape = (source, *self.shape[1:])
        places = f"I.cast({self.value(INT, (source,), 1)} % 100, I.index) % {self.p.size(self.shape[0])}"
        value = self.value(shape=shape)
        value = f"I.cos({value})" if combine == "'mul'" and self.kind == FLOAT else value
        valid = self.value(BOOL, shape, 1) if self.rng.random() < 0.3 else True
        self.p.emit(f"I.scatter_reduce({self.memory.name}, {self.key(places)}, {value}, {combine}, {valid})")

    def scattered(self):
        if self.shape and self.shape[0] != RAGGED:
            combines = ["'add'", "'add'"]
            # All but sums are differentiated element by element, which is slow, and shares a tie in that order.
            if not self.p.differentiable or (self.p.is_small and not self.p.tied and self.p.may_read):
                combines += ["'max'", "'min'", "'mul'"]
            if self.kind == INT and self.p.is_small:
                combines.append("lambda a, b: a ^ b")
            self.scatter(self.rng.choice(combines))
            return True

    def gathering(self):
        """Parallel iterations add into the same places."""
        if self.shape and self.shape[0] != RAGGED and self.p.steps_left > 1:
            steps, i = min(self.p.sizes["K"], self.p.steps_left), self.p.fresh("i")
            others = [own for own in self.p.readable if own.name != self.memory.name]
            with self.p.block(f"for {i} in I.parallel({steps}):", counter=(i, "K"), steps=steps, readable=others):
                self.scatter("'add'")
            return True

    def grouped(self):
        """Ragged groups, some of them empty. Each sums its members, scales its own rows, or adds into theirs."""
        if not self.shape or RAGGED in self.shape or self.p.steps_left < 2:
            return False
        p, rest, way = self.p, self.shape[1:], self.rng.choice(["sums", "owns", "adds"])
        other = self.rng.choice([dim for dim in "MNK" if p.size(dim) <= p.size(p.another(rest, self.rng))] or ["B"])
        outer, inner = (self.shape[0], other) if way == "sums" else (other, self.shape[0])
        count, length, r, g = min(p.size(outer), p.steps_left), p.size(inner), p.fresh("r"), p.fresh("g")
        sizes = f"I.cast({self.value(INT, (outer,), 0)} % 100, I.i32)[:{count}] * 7 % {2 * length // count + 2}"
        offsets = f"I.pad(I.minimum(I.cumsum({sizes}, 0), {length}), ((1, 0),), 0)"
        order = f"I.cast({self.value(INT, (inner,), 0)} % 100, I.i32) % {length}" if self.rng.random() < 0.5 else None
        x, w = self.value(shape=(inner, *rest)), self.value(shape=(outer, *rest))
        p.emit(f"{r} = I.ragged(I.domain(0, {count}), I.domain(0, {length}), {offsets}, {order})")
        members = f"I.members({r}[{g}])"
        terms = f"{x}[{members}] * {w}[{g}]"
        total = f"I.cast(({terms}).sum(0), {p.dtype(INT)})" if self.kind == INT else f"({terms}).sum(0) / {length}"
        line = {
            "sums": f"{self.memory.at(g)} = {total}",
            "owns": f"{self.memory.at(f'{r}[{g}]')} = {terms}",
            "adds": f"I.scatter_reduce({self.memory.name}, {self.key(members)}, {terms}, 'add')",
        }[way]
        p.emit(f"for {g} in I.parallel({r}.outer):", f"    {line}")
        return True

    def permuted(self):
        if self.shape and self.shape[0] != RAGGED:
            length = self.p.size(self.shape[0])
            places = f"({self.p.bind(f'I.cast({self.value(INT, (), 1)} % 100, I.index)')} - {{}}) % {length}"
            key = self.key(places.format(f"I.indices(I.domain(0, {length}))"))
            value, valid = self.mixed(self.memory.at(), self.shape), self.value(BOOL, self.shape, 1)
            self.p.emit(f"I.scatter_unique({self.memory.name}, {key}, {value}, {valid})")
            return True

    def parallel(self):
        """Each iteration owns one slice. It may read any other memory."""
        if self.axis is not None and self.p.steps_left > 1:
            steps, i = min(self.length, self.p.steps_left), self.p.fresh("i")
            end = steps if self.rng.random() < 0.8 else f"I.minimum({self.place()} + I.cast(1, I.index), {steps})"
            own = self.memory.part(self.axis, i)
            readable = [own, *(other for other in self.p.readable if other.name != own.name)]
            scope = {"counter": (i, self.shape[self.axis]), "steps": steps, "readable": readable, "writable": [own]}
            with self.p.block(f"for {i} in I.parallel({end}):", **scope):
                self.p.emit(f"{own.at()} = {self.mixed(own.at(), own.shape)}")
                if self.rng.random() < 0.4:
                    self.inner()
            return True

    def ordered(self):
        """Each step reads what the one before it wrote."""
        if self.axis is not None and min(self.length, self.p.steps_left) > 1:
            steps, i = min(self.length, self.p.steps_left), self.p.fresh("i")
            end = steps if self.rng.random() < 0.6 else f"I.minimum({self.place()} + I.cast(1, I.index), {steps})"
            header = f"for {i} in {self.rng.choice(['I.domain', 'range'])}(1, {end}):"
            with self.p.block(header, counter=(i, self.shape[self.axis]), steps=steps):
                target, source = self.memory.part(self.axis, i), self.memory.part(self.axis, f"{i} - 1")
                self.p.emit(f"{target.at()} = {self.mixed(source.at(), source.shape)}")
                if self.rng.random() < 0.3:
                    self.inner()
            return True

    def guarded(self):
        with self.p.block(f"if {self.value(BOOL, (), 1)}:"):
            self.inner()
        if self.rng.random() < 0.5:
            with self.p.block("else:"):
                self.inner()
        return True

    def repeated(self):
        steps, i = min(3, self.p.steps_left, self.p.sizes["K"]), self.p.fresh("i")
        end = self.p.bind(f"I.cast({self.value(INT, (), 1)} % {steps + 1}, I.index)")
        if self.p.differentiable or self.rng.random() < 0.5:  # a read in a `while` has no derivative
            with self.p.block(f"for {i} in I.domain(0, {end}):", counter=(i, "K"), steps=steps):
                self.inner()
        else:
            self.p.emit(f"{i} = I.cast(0, I.index)")
            with self.p.block(f"while {i} < {end}:", counter=(i, "K"), steps=steps):
                self.inner()
                self.p.emit(f"{i} += 1")
        return True
