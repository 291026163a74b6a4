"""Seeded random valid nodes, with data, for property tests.

Half are like real cells, so that fusion, in-place updates and tiling apply. The others read
anything from anywhere.
"""

import math
import random

import numpy as np

SIZES = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 100, 130)
SMOOTH_SIZES = SIZES[:7]
# Zero, two subnormals, the smallest normal, one, the largest number, infinity and NaN.
_MAGNITUDES = (0, 1, 0x12345, 0x00800000, 0x3F800000, 0x7F7FFFFF, 0x7F800000, 0x7FC00000)
SPECIALS = np.uint32([bits | sign for bits in _MAGNITUDES for sign in (0, 1 << 31)]).view("f4")
NUMBERS = ("0.5", "0.1", "1", "2", "0.75", "3", "1.5E-1", ".3", "pi")
SPECIAL_NUMBERS = ("0", "-0", "1e-40", "1e30", "16777216")
MAX_POINTS = 6000  # of one target times its sums; with the operations, about 200,000 a token


def random_case(seed, rounding=False, special=True, smooth=False):
    """A node, its weights by tensor name, and its inputs as a list of `[T, w]` arrays.

    `rounding` allows exp and its kin. `special` puts NaN, infinities, zeros and subnormals into a
    third of the cases. `smooth` gives small, well-conditioned nodes for gradient checks.
    """
    rng = random.Random(seed)
    special = special and not smooth and rng.random() < 1 / 3
    builder = (_CellBuilder if rng.random() < 0.5 else _WildBuilder)(rng, rounding, special, smooth)
    node = builder.build()
    data = np.random.default_rng(rng.getrandbits(64))

    def draw(*shape):
        values = data.uniform(-1, 1, shape).astype(np.float32)
        if special and data.random() < 0.5:
            chosen = data.random(shape) < data.choice([0.02, 0.3])
            values[chosen] = data.choice(SPECIALS, chosen.sum())
        return values

    tokens = rng.choice((2, 3, 5) if smooth else (1, 2, 3, 4, 5, 9, 19))
    weights = {tensor: draw(*builder.shape(name)) for name, tensor in builder.weights.items()}
    values = {v: draw(tokens, math.prod(builder.shape(n))) for n, v in builder.inputs.items()}
    return node, weights, [values[value] for value in node["in"]]


class _Builder:
    def __init__(self, rng, rounding, special, smooth):
        self.rng, self.rounding, self.special, self.smooth = rng, rounding, special, smooth
        self.max_points = 200 if smooth else MAX_POINTS
        self.sizes = {}
        self.indices = {}  # of every tensor
        self.inputs, self.weights = {}, {}  # local name to outer name
        self.sections = {"init": [], "let": [], "update": [], "readout": []}

    def shape(self, name):
        return [self.sizes[index] for index in self.indices[name]]

    def points(self, indices):
        return math.prod(self.sizes[index] for index in indices)

    def size(self):
        return self.rng.choice(SMOOTH_SIZES if self.smooth else SIZES)

    def chance(self, probability):
        return self.rng.random() < probability

    def declare(self, prefix, indices):
        name = f"{prefix}{len(self.indices)}"
        self.indices[name] = list(indices)
        return name

    def given(self, group, indices):
        """A new input or weight; now and then it shares its data with an earlier one."""
        name = self.declare("x" if group is self.inputs else "w", indices)
        twins = [
            other for other in group if self.points(self.indices[other]) == self.points(indices)
        ]
        shared = twins and self.chance(0.1)
        group[name] = group[self.rng.choice(twins)] if shared else f"{name}_data"
        return name

    def aligned(self, name):
        return f"{name}[{','.join(self.indices[name])}]"

    def assign(self, section, name, body):
        self.sections[section].append(f"{self.aligned(name)} = {body}")

    def number(self):
        return self.rng.choice(SPECIAL_NUMBERS if self.special and self.chance(0.2) else NUMBERS)

    def total(self, index, body):
        """A sum, scaled in most nodes so that the state stays finite."""
        scaled = self.smooth or self.chance(0.7)
        return f"sum({index}, {body})" + (f" * {1 / self.sizes[index]:.3g}" if scaled else "")

    def unary(self, x):
        forms = ["-({})", "abs({})", "relu({})", "sqrt(abs({}) + 0.5)"]
        if self.rounding:
            forms += ["tanh({})", "sigmoid({})", "erf({})", "exp(-abs({}))", "log(1 + ({})^2)"]
            forms += ["(1 + abs({}))^-0.7", "1.5^tanh({})"]
        if self.special:
            forms += ["sqrt({})", *(["log({})", "exp({})", "({})^3"] if self.rounding else [])]
        return self.rng.choice(forms).format(x)

    def binary(self, a, b):
        forms = ["({} + {})", "({} - {})", "{} * {}"] * 3
        forms += ["max({}, {})", "min({}, {})", "{} / (1 + abs({}))"]
        if self.special:
            forms += ["{} / {}", *(["({})^({})"] if self.rounding else [])]
        return self.rng.choice(forms).format(a, b)

    def bounded(self, body):
        if not self.smooth:
            return body
        return f"tanh({body})" if self.rounding else f"({body}) / (2 + abs({body}))"

    def node(self):
        return {
            "op": "recurrence",
            "in": list(self.inputs.values()),
            "state": "slot",
            "out": "out",
            "index": self.sizes,
            "inputs": [self.aligned(name) for name in self.inputs],
            "weights": {self.aligned(name): tensor for name, tensor in self.weights.items()},
            **self.sections,
            "readout": self.sections["readout"][0],
        }


class _WildBuilder(_Builder):
    def build(self):
        rng = self.rng
        for name in "ijklm"[: rng.randint(1, 5)]:
            repeats = self.sizes and self.chance(0.35)
            self.sizes[name] = rng.choice(list(self.sizes.values())) if repeats else self.size()
        for group, least in (self.inputs, 1), (self.weights, 0):
            for _ in range(rng.randint(least, 3)):
                self.given(group, self.some_indices(repeats=self.chance(0.15)))
        states = [self.declare("s", self.some_indices()) for _ in range(rng.randint(1, 3))]
        for state in states:
            if self.chance(0.4):
                self.assign("init", state, self.body(state, list(self.weights)))
        readable = [*self.inputs, *self.weights, *states]
        for _ in range(rng.randint(0, 3)):
            let = self.declare("t", self.some_indices())
            self.assign("let", let, self.body(let, readable))
            readable += [let, let]
        for state in states:
            driven = self.read(self.indices[state], list(self.inputs))
            body = self.binary(self.body(state, [*readable, state]), driven)
            self.assign("update", state, self.bounded(body))
        out = self.declare("y", self.some_indices())
        seen = self.read(self.indices[out], states)
        self.assign("readout", out, self.binary(self.body(out, readable + states), seen))
        return self.node()

    def some_indices(self, repeats=False):
        names, count = list(self.sizes), self.rng.choice((1, 1, 2, 2, 3))
        if repeats:
            chosen = self.rng.choices(names, k=count)
        else:
            chosen = self.rng.sample(names, min(count, len(names)))
        while self.points(chosen) > self.max_points:
            chosen.pop()
        return chosen

    def body(self, target, readable):
        return self.expression(self.indices[target], readable, self.rng.randint(1, 4))

    def expression(self, live, readable, depth):
        def operand(live=live):
            return self.expression(live, readable, depth - self.rng.choice((1, 1, 2)))

        roll = self.rng.random()
        if depth <= 0:
            if roll < 0.8 and readable:
                return self.read(live, readable)
            return f"({self.rng.choice(live)} * 0.125)" if roll > 0.93 else self.number()
        free = [
            i for i in self.sizes if i not in live and self.points([*live, i]) <= self.max_points
        ]
        if roll < 0.3 and free:
            index = self.rng.choice(free)
            return self.total(index, operand([*live, index]))
        if roll < 0.75:
            return self.binary(operand(), operand())
        if roll < 0.88:
            return self.unary(operand())
        a, b = self.rng.choice(live), self.rng.choice(live)
        by_index = self.rng.choice([a, f"{a} - 1.5", f"2.5 - {a}", f"abs({a} - {b})"])
        return f"where({by_index if self.chance(0.5) else operand()}, {operand()}, {operand()})"

    def read(self, live, readable):
        name = self.rng.choice(readable)
        return f"{name}[{','.join(self.subscript(live, index) for index in self.indices[name])}]"

    def subscript(self, live, declared):
        size = self.sizes[declared]
        if self.chance(0.12):
            return str(self.rng.choice((0, 0, size - 1, size // 2, size)))
        index = declared if declared in live and self.chance(0.75) else self.rng.choice(live)
        if self.chance(0.75):
            return index
        return f"{index} {self.rng.choice('+-')} {self.rng.choice((1, 1, 1, 2, 3, 8, size))}"


class _CellBuilder(_Builder):
    """A matrix state over (d, e) or a dense vector state over (e, f), maybe for each head h."""

    def build(self):
        rng = self.rng
        dense = self.chance(0.35)
        while not self.sizes or self.largest(dense) > self.max_points * 3:
            self.sizes = {"h": rng.choice((1, 2, 3, 5, self.size())), "d": self.size()}
            self.sizes["e"] = self.size()
        self.head = ["h"] if self.chance(0.7) else []
        if not self.head:
            del self.sizes["h"]
        self.vectors = []
        self.vectors.append(self.given(self.inputs, [*self.head, "e"]))
        states = self.dense_cell() if dense else self.matrix_cell()
        for state in states:
            if self.chance(0.3):
                start = self.aligned(self.given(self.weights, self.indices[state][-2:]))
                self.assign("init", state, self.binary(start, self.number()))
        return self.node()

    def largest(self, dense):
        h, d, e = self.sizes.values()
        return h * e * (max(d, e) * 3 if dense else d)

    def read(self, name):
        """Aligned, but for a rare shift or fixed element that must stop an optimisation."""
        subscripts = list(self.indices[name])
        if self.chance(0.05):
            axis = self.rng.randrange(len(subscripts))
            subscripts[axis] = self.rng.choice(["{} + 1", "{} - 1", "0"]).format(subscripts[axis])
        return f"{name}[{','.join(subscripts)}]"

    def factor(self, *axes):
        """An input, a weight or an earlier let, over `axes` and perhaps the head."""
        indices = [*(self.head if self.chance(0.85) else []), *axes] or self.head
        if not indices:
            return self.number()
        known = [name for name in self.vectors if self.indices[name] == indices]
        if known and self.chance(0.5):
            name = self.rng.choice(known)
        else:
            name = self.given(self.weights if self.chance(0.3) else self.inputs, indices)
            self.vectors.append(name)
        value = self.unary(self.read(name)) if self.chance(0.25) else self.read(name)
        return self.let(indices, value, reusable=True) if self.chance(0.15) else value

    def let(self, indices, body, reusable=False):
        name = self.declare("t", indices)
        self.assign("let", name, body)
        if reusable:
            self.vectors.append(name)
        return self.read(name)

    def weight(self, *indices):
        return self.read(self.given(self.weights, self.shuffled(indices)))

    def shuffled(self, indices):
        return self.rng.sample(indices, len(indices)) if self.chance(0.4) else list(indices)

    def matrix_cell(self):
        by_value, by_both = [*self.head, "e"], [*self.head, "d", "e"]
        states = [self.declare("s", self.shuffled(by_both))]
        decay = self.factor(*self.rng.choice([(), ("d",), ("e",)]))
        if self.chance(0.25):
            decay = self.unary(f"{decay} * {self.weight('d', 'e')}")
        kept, key, value = f"{decay} * {self.read(states[0])}", self.factor("d"), self.factor("e")
        if self.chance(0.4):
            kept = self.let(self.shuffled(by_both), kept)
        if self.chance(0.45):
            source = kept if self.chance(0.6) else self.read(states[0])
            value = self.let(by_value, f"{value} - {self.total('d', f'{source} * {key}')}")
        early = self.chance(0.2) and self.let(by_value, self.total("d", f"{key} * {kept}"))
        self.assign("update", states[0], self.bounded(f"{kept} + {key} * {value}"))

        over, along = ("d", "e") if early or self.chance(0.8) else ("e", "d")
        query = self.factor(over)
        result = early or self.total(over, f"{query} * {self.read(states[0])}")
        if self.chance(0.3):
            states.append(self.declare("s", [*self.head, over]))
            self.assign("update", states[1], f"{self.read(states[1])} * 0.5 + {self.factor(over)}")
            norm = self.total(over, f"{query} * {self.read(states[1])}")
            result = f"{result} / (1 + abs({norm}))"
        if self.chance(0.4):
            result = self.binary(result, self.factor(along))
        self.assign("readout", self.declare("y", self.shuffled([*self.head, along])), result)
        return states

    def dense_cell(self):
        self.sizes |= {"f": self.sizes["e"], "g": self.rng.randint(1, 3)}
        by_unit = [*self.head, "e"]
        states = [self.declare("s", by_unit) for _ in range(self.rng.randint(1, 2))]
        own = self.head if self.chance(0.5) else []
        driven = self.total("d", f"{self.weight(*own, 'g', 'e', 'd')} * {self.factor('d')}")
        previous = f"{states[0]}[{','.join([*self.head, 'f'])}]"
        fed_back = self.total("f", f"{self.weight(*own, 'g', 'e', 'f')} * {previous}")
        parts = [driven, self.weight("g", "e"), *([fed_back] if self.chance(0.8) else [])]
        gates = self.declare("t", [*self.head, "g", "e"])
        self.assign("let", gates, " + ".join(self.shuffled(parts)))

        def gate():
            number = str(self.rng.randrange(self.sizes["g"]))
            return self.unary(f"{gates}[{','.join([*self.head, number, 'e'])}]")

        for state in states:
            mixed = f"{self.factor('e')} * {self.read(self.rng.choice(states))}"
            mixed = self.let(by_unit, mixed) if self.chance(0.3) else mixed
            self.assign("update", state, self.bounded(self.binary(f"({mixed} + {gate()})", gate())))
        result, along = self.read(states[-1]), "e"
        if self.chance(0.3):
            result, along = self.total("e", f"{self.weight('d', 'e')} * {result}"), "d"
        self.assign("readout", self.declare("y", [*self.head, along]), result)
        return states
