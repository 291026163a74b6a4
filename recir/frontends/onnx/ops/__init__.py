"""The lowering of each op. Importing the modules fills `LOWERINGS`."""

from recir.frontends.onnx.ops import (
    elementwise,
    integers,
    movement,
    products,
    quantisation,
    recurrent,
    reductions,
    signals,
    windows,
)

__all__ = [
    "elementwise",
    "integers",
    "movement",
    "products",
    "quantisation",
    "recurrent",
    "reductions",
    "signals",
    "windows",
]
