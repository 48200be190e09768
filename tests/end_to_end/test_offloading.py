"""Saved-tensor hooks may change the strides of what a forward saves, whether they are on at its first call or not."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from fxfuse.host.saved import keeping_strides
from tests.support.losses import head, with_head
from tests.support.target import Target, compare

BF16 = torch.bfloat16
loss = with_head(lambda y, t, c: F.cross_entropy(y.float(), t))


def mlp(x, w, b, labels):
    return F.gelu(F.linear(x, w, b)) @ w


def offloading(seen):
    """As `save_on_cpu(pin_memory=True)` does, it brings every tensor back contiguous."""

    def pack(tensor):
        seen.append(tensor.stride())
        return tensor.device, tensor.cpu().clone(memory_format=torch.contiguous_format)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept[1].to(kept[0]))


def test_hooks_that_are_on_at_the_first_call_get_no_gaps(target):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.cpu().clone(), lambda x: x.to(target.device)):
        compiled, inputs = target.compile_with_inductor(loss), target.place(*head(BF16))
        _, (forward, _) = run_and_get_code(compare, loss, compiled, inputs, train=True)
    assert "sumexp" in forward and "padded" not in forward


@pytest.mark.parametrize("function", [loss, mlp], ids=["head", "mlp"])
def test_hooks_that_come_on_after_the_first_call(target, function):
    compiled, inputs, seen = target.compile_with_inductor(function), target.place(*head(BF16)), []

    def offloaded(*inputs):
        with offloading(seen):
            return compiled(*inputs)

    _, (forward, _) = run_and_get_code(compare, function, compiled, inputs, train=True)
    assert "padded" in forward
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(function, offloaded, inputs, train=True)
        compare(function, functools.partial(checkpoint, compiled, use_reentrant=False), inputs, train=True)
    assert (1024, 1) in seen


@pytest.mark.gpu
def test_cuda_graphs_replay_a_step_that_saves_gaps():
    target, skips = Target("cuda", {"force": True}), counters["inductor"]["cudagraph_skips"]
    compiled, inputs = target.compile_with_inductor(mlp, {"triton.cudagraphs": True}), target.place(*head(BF16))
    _, (forward, _) = run_and_get_code(compare, mlp, compiled, inputs, train=True)
    for _ in range(3):
        compare(mlp, compiled, inputs, train=True)
    assert "padded" in forward and counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :5], lambda x: x[1:, 2:7].T, lambda x: x[:, :1].expand(3, 4, 6), lambda x: x.unfold(1, 4, 2)],
    ids=["gaps", "transposed", "expanded", "overlapping"],
)
def test_a_saved_tensor_comes_back_with_its_strides(view):
    x, seen = view(torch.randn(4, 8, requires_grad=True)), []
    with offloading(seen):
        result = keeping_strides(torch.sin)(x)
    restored = result.grad_fn._saved_self
    assert seen == [restored.stride()] == [x.stride()] and torch.equal(restored, x)
