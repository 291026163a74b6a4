"""Nodes that read anything from anywhere."""

from .builder import Builder


class Wild(Builder):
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
