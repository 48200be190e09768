"""How the pass's time grows with a model's depth: `python -m benchmarks.matching [LAYERS ...]`. It needs no GPU."""

from __future__ import annotations

import argparse
import gc
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxfuse.host import tracing
from fxfuse.kernels.target import H100
from fxfuse.options import Options
from fxfuse.passes.fusion import fuse
from fxfuse.passes.judge import Judge

_WIDTH = 1024


def _residual(x: Tensor, first: Tensor, weight: Tensor) -> Tensor:
    return x + F.gelu(F.linear(x, weight))


def _shared_input(x: Tensor, first: Tensor, weight: Tensor) -> Tensor:
    return x + F.linear(first, weight).relu()


def _normed(x: Tensor, first: Tensor, weight: Tensor) -> Tensor:
    return F.layer_norm(x + F.linear(x, weight), (_WIDTH,))


LAYERS = {"residual": _residual, "shared-input": _shared_input, "normed": _normed}


def stack(layer: Callable[[Tensor, Tensor, Tensor], Tensor], depth: int) -> fx.GraphModule:
    """`depth` layers of one matmul each, as Inductor hands them to the pass."""

    def model(first: Tensor, *weights: Tensor) -> Tensor:
        x = first
        for weight in weights:
            x = layer(x, first, weight)
        return x

    shapes = [(4096, _WIDTH), *[(_WIDTH, _WIDTH)] * depth]
    like = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    return tracing.decompose(tracing.trace_on_fakes(model, like, [torch.device("cpu")] * len(like)))


def run_pass(gm: fx.GraphModule) -> None:
    """Matches, judges for an H100 and rewrites. No kernel is compiled."""
    fuse(gm.graph, Judge(Options(force=True), gpu=H100))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("depths", metavar="LAYERS", type=int, nargs="*", default=[100, 1000])
    depths = parser.parse_args().depths
    print(f"{'model':<14}{'layers':>8}{'nodes':>8}{'CPU seconds':>13}{'ms a layer':>12}")
    for name, layer in LAYERS.items():
        run_pass(stack(layer, 2))  # pays for imports and first uses
        for depth in depths:
            gm = stack(layer, depth)
            nodes = len(gm.graph.nodes)
            gc.collect()  # the tracer's garbage
            start = time.process_time()
            run_pass(gm)
            seconds = time.process_time() - start
            print(f"{name:<14}{depth:>8}{nodes:>8}{seconds:>13.2f}{1000 * seconds / depth:>12.1f}", flush=True)


if __name__ == "__main__":
    main()
