"""The gradient of an embedding that a head shares is added to only the rows that were looked up."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.case import Model
from fxfuse.passes import embedding
from fxfuse.patterns import nodes
from tests.support.target import compare

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
WORDS, WIDTH = 1001, 72


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(embedding, "_MIN_BYTES", 0)


def tensors(dtype=BF16, tokens=(3, 20)):
    """Most tokens are one of five words, which are also the rows that the repeats add their zeros to."""
    ids = torch.where(torch.rand(tokens) < 0.7, torch.randint(5, tokens), torch.randint(WORDS, tokens))
    return ids, (torch.randn(WORDS, WIDTH) / 4).to(dtype)


def tied(look_up=F.embedding):
    return lambda ids, w: F.linear(look_up(ids, w).tanh(), w)


def changes(tracer):
    return sum(each.count for each in tracer.report.passes if each.name == "embedding")


LOOK_UPS = {
    "plain": (F.embedding, 1),
    "with a padding word": (lambda ids, w: F.embedding(ids, w, padding_idx=2), 1),
    "scaled by frequency": (lambda ids, w: F.embedding(ids, w, scale_grad_by_freq=True), 1),
    "transposed": (lambda ids, w: F.embedding(ids.T, w), 1),
    "one token": (lambda ids, w: F.embedding(ids[0, 0], w), 1),
    "twice": (lambda ids, w: F.embedding(ids, w) * F.embedding(ids.flip(0), w), 2),
    "by negative indices": (lambda ids, w: w[torch.where(ids.flip(0) < 3, ids - WORDS, ids)], 1),
    "of single elements": (lambda ids, w: w[ids[..., None], torch.arange(WIDTH, device=w.device)], 0),
    "of many tokens": (lambda ids, w: F.embedding(ids.repeat(1, 3), w), 0),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_spellings(target, name):
    look_up, count = LOOK_UPS[name]
    assert changes(target.check(tied(look_up), *tensors(F32), train=True, whole=False)) == count


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_no_float32_table_is_made(target, dtype):
    tracer = target.check(tied(), *tensors(dtype), train=True, whole=False)
    made = (node.meta["val"] for node in tracer.graphs[-1].graph.nodes if nodes.is_tensor(node))
    assert changes(tracer) == 1 and {x.dtype for x in made if x.shape == (WORDS, WIDTH)} == {dtype}


def test_a_gradient_that_the_caller_gave_is_not_changed(target):
    ids, w = target.place(*tensors(F32))
    given, function = torch.ones_like(w), lambda ids, w: (w + 1, F.embedding(ids, w).sum())
    outputs = target.compile_with_inductor(function)(ids, w.requires_grad_())
    (got,) = torch.autograd.grad(outputs, w, (given, None))
    assert (given == 1).all() and (got == 1 + ids.flatten().bincount(minlength=WORDS)[:, None]).all()


def test_any_number_of_tokens_under_inductor(target):
    ids, w = tensors()
    (model,) = target.place(Model(lambda m, ids: tied()(ids, m.w), w=torch.nn.Parameter(w)))
    compiled = target.compile_with_inductor(model, dynamic=True)
    for tokens in ((3, 20), (5, 300)):  # more tokens than words, too
        compare(model, compiled, target.place(tensors(tokens=tokens)[0]), train=True)
    assert changes(target.check(model, ids, train=True, whole=False, dynamic=True)) == 1
