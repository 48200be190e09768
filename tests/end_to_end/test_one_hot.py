"""The backward of a head sums no row of a gradient that is zero but for the label."""

import math

import pytest
import torch
import torch.nn.functional as F

from fxfuse.debug.explain import Tracer
from fxfuse.patterns import nodes

LOSSES = {
    "cross-entropy": lambda logits, labels: F.cross_entropy(logits, labels, ignore_index=3),
    "upcast": lambda logits, labels: F.cross_entropy(logits.float(), labels, reduction="none"),
    "gather": lambda logits, labels: logits.float().log_softmax(-1).gather(-1, labels[:, None]),
}


def sums_in_the_backward(tracer):
    return [node for node in tracer.graphs[-1].graph.nodes if nodes.name(node) == "aten.sum"]


def inputs():
    return torch.randn(96, 32).bfloat16(), torch.randn(200, 32).bfloat16() / 6, torch.arange(96)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_sum_is_gone_and_the_gradients_are_right(target, loss):
    tracer = target.check(lambda x, w, labels: LOSSES[loss](x @ w.T, labels), *inputs(), train=True)
    assert not sums_in_the_backward(tracer)


def test_two_labels_in_a_row_keep_their_sum(target):
    def pairs(x, w, labels):
        return (x @ w.T).float().log_softmax(-1).gather(-1, torch.stack([labels, labels // 2], 1))

    assert sums_in_the_backward(target.check(pairs, *inputs(), train=True))


def test_an_overflowed_loss_scale_still_poisons_the_gradient(target):
    x, w, labels = target.place(*inputs())
    compiled, _ = target.compile(lambda x: F.cross_entropy((x @ w.T).float(), labels))
    compiled(x.requires_grad_()).backward(torch.tensor(math.inf, device=target.device))
    assert x.grad.isnan().all()


@pytest.mark.parametrize("train", [False, True])
def test_a_forward_sum_of_a_scatter_is_left_alone(train):
    def total(index, placed):
        return torch.zeros(8, 16).scatter(1, index, placed).sum(1, keepdim=True)

    placed = torch.randn(8, 1, requires_grad=train)
    compiled = torch.compile(total, backend=Tracer())
    result = compiled(torch.arange(8)[:, None], placed)
    assert torch.equal(result, placed) and result.data_ptr() != placed.data_ptr()
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(torch.full((8, 1), 99), placed)
