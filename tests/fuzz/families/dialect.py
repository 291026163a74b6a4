"""Nodes that use the dialect."""

from .aimed import AWKWARD, Aimed
from .builder import Builder, shifted
from .history import History


class Speaker(Builder):
    """Adds the dialect's functions and reductions to a family."""

    def node(self):
        readouts = self.sections["readout"]
        several = len(readouts) > 1 or self.chance(0.2)
        return super().node() | {"dialect": "recir-1"} | ({"readout": readouts} if several else {})

    def unary(self, x):
        forms = ["floor(3 * ({})) / 3", "detach({})", "atleast({}, 0.2)", "max({}, -inf)"]
        forms += ["sin({})", "cos(5 * ({}))", "log1p(abs({}))"] * self.rounding
        return self.rng.choice(forms).format(x) if self.chance(0.5) else super().unary(x)

    def total(self, index, body):
        forms = ["maxof({0}, {1})", "minof({0}, {1})", "argmax({0}, {1}) / size({0})"]
        # Rounding makes ties, which the first term wins.
        forms += ["maxof({0}, floor({1}))", "argmax({0}, -floor({1}))", "minof({0}, relu({1}))"]
        if self.chance(0.6):
            return super().total(index, body)
        return self.rng.choice(forms[:3] + forms).format(index, body)

    def looked_up(self, value, size):
        """Mostly in range, for a value of about -1 to 1."""
        place = f"at(({value} + 1) * {size / 2})"
        return self.rng.choice([place, place, f"{place} + 1", f"{place} % {size}", f"{place} / 2"])


class Dialect(Speaker, Aimed):
    """Computed subscripts, lookups, scalars, several outputs, and now and then no state."""

    COMPUTED = 0.3

    def choose_sizes(self):
        return self.pick(a=AWKWARD[:5], b=AWKWARD[:18], c=AWKWARD[1:12], d=(1, 2, 3, 4))

    def declare_tensors(self):
        states = super().declare_tensors()
        self.computed = self.COMPUTED * self.rng.choice((0.3, 1, 2))
        return states if self.chance(0.8) else []

    def axes(self, full=False):
        return [] if self.chance(0.1) else super().axes(full)

    def add_readout(self, pool):
        for _ in range(self.rng.choice((1, 1, 2, 3))):
            super().add_readout(pool)

    def leaf(self, scope, pool, free):
        self.pool = pool
        return super().leaf(scope, pool, free)

    def subscript(self, own, scope):
        if not self.chance(self.computed):
            return super().subscript(own, scope)
        rng, size = self.rng, self.sizes[own]
        if not scope or self.chance(0.2):
            value = rng.choice(self.pool)
            at = (Aimed.subscript(self, index, scope) for index in self.indices[value])
            place = self.looked_up(f"{value}[{','.join(at)}]", size)
            return f"{place} + {own}" if own in scope and self.chance(0.2) else place
        i, j = own if own in scope and self.chance(0.7) else rng.choice(scope), rng.choice(scope)
        n = rng.choice((2, 2, 3, 4, 8, 16))
        forms = [
            shifted(f"{i} + {j}", -rng.randint(0, 2)),
            shifted(f"{n} * {i} + {j}", -rng.randint(0, 2)),
            shifted(f"{i} - {rng.randint(1, 3)} * {j}", rng.randint(0, 3)),
            f"size({own}) - 1 - {i}",
            f"{n} * {i}",
            f"{i} * size({j}) + {j}",
            f"{i} / {n}",
            f"({i} - {j}) / {n}",
            f"{i} % {n}",
            f"{i} / {n} % {size}",
            f"({shifted(i, rng.randint(-3, 3))}) % {size}",
            f"(-{i} + {n} * {j}) % {size}",
        ]
        return rng.choice(forms)


class Far(Dialect):
    """Subscripts with large constants, and lookups far out of range."""

    COMPUTED = 0.45

    def large(self, bits=48):
        power = 2 ** self.rng.choice([n for n in (16, 24, 28, 29, 30, 31, 32, 33, 48) if n <= bits])
        return self.rng.choice((power, power, power - 1, power + 1, self.rng.randrange(1, power)))

    def looked_up(self, value, size):
        # A power of two times a multiple of another is 0 in 32 bits, and so in range.
        scale = self.rng.choice((3, 2**8, 2**22, 2**28, 2**29, 2**31))
        place, factor = f"at({scale} * floor(2 * {value}))", self.large(28)
        forms = [f"{n} * {place}" for n in (1, 16, 768, factor, -factor)]
        forms += [f"({factor} * {place}) % {size}", f"{place} / {factor}", f"{place} % {factor}"]
        return self.rng.choice([*forms, super().looked_up(value, size)])

    def subscript(self, own, scope):
        if not scope or not self.chance(self.computed):
            return super().subscript(own, scope)
        rng, size, a, b = self.rng, self.sizes[own], self.large(), self.large()
        i, j = own if own in scope and self.chance(0.7) else rng.choice(scope), rng.choice(scope)
        value = rng.choice(self.pool)
        place = self.looked_up(self.at(value, **dict.fromkeys(self.indices[value], 0)), size)
        forms = [
            f"({a} * {i}) % {size}",
            f"({a} * {i} - {b} * {j}) % {size + 1}",
            f"({a} * {i} + {j}) % {b} % {size}",
            f"({a} * {i} - {b}) / {a}",
            f"{a} * {i} / {b}",
            f"({i} - {j}) / {a} + {i}",
            f"({i} - 2) % {a} / {b}",
            f"{a} * {i} + {j}",
            f"{a} * ({i} / 2) - {a} * ({j} / 2) + {i}",
            f"{a} * ({i} % 3) + {j}",
            f"{place} + {i}",
            f"{place} + 9 * {i}",
            f"{place} - {i}",
            f"({place} + {i}) / 2",
        ]
        return rng.choice(forms)


class Scan(Dialect):
    """Inner recurrences, one after another and one inside another."""

    ODD_READS, COMPUTED = 0.1, 0.08

    def choose_sizes(self):
        n = self.rng.choice(AWKWARD[:13])
        return self.pick(f=(1, 2, 3, 5, 9, 17), g=(2, 3, 4), b=[n], c=(n, n, 3))

    def add_lets(self, pool):
        lets = super().add_lets(pool)[:1] if self.chance(0.5) else []
        for _ in range(self.rng.choice((1, 1, 2))):
            lets += self.add_scan([], pool + lets)
        return lets

    def add_readout(self, pool):
        super().add_readout([*pool, *self.last_scanned * 3])

    def add_scan(self, live, pool):
        """Returns its states and lets, which from then on have one more index."""
        rng, outside = self.rng, self.sections
        over = rng.choice([index for index in "ffg" if index not in live])
        self.sections = {"init": [], "let": [], "update": []}
        inner = [*live, over]

        states = [self.declare("s", self.axes()) for _ in range(rng.choice((1, 1, 2)))]
        for state in states:
            if self.chance(0.5):
                self.assign("init", state, self.tree([*live, *self.indices[state]], pool, 1))
        made = list(states)
        for _ in range(rng.randint(0, 2)):
            if not live and self.chance(0.25):
                made += self.add_scan(inner, pool + made)
            else:
                own = self.axes()
                made.append(self.new_let(own, self.body([*inner, *own], pool + made * 2)))
        for state in states:
            driven = self.body([*inner, *self.indices[state]], pool + made * 2)
            kept = self.carried(state) if self.chance(0.8) else self.number()
            self.assign("update", state, f"{kept} + 0.3 * {driven}")
        outside["let"].append({"over": over, "reverse": self.chance(0.4), **self.sections})
        self.sections = outside
        for name in made:
            self.indices[name].insert(0, over)
        self.made, self.last_scanned = [], made
        return made

    def axes(self, full=False):
        # A scan adds its own index to the tensors inside it.
        inside = "readout" not in self.sections
        return [index for index in super().axes(full) if not inside or index not in "fg"]


class Delay(Speaker, History):
    """Histories that are read at a stride, backwards or at a place that a signal gives."""

    def tap(self, along, length):
        forms = [f"2 * {along}", f"3 * {along} + 1", f"{length - 1} - {along}", f"{along} / 2"]
        return self.rng.choice(forms)

    def tapped(self, source, axis):
        if self.chance(0.6):
            return super().tapped(source, axis)
        others = {i: 0 for i in self.indices[source] if i not in self.channel}
        signal = self.at(next(iter(self.inputs)), **({"c": 0} if self.chance(0.5) else {}))
        return self.at(source, **others | {axis: self.looked_up(signal, self.sizes[axis])})


class Network(Speaker):
    """Layers as an importer writes them: convolutions, pooling, reshapes, softmax and lookups."""

    def build(self):
        rng = self.rng
        self.sizes = {}
        value = self.given(self.inputs, self.shuffled([self.index(4, 40), self.index(1, 17)]))
        layers = (self.convolved, self.convolved, self.pooled, self.reshaped, self.softmax)
        for _ in range(rng.randint(1, 4)):
            layer = rng.choice((*layers, self.embedded, self.delayed))
            value = layer(value, *self.shuffled(self.indices[value]))
            if self.chance(0.15):
                self.assign("readout", self.declare("y", self.indices[value]), self.aligned(value))
        scope = self.indices[value]
        self.assign("readout", self.declare("y", scope), self.unary(self.aligned(value)))
        return self.node()

    def index(self, least, most=0):
        name = f"i{len(self.sizes)}"
        self.sizes[name] = self.rng.randint(least, max(least, most))
        return name

    def window(self, along):
        """An index of places, one of taps, and the coordinate that the two give."""
        rng = self.rng
        taps, stride, dilation = self.index(1, 5), rng.choice((1, 1, 2, 3)), rng.choice((1, 1, 2))
        padding = rng.randint(0, self.sizes[taps] - 1)
        if self.chance(0.2):  # transposed: a coordinate between two strides is out of range
            place = self.index(min(40, self.sizes[along] * stride))
            at = f"({place} + {padding} - {taps})"
            return place, taps, f"{at} / {stride} + {at} % {stride} * size({along})"
        place = self.index(-(-self.sizes[along] // stride))
        return place, taps, f"{stride} * {place} + {dilation} * {taps} - {padding}"

    def convolved(self, value, along, channel):
        place, taps, at = self.window(along)
        out = self.index(1, 33) if self.chance(0.7) else channel
        weight = self.given(self.weights, self.shuffled(list(dict.fromkeys([out, channel, taps]))))
        body = f"sum({taps}, {self.aligned(weight)} * {self.at(value, **{along: at})})"
        body = body if out == channel else f"sum({channel}, {body}) / size({channel})"
        return self.new_let(self.shuffled([place, out]), body)

    def pooled(self, value, along, channel):
        place, taps, at = self.window(along)
        return self.new_let([channel, place], self.total(taps, self.at(value, **{along: at})))

    def reshaped(self, value, first, second):
        count = self.points([first, second])
        rows = self.index(self.rng.choice([n for n in range(1, 41) if count % n == 0]))
        columns = self.index(count // self.sizes[rows])
        flat = f"({rows} * size({columns}) + {columns})"
        at = {first: f"{flat} / size({second})", second: f"{flat} % size({second})"}
        return self.new_let([rows, columns], self.at(value, **at))

    def softmax(self, value, along, other):
        twin = self.index(self.sizes[along])
        most = self.new_let([other], f"maxof({twin}, {self.at(value, **{along: twin})})")
        below = f"{self.aligned(value)} - {self.aligned(most)}"
        share = self.new_let([other, along], f"exp({below})")
        whole = f"sum({twin}, {self.at(share, **{along: twin})})"
        return self.new_let(self.indices[value], f"{self.aligned(share)} / {whole}")

    def embedded(self, value, along, other):
        words = self.index(2, 70)
        table = self.given(self.weights, self.shuffled([words, other]))
        place = self.looked_up(self.at(value, **{other: 0}), self.sizes[words])
        return self.new_let(
            [along, other], f"{self.at(table, **{words: place})} + {self.aligned(value)}"
        )

    def delayed(self, value, *_):
        state = self.declare("s", self.indices[value])
        self.assign("update", state, self.aligned(value))
        return self.new_let(
            self.indices[value], self.binary(self.aligned(value), self.aligned(state))
        )
