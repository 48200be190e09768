"""Times a case's first call in new processes: Inductor and fxfuse side by side on empty caches, then on warm ones."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.cases import CASES
from benchmarks.trial import step
from fxfuse.backend import backend
from fxfuse.runtime import cache


def first_call(name: str, contender: str, folder: Path) -> tuple[float, int]:
    """Seconds, and how many kernels NVRTC compiled."""
    for variable in ("FXFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = str(folder / contender / variable)
    case = CASES[name]
    workload, before = case.build("cuda"), len(cache.entries())
    chosen = backend if contender == "fxfuse" else contender
    compiled = torch.compile(
        lambda model, *inputs, **keywords: model(*inputs, **keywords), backend=chosen, dynamic=False
    )
    with case.settings():
        began = time.perf_counter()
        step(workload, case.train, compiled)()
        torch.cuda.synchronize()
    return time.perf_counter() - began, len(cache.entries()) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="models/gpt2-train/bf16", choices=CASES, metavar="case")
    name, contenders = parser.parse_args().case, ("inductor", "fxfuse")
    with tempfile.TemporaryDirectory() as folder:
        for state in ("cold", "warm"):
            with ProcessPoolExecutor(len(contenders), multiprocessing.get_context("spawn")) as pool:
                runs = [pool.submit(first_call, name, contender, Path(folder)) for contender in contenders]
                (theirs, _), (ours, kernels) = (run.result() for run in runs)
                print(f"{name}, {state}: Inductor {theirs:.1f} s, fxfuse {ours:.1f} s ({ours / theirs:.2f}x)", end="")
                print(f", {kernels} kernels compiled by NVRTC", flush=True)


if __name__ == "__main__":
    main()
