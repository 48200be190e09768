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
# In one piece, racecheck takes longer than all the other tests do on 16 cores.
_SHARES = [("memcheck", 0, 1), ("synccheck", 0, 1), *(("racecheck", first, 8) for first in range(8))]


@pytest.mark.parametrize(("tool", "first", "step"), _SHARES)
def test_nothing_is_found(tool, first, step, capfd):
    if not gpu_of(0).hopper:
        pytest.skip("runs Hopper's schedules")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=fxfuse"]
    subprocess.run(
        [*command, *_TOOLS[tool], sys.executable, "-m", "tests.kernels.sanitized", str(first), str(step)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or an overrun would land in the allocator's pool
        check=True,
        timeout=600,
    )
    assert re.search(r"ran [1-9]\d+ plans", capfd.readouterr().out)
