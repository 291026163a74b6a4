"""A layer, or a recurrence without its weights, as one header and one C file."""

from recir.codegen.c.export.files import Destination
from recir.codegen.c.export.layer import export_layer
from recir.codegen.c.export.recurrence import export_recurrence
from recir.codegen.c.export.targets import TARGETS, Target

__all__ = ["TARGETS", "Destination", "Target", "export_layer", "export_recurrence"]
