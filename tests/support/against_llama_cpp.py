"""Compares a tiny GGUF file of each family on recir's kernels and on llama.cpp.

    python tests/support/against_llama_cpp.py PREFIX [NAME ...]

PREFIX has llama.cpp's include/ and lib/, as `micromamba create -p PREFIX llama.cpp` makes them.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from families import IDS, MODELS, convert, random_model, write_rwkv7

import recir

ARCHITECTURES = {name: each[2] for name, each in MODELS.items() if each[2]} | {"rwkv7": "rwkv7"}


def build(prefix, folder):
    source, program = Path(__file__).parent / "c" / "llama_logits.c", folder / "llama_logits"
    paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    subprocess.run(["gcc", source, "-o", program, *paths, "-lllama", "-lggml"], check=True)
    return program


def their_logits(program, path, ids=IDS):
    done = subprocess.run([program, path, *map(str, ids)], capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode(errors="replace")[-1500:])
    return np.frombuffer(done.stdout, np.float32).reshape(len(ids), -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--backend", default="numba")
    args, gaps = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as top:
        program = build(args.prefix.absolute(), Path(top))
        for name in args.names:
            (folder := Path(top, name)).mkdir()
            write_rwkv7(folder) if name == "rwkv7" else random_model(name).save_pretrained(folder)
            path = convert(folder, ARCHITECTURES[name], folder / "model.gguf")
            model, theirs = (
                recir.load_model(path, backend=args.backend),
                their_logits(program, path),
            )
            state = model.init()
            ours = np.array([model.step(state, each) for each in IDS])
            gaps.append(np.abs(ours - theirs).max() / np.abs(theirs).max())
            print(f"{name}: the logits differ by {gaps[-1]:.1e} of the largest", flush=True)
    return int(not np.max(gaps) < 1e-4)


if __name__ == "__main__":
    sys.exit(main())
