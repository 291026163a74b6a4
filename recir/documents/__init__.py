"""Model documents: their recurrences, slots, tensors and widths."""

from recir.documents.document import Document, diagnose, load
from recir.documents.outline import is_document

__all__ = ["Document", "diagnose", "is_document", "load"]
