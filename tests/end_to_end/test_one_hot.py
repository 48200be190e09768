"""The backward of a head sums no row of a gradient that is zero but for the label."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.triton import FixedTritonConfig, TritonScheduling
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import run_and_get_code
from torch._inductor.virtualized import V

from fxfuse import FxfuseWarning
from fxfuse.backend import backend
from fxfuse.explainer import Tracer
from fxfuse.host import wide
from fxfuse.patterns import nodes
from tests.support.target import CPU, compare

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


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, t: F.cross_entropy(y, t, label_smoothing=0.1),
        lambda y, t: F.nll_loss(y.view(4, 24, -1).float().log_softmax(-1).flatten(0, 1) / 3, t),
        lambda y, t: F.nll_loss(t[:, None].cos() * y.float().log_softmax(-1), t),
    ],
    ids=["smoothing", "reshaped", "scaled"],
)
def test_the_sum_is_gone_behind_linear_ops(target, loss):
    tracer = target.check(lambda x, w, labels: loss(x @ w.T, labels), *inputs(), train=True)
    assert not sums_in_the_backward(tracer)


@pytest.mark.parametrize(("classes", "dynamic", "sums"), [(192, True, 1), (192, False, 0), (4096, True, 0)])
def test_few_classes_keep_their_sum_if_the_rows_vary(classes, dynamic, sums):
    logits, labels = torch.randn(16, classes, requires_grad=True), torch.randint(classes, (16,))
    for tensor in (logits, labels) if dynamic else ():
        torch._dynamo.mark_dynamic(tensor, 0)
    compiled, tracer = CPU.compile(F.cross_entropy, force=False)
    compiled(logits, labels).backward()
    assert len(sums_in_the_backward(tracer)) == sums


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
    compiled = torch.compile(total, backend=Tracer({"executor": "reference"}))
    result = compiled(torch.arange(8)[:, None], placed)
    assert torch.equal(result, placed) and result.data_ptr() != placed.data_ptr()
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(torch.full((8, 1), 99), placed)


def fixed_blocks(code):
    """For each Triton kernel whose launch is not tuned."""
    return [int(block) for block in re.findall(r"fixed_config\(\s*config=\{'XBLOCK': (\d+)", code)]


class Written(BaseException):
    """Carries Inductor's code out of a compile."""


@pytest.fixture
def triton_for_the_backward(monkeypatch):
    """What Inductor would write for a GPU, from CPU tensors. It is not compiled."""
    pytest.importorskip("triton")

    def write(loss, codegen=GraphLowering.codegen):
        def stop(graph):
            raise Written(codegen(graph)[0].value)

        def head(x, w, labels):
            return loss(x.flip(0) @ w.T, labels).sum()  # the flip gives the backward a second pointwise kernel

        x, w, labels = inputs()
        options = {"executor": "reference", "fx_graph_cache": False, "shape_padding": False}
        result = torch.compile(head, backend=backend, options=options)(x.requires_grad_(), w, labels)
        monkeypatch.setattr(GraphLowering, "codegen", stop)
        monkeypatch.setattr(Scheduler, "create_backend", lambda scheduler, _: TritonScheduling(scheduler))
        monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "")  # it asks the driver
        with pytest.raises(Written) as written:
            result.backward()
        return str(written.value)

    return write


@pytest.mark.parametrize("loss", LOSSES)
def test_only_the_gradients_kernel_has_its_launch_settled(triton_for_the_backward, loss):
    code = triton_for_the_backward(LOSSES[loss])
    assert fixed_blocks(code) == [1024] and "triton_heuristics.pointwise" in code


def test_the_users_own_choice_of_launch_wins(triton_for_the_backward):
    class Narrow(InductorChoices):
        def triton_kernel_kwargs(self, kind, features, groups, arguments):
            return {**arguments, "fixed_config": FixedTritonConfig({"XBLOCK": 64})}

    with V.set_choices_handler(Narrow()):
        assert set(fixed_blocks(triton_for_the_backward(LOSSES["upcast"]))) == {64}


def test_a_failure_to_settle_the_launch_leaves_it_to_inductor(triton_for_the_backward, monkeypatch):
    monkeypatch.setattr(wide, "_WIDE_LAUNCH", None)
    with pytest.warns(FxfuseWarning, match="Inductor picks the launch"):
        assert not fixed_blocks(triton_for_the_backward(LOSSES["upcast"]))


@pytest.mark.gpu
@pytest.mark.parametrize(("loss", "classes", "dynamic"), [("cross-entropy", 200, False), ("upcast", 199, True)])
def test_the_settled_launch_gives_the_right_gradients(loss, classes, dynamic):
    def head(x, w, labels):
        return LOSSES[loss](x @ w.T, labels)

    x, w, labels = (tensor.cuda() for tensor in inputs())
    compiled = torch.compile(head, backend=backend, dynamic=dynamic, options={"force": True})
    _, sources = run_and_get_code(compare, head, compiled, (x, w[:classes].clone(), labels), train=True)
    assert "extern_kernels.fxfuse_fused" in sources[0] and fixed_blocks(sources[-1]) == [1024]
