"""Chains of large products, which are tiled, shared among threads and read from narrow weights."""

from .builder import Builder

# Multiples of 32 can be quantised, and those of 256 as K-quants.
WIDTHS = (7, 32, 33, 64, 96, 100, 129, 160, 256, 256, 300, 512, 544, 1024)


class Product(Builder):
    def build(self):
        rng = self.rng
        self.sizes = {"m": rng.choice(WIDTHS), "r": rng.choice((2, 3, 4, 7, 13))}
        self.rows = ["r"] * self.chance(0.3)
        along = "m"
        value = self.given(self.inputs, [*self.rows, along])
        states = []
        for number in range(rng.randint(1, 3)):
            out, twin = f"o{number}", f"p{number}"
            room = 300_000 // (self.sizes[along] * self.points(self.rows))
            fitting = [width for width in WIDTHS if width <= min(room, 300)]
            self.sizes[out] = self.sizes[twin] = rng.choice(fitting)
            body = self.product(out, along, self.aligned(value))
            if self.chance(0.4):
                body += f" + {self.aligned(self.given(self.weights, [out]))}"
            if self.chance(0.5) or not states:
                states.append(self.declare("s", [*self.rows, out]))
                kept = self.aligned(states[-1])
                if self.chance(0.5):
                    kept = self.product(out, twin, self.at(states[-1], **{out: twin}))
                body += f" + 0.5 * {kept}"
                value = self.new_let([*self.rows, out], body)
                self.assign("update", states[-1], self.aligned(value))
            else:
                value = self.new_let(self.shuffled([*self.rows, out]), self.unary(body))
            along = out
        source = states[-1] if along in self.indices[states[-1]] else value
        if self.chance(0.5):
            body, along = self.product("m", along, self.aligned(source)), "m"
        else:
            body = self.aligned(source)
        self.assign("readout", self.declare("y", self.shuffled([*self.rows, along])), body)
        return self.node()

    def product(self, out, along, vector):
        """The matrix is a weight, or else it comes with each token."""
        group = self.inputs if self.points([out, along]) < 20_000 and self.chance(0.2) else None
        indices = self.shuffled([*self.rows * self.chance(0.2), out, along])
        matrix = self.aligned(self.given(group or self.weights, indices))
        if self.chance(0.1):
            matrix = self.unary(matrix)
        term = " * ".join(self.shuffled([matrix, vector]))
        return f"sum({along}, {term}) * {self.sizes[along] ** -0.5:.3g}"
