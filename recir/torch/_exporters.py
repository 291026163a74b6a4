"""The exporters of PyTorch that cannot carry recir's operators."""

from typing import NoReturn

import torch

from recir.errors import UsageError


def refuse_tracing() -> None:
    if torch.onnx.is_in_onnx_export():
        refuse("ONNX export")
    if torch.jit.is_tracing():
        refuse("torch.jit.trace")


def refuse(what: str) -> NoReturn:
    raise UsageError(
        f"recir does not support {what}; torch.compile and torch.export work, and "
        "`module.recurrence.bind(module.state_dict()).export(folder)` writes C. "
        "The weights of a module from `from_module` load back into the original"
    )
