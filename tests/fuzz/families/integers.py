"""Nodes in the second dialect: integers, guards, and caches with run-time extents."""

from .dialect import Dialect, Speaker

_WHOLE = (1, 2, 3, 7, 255, 2**21, 2**24 - 1, 2**24 + 1, 2**42 - 1, 2654435761, 2**63, 2**64 - 59)


class Typed(Speaker):
    def __init__(self, *args, **keywords):
        super().__init__(*args, **keywords)
        self.integers, self.guards = [], {}

    def node(self):
        added = {"dialect": "recir-2", "integers": self.integers, "guards": self.guards}
        return super().node() | added

    def integer(self, prefix, indices):
        self.integers.append(self.declare(prefix, indices))
        return self.integers[-1]


class Integers(Typed, Dialect):
    """Counters and hashes, which then feed a node of the dialect."""

    def add_lets(self, pool):
        rng = self.rng
        states = [self.integer("s", self.axes()) for _ in range(rng.randint(1, 2))]
        whole, floats = list(states), []
        if self.chance(0.3):
            self.add_scan(whole, pool)
        for _ in range(rng.randint(1, 3)):
            own = self.axes()
            body = self.whole(own, whole, pool, rng.choice((1, 2, 2, 3)))
            whole.append(self.integer("t", own))
            self.assign("let", whole[-1], body)
            floats.append(self.new_let(own, self.fraction(self.aligned(whole[-1]), own, pool)))
        for state in states:
            own = self.indices[state]
            if self.chance(0.5):
                self.assign("init", state, self.whole(own, [], [], 2))
            kept = rng.choice(("{} + 1 +", "{} * 6364136223846793005 +", "0 * {} -"))
            body = f"{kept.format(self.aligned(state))} ({self.whole(own, whole, pool, 2)})"
            self.assign("update", state, body)
        if self.chance(0.4):  # one that always holds
            own = self.indices[floats[0]]
            self.guards[self.new_let(own, f"where({self.aligned(floats[0])}, 1, 2)")] = "never"
        return floats + super().add_lets(pool + floats * 3)

    def add_scan(self, whole, pool):
        self.sizes["f"], state = self.rng.choice((2, 5)), self.integer("s", [])
        step = f"{state}[] = {state}[] * 31 + ({self.whole(['f'], whole, pool, 2)})"
        start = [f"{state}[] = {self.whole([], whole, pool, 1)}"] * self.chance(0.5)
        scan = {"over": "f", "reverse": self.chance(0.5), "init": start, "update": [step]}
        self.sections["let"].append(scan)
        self.indices[state] = ["f"]
        whole.append(state)

    def axes(self, full=False):
        return [index for index in super().axes(full) if index != "f"]

    def element(self, name, scope):
        at = (i if i in scope else self.rng.choice([*scope, "0"]) for i in self.indices[name])
        return f"{name}[{','.join(at)}]"

    def fraction(self, whole, scope, pool):
        table = self.rng.choice(pool)
        at = ",".join(f"at(mod({whole}, {self.sizes[i] + 1}))" for i in self.indices[table])
        forms = [f"float(mod({whole}, 17)) / 16", f"float({whole}) * 1e-19", f"{table}[{at}]"]
        return self.rng.choice([*forms, f"where({whole}, {self.element(table, scope)}, 0.5)"])

    def whole(self, scope, whole, pool, depth):
        rng = self.rng
        if not depth or self.chance(0.15):
            leaves = [f"int({rng.choice(_WHOLE)})", *(f"int({index})" for index in scope)]
            leaves += [self.element(name, scope) for name in whole * 2]
            for x in (self.element(rng.choice(pool), scope) for _ in pool[:1]):
                leaves += f"int({x} * {rng.choice((3, 1e9, 1e19))})", f"less({x}, 0.1)"
                leaves.append(f"equal(floor({x}), 0)")
            return rng.choice(leaves)
        free = [i for i in self.sizes if i not in scope and self.points([*scope, i]) < 2000]
        if free and self.chance(0.15):
            index, name = rng.choice(free), rng.choice(("sum", "maxof", "minof", "argmax"))
            total = f"{name}({index}, {self.whole([*scope, index], whole, pool, depth - 1)})"
            return f"int({total})" if name == "argmax" else total
        forms = [f"({{}} {sign} {{}})" for sign in "+-*/"] + ["-{}", "abs({})", "where({}, {}, {})"]
        names = ("mod", "max", "min", "less", "equal", "bitand", "bitor", "bitxor")
        forms += [f"{name}({{}}, {{}})" for name in names]
        forms += [f"({{}} / {rng.choice(_WHOLE)})", f"mod({{}}, {rng.choice(_WHOLE)})"] * 2
        form = rng.choice(forms)
        operands = (self.whole(scope, whole, pool, depth - 1) for _ in range(form.count("{}")))
        return form.format(*operands)


class Bytes(Typed):
    """Sums of products of small integers, as a quantised layer has, and arithmetic on those."""

    def build(self):
        rng = self.rng
        self.sizes = {"k": rng.choice((8, 9, 11, 32, 50, 131, 600)), "j": rng.choice((1, 1, 3))}
        self.sizes |= {"o": rng.choice((1, 2, 7, 33, 70)), "r": rng.choice((1, 1, 2, 5, 19))}
        x = self.given(self.inputs, self.shuffled(["r", "k"]))
        state = self.declare("s", ["r", "o"])
        low, high = rng.choice(((-255, 255), (0, 255), (-32768, 32767), (-3, 3), (-40000, 9)))
        values = self.clamped(f"{self.aligned(x)} + {self.at(state, o=0)}", low, high)
        if self.chance(0.6):
            self.assign("let", whole := self.integer("t", self.shuffled(["r", "k"])), values)
            values = self.at(whole, r=rng.choice(("r", "r + j - 1")))
        group = self.inputs if self.chance(0.2) else self.weights
        matrix = self.aligned(self.given(group, self.shuffled(["o", "k", "j"])))
        codes = self.clamped(matrix, *rng.choice(((-128, 127), (0, 255), (-8, 7), (-200, 200))))
        total = f"sum(j, sum(k, {' * '.join(self.shuffled([values, codes]))}))"
        if self.chance(0.5):
            total += f" - {rng.choice((3, 128, 70000))} * sum(j, sum(k, {values}))"
        self.assign("let", sums := self.integer("t", ["r", "o"]), total)
        forms = (
            "{}",
            "mod({}, 1001)",
            "{} / 7",
            "max({}, 5)",
            "{0} * less({0}, -{0})",
            "{0} * {0}",
        )
        result = f"float({rng.choice(forms).format(self.aligned(sums))})"
        self.assign("update", state, f"{result} / (1 + abs({result}))")
        self.assign("readout", self.declare("y", self.shuffled(["r", "o"])), result)
        return self.node()

    def clamped(self, value, low, high):
        return f"int(max(min(({value}) * {high - low}, {high}), {low}))"


class Cache(Typed):
    """Rows are written at a position, and reductions run over those before it."""

    def build(self):
        rng = self.rng
        self.sizes = {"t": rng.choice((3, 17, 40, 64, 100, 300)), "h": rng.choice((1, 2, 5))}
        self.sizes["d"] = rng.choice((1, 4, 9, 32, 40))
        x = self.aligned(self.given(self.inputs, self.shuffled(["h", "d"])))
        position = self.aligned(self.integer("s", []))
        moves = ("{} + 1", "{} + 1", "{} + 3", "mod({} + 7, size(t) + 2)", "{} - 1")
        self.assign("update", self.integers[-1], rng.choice(moves).format(position))
        wild = f"{self.at(next(iter(self.inputs)), h=0, d=0)} * size(t)"
        place = rng.choice((position, position, f"mod({position}, size(t))", f"int({wild})"))
        inside = rng.choice((f"less(t, {position})", f"less(t, {position} + 1)", f"{wild} - t"))
        caches = [self.declare("s", self.shuffled(["t", "h", "d"])) for _ in range(2)]
        for cache in caches:
            row, old = self.unary(x), self.aligned(cache)
            self.assign("update", cache, f"where(equal(t, {place}), {row}, {old})")
            if self.chance(0.7):
                self.assign("init", cache, "0")
        keys, values = map(self.aligned, caches)
        scores = self.aligned(self.new_let(self.shuffled(["h", "t"]), f"sum(d, {x} * {keys})"))
        name, identity = rng.choice((("maxof", "-inf"), ("minof", "inf"), ("maxof", "-9")))
        best = self.new_let(["h"], f"max({name}(t, where({inside}, {scores}, {identity})), -9)")
        shares = self.new_let(["h", "t"], self.unary(f"{scores} - min({self.aligned(best)}, 9)"))
        terms = f"{self.aligned(shares)} * {values}"
        mixed = f"sum(t, where({inside}, {terms}, {rng.choice(('0', '0', '-0', '0.01'))}))"
        if self.chance(0.5):  # or else it sees the caches after the token
            mixed = self.aligned(self.new_let(self.shuffled(["h", "d"]), mixed))
        self.assign("readout", self.declare("y", ["h", "d"]), mixed)
        if self.chance(0.2):
            self.assign("readout", self.declare("y", ["t"]), self.at(shares, h=0))
        return self.node()
