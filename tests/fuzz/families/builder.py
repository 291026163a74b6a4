"""What every family of nodes is written with."""

import math

SIZES = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 100, 130)
SMOOTH_SIZES = SIZES[:7]
NUMBERS = ("0.5", "0.1", "1", "2", "0.75", "3", "1.5E-1", ".3", "pi")
SPECIAL_NUMBERS = ("0", "-0", "1e-40", "1e30", "16777216")
MAX_POINTS = 6000  # of one target times its sums; with the operations, about 200,000 a token


def shifted(index, offset):
    return f"{index} {'-' if offset < 0 else '+'} {abs(offset)}" if offset else index


class Builder:
    """`rounding` allows exp and its kin, and `special` what overflows or is not a number.
    `smooth` gives small, well-conditioned nodes.
    """

    def __init__(self, rng, rounding=False, special=False, smooth=False):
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

    def shuffled(self, indices):
        return self.rng.sample(indices, len(indices)) if self.chance(0.4) else list(indices)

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

    def at(self, name, **subscripts):
        """A read that is aligned but for the indices given."""
        return f"{name}[{','.join(str(subscripts.get(i, i)) for i in self.indices[name])}]"

    def assign(self, section, name, body):
        self.sections[section].append(f"{self.aligned(name)} = {body}")

    def new_let(self, indices, body):
        name = self.declare("t", indices)
        self.assign("let", name, body)
        return name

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
        tensors = list(self.weights.values())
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
            # Tied weights may read their tensor in different shapes.
            "_quiet": [name for name, tensor in self.weights.items() if tensors.count(tensor) > 1],
        }
