"""Grids whose points read their neighbours, and states that take each other's place."""

from .builder import Builder, shifted


class Stencil(Builder):
    def build(self):
        rng = self.rng
        rank = rng.choice((1, 2, 2, 3))
        sizes = ((3, 17, 64, 100, 301), (2, 3, 5, 16, 17, 33, 65), (2, 3, 5, 9, 18))[rank - 1]
        self.sizes = {index: rng.choice(sizes) for index in "ijk"[:rank]}
        grid = list(self.sizes)
        force = self.aligned(self.given(self.inputs, rng.sample(grid, rng.randint(1, rank))))
        fields = [self.declare("s", self.shuffled(grid)) for _ in range(rng.randint(1, 3))]
        pool = [*fields, *(self.given(self.inputs, grid) for _ in range(self.chance(0.3)))]
        for _ in range(rng.choice((0, 0, 1, 2))):
            pool.append(self.new_let(self.shuffled(grid), self.neighbours(pool)))
        for number, field in enumerate(fields):
            if self.chance(0.25):
                self.assign("init", field, self.aligned(self.given(self.weights, grid)))
            # The first one may be a copy too, which closes a ring of states.
            if len(fields) > 1 and self.chance(0.7 if number else 0.1):
                body = self.aligned(rng.choice([fields[number - 1]] * 4 + [fields[0], pool[-1]]))
            else:
                body = f"{self.neighbours(pool)} - 0.3 * {self.aligned(fields[-1])} + {force}"
            self.assign("update", field, body)
        seen = f"{self.neighbours(pool)} + {self.aligned(rng.choice(fields))} * {force}"
        out = rng.sample(grid, rng.randint(1, rank))
        for index in grid:
            seen = seen if index in out else self.total(index, seen)
        self.assign("readout", self.declare("y", out), seen)
        return self.node()

    def neighbours(self, pool):
        rng, source = self.rng, self.rng.choice(pool)
        reach = rng.choice(((-1, 0, 1), (-1, 0, 1), (-2, -1, 0, 1, 2), (0, 1), (-17, 0, 5)))
        reads = [
            self.at(source, **{i: shifted(i, rng.choice(reach)) for i in self.sizes})
            for _ in range(rng.randint(2, 5))
        ]
        total = f"({' + '.join(reads)}) * {0.6 / len(reads):.2g}"
        if self.chance(0.2):
            index = rng.choice(list(self.sizes))
            return f"where({index} * ({self.sizes[index] - 1} - {index}), {total}, {reads[0]})"
        if self.chance(0.3):
            return f"{total} * {self.aligned(self.given(self.weights, list(self.sizes)[-2:]))}"
        return self.unary(total) if self.chance(0.2) else total
