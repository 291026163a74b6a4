"""Model documents: their rules, their recurrences, and the whole model as one node."""

from recir.documents.document import Document, diagnose, load
from recir.documents.loading import load_model
from recir.documents.model import Model
from recir.documents.outline import is_document
from recir.documents.sources import is_model_source

__all__ = ["Document", "Model", "diagnose", "is_document", "is_model_source", "load", "load_model"]
