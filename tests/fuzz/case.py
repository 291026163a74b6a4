"""What a seed stands for."""

import random
from dataclasses import dataclass, replace

from recir.frontends import language

from .data import STORED_TYPES
from .families import FAMILIES
from .internals import MACHINES

_SWITCHES = ("fuse", "inline", "in_place", "alternate", "tile_time", "batch_lanes")
_OPTIONS = {
    "vector_width": (1, 2, 4, 8, 16),
    "registers": range(1, 9),
    "unroll": (1, 2, 3, 8, 16),
    "jam": range(1, 9),
    "time_block": (1, 2, 3, 5, 8, 17, 64),
    **dict.fromkeys(_SWITCHES, (False, True, True)),
}
# A seed takes one check, since each compiles kernels of its own. The numbers are their shares.
_CHECKS = {"run": 6, "advance": 2, "batch": 3, "vjp": 3, "buffers": 2, "c": 2}
_CHECKS |= dict.fromkeys(["states", "trace", "sequences", "chain"], 1)
_HASHABLE = {"run", "advance", "batch", "states", "trace", "sequences", "buffers"}
# The families that are not named have a share of 1.
_FAMILIES = {
    "history": 3,
    "delay": 2,
    "scan": 3,
    "dialect": 2,
    "far": 2,
    "product": 2,
    "stencil": 2,
}


@dataclass(frozen=True)
class Case:
    seed: int  # of the data, and of the choices that the checks make
    family: str
    node: dict
    schedule: dict
    checks: tuple[str, ...]
    tokens: int
    streams: int
    special: float  # the share of zeros, subnormals, infinities and NaNs in the data
    stored: str  # the weights' type
    lowered: bool  # whether recir's size thresholds are
    optimised: bool = True  # by LLVM
    machine: str = "this"  # that the kernels are planned for
    hashed: bool = False  # whether the values are hashes of expressions


def _is_free(name, raw):
    node = language.build(raw)
    targets = (a.target for a in (*node.lets, *node.updates, *(node.parts or [node.readout])))
    return any(index.name == name for target in targets for index in target.indices)


def random_case(seed, families=(), checks=()):
    rng = random.Random(seed)
    family = rng.choice([name for name in sorted(FAMILIES) for _ in range(_FAMILIES.get(name, 1))])
    plan = rng.choices(list(_CHECKS), list(_CHECKS.values()))
    if families and family not in families:
        family = families[seed % len(families)]
    special = rng.choice((0, 0, 0, 0.001, 0.03))
    builder = FAMILIES[family](rng, rounding=rng.random() < 0.35, special=rng.random() < 0.2)
    node = builder.build()
    computed = (indices for name, indices in builder.indices.items() if name[0] in "sty")
    lanes = [i for indices in computed for i in indices if builder.sizes[i] > 1]
    options, share = {"lane": lanes or [None], **_OPTIONS}, rng.choice((0, 0, 0.3, 0.6))
    long = (130, 300, 300) if family in ("history", "delay") else ()
    schedule = {name: rng.choice(v) for name, v in options.items() if rng.random() < share}
    if schedule.get("lane") and not _is_free(schedule["lane"], node):
        del schedule["lane"]  # the builder did not keep its tensor
    hashed = {*(checks or plan)} <= _HASHABLE and rng.random() < 0.25 and "integers" not in node
    case = Case(
        seed=seed,
        family=family,
        node=node,
        schedule=schedule,
        checks=tuple(checks or plan),
        tokens=rng.choice((1, 2, 7, 9, 15, 16, 17, 31, 32, 33, 35, 65, *long)),
        streams=rng.choice((1, 2, 3, 4, 5, 15, 16, 17, 31, 32, 33, rng.randint(1, 40))),
        special=special,
        stored=rng.choice(STORED_TYPES) if family == "product" or rng.random() < 0.3 else "F32",
        lowered=rng.random() < 0.6,
        optimised=rng.random() < 0.9,
        machine=rng.choice(("this", "this", "this", *MACHINES)),
    )
    return replace(case, hashed=True, stored="F32") if hashed else case
