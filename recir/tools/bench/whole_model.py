"""The figures of a whole model, from a token's id to its logits."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recir.api.internal import memory_of
from recir.documents.model import Model
from recir.tools.bench import timing
from recir.tools.bench.measurement import Settings
from recir.tools.bench.shares import Share, step_shares


@dataclass(kw_only=True)
class ModelMeasurement:
    """A rate counts the tokens of all streams of a batch."""

    name: str
    vocab: int
    applications: int
    backend: str
    batch: int | None
    threads: int
    tokens: int  # of the prompt
    data: str
    load_s: float  # to the end of the first token
    compile_from: str
    decode_tokens_per_s: float
    prefill_tokens_per_s: float
    state_bytes: int
    peak_resident_bytes: int | None  # of the whole process; None where the system does not tell
    profile: list[Share] | None = None
    decode_change: float | None = None  # in time, from an earlier run: 0.1 is 10% slower
    prefill_change: float | None = None


def measure_model(
    load: Callable[[], Model],
    prompt_for: Callable[[Model], np.ndarray],
    settings: Settings,
    *,
    name: str,
    backend: str,
    data: str,
) -> ModelMeasurement:
    """The prompt is `[T]` ids, or `[B, T]`. Decoding steps through the same ids."""

    def first_token() -> Model:
        model = load()
        model.step(model.init(), 0, threads=settings.threads)
        return model

    model, loaded = timing.timed_compile(first_token, backend)
    ids = prompt_for(model)
    batch, tokens = (len(ids) if ids.ndim == 2 else None), ids.shape[-1]
    state = model.init(batch)
    model.prefill(state, ids[..., :3], threads=settings.threads)
    prefill = timing.median_time(
        lambda: model.prefill(state, ids, threads=settings.threads),
        settings.seconds,
        before=lambda: model.layer.reset(state),
    )
    one_by_one = [(token,) for token in ids.T.tolist()]
    steps = timing.samples_of(
        model.step, model.layer, state, one_by_one, settings.seconds, settings.threads
    )
    found = ModelMeasurement(
        name=name,
        vocab=model.vocab,
        applications=model.applications,
        backend=backend,
        batch=batch,
        threads=settings.threads,
        tokens=tokens,
        data=data,
        load_s=loaded.seconds,
        compile_from=loaded.origin,
        decode_tokens_per_s=(batch or 1) / float(np.median(steps)),
        prefill_tokens_per_s=ids.size / prefill,
        state_bytes=memory_of(state).block.nbytes,
        peak_resident_bytes=_peak_resident_bytes(),
    )
    if settings.profile:
        found.profile = step_shares(
            model.layer, [ids.ravel()[:1].astype(np.float32)], settings.seconds
        )
    return found


def _peak_resident_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
