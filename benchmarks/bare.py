"""Times our bare matmul beside cuBLAS's, on the products of the benchmarks' layers: `python -m benchmarks.bare`.

fxfuse leaves a bare 16-bit product to cuBLAS. This shows what a fused one starts from.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator

import torch

from fxfuse.runtime.timing import device_times
from tests.kernels.harness import Case

_MUST = 0.97

# Tokens, and the widths of the input and the output.
_TRAINED = [
    *((tokens, 768, width) for tokens in (8192, 16384, 25216) for width in (768, 2304, 3072)),
    *((tokens, 3072, 768) for tokens in (8192, 16384, 25216)),
    *((tokens, 2048, width) for tokens in (4096, 8192) for width in (512, 2048, 8192)),
    *((tokens, 8192, 2048) for tokens in (4096, 8192)),
    *((16384, 1024, width) for width in (1024, 2048, 3072)),
    *((16384, width, 1024) for width in (2048, 3072)),
    (8192, 768, 50304),
    (4096, 2048, 128256),
    (8192, 2048, 128256),
]
_SERVED = [(1024, 8192, 8192), (16384, 4096, 4096), (32768, 1024, 4096), (128, 16384, 16384), (8, 4096, 14336)]


def cases() -> Iterator[Case]:
    """Each forward, and for a layer that is trained, the gradients of its input and of its weight."""
    for shape in (*_TRAINED, *_SERVED):
        yield Case("bare", torch.bfloat16, shape)
    for m, k, n in _TRAINED:
        yield Case("bare", torch.bfloat16, (m, n, k), layout="rrr")
        yield Case("bare", torch.bfloat16, (n, m, k), layout="crr")


def main() -> None:
    ratios = []
    for case in cases():
        program, inputs = case.build("cuda", exact=False)
        calls = {"ours": functools.partial(case.executable(program, inputs), inputs)}
        calls["cublas"] = functools.partial(torch.mm, *inputs)
        times = device_times(calls, seconds=0.1)
        ratios.append(times["cublas"] / times["ours"])
        print(f"{case!s:45} {times['ours']:8.1f} us  {ratios[-1]:.2f}{' *' * (ratios[-1] < _MUST)}", flush=True)
    print(f"cuBLAS's time over ours: {statistics.geometric_mean(ratios):.3f}, and {min(ratios):.2f} at worst.")
    print(f"{sum(ratio < _MUST for ratio in ratios)} of {len(ratios)} are under {_MUST}.")


if __name__ == "__main__":
    main()
