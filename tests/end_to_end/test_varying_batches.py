"""Each training feature, when batch size and length change from step to step."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxfuse.debug.numerics import relative_error
from tests.models import zoo
from tests.support.target import assert_fused, compare

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
WIDTH, CLASSES = 16, 43
SIZES = (4, 6), (3, 9), (5, 7)
# Left to itself, Dynamo makes sizes dynamic at the second call. It then names those of each input apart.
each_way = pytest.mark.parametrize("dynamic", [True, None], ids=["dynamic", "automatic"])


def entropy(y, t, **options):
    return F.cross_entropy(y.flatten(0, 1).float(), t.flatten(), **options)


def log_probabilities(y, t):
    return y[:, :-1].float().log_softmax(-1).gather(-1, t[:, 1:, None])[..., 0]


def class_weights(y):
    return torch.arange(y.shape[-1], device=y.device) % 4 / 2 + 0.5


LOSSES = {
    "mean": entropy,
    "per-token": lambda y, t: entropy(y, t, reduction="none"),
    "options": lambda y, t: entropy(y, t, weight=class_weights(y).to(y.float()), ignore_index=3, label_smoothing=0.1),
    "capped-z-loss": lambda y, t: entropy((y / 3).tanh() * 3, t) + y.float().logsumexp(-1).square().mean() / 100,
    "shifted": lambda y, t: entropy(y[:, :-1], t[:, 1:], reduction="sum") / t.numel(),
    "last-three": lambda y, t: entropy(y[:, -3:], t[:, -3:]),
    "dpo": lambda y, t: -F.logsigmoid(log_probabilities(y, t).sum(1).diff() / 10).mean(),
    "grpo": lambda y, t: -(log_probabilities(y / 0.7, t) + 4).exp().clamp(0.8, 1.2).mean(),
}


def batch(target, size, dtype=FP32):
    floats = torch.randn(*size, WIDTH), torch.randn(CLASSES, WIDTH) / WIDTH**0.5, torch.randn(CLASSES)
    return target.place(*(x.to(dtype) for x in floats), torch.randint(CLASSES, size))


def assert_every_head_is_fused(tracer, memory, dynamic):
    assert len(tracer.graphs) == (2 if dynamic else 4)
    assert_fused(tracer.report)
    heads = [region for region in tracer.report.regions if region.graph == "forward" and "sumexp" in region.ops]
    assert len(heads) == len(tracer.graphs) // 2
    assert all("pick" in head.ops and ("in chunks" in head.reason) == (memory == "low") for head in heads)


@pytest.mark.parametrize(
    ("name", "memory", "dynamic"),
    [
        *((name, "low", (True, None)[number % 2]) for number, name in enumerate(LOSSES) if name != "shifted"),
        *(("shifted", memory, dynamic) for memory in ("low", "default") for dynamic in (True, None)),
    ],
)
def test_loss(target, name, memory, dynamic):
    def model(x, w, b, labels):
        return LOSSES[name](F.linear(x, w, b), labels)

    compiled, tracer = target.compile(model, dynamic, memory=memory)
    for size in SIZES:
        compare(model, compiled, batch(target, size), train=True)
    assert_every_head_is_fused(tracer, memory, dynamic)


@each_way
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_autocast_and_checkpointing(target, dtype, dynamic):
    def head(x, w, b, labels):
        return entropy(F.linear(x, w, b), labels)

    compiled, tracer = target.compile(lambda *x: checkpoint(head, *x, use_reentrant=False), dynamic, memory="low")
    for size in SIZES:
        *floats, labels = batch(target, size)
        floats = [x.requires_grad_() for x in floats]
        with torch.autocast(target.device, dtype):
            losses = compiled(*floats, labels), head(*floats, labels)
        for got, want in zip(*(torch.autograd.grad(loss, floats) for loss in losses), strict=True):
            assert relative_error(got, want) < 2 * torch.finfo(dtype).eps
    assert_every_head_is_fused(tracer, "low", dynamic)


def test_no_size_is_read_from_a_gradient(target):
    def model(x, w):
        return F.linear(x[:, 1:], w)

    compiled, tracer = target.compile(model, dynamic=True, memory="low")
    compare(model, compiled, target.place(torch.randn(4, 5, 8), torch.randn(6, 8)), train=True)
    assert_fused(tracer.report)


def test_labels_of_another_shape_still_run(target):
    def model(x, w, b, labels):
        return entropy(F.linear(x, w, b), labels)

    compiled, _ = target.compile(model)
    for size in SIZES:
        compare(model, compiled, inputs := batch(target, size), train=True)
    compare(model, compiled, [*inputs[:3], inputs[3].view(SIZES[-1][::-1])], train=True)


@pytest.mark.parametrize(("name", "memory", "dynamic"), [("gpt2", "low", True), ("llama", "default", None)])
def test_a_hugging_face_model(target, name, memory, dynamic):
    def loss_of(model, batch):
        return model(**batch, use_cache=False).loss

    def gradient(model, batch, loss=loss_of):
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss(model, batch), list(model.parameters()))])

    model, whole = zoo.build(name, BF16, target.device)
    compiled, tracer = target.compile(loss_of, dynamic, memory=memory)
    for rows, length in ((3, 21), (2, 13), (3, 11)):
        part = {key: value[:rows, :length].clone() for key, value in whole.items()}
        zoo.check(gradient(model, part, compiled), gradient, model, part)
    heads = [region for region in tracer.report.regions if region.fused and {"sumexp", "pick"} <= set(region.ops)]
    assert ["in chunks" in head.reason for head in heads] == [memory == "low"] * (1 if dynamic else 2)
