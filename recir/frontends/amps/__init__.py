"""The models of Neural Amp Modeler and RTNeural, each as one recurrence.

`load` is public, in `recir.amp`. `is_amp` and `lower` serve the command line.
"""

from recir.frontends.amps.entry import is_amp, load, lower

__all__ = ["is_amp", "load", "lower"]
