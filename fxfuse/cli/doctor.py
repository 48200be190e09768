"""`fxfuse doctor`: checks each thing that the kernels depend on, and says how to mend what is wrong."""

from __future__ import annotations

import difflib
import importlib.metadata
import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fxfuse.cli.console import field, say
from fxfuse.debug.numerics import check_numerics
from fxfuse.ir import reference
from fxfuse.ir import value as ir
from fxfuse.ir.extent import LEFT, RIGHT
from fxfuse.ir.program import Output, Program
from fxfuse.kernels.planner import plan
from fxfuse.kernels.target import H100, Gpu, Layout
from fxfuse.options import VARIABLES
from fxfuse.passes.pipeline import parse_options
from fxfuse.runtime import cache, device

_SIDE = 256  # of the test kernel's matrices


@dataclass(frozen=True)
class Finding:
    text: str
    fix: str | None = None  # set if something is wrong


def run() -> bool:
    """Prints the findings. Returns whether the kernels can run here."""
    checks: dict[str, Callable[[], Finding]] = {
        "versions": _versions,
        "options": _options,
        "GPU": _gpu,
        "NVRTC": _nvrtc,
        "C++": _host_compiler,
        "cache": _cache,
        "kernel": _kernel,
        "export": _export_tools,
    }
    fixes = []
    for label, check in checks.items():
        try:
            finding = check()
        except Exception as error:
            finding = Finding(f"{type(error).__name__}: {error}", "Report this output as a bug in fxfuse.")
        field(label, finding.text)
        fixes += [(label, finding.fix)] if finding.fix else []
    say("\nTo fix:" if fixes else "\nEverything works.")
    for label, fix in fixes:
        field(label, fix)
    return not fixes


def _versions() -> Finding:
    fxfuse, bindings = map(importlib.metadata.version, ("fxfuse", "cuda-bindings"))
    text = f"fxfuse {fxfuse}, Python {platform.python_version()}, torch {torch.__version__}, cuda-bindings {bindings}"
    if not torch.version.cuda:
        return Finding(text, "Install a CUDA build of PyTorch: https://pytorch.org/get-started/locally/")
    major = torch.version.cuda.partition(".")[0]
    if not bindings.startswith(f"{major}."):
        return Finding(text, f"PyTorch is built for CUDA {major}. Run: pip install 'cuda-bindings=={major}.*'")
    return Finding(text)


def _options() -> Finding:
    variables = ", ".join(f"{name}={value}" for name, value in os.environ.items() if name.startswith("FXFUSE_"))
    try:
        options, _ = parse_options(None)
    except ValueError as error:
        return Finding(variables, f"{error}.")
    for name in [name for name in os.environ if name.startswith("FXFUSE_") and name not in VARIABLES]:
        for close in difflib.get_close_matches(name, VARIABLES, 1, cutoff=0.8):
            return Finding(variables, f"Nothing reads {name}. Did you mean {close}?")
    if options.executor == "reference":
        return Finding(variables, "Unset FXFUSE_EXECUTOR: the reference executor runs no kernels, and is slow.")
    return Finding(variables or "no FXFUSE_* variable is set")


def _present_gpu() -> Gpu | None:
    return device.gpu_of(torch.cuda.current_device()) if torch.cuda.is_available() and torch.version.cuda else None


def _gpu() -> Finding:
    gpu = _present_gpu()
    if gpu is None:
        return Finding(
            "PyTorch sees no NVIDIA GPU, so the backend leaves every graph to Inductor",
            "If this machine has one, check that nvidia-smi lists it and that CUDA_VISIBLE_DEVICES does not hide it. "
            "`fxfuse explain` and `fxfuse export` work without one.",
        )
    text = f"{gpu.name}, {gpu.architecture}, {gpu.multiprocessors} multiprocessors"
    return Finding(text, gpu.refusal and f"Use a newer GPU: {gpu.refusal}.")


def _nvrtc() -> Finding:
    if missing := device.unavailable():
        if "too old for" in missing and missing.startswith("NVRTC"):
            return Finding(missing, "Install a PyTorch built for a newer CUDA.")
        old_driver = missing.startswith("the driver")
        fix = "Update the NVIDIA driver, or install a PyTorch built for its CUDA" if old_driver else "Reinstall PyTorch"
        return Finding(missing, f"{fix}, from a wheel for CUDA 12 or later.")
    from fxfuse.runtime import compiler, driver  # they need the CUDA bindings

    text = "{}.{}".format(*compiler.version())
    return Finding(text + ("; the driver supports CUDA {}.{}".format(*driver.version()) if _present_gpu() else ""))


def _host_compiler() -> Finding:
    name = os.environ.get("CXX", "g++")
    if path := shutil.which(name):
        return Finding(path)
    return Finding(f"{name} is not on PATH", "Install g++, or set CXX. torch.compile itself needs a C++ compiler.")


def _cache() -> Finding:
    folder = cache.directory()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(bytes(1 << 16))
    except OSError as error:
        fix = "Set FXFUSE_CACHE_DIR to a folder that can be written, or every process compiles its kernels again."
        return Finding(f"{folder} cannot be written: {error.strerror}", fix)
    return Finding(f"{folder}, {len(cache.entries())} kernels")


def _kernel() -> Finding:
    if device.unavailable():
        return Finding("not compiled, for want of NVRTC")
    from fxfuse.runtime import compiler, executor

    dtype, sizes, gpu = torch.bfloat16, (_SIDE, _SIDE), _present_gpu()
    product = ir.dot(ir.tensor(0, LEFT, dtype), ir.tensor(1, RIGHT, dtype))
    program = Program((Output(ir.pointwise("gelu", ir.rounded(product, dtype), dtype=dtype)),))
    layouts = [Layout(sizes, (_SIDE, 1), dtype)] * 2
    if gpu is None or gpu.refusal:
        for launch in plan(program, layouts, sizes, H100).launches:
            compiler.build(launch.kernel, H100.architecture)
        return Finding(f"matmul > gelu compiles for {H100.architecture}; it was not run")
    inputs = [torch.randn(sizes, dtype=dtype, device="cuda") / 4 for _ in layouts]
    (got,) = executor.prepare(program, layouts, sizes, torch.cuda.current_device()).result()(inputs)
    (exact,) = reference.evaluate(program, inputs, sizes, exact=True)
    check_numerics(got, reference.run(program, inputs, sizes)[0], exact)
    return Finding("matmul > gelu compiles, runs and passes the numerics test")


def _export_tools() -> Finding:
    """Never a fault: only an exported file needs these."""
    from torch.utils.cpp_extension import CUDA_HOME, is_ninja_available

    needs = [] if is_ninja_available() else ["ninja on PATH (pip install 'fxfuse[export]')"]
    if not all(os.path.isfile(os.path.join(CUDA_HOME or "", part)) for part in ("bin/nvcc", "include/cuda.h")):
        needs.append("a CUDA toolkit (set CUDA_HOME to the folder that holds bin/nvcc and include/cuda.h)")
    if needs:
        return Finding(f"to run an exported file you would need {' and '.join(needs)}; the backend does not")
    return Finding(f"ninja and the toolkit in {CUDA_HOME} can build an exported file")
