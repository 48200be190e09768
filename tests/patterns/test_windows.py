"""A convolution whose windows tile its input becomes a linear layer, and no other does."""

import pytest
import torch
from torch import nn

from tests.support.target import compare

BF16 = torch.bfloat16


class Embedding(nn.Module):
    def __init__(self, convolution):
        super().__init__()
        self.convolution = convolution

    def forward(self, x):
        y = self.convolution(x)
        return y.relu(), y.view(y.size(0), y.size(1), -1).mT + 1


def rewrites(target, convolution, x):
    tracer = target.check(Embedding(convolution).to(x.dtype), x, train=True, whole=False)
    rewritten = sum(each.count for each in tracer.report.passes if each.name == "windows")
    assert any("convolution" in str(node.target) for gm in tracer.graphs for node in gm.graph.nodes) != rewritten
    return rewritten


@pytest.mark.parametrize(
    ("convolution", "shape", "rewritten"),
    [
        (nn.Conv2d(3, 40, (8, 14), (8, 14)), (5, 3, 32, 42), 1),
        (nn.Conv3d(3, 40, (2, 6, 6), (2, 6, 6), "valid", bias=False), (5, 3, 2, 12, 18), 1),
        (nn.Conv1d(1, 40, 64, 64), (5, 1, 256), 1),
        (nn.Conv2d(3, 40, 8, 4), (5, 3, 32, 32), 0),
        (nn.Conv2d(3, 40, 8, 8, padding=4), (5, 3, 32, 32), 0),
        (nn.Conv2d(3, 40, 8, 8, dilation=2), (5, 3, 32, 32), 0),
        (nn.Conv2d(4, 40, 8, 8, groups=2), (5, 4, 32, 32), 0),
        (nn.Conv2d(3, 40, 8, 8), (5, 3, 32, 35), 0),
        (nn.Conv2d(3, 40, 8, 8), (3, 32, 32), 0),
    ],
    ids=["image", "video", "sound", "overlaps", "padded", "dilated", "groups", "a remainder", "no batch"],
)
def test_only_windows_that_tile_the_input(target, convolution, shape, rewritten):
    assert rewrites(target, convolution, torch.randn(shape, dtype=BF16)) == rewritten


def test_float32_stays(target):
    compiled, tracer = target.compile(*target.place(nn.Conv2d(3, 40, 8, 8)))
    compiled(*target.place(torch.randn(5, 3, 32, 32)))
    assert not tracer.report.passes


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_result_keeps_its_strides_at_any_batch_size(target, layout):
    (model,) = target.place(nn.Conv2d(3, 40, 8, 8).to(BF16))
    compiled, tracer = target.compile(model)
    for batch in (5, 3, 4):
        (x,) = target.place(torch.randn(batch, 3, 32, 24, dtype=BF16).contiguous(memory_format=layout))
        compare(model, compiled, [x])
        assert compiled(x).stride() == model(x).stride()
    assert all(region.fused for region in tracer.report.regions) and len(tracer.report.regions) > 1
