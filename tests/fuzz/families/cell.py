"""Nodes like real cells, so that fusion, in-place updates and tiling apply."""

from .builder import Builder


class Cell(Builder):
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
        name = self.new_let(indices, body)
        if reusable:
            self.vectors.append(name)
        return self.read(name)

    def weight(self, *indices):
        return self.read(self.given(self.weights, self.shuffled(indices)))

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
