"""Vocabulary heads: the loss must come out of one pass, with no logits stored."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse.ir.extent import TILE
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.value import ancestry
from tests.support.data import K, M, linear

VOCABULARY = 1003


def assert_one_pass(program):
    """No tile is stored, and none waits for a reduction."""
    assert TILE not in [value.extent for value in program.results], program
    tiles = [value for value in program.values if value.extent == TILE]
    assert not [value for value in ancestry(tiles) if value.op in REDUCTIONS], program


def token_log_probabilities(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).squeeze(-1)


HEADS = {
    "cross-entropy": lambda y, t, c: F.cross_entropy(y.float(), t),
    "sum-ignoring": lambda y, t, c: F.cross_entropy(y.float(), t.masked_fill(t % 3 == 0, -100), reduction="sum"),
    "per-token": lambda y, t, c: F.cross_entropy(y, t, reduction="none", ignore_index=7),
    "class-weights": lambda y, t, c: F.cross_entropy(y.float(), t, weight=c.float().abs()),
    "label-smoothing": lambda y, t, c: F.cross_entropy(y.float(), t, label_smoothing=0.1),
    "soft-cap": lambda y, t, c: F.cross_entropy((torch.tanh(y / 3) * 3).float(), t),
    "temperature": lambda y, t, c: token_log_probabilities((y / 0.7).float(), t),
    "learned-temperature": lambda y, t, c: F.cross_entropy(y * c[0], t, reduction="none"),
    "gather-minus-logsumexp": lambda y, t, c: y.gather(1, t[:, None])[:, 0] - y.logsumexp(1),
    "indexing": lambda y, t, c: y.log_softmax(1)[torch.arange(M, device=y.device), t - 500],
    "shifted": lambda y, t, c: token_log_probabilities(y.view(6, 25, -1)[:, :-1].float(), t.view(6, 25)[:, 1:]),
    "shifted-late": lambda y, t, c: token_log_probabilities(
        (y.view(6, 25, -1).float() / 2)[:, 5:], t.view(6, 25)[:, 5:]
    ),
    "entropy": lambda y, t, c: -(y.softmax(1) * y.log_softmax(1)).sum(1),
    "entropy-of-log-softmax": lambda y, t, c: (-(p := y.log_softmax(1)).exp() * p).sum(1),
    "entropy-beside-log-probabilities": lambda y, t, c: (
        token_log_probabilities(z := y.float() / 0.7, t),
        z.logsumexp(1) - (z.softmax(1) * z).sum(1),
    ),
    "entropy-by-logsumexp": lambda y, t, c: -((p := y - y.logsumexp(1, True)) * p.exp()).sum(1),
    "z-loss": lambda y, t, c: F.cross_entropy(y.float(), t) + 1e-2 * y.float().logsumexp(1).square().mean(),
}


@pytest.mark.parametrize("name", HEADS)
def test_head(target, name):
    dtype = (torch.bfloat16, torch.float32)[list(HEADS).index(name) % 2]
    inputs = *linear(dtype, n=VOCABULARY), torch.randint(VOCABULARY, (M,)), torch.randn(VOCABULARY).to(dtype)
    tracer = target.check(lambda x, w, b, t, c: HEADS[name](F.linear(x, w, b), t, c), *inputs)
    assert_one_pass(tracer.report.regions[0].program)


def test_the_mean_logit_of_a_row_that_is_all_masked_is_finite(target):
    def mean_logit(x, w, padding):
        z = F.linear(x, w).masked_fill(padding, torch.finfo(x.dtype).min).float()
        return (z.softmax(1) * z).sum(1)

    got = target.run(mean_logit, *linear(torch.bfloat16)[:2], torch.ones(M, 1, dtype=torch.bool))
    torch.testing.assert_close(got, torch.full_like(got, torch.finfo(torch.bfloat16).min))


@pytest.mark.parametrize(
    ("dtype", "columns", "how"),
    [
        (torch.float32, 1, {}),
        (torch.bfloat16, VOCABULARY, {}),
        (torch.bfloat16, 1, {"train": True}),
        (torch.bfloat16, 1, {"train": True, "memory": "low"}),
    ],
)
def test_label_smoothing_on_a_row_that_is_all_masked(target, dtype, columns, how):
    def loss(x, w, b, hidden, labels):
        logits = F.linear(x, w, b).masked_fill(hidden, -1e9).float()
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)

    hidden = (torch.arange(M) % 3 == 0)[:, None].repeat(1, columns)
    inputs = *linear(dtype, n=VOCABULARY), hidden, torch.randint(VOCABULARY, (M,))
    head = target.check(loss, *inputs, whole=False, **how).report.regions[0]
    assert head.fused and {"sumexp", "sum"} <= {value.op for value in head.program.values}


def test_contrastive_loss_along_rows_and_columns(target):
    def loss(a, b, labels):
        logits = a @ b.T / 0.07
        return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)

    a, b = (F.normalize(torch.randn(M, K)).bfloat16() for _ in range(2))
    assert_one_pass(target.check(loss, a, b, torch.arange(M)).report.regions[0].program)


def test_the_last_token_alone_is_multiplied(target):
    tracer = target.check(lambda x, w, b: F.linear(x.view(6, 25, K), w, b)[:, -1].softmax(-1), *linear())
    assert tracer.report.regions[0].sizes[0] == 6


def test_logits_that_are_returned_are_stored_once(target):
    def model(x, w, b, labels):
        logits = F.linear(x, w, b)
        return logits, F.cross_entropy(logits.float(), labels)

    tracer = target.check(model, *linear(torch.bfloat16, n=VOCABULARY), torch.randint(VOCABULARY, (M,)))
    tiles = [output for output in tracer.report.regions[0].program.outputs if output.value.extent == TILE]
    assert [(output.value.dtype, output.padded) for output in tiles] == [(torch.bfloat16, False)]
