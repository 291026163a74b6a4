"""An input that breaks a cell's precondition is refused at every door, and changes nothing."""

import numba
import numpy as np
import pytest
from nodes import example

import recir
import recir.njit
from recir.tools.workload import generated

recir.njit.register()

WIDTH = 35  # a whole vector of the launcher's scan, and a rest


@numba.njit
def compiled_step(layer, state, x, g):
    return layer.step(state, x, g)


def by_buffers(layer, state, x, g):
    return layer.recurrence.step([x[1], g[1]], [], [np.zeros(WIDTH, "f4")], np.empty(WIDTH, "f4"))


def by_chain(layer, state, x, g):
    both = recir.chain(
        [
            layer,
            recir.compile(recir.cells.ema(channels=WIDTH), layer.recurrence.backend).bind(
                {"alpha": np.ones(WIDTH)}
            ),
        ]
    )
    return both.run(both.init(), x, g)


def by_torch(layer, state, x, g):
    torch = pytest.importorskip("torch")
    return recir.torch.Recurrence(layer.recurrence)(torch.tensor(x[None]), torch.tensor(g[None]))


def by_dask(layer, state, x, g):
    pytest.importorskip("dask.array")
    return recir.dask.run(layer, x[None], g[None]).compute()


DOORS = {
    "step": lambda layer, state, x, g: layer.step(state, x[1], g[1]),
    "float64": lambda layer, state, x, g: layer.step(state, x[1], g[1].astype(float)),
    "run": lambda layer, state, x, g: layer.run(state, x, g),
    "batch": lambda layer, state, x, g: layer.step(layer.init(batch=2), x, g),
    "masked": lambda layer, state, x, g: layer.run(state, x, g, mask=[False, True], reverse=True),
    "packed": lambda layer, state, x, g: layer.run(state, x, g, offsets=[0, 2]),
    "advance": lambda layer, state, x, g: layer.advance(state, x, g),
    "trace": lambda layer, state, x, g: layer.trace(state, x, g),
    "vjp": lambda layer, state, x, g: layer.vjp(state, x, g),
    "njit": lambda layer, state, x, g: compiled_step(layer, state, x[1], g[1]),
    "buffers": by_buffers,
    "chain": by_chain,
    "torch": by_torch,
    "dask": by_dask,
}


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize("door", DOORS)
def test_a_gate_in_place_of_its_logarithm_is_refused(door, backend):
    layer, (x, g) = example("hgrn", 2, sizes={"channels": WIDTH}, backend=backend)
    state, g[1, 1:4] = layer.init(), (0, np.nan, -np.inf)
    DOORS[door](layer, state, x, g)
    layer.reset(state)
    for place in (0, 31, WIDTH - 1):
        spoilt = g.copy()
        spoilt[1, place] = 0.25
        with pytest.raises(recir.UsageError, match=r"input 'g' has 0\.25, which is above 0"):
            DOORS[door](layer, state, x, spoilt)
    assert not state.to_dict()["h"].any()


@pytest.mark.parametrize("beta", [-0.5, 2.5])
def test_both_bounds_hold_until_they_are_silenced(beta):
    node = recir.cells.delta_rule(heads=1, key_size=1, value_size=1)
    row = [np.float32([value]) for value in (1, 1, 4, beta)]
    layer, quiet = (recir.compile(n).bind() for n in (node, node | {"_quiet": ["beta"]}))
    state = layer.init()
    with pytest.raises(recir.UsageError, match="after its sigmoid"):
        layer.step(state, *row)
    assert quiet.step(state, *row).tolist() == [4 * beta]


@pytest.mark.parametrize(
    "selection",
    [
        {"lengths": 1},
        {"mask": [True, False]},
        {"lengths": 1, "reverse": True},
        {"offsets": [0, 2], "lengths": 1},
    ],
)
def test_a_token_that_is_not_read_may_hold_anything(selection):
    layer, _ = example("hgrn", sizes={"channels": 1}, backend="reference")
    assert layer.run(layer.init(), [3, 3], [0, 9], **selection).tolist() == [[3], [0]]


def test_generated_inputs_keep_to_the_bounds():
    _, g = generated(recir.compile(recir.cells.hgrn(channels=4), "reference"), tokens=8).inputs
    assert (g < 0).all()
