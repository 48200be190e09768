"""CUDA source -> cubin, through NVRTC and the disk cache. It needs no GPU."""

from __future__ import annotations

import functools
import importlib.resources
import logging
import re
from dataclasses import dataclass
from typing import Any

from cuda.bindings import nvrtc

from fxfuse.kernels.plan import Kernel
from fxfuse.runtime import cache

log = logging.getLogger(__name__)

# `kernels/schedule/lowering.py` says why the compiler may not fuse multiplies into adds.
FLAGS = ("-std=c++17", "--fmad=false", "--ptxas-options=-v")


class CompileError(RuntimeError):
    """NVRTC refused a kernel, or could only make a slow one of it."""


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    report: str  # ptxas's

    @property
    def registers(self) -> int:
        """For each thread at launch. The matmul's warpgroups then trade theirs."""
        return max(map(int, re.findall(r"Used (\d+) registers", self.report)))

    @property
    def spill_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.report)))


@functools.cache
def headers() -> dict[str, str]:
    folder = importlib.resources.files("fxfuse.kernels") / "csrc"
    files = sorted(folder.iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith(".cuh")}


def version() -> tuple[int, int]:
    """NVRTC's. Raises RuntimeError if it cannot be loaded."""
    return tuple(nvrtc.nvrtcVersion()[1:])


def target_for(architecture: str) -> str | None:
    """What to compile for. If NVRTC predates a GPU, the first of its generation will do: sm_100 for sm_103."""
    number = int(architecture.removeprefix("sm_").removesuffix("a"))
    known, first = _checked(nvrtc.nvrtcGetSupportedArchs()), number // 10 * 10
    return architecture if number in known else f"sm_{first}" if first in known else None


def _flags(architecture: str) -> list[str]:
    # From 12.9 on NVRTC has a cache of its own, wherever there is a driver. A hit in it loses ptxas's report.
    uncached = ["--no-cache"] if version() >= (12, 9) else []
    return [f"-arch={target_for(architecture) or architecture}", "-default-device", *FLAGS, *uncached]


def build(kernel: Kernel, architecture: str) -> Binary:
    key = repr((kernel.source, _flags(architecture), version(), headers()))
    if entry := cache.read(key):
        report, _, cubin = entry.partition(b"\0")
        return Binary(cubin, report.decode())
    log.info("compiling %s for %s", kernel.name, architecture)
    binary = _compile(kernel, architecture)
    cache.write(key, binary.report.encode() + b"\0" + binary.cubin)
    return binary


def _compile(kernel: Kernel, architecture: str) -> Binary:
    names, texts = [name.encode() for name in headers()], [text.encode() for text in headers().values()]
    file = f"{kernel.name}.cu".encode()
    program = _checked(nvrtc.nvrtcCreateProgram(kernel.source.encode(), file, len(names), texts, names))
    try:
        flags = [flag.encode() for flag in _flags(architecture)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        text = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, text)
        report = text.decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS or "Potential Performance Loss" in report:
            raise CompileError(f"NVRTC could not compile {kernel.name}:\n{report}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return Binary(bytes(cubin), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, Any]) -> Any:
    status, value = result
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {status.name}")
    return value
