"""A bfloat16 head trains from one tile of exponentials, and skips the tokens whose label is ignored."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse.debug.numerics import relative_error
from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import shape_of
from tests.support.losses import BATCH, LOSSES, VOCABULARY, head, with_head
from tests.support.target import Target, compare

BF16 = torch.bfloat16
SKIPS = ["rows", "rows", "depth"]
KEEPS_EVERY_TOKEN = ["rows", None, None]
mean = with_head(lambda y, t, c: F.cross_entropy(y.float(), t))


def counts_in(tracer):
    """What each matmul's count is of. Asserts that nothing but the stored tile is as large as the logits."""
    assert "exponentials" in [each.name for each in tracer.report.passes], tracer.report
    for gm in tracer.graphs:
        tensors = (node for node in gm.graph.nodes if nodes.is_tensor(node) and node.op != "placeholder")
        wide = [x for x in tensors if shape_of(x)[-1:] == (VOCABULARY,) and shape_of(x)[0] not in (1, 72, VOCABULARY)]
        assert all(map(nodes.is_part, wide)), wide
    return [region.program.live for region in tracer.report.regions]


def gradients(function, *inputs, scale=1.0):
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    return torch.autograd.grad(function(*leaves, *inputs[3:]) * scale, leaves)


@pytest.mark.parametrize("name", LOSSES)
def test_losses(on_hopper, name):
    tracer = on_hopper.check(with_head(LOSSES[name]), *head(BF16), train=True, verify=on_hopper.device == "cuda")
    assert counts_in(tracer) == (KEEPS_EVERY_TOKEN if name in ("z-loss", "dpo", "grpo") else SKIPS)
    assert all(region.site == "cross-entropy" and region.pass_us for region in tracer.report.regions[1:])


def test_a_weight_that_is_stored_the_other_way_round_and_classes_that_are_masked(on_hopper):
    def loss(x, w, labels):
        banned = torch.arange(VOCABULARY, device=x.device) % 500 >= 490
        logits = (x @ w).masked_fill(banned, -torch.inf)
        return F.cross_entropy(logits.float(), labels.masked_fill(labels % 500 > 300, -100), reduction="sum")

    x, w, _, labels = head(BF16)
    assert counts_in(on_hopper.check(loss, x, w.T.contiguous(), labels, train=True)) == ["rows", "depth", "rows"]


def test_skipped_tokens_under_a_slope_that_is_infinite_at_zero(on_hopper):
    def loss(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float().sqrt(), labels)

    x, w, _, labels = head(BF16)
    tracer = on_hopper.check(loss, x.abs(), w.abs(), labels.masked_fill(labels % 3 == 0, -100), train=True)
    assert sorted(counts_in(tracer)) == sorted(SKIPS)


def test_one_graph_serves_any_labels_and_any_logits(on_hopper):
    """The last four have a maximum so far from the first classes' that the backward stores the tile again."""
    x, w, b, labels = on_hopper.place(*head(BF16))
    compiled, tracer = on_hopper.compile(mean)
    numbers, classes = (torch.arange(n, device=x.device) for n in (len(x), VOCABULARY))
    for live in (numbers >= 0, numbers == 77, numbers % 150 < 64, numbers > 84):
        compare(mean, compiled, (x, w, b, labels.where(live, -100)), train=True)
    some, sure = labels.where(numbers % 3 > 0, -100), F.linear(x, w, b).argmax(1)
    compare(mean, compiled, (x * 8, w, b, sure), train=True)
    for bias in (b + 70 * (classes > 300), b + 90 * (classes > 300), b.masked_fill(classes < 300, -torch.inf)):
        compare(mean, compiled, (x, w, bias, some.where(some >= 300, -100)), train=True)
    compare(mean, compiled, (x * 64, w, b, some), train=True)
    assert counts_in(tracer) == SKIPS and len(tracer.graphs) == 2

    assert all(not each.any() for each in gradients(compiled, x, w, b, torch.full_like(labels, -100)))
    poisoned, wanted = x.masked_fill(some[:, None] < 0, torch.nan), gradients(compiled, x, w, b, some)
    torch.testing.assert_close(gradients(compiled, poisoned, w, b, some), wanted, rtol=0, atol=0)
    for scale in (2.0**-90, 2.0**100):
        for got, plain in zip(gradients(compiled, x, w, b, some, scale=scale), wanted, strict=True):
            assert relative_error(got.double() / scale, plain.double()) < 1e-3


def test_a_gradient_at_the_label_alone_and_a_second_backward(on_hopper):
    def both(x, w, b, labels):
        logits = F.linear(x, w, b).float()
        return logits.logsumexp(1), logits.gather(1, labels[:, None])[:, 0]

    *leaves, labels = on_hopper.place(*head(BF16))
    compiled, tracer = on_hopper.compile(both)
    with torch._functorch.config.patch(donated_buffer=False):
        results = [function(*(x.requires_grad_() for x in leaves), labels) for function in (compiled, both)]
        for which in (1, 0, 1):
            got, wanted = (torch.autograd.grad(pair[which].sum(), leaves, retain_graph=True) for pair in results)
            assert all(relative_error(a, b.double()) < 2**-7 for a, b in zip(got, wanted, strict=True))
    assert counts_in(tracer) == KEEPS_EVERY_TOKEN


def test_two_equal_heads_have_a_tile_each(on_hopper):
    def twice(x, w, b, labels):
        logits = [F.linear(x, w, b).float() for _ in range(2)]
        return [(y.logsumexp(1), y.gather(1, labels[:, None])) for y in logits]

    backward = on_hopper.check(twice, *head(BF16), train=True).graphs[1].graph
    assert len({nodes.arguments(x)["tile"] for x in backward.nodes if nodes.name(x) == "fxfuse.mend"}) == 2


def test_a_bias_that_is_updated_after_the_loss(on_hopper):
    def step(x, w, labels):
        loss = F.cross_entropy(F.linear(x, w, prior).float(), labels)
        prior.mul_(0.5)
        return loss

    x, w, b, labels = on_hopper.place(*head(BF16))
    results = []
    for function in (on_hopper.compile(step)[0], step):
        prior = b + 90 * (torch.arange(VOCABULARY, device=b.device) > 300)  # the backward would store the tile again
        results += torch.autograd.grad(function(x.requires_grad_(), w, labels), x)
    assert relative_error(results[0], results[1].double()) < 2**-7


def test_an_aligned_tile_can_be_offloaded(on_hopper):
    def loss(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float(), labels)

    x, w, _, labels = head(BF16)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.cpu().clone(), lambda x: x.to(on_hopper.device)):
        tracer = on_hopper.check(loss, x, w[:1000], labels % 1000, train=True)
    assert sorted(counts_in(tracer)) == sorted(SKIPS)


class _Injects(torch.autograd.Function):
    """Gives a value a gradient though no result depends on it, as auxiliary losses are often added."""

    @staticmethod
    def forward(ctx, loss, value):
        ctx.shape = value.shape
        return loss.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.expand(ctx.shape) * 0.01


class _Centres(torch.autograd.Function):
    """Gives each token a share of its sequence's gradient."""

    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.sum(1, keepdim=True) / 32


def _by_sequence(y, t, c):
    y, t = y.view(BATCH, -1, VOCABULARY)[:, :-1], t.view(BATCH, -1)[:, 1:]
    return torch.where(t[:, :1] != -100, _by_hand(y.flatten(0, 1), t.flatten()).view_as(t), 0).sum()


def _centred(y, t, c):
    return torch.where(t.view(BATCH, -1) != -100, _Centres.apply(_by_hand(y, t).view(BATCH, -1)), 0).sum()


def _by_hand(y, t):
    return y.float().log_softmax(-1).gather(1, t.clamp(min=0)[:, None])[:, 0]


MASKS = {
    "by-hand": (lambda y, t, c: torch.where(t != -100, _by_hand(y, t), 0).sum(), SKIPS),
    "the-other-branch": (lambda y, t, c: torch.where(t != -100, 0, _by_hand(y, t)).sum(), KEEPS_EVERY_TOKEN),
    "other-tokens": (lambda y, t, c: torch.where(t.flip(0) != -100, (p := _by_hand(y, t)), p * 2), KEEPS_EVERY_TOKEN),
    "whole-sequences": (_by_sequence, KEEPS_EVERY_TOKEN),
    "centred": (_centred, KEEPS_EVERY_TOKEN),
    "its-own-result": (lambda y, t, c: torch.where((p := _by_hand(y, t)) != -torch.inf, p, 0), KEEPS_EVERY_TOKEN),
    "returned": (
        lambda y, t, c: (torch.where(t != -100, (p := _by_hand(y, t)), 0).sum(), p.detach()),
        KEEPS_EVERY_TOKEN,
    ),
    "injected": (
        lambda y, t, c: _Injects.apply(F.cross_entropy(y.float(), t), y.float().logsumexp(1)),
        KEEPS_EVERY_TOKEN,
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_token_is_skipped_only_if_nothing_depends_on_it(on_hopper, name):
    (loss, counts), (*operands, labels) = MASKS[name], head(BF16)
    tracer = on_hopper.check(with_head(loss), *operands, labels.masked_fill(labels % 3 == 0, -100), train=True)
    assert counts_in(tracer) == counts


OTHERS = {
    "entropy": lambda y, t, c: F.cross_entropy(y.float(), t) + (y.float().softmax(1) * y.float()).sum(1).mean(),
    "two-labels": lambda y, t, c: F.cross_entropy(y.float(), t) + F.cross_entropy(y.float(), t.flip(0)),
    "constant-label": lambda y, t, c: y.float().log_softmax(1).gather(1, t.new_zeros(len(t), 1)),
    "shared-label": lambda y, t, c: y.float().log_softmax(1).gather(1, t[:1, None].expand(len(t), 1)),
    "returned-logits": lambda y, t, c: (F.cross_entropy(y.float(), t), y),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_gradients_keep_their_pass(target, name):
    tracer = target.check(with_head(OTHERS[name]), *head(BF16), train=True, whole=False)
    assert "exponentials" not in [each.name for each in tracer.report.passes] and tracer.report.regions[0].fused


def test_under_inductor_with_batches_that_change_size(on_hopper):
    loss = with_head(LOSSES["smoothing"])
    compiled = on_hopper.compile_with_inductor(loss)
    for tokens in (150, 40):
        compare(loss, compiled, on_hopper.place(*head(BF16, tokens)), train=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compare(loss, compiled, on_hopper.place(*head(BF16, 333)), train=True)
    assert [event.name for event in profile.events()].count("fxfuse::mend") == 1


@pytest.mark.gpu
def test_a_cuda_graph_replays_under_new_labels():
    gpu = Target("cuda", {"force": True})
    compiled, (x, w, b, labels) = gpu.compile_with_inductor(mean, {"triton.cudagraphs": True}), gpu.place(*head(BF16))
    for step in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        bias = b + 90 * (torch.arange(VOCABULARY, device="cuda") > 300) * (step == 3)
        compare(mean, compiled, (x, w, bias, labels.where(labels % 5 >= step, -100)), train=True)
