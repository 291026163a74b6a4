"""Tokens a second of a model of 130 million weights on recir and on llama.cpp, from one GGUF file.

    python -m benchmarks.lm [f32 f16 q8_0 q4_0 q4_k_m] [--family llama] [--prompt N] [--threads 1 2]

llama.cpp comes from `pip install llama-cpp-python`, which builds it for this CPU; without it, recir
is timed alone, and there is no q4_k_m. The prefill gives the last token's logits, and decoding goes
on from there. The engines take turns, and each figure is the best of three, in processor time on
one thread. Loading is timed in a new process, to the first token after a prompt.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import recir
from benchmarks.lm import write_llama, write_mamba
from benchmarks.lm.writer import TYPES
from recir.documents.sampling import Sampler, Softmax

DECODED, ROUNDS = 16, 3

# ru_maxrss would start from the peak of the process that spawned this one.
_LOAD = """
import json, re, sys, time
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
import recir
if sys.argv[1]:
    began = time.perf_counter()
    model = recir.load_model(sys.argv[1])
    model.prefill(model.init(), range(16))
    seconds = time.perf_counter() - began
    model.prefill(model.init(), range(128))
else:
    seconds, layer = 0, recir.compile(recir.cells.conv1d_causal(channels=1)).bind(
        {"weight": [0] * 4, "bias": [0]}
    )
    layer.step(layer.init(), [0])
print(json.dumps([seconds, peak() if sys.platform == "linux" else 0]))
"""


def write(path, stored, family):
    if stored not in TYPES:  # the gguf package cannot make the K-quants
        import llama_cpp as lib

        write(wide := path.with_name("wide.gguf"), "f16", family)
        options = lib.llama_model_quantize_default_params()
        options.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{stored.upper()}")
        if lib.llama_model_quantize(bytes(wide), bytes(path), options):
            raise RuntimeError("llama_model_quantize failed")
    elif family == "llama":
        write_llama.write(path, stored)
    else:
        write_mamba.write(path, stored, family)


def on_llama_cpp(path, prompt, threads):
    import llama_cpp as lib

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    lib.llama_backend_init()
    options = lib.llama_context_default_params()
    options.n_ctx = options.n_batch = len(prompt) + 256
    options.n_threads = options.n_threads_batch = threads
    model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
    context = lib.llama_init_from_model(model, options)
    vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))

    def feed(ids):
        tokens = (lib.llama_token * len(ids))(*ids)
        if lib.llama_decode(context, lib.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(lib.llama_get_logits_ith(context, -1), (vocab,))

    def prefill():
        lib.llama_memory_clear(lib.llama_get_memory(context), True)
        return feed(prompt)

    return prefill, lambda: feed([7])


def on_recir(model, prompt, threads):
    state = model.init()

    def prefill():
        model.reset(state)
        return model.prefill(state, prompt, threads=threads)

    return prefill, lambda: model.step(state, 7, threads=threads)


def rate(call, calls, tokens, threads):
    clock = time.thread_time if threads == 1 else time.perf_counter
    began = clock()
    for _ in range(calls):
        call()
    return tokens / (clock() - began)


def speeds(path, prompt, threads):
    model, row = recir.load_model(path), {"type": path.stem, "threads": threads}
    engines = {"recir": on_recir(model, prompt, threads)}
    try:
        engines["llama_cpp"] = on_llama_cpp(path, prompt, threads)
    except ImportError as error:
        print(f"llama.cpp skipped: {error}", file=sys.stderr)
    logits = [prefill().copy() for prefill, _ in engines.values()]
    for _ in range(ROUNDS):
        for engine, (prefill, step) in engines.items():
            rates = {
                "prefill": rate(prefill, 1, len(prompt), threads),
                "decode": rate(step, DECODED, DECODED, threads),
            }
            for work, found in rates.items():
                row[f"{engine}_{work}"] = max(found, row.get(f"{engine}_{work}", 0))
    draw = partial(Sampler(Softmax(model.layer), 0.8, None, 0.9, seed=0).pick, logits[0], 0)
    row["draw_over_token"] = row["recir_decode"] / max(rate(draw, 8, 8, 1) for _ in range(ROUNDS))
    if len(engines) == 2:
        # llama.cpp rounds activations to the weights' type, so quantised ones differ.
        row["difference"] = float(np.abs(logits[0] - logits[1]).max() / np.abs(logits[1]).max())
        for work in ("prefill", "decode"):
            row[f"{work}_ratio"] = row[f"recir_{work}"] / row[f"llama_cpp_{work}"]
    return row


def loading(path):
    """Memory is the peak from the cache, less that of a process which steps a tiny node."""
    with tempfile.TemporaryDirectory() as cache:
        cold, warm, _, idle = (
            json.loads(
                subprocess.check_output(
                    [sys.executable, "-c", _LOAD, argument],
                    env=os.environ | {"RECIR_CACHE_DIR": cache},
                )
            )
            for argument in (path, path, "", "")
        )
    row = {"type": path.stem, "load_cold_s": cold[0], "load_cached_s": warm[0]}
    if idle[1]:
        row["memory_over_file"] = (warm[1] - idle[1]) / path.stat().st_size
    return row


def reported(row):
    print(*(f"{k}={v:.3g}" if type(v) is float else f"{k}={v}" for k, v in row.items()), flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", default=list(TYPES))
    parser.add_argument("--family", choices=["mamba", "mamba2", "llama"], default="mamba")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--json", type=Path)
    args, rows = parser.parse_args(), []
    prompt = [37 * k % 49000 for k in range(args.prompt)]
    for stored in args.types:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{stored}.gguf")
            write(path, stored, args.family)
            rows.append(reported(loading(path)))
            rows += [reported(speeds(path, prompt, threads)) for threads in args.threads]
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
