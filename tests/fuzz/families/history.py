"""Delay lines in every spelling, and near misses that must not be taken for one."""

from .builder import Builder, shifted

LENGTHS = (2, 3, 4, 5, 8, 9, 16, 17, 31, 33, 64, 70, 130, 257)


class History(Builder):
    """A chain of stages. Each keeps a history of its signal, and taps it for the next."""

    def build(self):
        rng = self.rng
        self.sizes = {"c": rng.choice((1, 1, 2, 3, 8, 17, 40))}
        if self.chance(0.25):
            self.sizes["b"] = rng.choice((2, 3, 5))
        self.channel = list(self.sizes)
        self.sizes["d"] = self.sizes["c"]
        signal = self.aligned(self.given(self.inputs, self.channel))
        self.kept = []  # each state with its axis of time
        for _ in range(rng.choice((1, 1, 2, 3))):
            signal = self.stage(signal)
        if self.chance(0.3):
            state = self.declare("s", self.channel)
            self.assign("update", state, f"0.5 * {self.aligned(state)} + {signal}")
            signal = self.aligned(state)
        state, axis = rng.choice(self.kept)
        if self.chance(0.12):
            self.assign("readout", self.declare("y", self.indices[state]), self.aligned(state))
        else:
            late = f" + {self.tapped(state, axis)}" * self.chance(0.6)
            self.assign("readout", self.declare("y", self.channel), signal + late)
        return self.node()

    def index(self, size):
        name = f"k{len(self.sizes)}"
        self.sizes[name] = size
        return name

    def stage(self, signal):
        rng = self.rng
        length = rng.choice(LENGTHS)
        places = min(length, rng.choice((1, 1, 1, 1, 2, 3, 4, 16, length - 1)))
        axis, newest_first = self.index(length), self.chance(0.5)
        rows = [self.index(rng.choice((2, 3)))] * self.chance(0.2)
        others = [*rows, *(self.channel if self.chance(0.9) else [])]
        state = self.declare("s", self.shuffled([axis, *others]))
        self.kept.append((state, axis))
        if self.chance(0.25):
            start = self.given(self.weights, rng.choice([[axis], self.indices[state]]))
            self.assign("init", state, self.aligned(start))
        if self.chance(0.35):
            signal = f"{signal} + 0.5 * {self.tapped(state, axis)}"
            signal = self.unary(signal) if self.chance(0.3) else signal
        if self.chance(0.3) or "c" not in others or "sum" in signal:
            source = self.new_let(self.channel, signal)
            signal = self.at(source, **{i: 0 for i in self.channel if i not in others})
        if rows:
            # Each row takes what falls off the row before it, or a signal of its own.
            last = self.at(state, **{rows[0]: f"{rows[0]} - 1", axis: (length - 1) * newest_first})
            signal = f"where({rows[0]}, {rng.choice([last, f'{rows[0]} * ({signal})'])}, {signal})"
        fresh = self.block(signal, places, others)
        spell = rng.choice((self.direct, self.direct, self.through_window, self.in_segments))
        source, along = spell(state, axis, fresh, places, newest_first)
        taps = (self.tapped(source, along) for _ in range(rng.randint(1, 2)))
        return self.aligned(self.new_let(self.channel, self.mixed(" + ".join(taps))))

    def block(self, signal, places, others):
        """A function that gives the new elements, from the coordinate among them."""
        if places == 1 and self.chance(0.75):
            return lambda at: f"({signal})"
        along = self.index(places)
        given = self.aligned(self.given(self.inputs, [along]))
        block = self.new_let(self.shuffled([along, *others]), f"{signal} + {given}")
        return lambda at: self.at(block, **{along: at})

    def joined(self, axis, cut, below, above):
        """`below` for coordinates under `cut`, and else `above`; now and then one place off."""
        cut += self.rng.choice((-1, 1)) * self.chance(0.06)
        forms = [
            f"where({axis} - {cut - 1}, {above}, {below})" if cut != 1 else None,
            f"where({axis}, {above}, {below})" if cut == 1 else None,
            f"where({axis} - {cut - 0.5}, {above}, {below})",
            f"where({cut} - {axis}, {below}, {above})",
            f"where({cut - 0.5} - {axis}, {below}, {above})",
            f"where({cut} - {axis}, {below}, 0) + where({axis} - {cut - 1}, {above}, 0)",
        ]
        if self.chance(0.08):
            return f"{below} + {above}"
        return self.rng.choice([form for form in forms if form])

    def moved(self, state, axis, fresh, places, newest_first, start=0, stop=None):
        """The coordinates from `start` to `stop`, after they have moved."""
        kept = self.at(state, **{axis: shifted(axis, -places if newest_first else places)})
        if self.chance(0.05):
            kept = f"0.9 * {kept}"
        if newest_first:
            return self.joined(axis, start + places, fresh(shifted(axis, -start)), kept)
        cut = (stop or self.sizes[axis]) - places
        return self.joined(axis, cut, kept, fresh(shifted(axis, -cut)))

    def direct(self, state, axis, *move):
        body = self.moved(state, axis, *move)
        if self.chance(0.7):
            self.assign("update", state, body)
            return state, axis
        after = self.new_let(self.shuffled(self.indices[state]), body)
        self.assign("update", state, self.aligned(after))
        return after, axis

    def through_window(self, state, axis, fresh, places, newest_first):
        """A let joins the old and the new, as before a convolution, and the state is a slice."""
        length = self.sizes[axis]
        wide = self.index(length + places)
        if newest_first:
            old = self.at(state, **{axis: shifted(wide, -places)})
            body = self.joined(wide, places, fresh(wide), old)
        else:
            old = self.at(state, **{axis: wide})
            body = self.joined(wide, length, old, fresh(shifted(wide, -length)))
        window = self.new_let([wide if i == axis else i for i in self.indices[state]], body)
        kept = shifted(axis, 0 if newest_first else places)
        self.assign("update", state, self.at(window, **{wide: kept}))
        return window, wide

    def in_segments(self, state, axis, fresh, places, newest_first):
        """Two histories end to end on one axis."""
        cut = self.rng.randint(1, self.sizes[axis] - 1)
        first = self.moved(state, axis, fresh, places, newest_first, stop=cut)
        way = newest_first if self.chance(0.7) else not newest_first
        second = self.moved(state, axis, lambda at: f"-{fresh(at)}", places, way, start=cut)
        self.assign("update", state, self.joined(axis, cut, f"({first})", f"({second})"))
        return state, axis

    def tapped(self, source, axis):
        """A value for each channel."""
        rng, length = self.rng, self.sizes[axis]
        fixed = {
            i: rng.randrange(self.sizes[i]) for i in self.indices[source] if i not in self.channel
        }
        roll = rng.random()
        if roll < 0.5:
            place = rng.choice((0, length - 1, length - 1, length // 2, rng.randint(0, length)))
            return self.at(source, **fixed | {axis: place})
        along = axis if roll < 0.85 else self.index(rng.randint(1, length))
        place = self.tap(along, length) if along != axis or self.chance(0.15) else along
        past = self.at(source, **fixed | {axis: place})
        indices = self.shuffled([along, *self.channel[: rng.randint(0, 1)]])
        taps = self.aligned(self.given(self.weights if self.chance(0.8) else self.inputs, indices))
        term = rng.choice([f"{taps} * {past}"] * 3 + [past, f"{past} * {past}"])
        return f"sum({along}, {term}) * {1 / self.sizes[along]:.3g}"

    def tap(self, along, length):
        return shifted(along, self.rng.choice((-1, 1, length - self.sizes[along])))

    def mixed(self, signal):
        """Now and then the channels mix, as between the layers of a network."""
        if self.chance(0.7):
            return signal
        before = self.at(self.new_let(self.channel, signal), c="d")
        weight = self.aligned(self.given(self.weights, self.shuffled(["c", "d"])))
        return f"sum(d, {weight} * {before}) * {self.sizes['d'] ** -0.5:.3g}"
