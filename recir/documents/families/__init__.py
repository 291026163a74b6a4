"""The model families that recir builds a document for, from a folder or a GGUF file.

A family names its sizes and tensors as llama.cpp does. For a Hugging Face folder it has a table of
the tensors' names there, and a function that reads the same sizes from config.json.
"""

from recir.documents.families.hybrids import FALCON_H1, GRANITE, JAMBA, LFM2
from recir.documents.families.llama import LLAMA, QWEN3
from recir.documents.families.mamba import FALCON_MAMBA, MAMBA, MAMBA2
from recir.documents.families.qwen35 import QWEN35
from recir.documents.families.rwkv import RWKV4, RWKV7

_ALL = (
    *(FALCON_H1, FALCON_MAMBA, GRANITE, JAMBA, LFM2, LLAMA),
    *(MAMBA, MAMBA2, QWEN3, QWEN35, RWKV4, RWKV7),
)
BY_MODEL_TYPE = {name: family for family in _ALL for name in family.model_types}
BY_ARCHITECTURE = {family.architecture: family for family in _ALL if family.architecture}
