"""A mask becomes `is_causal=True` only if it depends on no input and hides exactly the future."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fxfuse.passes import causal
from fxfuse.patterns import nodes
from tests.models import zoo
from tests.support.graphs import trace
from tests.support.target import Target, compare

BATCH, HEADS, LENGTH, WIDTH = 2, 3, 45, 32  # the length is odd, so that the efficient kernel pads its mask


def distances(q, k):
    return torch.arange(q.size(-2), device=q.device)[:, None] - torch.arange(k.size(-2), device=q.device)


def filled(q, k, fill=-torch.inf):
    return q.new_full((q.size(-2), k.size(-2)), fill).triu(1)


def edited(q, k):
    mask = distances(q, k) >= 0
    mask[1].logical_or_(distances(q, k)[2] == 0)
    return mask


def packed(q, k):
    documents = (torch.arange(LENGTH, device=q.device) == 30).cumsum(0)
    return (distances(q, k) >= 0) & (documents[:, None] == documents)


CAUSAL = {
    "positions": lambda q, k: distances(q, k) >= 0,
    "tril": lambda q, k: torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=q.device).tril(),
    "additive": filled,
    "expanded": lambda q, k: filled(q, k).expand(BATCH, HEADS, -1, -1),
    "made on the host": lambda q, k: torch.ones(LENGTH, LENGTH).tril().bool().to(q.device),
    "a wide window": lambda q, k: (distances(q, k) >= 0) & (distances(q, k) < LENGTH),
}
OTHERS = {
    "a narrow window": lambda q, k: (distances(q, k) >= 0) & (distances(q, k) < LENGTH - 1),
    "one ahead": lambda q, k: distances(q, k) >= -1,
    "the future": lambda q, k: distances(q, k) <= 0,
    "a finite penalty": lambda q, k: filled(q, k, -1e5),
    "slopes": lambda q, k: filled(q, k) - distances(q, k).to(q.dtype) * 0.125,
    "one head differs": lambda q, k: (distances(q, k) >= torch.arange(HEADS, device=q.device)[:, None, None] * -1)[
        None
    ],
    "one broadcast row": lambda q, k: filled(q, k)[:1],
    "written to": edited,
    "two documents": packed,
    "from an input": lambda q, k: (distances(q, k) >= 0) | (q[0, 0, :, :1] > 100),
}


def attention(mask_of):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask_of(q, k))


def operands(target, queries=LENGTH):
    return target.place(*(torch.randn(BATCH, HEADS, n, WIDTH).bfloat16() for n in (queries, LENGTH, LENGTH)))


def calls(tracer):
    """For each attention kernel, whether it has the flag and no mask."""
    found = [node for gm in tracer.graphs for node in gm.graph.nodes if "_scaled_dot_product" in nodes.name(node)]
    return [
        named["is_causal"] and named.get("attn_bias") is None and named.get("attn_mask") is None
        for named in map(nodes.arguments, found)
    ]


@pytest.mark.parametrize("name", CAUSAL | OTHERS)
def test_only_a_causal_mask_is_dropped(name, target):
    function = attention((CAUSAL | OTHERS)[name])
    tracer = target.check(function, *operands(target), train=True, whole=False)
    assert calls(tracer) == [name in CAUSAL] * 2


def test_a_mask_for_fewer_queries_than_keys_stays(target):
    function = attention(lambda q, k: distances(q, k) >= q.size(-2) - k.size(-2))
    assert calls(target.check(function, *operands(target, queries=16), whole=False)) == [False]


@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-50])
def test_a_mask_stays_unless_the_scale_is_positive(scale):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, filled(q, k), scale=scale)

    target = Target("cpu", {"executor": "reference"})
    assert calls(target.check(function, *operands(target), whole=False)) == [False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("kernel", "dropped"), [("cudnn", True), ("efficient", False)])
def test_only_for_cudnn_does_its_finite_penalty_hide_a_position(kernel, dropped, dtype):
    def function(q):
        op = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
        return op(q, q, q, filled(q, q, -65504.0).expand(BATCH, HEADS, -1, -1), False)[0]

    gm = trace(function, torch.empty(BATCH, HEADS, 64, WIDTH, dtype=dtype, device="meta"))
    causal.drop_causal_masks(gm.graph)
    assert calls(SimpleNamespace(graphs=[gm])) == [dropped]


def test_a_repeated_row_is_not_spread_out_on_the_host(monkeypatch):
    monkeypatch.setattr(causal, "_computed", pytest.fail)
    target = Target("cpu", {"executor": "reference"})
    function = attention(lambda q, k: q.new_zeros(LENGTH).expand(LENGTH, LENGTH))
    assert calls(target.check(function, *operands(target), whole=False)) == [False]


def test_a_mask_of_dynamic_size_stays(target):
    assert calls(target.check(attention(filled), *operands(target), whole=False, dynamic=True)) == [False]


def test_a_mask_too_large_for_the_host_stays(target, monkeypatch):
    monkeypatch.setattr(causal, "_MAX_BYTES", LENGTH * LENGTH)
    assert calls(target.check(attention(filled), *operands(target), whole=False)) == [False]


@pytest.mark.parametrize("recomputed", [False, True])
def test_all_layers_share_one_computation_of_their_mask(recomputed, target, monkeypatch):
    def layers(q, k, v):
        layer = attention(CAUSAL["positions"])
        for _ in range(3):
            q = checkpoint(layer, q, k, v, use_reentrant=False) if recomputed else layer(q, k, v)
        return q

    computed, compute = [], causal._computed
    monkeypatch.setattr(causal, "_computed", lambda node: computed.append(node) or compute(node))
    found = calls(target.check(layers, *operands(target), train=True, whole=False))
    assert len(found) >= 3 and all(found) and len(computed) == 1


def test_a_bad_index_in_a_mask_is_the_models_own_error():
    target = Target("cpu", {"executor": "reference"})
    compiled, _ = target.compile(attention(lambda q, k: filled(q, k)[torch.arange(LENGTH) + 1]))
    with pytest.raises(IndexError):
        compiled(*operands(target))


@pytest.mark.parametrize(
    ("device", "kernel"),
    [
        ("cpu", SDPBackend.FLASH_ATTENTION),
        pytest.param("cuda", SDPBackend.CUDNN_ATTENTION, marks=pytest.mark.gpu),
        pytest.param("cuda", SDPBackend.EFFICIENT_ATTENTION, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_each_kernel_takes_the_flag(device, kernel):
    def function(q, k, v):
        with sdpa_kernel(SDPBackend.MATH if q.dtype == torch.float64 else kernel):
            return attention(CAUSAL["positions"])(q, k, v)

    target = Target(device, {"executor": "reference"} if device == "cpu" else {})
    assert calls(target.check(function, *operands(target), train=True, whole=False)) == [True, True]
    compare(function, target.compile_with_inductor(function), operands(target), train=True)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_decoder_without_padding_gets_the_flag(name, target):
    def logits(model, batch):
        return model(batch["input_ids"], use_cache=False).logits

    model, batch = zoo.build(name, torch.bfloat16, target.device)
    compiled, tracer = target.compile(logits)
    zoo.check(compiled(model, batch), logits, model, batch)
    assert calls(tracer) == [True, True]
