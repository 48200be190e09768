"""Matching on fake CUDA tensors. CPU and CUDA graphs differ, and this needs no GPU."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fxfuse.explainer import Tracer
from fxfuse.kernels.target import H100
from fxfuse.options import Options
from fxfuse.passes.judge import Judge

# Both would run real kernels.
_INDUCTOR = {"joint_graph_constant_folding": False, "shape_padding": False}


def trace_on_cuda(function, *like, dynamic_rows=None, **options):
    """Compiles for an H100 in inference, on tensors shaped like `like`, which may be on the meta device.

    With `dynamic_rows`, the first may have any number of rows from that many on.
    """
    if not torch.version.cuda:
        pytest.skip("needs a CUDA build of PyTorch")
    tracer = Tracer(_INDUCTOR, Judge(Options(**options), gpu=H100))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda") for x in like]
        if dynamic_rows:
            torch._dynamo.mark_dynamic(inputs[0], 0, min=dynamic_rows, max=1 << 20)
        torch.compile(function, backend=tracer, fullgraph=True)(*inputs)
    return tracer
