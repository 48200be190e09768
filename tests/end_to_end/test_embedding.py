"""The gradient of an embedding that a head shares is added to only the rows that were looked up."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import decompositions

from benchmarks.case import Model
from fxfuse.passes import embedding
from fxfuse.patterns import nodes
from tests.models import zoo
from tests.support.target import CPU, compare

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
    "of many tokens that share a gradient": (lambda ids, w: w[ids.repeat(1, 9)].sum(1), 0),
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


def test_the_masked_spelling_needs_force():
    tracer = CPU.check(tied(), *tensors(F32), train=True, whole=False, force=False)
    masked = any("masked_index_put" in nodes.name(node) for node in tracer.graphs[-1].graph.nodes)
    older = "masked_index_put" not in inspect.getsource(decompositions.embedding_dense_backward)
    assert (changes(tracer), masked) == ((1, False) if older else (0, True))


def test_without_a_head_nothing_changes(target):
    def function(ids, w):
        return F.embedding(ids, w) * F.embedding(ids.flip(0), w)

    assert not changes(target.check(function, *tensors(F32), train=True, whole=False))


@pytest.mark.parametrize("options", [{}, {"memory": "low"}], ids=str)
def test_a_language_model(options):
    model, batch = zoo.build("gemma2", BF16, "cpu")
    assert model.lm_head.weight is model.get_input_embeddings().weight
    batch = {key: value[1:2, :8] for key, value in batch.items()}

    def loss(model, batch):
        return model(**batch, use_cache=False).loss

    def gradient(model, batch, call=loss):
        return torch.autograd.grad(call(model, batch), model.lm_head.weight)[0]

    compiled, tracer = CPU.compile(loss, **options)
    zoo.check(gradient(model, batch, compiled), gradient, model, batch)
    assert changes(tracer) == 1


def test_any_number_of_tokens_under_inductor(target):
    ids, w = tensors()
    (model,) = target.place(Model(lambda m, ids: tied()(ids, m.w), w=torch.nn.Parameter(w)))
    compiled = target.compile_with_inductor(model, dynamic=True)
    for tokens in ((3, 20), (5, 300)):  # more tokens than words, too
        compare(model, compiled, target.place(tensors(tokens=tokens)[0]), train=True)
    assert changes(target.check(model, ids, train=True, whole=False, dynamic=True)) == 1
