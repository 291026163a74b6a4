"""Published cells and blocks for audio, each a function from sizes and options to a node.

The sizes default to those of a production model. A size that no formula depends on may be None,
which leaves its indices open for `recir.infer_sizes`.
"""

from recir.cells._attention import (
    delta_rule,
    gated_delta_rule,
    gla,
    kda,
    linear_attention,
    mlstm,
    retention,
    sliding_window_attention,
)
from recir.cells._classic import elman, gru, lstm
from recir.cells._filters import biquad, biquad_cascade, conv1d_causal, ema, iir, kalman, rls
from recir.cells._gated import hgrn, min_gru, rg_lru
from recir.cells._library import default_options, default_sizes, example_data, get, names
from recir.cells._rwkv import rwkv4, rwkv6, rwkv7
from recir.cells._signals import frames, irfft, mel, overlap_add, resample, rfft
from recir.cells._state_space import lru, mamba1, mamba2, mamba2_grouped, s4d, ssm_scan

__all__ = [
    "biquad",
    "biquad_cascade",
    "conv1d_causal",
    "default_options",
    "default_sizes",
    "delta_rule",
    "elman",
    "ema",
    "example_data",
    "frames",
    "gated_delta_rule",
    "get",
    "gla",
    "gru",
    "hgrn",
    "iir",
    "irfft",
    "kalman",
    "kda",
    "linear_attention",
    "lru",
    "lstm",
    "mamba1",
    "mamba2",
    "mamba2_grouped",
    "mel",
    "min_gru",
    "mlstm",
    "names",
    "overlap_add",
    "resample",
    "retention",
    "rfft",
    "rg_lru",
    "rls",
    "rwkv4",
    "rwkv6",
    "rwkv7",
    "s4d",
    "sliding_window_attention",
    "ssm_scan",
]
