"""A Neural Amp Modeler or RTNeural model as one layer."""

from recir.frontends.amps import load

__all__ = ["load"]
