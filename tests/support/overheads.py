"""Turns off work that PyTorch does at each compile and that no test looks at. None of it changes a graph."""

import gc
import logging
import os


def cut():
    # Inductor's CPU kernels stay scalar. Each then compiles faster, and no interpreter is started to try each
    # instruction set. Inductor reads this when it is imported, and subprocesses inherit it.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

    from torch._dynamo import guards

    # Dynamo times each new set of guards for its logs, and flushes the CPU's caches to do so.
    guards.profile_guard_manager = lambda *args: 0.0

    # Every graph is printed for the structured trace if that has a handler, even while it is disabled. pytest gives
    # one to each logger that does not propagate.
    trace = logging.getLogger("torch.__trace")
    trace.handlers, trace.propagate = [], True

    gc.set_threshold(50_000)  # tracing makes objects so fast that the default of 700 is always collecting
