"""compute-sanitizer finds nothing on any schedule."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fxfuse.runtime.device import gpu_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

_TOOLS = {
    "memcheck": ["--report-api-errors", "no"],  # the bindings probe the driver for functions that it may not have
    "racecheck": [],
    "synccheck": ["--num-cuda-barriers", "2048"],  # the tool's table overflows at 1024; at 8192 it may not fit the GPU
}


@pytest.mark.parametrize("tool", _TOOLS)
def test_nothing_is_found(tool):
    if not gpu_of(0).hopper:
        pytest.skip("runs Hopper's schedules")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=fxfuse"]
    result = subprocess.run(
        [*command, *_TOOLS[tool], sys.executable, "-m", "tests.kernels.sanitized"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or an overrun would land in the allocator's pool
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0 and re.search(r"ran [1-9]\d+ plans", result.stdout), result.stdout + result.stderr
