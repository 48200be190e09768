"""The losses of language models, as functions of the logits `y`, labels `t` and class weights `c`."""

import torch
import torch.nn.functional as F

from tests.support.data import M, linear

BATCH, VOCABULARY = 6, 1003


def head(dtype, tokens=M):
    """x, weight, bias and labels."""
    return *linear(dtype, m=tokens, n=VOCABULARY), torch.randint(VOCABULARY, (tokens,))


def with_head(loss):
    def model(x, w, b, labels):
        classes = torch.linspace(0.5, 2, VOCABULARY, device=x.device).bfloat16().float()
        return loss(F.linear(x, w, b), labels, classes)

    return model


def _ignoring(t):
    return t.masked_fill(t % 3 == 0, -100)


def _sequences(y, t):
    """The logits that predict each next token, and those tokens."""
    return y.view(BATCH, -1, VOCABULARY)[:, :-1], t.view(BATCH, -1)[:, 1:, None]


def _dpo(y, t, c):
    y, t = _sequences(y, t)
    chosen, rejected = (y.float().log_softmax(-1).gather(-1, t) * (t % 4 > 0)).sum((1, 2)).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def _grpo(y, t, c):
    y, t = _sequences(y, t)
    y = (y / 0.7).float()
    ratio = (y.gather(-1, t)[..., 0] - y.logsumexp(-1) + 9).exp()
    advantage = c[:BATCH, None]
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


def _shifted(y, t, c):
    y, t = _sequences(y, t)
    return F.cross_entropy(y.float().reshape(-1, VOCABULARY), t.flatten())


LOSSES = {
    "mean": lambda y, t, c: F.cross_entropy(y.float(), _ignoring(t)),
    "sum": lambda y, t, c: F.cross_entropy(y, t, reduction="sum", ignore_index=7),
    "per-token": lambda y, t, c: F.cross_entropy(y.float(), _ignoring(t), reduction="none"),
    "class-weights": lambda y, t, c: F.cross_entropy(y.float(), _ignoring(t), weight=c),
    "smoothing": lambda y, t, c: F.cross_entropy(y.float(), _ignoring(t), label_smoothing=0.1),
    "smoothing-weighted": lambda y, t, c: F.cross_entropy(y.float(), t, c, reduction="none", label_smoothing=0.2),
    "soft-cap": lambda y, t, c: F.cross_entropy((torch.tanh(y / 3) * 3).float(), t),
    "z-loss": lambda y, t, c: F.cross_entropy(y.float(), t) + 1e-2 * y.float().logsumexp(1).square().mean(),
    "shifted": _shifted,
    "dpo": _dpo,
    "grpo": _grpo,
}
