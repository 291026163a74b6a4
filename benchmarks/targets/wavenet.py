"""A WaveNet of 20 layers, as guitar amplifiers are modelled, spelled in two ways."""

CHANNELS = (16, 8)  # of each stack
DILATIONS = [2**n for n in range(10)]


def node(block: int | None = None) -> dict:
    """With a sample as the token, or a `block` of them, which a user tuning by hand would write."""
    t, sample = ("t,", "x[t]") if block else ("", "x[0]")
    index = {"o": 1, "k": 3} | {f"r{d}": 2 * d for d in DILATIONS} | ({"t": block} if block else {})
    weights, lets, updates = [], [], []

    def delayed(name: str, j: str, by: int, length: int) -> str:
        if not block:
            return f"D{name}[{by - 1},{j}]"
        old = f"D{name}[t + {length - by},{j}]"
        return old if by >= block else f"({old} + u{name}[t - {by},{j}])"

    def history(name: str, r: str, c: str, length: int) -> str:
        if not block:  # the newest first
            return f"where({r}, D{name}[{r} - 1,{c}], u{name}[{c}])"
        if length <= block:
            return f"u{name}[{r} + {block - length},{c}]"
        return f"D{name}[{r} + {block},{c}] + u{name}[{r} - {length - block},{c}]"

    for stack, channels in enumerate(CHANNELS):
        c, j, before = f"c{stack}", f"j{stack}", f"j{stack - 1}"
        index |= {c: channels, j: channels}
        if stack:
            weights += [f"E{stack}[{c},{before}]", f"H{stack}[{c},{before}]"]
            entering = f"sum({before}, {weights[-2]} * u{stack - 1}_{len(DILATIONS)}[{t}{before}])"
            skips = [f"sum({before}, {weights[-1]} * skip{stack - 1}[{t}{before}])"]
        else:
            weights.append(f"E0[{c}]")
            entering, skips = f"E0[{c}] * {sample}", []
        lets.append(f"u{stack}_0[{t}{c}] = {entering}")
        for depth, d in enumerate(DILATIONS):
            n = f"{stack}_{depth}"
            weights += [f"K{n}[{c},{j},k]", f"b{n}[{c}]", f"m{n}[{c}]"]
            taps = delayed(n, j, 2 * d, 2 * d), delayed(n, j, d, 2 * d), f"u{n}[{t}{j}]"
            mixed = " + ".join(f"K{n}[{c},{j},{k}] * {tap}" for k, tap in enumerate(taps))
            lets.append(
                f"z{n}[{t}{c}] = tanh(b{n}[{c}] + m{n}[{c}] * {sample} + sum({j}, {mixed}))"
            )
            updates.append(f"D{n}[r{d},{c}] = {history(n, f'r{d}', c, 2 * d)}")
            skips.append(f"z{n}[{t}{c}]")
            if (channels, d) != (CHANNELS[-1], DILATIONS[-1]):
                weights += [f"P{n}[{c},{j}]", f"q{n}[{c}]"]
                residual = f"u{n}[{t}{c}] + q{n}[{c}] + sum({j}, P{n}[{c},{j}] * z{n}[{t}{j}])"
                lets.append(f"u{stack}_{depth + 1}[{t}{c}] = {residual}")
        lets.append(f"skip{stack}[{t}{c}] = {' + '.join(skips)}")
    weights += [f"head[{j}]", "bias[o]"]
    row = "t" if block else "o"
    return {
        "_quiet": True,
        "in": ["audio"],
        "index": index,
        "inputs": [f"x[{row}]"],
        "weights": {weight: weight.partition("[")[0] for weight in weights},
        "let": lets,
        "update": updates,
        "readout": f"y[{row}] = 0.02 * (bias[0] + sum({j}, head[{j}] * skip{stack}[{t}{j}]))",
    }
