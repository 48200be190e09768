"""A padded causal mask reaches attention as the flag and one row, and repeated key heads reach it unrepeated."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxfuse.patterns import nodes
from tests.models import zoo
from tests.support.target import compare

BATCH, HEADS, KEY_HEADS, LENGTH, WIDTH = 3, 6, 2, 45, 32


@pytest.fixture(autouse=True)
def only_with_cudnn(target):
    if target.device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("PyTorch picks cuDNN's attention by default only on Hopper")


def positions(kept, shift=0):
    line = torch.arange(kept.size(-1), device=kept.device) + shift
    return line[None, None, :, None], line[None, None, None, :]


def padded(compare_positions, shift=0):
    return lambda kept: compare_positions(*positions(kept, shift)) & kept[:, None, None, :]


PARTED = {
    "at most": padded(lambda query, key: key <= query, shift=7),
    "strictly": padded(lambda query, key: query + 1 > key),
    "a difference": padded(lambda query, key: key - query <= 0),
    "a window that holds all": padded(lambda query, key: (key <= query) & (key > query - LENGTH)),
    "tril": lambda kept: kept.new_ones(kept.size(1), kept.size(1)).tril() & kept[:, None, None, :],
    "expanded first": lambda kept: (
        kept[:, None, None].expand(-1, 1, kept.size(1), -1) & torch.ge(*positions(kept))
    ).expand(-1, HEADS, -1, -1),
}
WHOLE = {
    "one ahead": padded(lambda query, key: key <= query + 1),
    "the future": padded(lambda query, key: (key >= query) | (key == 0)),
    "a window": padded(lambda query, key: (key <= query) & (key > query - (LENGTH - 1))),
    "only a window": padded(lambda query, key: key > query - LENGTH),
    "every other": padded(lambda query, key: 2 * key <= query),
    "turned": lambda kept: torch.le(*positions(kept)).mT.flip(-1).flip(-2).contiguous() | kept[:, None, None, :],
    "padded queries": lambda kept: torch.ge(*positions(kept)) & (kept[:, None, :, None] | kept[:, None, None, :]),
    "no future hidden": lambda kept: kept[:, None, None, :].expand(-1, 1, kept.size(1), -1),
}
REPEATS = {
    "as Hugging Face does": lambda x: x[:, :, None].expand(-1, -1, HEADS // KEY_HEADS, -1, -1).flatten(1, 2),
    "interleaved": lambda x: x.repeat_interleave(HEADS // KEY_HEADS, 1),
}


def attention(mask_of=PARTED["at most"], repeat=REPEATS["interleaved"]):
    return lambda q, k, v, kept: F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask_of(kept))


def operands(target, length=LENGTH, batch=BATCH):
    tensors = (
        torch.randn(batch, length, heads, WIDTH).bfloat16().transpose(1, 2) for heads in (HEADS, *[KEY_HEADS] * 2)
    )
    return target.place(*tensors, torch.arange(length) < torch.linspace(0.6 * length, length, batch)[:, None])


def calls(tracer):
    """For each attention kernel: its flag, the rows of its mask, and its key heads."""
    found = [node for gm in tracer.graphs for node in gm.graph.nodes if "_scaled_dot_product" in nodes.name(node)]
    return [
        (named["is_causal"], mask and mask.meta["val"].size(-2) == 1, named["key"].meta["val"].size(1))
        for named in map(nodes.arguments, found)
        for mask in [named.get("attn_bias") or named.get("attn_mask")]
    ]


@pytest.mark.parametrize("name", PARTED | WHOLE)
def test_only_a_causal_mask_with_padded_keys_is_parted(name, target):
    tracer = target.check(attention((PARTED | WHOLE)[name]), *operands(target), train=True, whole=False)
    assert calls(tracer) == [(name in PARTED, name in PARTED, KEY_HEADS)] * 2


@pytest.mark.parametrize("name", REPEATS)
@pytest.mark.parametrize("recomputed", [False, True])
def test_key_heads_are_not_repeated(name, recomputed, target):
    layer = attention(repeat=REPEATS[name])
    function = (lambda *args: checkpoint(layer, *args, use_reentrant=False)) if recomputed else layer
    assert set(calls(target.check(function, *operands(target), train=True, whole=False))) == {(True, True, KEY_HEADS)}


def test_heads_that_are_tiled_stay(target):
    function = attention(repeat=lambda x: x.repeat(1, HEADS // KEY_HEADS, 1, 1))
    assert calls(target.check(function, *operands(target), train=True, whole=False)) == [(True, True, HEADS)] * 2


def test_repeats_with_another_use_keep_their_gradient(target):
    def function(q, k, v, kept):
        k, v = map(REPEATS["interleaved"], (k, v))
        return F.scaled_dot_product_attention(q, k, v, PARTED["at most"](kept)) + k * q

    found = calls(target.check(function, *operands(target), train=True, whole=False))
    assert found == [(True, True, KEY_HEADS), (True, True, HEADS)]


def test_keys_that_are_changed_afterwards_stay_copied(target):
    def function(q, k, v, kept):
        result = attention()(q, cache, v, kept)
        cache.add_(k.detach())
        return result

    q, k, v, kept = operands(target)
    q, cache, (compiled, tracer) = q.requires_grad_(), k.clone(), target.compile(function)
    # Not against eager in bfloat16: PyTorch may reuse a cuDNN backward that was built for other gradient strides.
    results = compiled(q, k, v, kept), attention()(q.double(), k.double(), v.double(), kept)
    upstream = torch.randn(q.shape, device=q.device).bfloat16()
    got, wanted = (torch.autograd.grad(y, q, upstream.to(y.dtype)) for y in results)
    torch.testing.assert_close(got, wanted, atol=0.1, rtol=0.03)
    assert calls(tracer) == [(True, True, HEADS)] * 2


def test_a_buffer_that_changes_in_place_is_no_obstacle(target):
    def counting(*args):
        steps.add_(1)
        return attention()(*args)

    (steps,) = target.place(torch.zeros(()))
    assert calls(target.check(counting, *operands(target), train=True, whole=False)) == [(True, True, KEY_HEADS)] * 2


def test_any_batch_and_length_under_inductor(target):
    function = attention()
    compiled = target.compile_with_inductor(function, dynamic=True)
    for batch, length in ((3, 45), (4, 64), (5, 131)):
        compare(function, compiled, operands(target, length, batch), train=True)
    tracer = target.check(function, *operands(target), whole=False, dynamic=True)
    assert calls(tracer) == [(True, True, KEY_HEADS)]


def test_a_query_that_sees_no_key_stays_finite(target):
    *tensors, kept = operands(target)
    kept = kept.flip(1)  # left padding
    compiled, tracer = target.compile(attention())
    leaves = [x.requires_grad_() for x in tensors]
    got = compiled(*leaves, kept)
    assert got.isfinite().all() and calls(tracer) == [(True, True, KEY_HEADS)] * 2
    wide = [x.detach().double().requires_grad_() for x in tensors]
    real = kept[:, None, :, None]
    upstream = torch.randn(got.shape, device=got.device).to(got.dtype) * real

    def results(y, inputs):
        return [x.double() for x in (y * real, *torch.autograd.grad(y, inputs, upstream.to(y.dtype)))]

    torch.testing.assert_close(results(got, leaves), results(attention()(*wide, kept), wide), atol=0.1, rtol=0.03)


def test_a_decoder_with_padding(target):
    def logits(model, batch):
        return model(batch["input_ids"], attention_mask=kept, use_cache=False).logits

    model, batch = zoo.build("llama", torch.bfloat16, target.device)
    kept = torch.ones_like(batch["input_ids"])
    kept[0, -5:] = 0
    compiled, tracer = target.compile(logits)
    zoo.check(compiled(model, batch), logits, model, batch)
    assert calls(tracer) == [(True, True, model.config.num_key_value_heads)] * 2
