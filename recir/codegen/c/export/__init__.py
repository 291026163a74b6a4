"""A layer, or a recurrence without its weights, as one header and one C file."""

from recir.codegen.c.export.layer import export_layer
from recir.codegen.c.export.recurrence import export_recurrence

__all__ = ["export_layer", "export_recurrence"]
