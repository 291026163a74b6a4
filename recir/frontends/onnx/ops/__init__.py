"""The lowering of each op. Importing the modules fills `LOWERINGS`."""

from recir.frontends.onnx.ops import (
    elementwise,
    movement,
    products,
    recurrent,
    reductions,
    signals,
    windows,
)

__all__ = ["elementwise", "movement", "products", "recurrent", "reductions", "signals", "windows"]
