"""The graphs that Inductor makes for CUDA tensors, at real sizes, judged for an H100. No GPU is needed."""

import functools

import pytest
import torch
import torch.nn.functional as F

from fxfuse.ir.extent import TILE
from fxfuse.runtime import op
from tests.support.fake import trace_on_cuda
from tests.support.target import assert_fused, leftovers


def layer(dtype, m=16384, k=768, n=3072):
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in ((m, k), (n, k), (n,))]


CHAINS = {
    "gelu-softmax": lambda y, c: F.gelu(y).softmax(1),
    "scaled-softmax": lambda y, c: (y * c.amax()).softmax(1),
    "group-norm": lambda y, c: F.group_norm(y, 96, c, c),
    "layer-norm": lambda y, c: F.layer_norm(y, c.shape, c, c),
    "rms-norm": lambda y, c: F.rms_norm(y, c.shape, c),
    "batch-norm": lambda y, c: F.batch_norm(y, None, None, c, c, training=True),
    "instance-norm": lambda y, c: F.instance_norm(y[:, None])[:, 0],
    "pools": lambda y, c: (F.max_pool1d(y, 4), F.avg_pool1d(y.relu(), 2), F.max_pool1d(y, 32)),
    "dropout": lambda y, c: F.dropout(y.relu(), 0.1),
    "loss": lambda y, c: F.cross_entropy(y.float(), torch.zeros(len(y), dtype=torch.long, device="cuda")),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains_fuse_whole(name):
    tracer = trace_on_cuda(lambda x, w, b: CHAINS[name](F.linear(x, w, b), b), *layer(torch.bfloat16), force=True)
    assert_fused(tracer.report)
    assert not leftovers(tracer), tracer.report
    if "softmax" in name:
        assert [tracer.report.regions[0].ops.count(op) for op in ("max", "sumexp", "sum")] == [1, 1, 0]


def test_a_scalar_on_the_cpu_reaches_the_region_on_the_gpu():
    scale = torch.tensor(0.5)
    tracer = trace_on_cuda(lambda *args: (F.linear(*args) * scale).relu(), *layer(torch.bfloat16), force=True)
    (call,) = tracer.graphs[0].graph.find_nodes(op="call_function", target=op.fused)
    assert [node.meta["val"].device.type for node in call.args[0]] == ["cuda"] * 4
    assert not leftovers(tracer)


def test_a_region_that_pays_is_taken_by_default():
    (region,) = trace_on_cuda(lambda *args: F.linear(*args).argmax(1), *layer(torch.bfloat16, k=128)).report.regions
    assert region.fused and TILE not in [value.extent for value in region.program.results]


def test_work_that_inductor_fuses_into_its_next_kernel_is_left():
    def model(x, w, b):
        return F.gelu(F.linear(x, w, b)).cumsum(1)

    (region,) = trace_on_cuda(model, *layer(torch.bfloat16)).report.regions
    assert not region.fused and "no memory traffic" in region.reason


@pytest.mark.parametrize(
    ("setting", "option", "precision"),
    [("ieee", "split", "split"), ("tf32", "split", "tf32"), ("tf32", "native", "tf32"), ("ieee", "native", None)],
)
def test_float32_follows_pytorchs_setting_and_our_option(setting, option, precision, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = setting
    (region,) = trace_on_cuda(F.linear, *layer(torch.float32), fp32=option, force=True).report.regions
    assert (region.program.precision if region.fused else None) == precision


def test_algebra_needs_no_tensor_cores():
    assert_fused(trace_on_cuda(lambda *args: F.linear(*args).sum(1), *layer(torch.float32), fp32="native").report)


def test_a_region_pays_for_a_tile_that_inductor_would_store_only_for_it():
    def scaled(x, w, t, u):
        return F.linear(x, w) * (t + u)

    x, w, _ = layer(torch.bfloat16, k=2048, n=2048)
    assert_fused(trace_on_cuda(lambda x, w, t: F.linear(x, w) * t, x, w, x).report)
    (region,) = trace_on_cuda(scaled, x, w, x, x).report.regions
    assert not region.fused and "would not pay" in region.reason


def test_a_second_reduction_counts_as_one_more_of_inductors_kernels():
    def centred(*args):
        y = F.linear(*args).amax(0)
        return y - y.mean()

    assert_fused(trace_on_cuda(centred, *layer(torch.bfloat16, 1024, 8192, 8192)).report)
