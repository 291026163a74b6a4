"""Nodes of one loose form, whose sizes and reads each suit one pass."""

from .builder import Builder, shifted

AWKWARD = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33, 47, 49, 63, 65, 97, 129)


class Aimed(Builder):
    ODD_READS = 0.2  # the share of subscripts that are shifted, fixed or along another index
    DRIFT = 0.2  # the share of its axes along which a state moves

    def choose_sizes(self):
        raise NotImplementedError

    def build(self):
        rng = self.rng
        self.sizes = self.choose_sizes()
        self.odd = self.ODD_READS * rng.choice((0, 0.5, 1, 2))
        self.made = []
        self.states = self.declare_tensors()
        given = [*self.weights, *self.inputs]
        for state in self.states:
            if self.chance(0.25):
                self.assign("init", state, self.tree(self.indices[state], list(self.weights), 1))
        lets = self.add_lets([*given, *self.states])
        # States that read no other state can be tiled in time.
        others = [] if self.chance(0.5) else self.states
        for state in self.states:
            scope = self.indices[state]
            driven = self.driven(scope, f"0.3 * {self.body(scope, [*others, *given, *lets])}")
            replaced = self.tree(scope, [*given, *lets, *self.states], rng.randint(0, 1))
            body = f"{self.carried(state)} + {driven}" if self.chance(0.8) else replaced
            self.assign("update", state, self.bounded(body))
        self.add_readout([*given, *lets, *self.states])
        return self.node()

    def declare_tensors(self):
        for group in self.inputs, self.weights:
            for _ in range(self.rng.randint(1, 3)):
                self.given(group, self.axes())
        count = self.rng.choice((1, 1, 2, 2, 3))
        return [self.declare("s", self.axes(full=not k)) for k in range(count)]

    def add_lets(self, pool):
        lets = []
        for _ in range(self.rng.randint(0, 3)):
            scope = self.axes()
            lets.append(self.new_let(scope, self.driven(scope, self.body(scope, pool + lets))))
        return lets

    def add_readout(self, pool):
        scope = self.axes()
        seen = self.tree(scope, self.states or pool, 0)
        body = f"{seen} + {self.body(scope, pool)}" if self.chance(0.75) else seen
        self.assign("readout", self.declare("y", scope), body)

    def axes(self, full=False):
        names = list(self.sizes)
        chosen = [i for i in names if self.chance(0.9 if full else 0.55)]
        return self.arranged(chosen or [self.rng.choice(names)])

    def arranged(self, axes):
        return self.shuffled(axes)

    def driven(self, scope, body):
        return body

    def carried(self, state):
        """What an update keeps of its own state, which decides whether it can work in place."""
        rng = self.rng
        ways = {i: rng.choice((-1, 1)) for i in self.indices[state]}
        drift = self.DRIFT * rng.choice((0, 1, 1))

        def moved(index):
            way = ways[index] if self.chance(0.92) else -ways[index]
            return shifted(index, way * rng.choice((1, 1, 1, 2, 3, 8, 17, 33)) * self.chance(drift))

        reads = (self.at(state, **{i: moved(i) for i in ways}) for _ in range(rng.randint(1, 2)))
        return " + ".join(f"0.4 * {read}" for read in reads)

    def body(self, scope, pool):
        return self.tree(scope, pool, self.rng.randint(0, 2))

    def tree(self, scope, pool, depth):
        """Some parts come twice, for the passes that share them."""
        again = [e for live, read, e in self.made if live == set(scope) and read <= set(pool)]
        repeat = again and self.chance(0.15)
        text = self.rng.choice(again) if repeat else f"({self.fresh(scope, pool, depth)})"
        self.made.append((set(scope), set(pool), text))
        return text

    def fresh(self, scope, pool, depth):
        def operand(scope=scope):
            return self.tree(scope, pool, depth - 1)

        rng, roll = self.rng, self.rng.random()
        free = [i for i in self.sizes if i not in scope]
        if depth <= 0:
            return self.leaf(scope, pool, free)
        if roll < 0.15 and free:
            index = rng.choice(free)
            return self.total(index, operand([*scope, index]))
        if roll < 0.22 and scope:
            index = rng.choice(scope)
            return f"where({index} - {rng.randrange(self.sizes[index])}, {operand()}, {operand()})"
        if roll < 0.26:
            return f"where({operand()}, {operand()}, {operand()})"
        return self.binary(operand(), operand()) if roll < 0.85 else self.unary(operand())

    def leaf(self, scope, pool, free):
        rng = self.rng
        if self.chance(0.1):
            return rng.choice([self.number(), *(f"0.01 * {index}" for index in scope[:1])])
        fitting = [name for name in pool if set(self.indices[name]) <= set(scope)]
        name = rng.choice([*fitting * 3, *pool[-2:], rng.choice(pool)])
        summed = [i for i in self.indices[name] if i in free][:2] * self.chance(0.6)
        text = self.read(name, [*scope, *summed])
        for k, index in enumerate(summed):
            text = self.total(index, f"{text} * {self.read(rng.choice(pool), scope + summed[k:])}")
        return text

    def read(self, name, scope):
        return f"{name}[{','.join(self.subscript(i, scope) for i in self.indices[name])}]"

    def subscript(self, own, scope):
        rng, size = self.rng, self.sizes[own]
        twins = [i for i in scope if self.sizes[i] == size]
        index = own if own in scope else rng.choice(twins or [*scope[:2], None, None, None])
        offset = 0
        if scope and self.chance(self.odd):
            index = rng.choice([index] * 3 + [rng.choice(twins or scope), rng.choice(scope), None])
            offset = rng.choice((0, 1, 1, -1, -1, 2, -2, 7, -8, 16, -17, size - 1, 1 - size))
        if index is None:
            return str(rng.choice((0, size - 1, rng.randrange(size + self.chance(self.odd)))))
        return shifted(index, offset)

    def pick(self, **options):
        return {index: self.rng.choice(sizes) for index, sizes in options.items()}


class Shift(Aimed):
    """States that move along their axes."""

    DRIFT = 0.6

    def choose_sizes(self):
        return self.pick(a=AWKWARD[:9], b=AWKWARD, c=AWKWARD[:5])


class Twins(Aimed):
    """Indices of one size, which a pass may take for each other."""

    def choose_sizes(self):
        n = self.rng.choice(AWKWARD[1:16])
        return self.pick(a=[n], b=[n], c=(n, n + 1, n - 1, 3) if n < 20 else [2], d=(1, 2, 3))


class Merge(Aimed):
    """Two indices that nearly always stay side by side."""

    ODD_READS, DRIFT = 0.02, 0.05

    def choose_sizes(self):
        return self.pick(a=(2, 3, 5), b=(2, 3, 7, 17), c=(2, 3, 5, 16), d=(1, 3, 4))

    def arranged(self, axes):
        paired = {"b", "c"} & set(axes) and self.chance(0.95)
        return sorted({*axes, "b", "c"}) if paired else self.shuffled(axes)


class Matvec(Aimed):
    """Products with a weight, which tokens and streams can share."""

    ODD_READS = 0.08

    def choose_sizes(self):
        n = self.rng.choice(AWKWARD[9:18])
        return self.pick(a=(1, 2, 3), b=[n], c=(n, n, 19, 40))

    def declare_tensors(self):
        self.matrix = self.given(self.weights, list(self.rng.choice(("abc", "bc", "cb"))))
        state = self.declare("s", list(self.rng.choice(("b", "ab"))))
        self.vectors = [self.given(self.inputs, ["c"]), state]
        return [state, *super().declare_tensors()[1:]]

    def driven(self, scope, body):
        if "b" not in scope or "c" in scope:
            return body
        vector = self.read(self.rng.choice(self.vectors), ["c", *scope[:-1]])
        return f"{body} + 0.1 * sum(c, {self.read(self.matrix, [*scope, 'c'])} * {vector})"


class Heads(Aimed):
    """A leading index that threads can share."""

    ODD_READS = 0.08

    def choose_sizes(self):
        n = self.rng.choice(AWKWARD[1:16])
        return self.pick(a=(2, 3, 5, 7), b=[n], c=AWKWARD[3:18], d=[n if n < 10 else 2])

    def arranged(self, axes):
        axes = self.shuffled(axes)
        return ["a", *(i for i in axes if i != "a")] if self.chance(0.8) else axes


class Big(Heads):
    """States that are tiled, and lets that are recomputed."""

    def choose_sizes(self):
        return self.pick(a=(2, 3, 5), b=(17, 48, 65, 100), c=(49, 64, 65, 130))


class Deep(Aimed):
    """More loops than a nest may have."""

    ODD_READS, DRIFT = 0.04, 0.08

    def choose_sizes(self):
        depth = self.rng.randint(5, 13)
        return self.pick(**{f"i{k}": (2, 2, 2, 2, 1, 3 if k < 3 else 2) for k in range(depth)})


class Tails(Aimed):
    """Every length of a last, partial vector."""

    def choose_sizes(self):
        return self.pick(a=AWKWARD[:5], b=range(1, 301), c=range(1, 10))
