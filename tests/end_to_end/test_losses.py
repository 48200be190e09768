"""Training heads with default options: the logits are stored once, and the statistics come from the epilogue."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse.ir.extent import TILE
from tests.support.losses import LOSSES, VOCABULARY, head, with_head

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


@pytest.mark.parametrize("name", LOSSES)
def test_loss(target, name):
    dtype = {"class-weights": FP32, "sum": FP16}.get(name, BF16)
    program = target.check(with_head(LOSSES[name]), *head(dtype), train=True).report.regions[0].program
    assert "sumexp" in [value.op for value in program.values]
    tiles = [(output.value.dtype, output.padded) for output in program.outputs if output.value.extent == TILE]
    assert tiles == [(dtype, dtype != FP32)]


@pytest.mark.parametrize("memory", ["default", "low"])
def test_class_probabilities_as_targets(target, memory):
    x, w, b, _ = head(BF16)

    def loss(x, w, b, probabilities):
        return F.cross_entropy(F.linear(x, w, b).float(), probabilities.detach(), label_smoothing=0.1)

    probabilities = torch.randn(len(x), VOCABULARY).softmax(1)
    assert "sumexp" in target.check(loss, x, w, b, probabilities, train=True, memory=memory).report.regions[0].ops


def test_classes_along_the_second_of_three_axes(target):
    model = with_head(lambda y, t, c: F.cross_entropy(y.view(6, 25, -1).mT.float(), t.view(6, 25)))
    assert "sumexp" in target.check(model, *head(BF16), train=True).report.regions[0].ops
