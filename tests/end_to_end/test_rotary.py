"""Rotary embeddings, and the norm of each head before them, run in the projection's region."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxfuse.options import Options
from fxfuse.passes.judge import Judge
from fxfuse.patterns import nodes
from tests.support.fake import trace_on_cuda
from tests.support.graphs import regions_of
from tests.support.target import compare

BF16, F32 = torch.bfloat16, torch.float32
WIDTH, HEADS, HEAD = 72, 4, 64
HALF = HEAD // 2


def tensors(dtype=BF16, tokens=(3, 45), head=HEAD, heads=HEADS, tables=1):
    """x, the weight, and cos and sin. Their halves differ, unlike real ones, so that no mix-up can hide."""
    x, w = torch.randn(*tokens, WIDTH), torch.randn(heads * head, WIDTH) / WIDTH**0.5
    return [each.to(dtype) for each in (x, w, *torch.randn(2, tables, tokens[1], head))]


def project(x, w, head=HEAD):
    return F.linear(x, w).unflatten(-1, (-1, head))


def rotate_half(q):
    half = q.shape[-1] // 2
    return torch.cat((-q[..., half:], q[..., :half]), -1)


def embed(q, cos, sin, rotate=rotate_half):
    """[B,S,H,D] to [B,H,S,D]."""
    q = q.transpose(1, 2)
    return q * cos.unsqueeze(1) + rotate(q) * sin.unsqueeze(1)


def normed(x, w, cos, sin, gain):
    return embed(F.rms_norm(project(x, w, len(gain)), gain.shape, gain), cos, sin)


def joined(regions):
    return [r.program for r in regions if r.fused and not r.paired and any(v.op == "join" for v in r.program.values)]


def side_inputs(program):
    return sorted(value.axes for value in program.values if value.op == "input" and "K" not in value.axes)


def from_halves(q, cos, sin):
    (a, b), cos, sin = q.chunk(2, -1), cos[:, :, None, :HALF], sin[:, :, None, :HALF]
    return torch.cat((a * cos - b * sin, a * sin + b * cos), -1)


def from_pairs(q, cos, sin):
    (a, b), cos, sin = q.unflatten(-1, (-1, 2)).unbind(-1), cos[:, :, None, :HALF], sin[:, :, None, :HALF]
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)


def rotate_pairs(q):
    return torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2)


SPELLINGS = {
    "rotate_half": (embed, "[M,N%64]"),
    "halves": (from_halves, "[M,N%32]"),
    "rotate_pairs": (lambda *args: embed(*args, rotate_pairs), "[M,N%64]"),
    "pairs": (from_pairs, "[M,N/2%64]"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(target, name):
    spelling, table = SPELLINGS[name]
    tracer = target.check(lambda x, w, cos, sin: spelling(project(x, w), cos, sin), *tensors())
    (program,) = joined(tracer.report.regions)
    assert side_inputs(program) == [table] * 2 and len(program.outputs) == 1


@pytest.mark.parametrize("train", [False, True])
def test_a_norm_of_each_head(target, train):
    gain = torch.randn(128).bfloat16()
    x, w, *tables = tensors(head=128, tables=3)
    cos, sin = target.place(*tables)  # as constants they get no gradient, for which the halves would be saved

    def function(x, w, gain):
        return normed(x, w, cos.to(x.dtype), sin.to(x.dtype), gain)

    (program,) = joined(target.check(function, x, w, gain, train=train, whole=not train).report.regions)
    assert side_inputs(program) == ["[1,N%128]", "[M,N%128]", "[M,N%128]"]


@pytest.mark.parametrize(("how", "heads", "computed"), [("plain", 4, 0), ("checkpointed", 4, 2), ("plain", 1, 2)])
def test_the_backward_computes_no_sines_for_each_head(target, how, heads, computed):
    def layer(x, w):
        angles = torch.arange(45.0, device=x.device)[None, :, None] / torch.arange(1, HEAD + 1, device=x.device)
        return embed(project(x, w), (angles.cos() * 1.5).to(x.dtype), (angles.sin() * 1.5).to(x.dtype))

    function = layer if how == "plain" else lambda *args: checkpoint(layer, *args, use_reentrant=False)
    tracer = target.check(function, *tensors(heads=heads)[:2], train=True, whole=False)
    assert sum(nodes.name(node) in ("aten.sin", "aten.cos") for node in tracer.graphs[-1].graph.nodes) == computed


def test_the_tables_are_saved_at_any_size_and_scale(target):
    def layer(x, w, scale):
        angles = torch.arange(x.size(1), device=x.device)[None, :, None] / torch.arange(1, HEAD + 1, device=x.device)
        return embed(project(x, w), (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype))

    tracer = target.check(layer, *tensors()[:2], 1.5, train=True, whole=False, dynamic=True)
    assert not {"aten.sin", "aten.cos"} & set(map(nodes.name, tracer.graphs[-1].graph.nodes))


def test_an_adapter_under_autocast(target):
    def function(x, w, cos, sin, a, b):
        with torch.autocast(x.device.type, BF16):
            q = (F.linear(x, w) + F.linear(F.linear(x, a), b) * 2).unflatten(-1, (-1, HEAD))
            return embed(q, cos, sin).bfloat16()

    inputs = *tensors(F32), torch.randn(8, WIDTH) / 8, torch.randn(HEADS * HEAD, 8) / 8
    (program,) = joined(target.check(function, *inputs, whole=False).report.regions)
    assert len(program.terms) == 2 and {v.dtype for v in program.values if v.columns.period} == {F32}


def test_layers_share_one_copy_of_each_table_at_any_size(target):
    def function(x, w, angles):
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return [embed(project(x, part), cos, sin) for part in (w, w[:HEAD], w[HEAD:])]  # one has a single head

    compiled, tracer = target.compile(function)
    for tokens in ((3, 45), (5, 64)):
        compare(function, compiled, target.place(*tensors(tokens=tokens)[:3]))
    programs = joined(tracer.report.regions)
    assert len(programs) == 6 and not any(value.op in ("cos", "sin") for each in programs for value in each.values)
    for gm in tracer.graphs:  # the second has dynamic sizes
        copies = [nodes.name(nodes.source(node)) for node in gm.graph.nodes if nodes.name(node) == "aten.clone"]
        assert copies == ["aten.expand"] * 2  # Inductor would drop the copy of a contiguous tensor


@pytest.mark.parametrize(
    ("then", "pays"), [(lambda q: q, True), (torch.clone, True), (lambda q: q.flatten(0, 1), False)]
)
def test_it_pays_unless_the_result_is_copied_anyway(then, pays):
    shapes = (8, 1024, 2048), (2048, 2048), (1, 1024, HEAD), (1, 1024, HEAD)
    like = (torch.empty(shape, dtype=BF16, device="meta") for shape in shapes)
    tracer = trace_on_cuda(lambda x, w, *tables: then(embed(project(x, w), *tables)), *like)
    assert bool(joined(tracer.report.regions)) == pays


def test_heads_that_divide_no_tile_stay():
    shapes = (8, 1024, 2560), (2560, 2560), (1, 1024, 80), (1, 1024, 80)
    like = (torch.empty(shape, dtype=BF16, device="meta") for shape in shapes)
    tracer = trace_on_cuda(lambda x, w, *tables: embed(project(x, w, 80), *tables), *like)
    assert not joined(tracer.report.regions) and "80 columns" in tracer.report.to_json()


def matched(tail, judge=None, **sizes):
    """Also holds the result to the numerics test."""
    return regions_of(lambda x, w, cos, sin: tail(project(x, w), cos, sin), *tensors(F32, (2, 5), **sizes), judge=judge)


def swapped(q, dim, at):
    return torch.cat((-q.narrow(dim, at, q.shape[dim] - at), q.narrow(dim, 0, at)), dim)


def halves(combine):
    return lambda q, *_: combine(*q.chunk(2, -1))


NEAR_MISSES = {
    "unequal parts": lambda q, *tables: embed(q, *tables, lambda q: swapped(q, -1, 24)),
    "halves of the batch": lambda q, *_: q + swapped(q, 0, 1),
    "halves that a thread does not hold": lambda q, *_: q + swapped(q.unflatten(-1, (-1, 8)), -1, 4).flatten(-2),
    "overlapping halves": lambda q, *_: torch.cat((q[..., 8 : 8 + HALF], q[..., :HALF]), -1).sin(),
    "halves joined along the heads": halves(lambda a, b: torch.cat((-b, a), -2).sin()),
    "halves joined along the sequence": halves(lambda a, b: torch.cat((-b, a), 1).sin()),
    "halves joined as pairs": halves(lambda a, b: torch.stack((-b, a), -1).sin()),
    "pairs joined as halves": lambda q, *_: torch.cat((-q[..., 1::2], q[..., ::2]), -1).sin(),
    "a half of other heads": halves(
        lambda a, b: torch.cat((a.unflatten(2, (2, 2)).transpose(2, 3).flatten(2, 3), b), -1)
    ),
    "a half and a pair": lambda q, *_: torch.cat((q[..., :HALF], q[..., 1::2]), -1).sin(),
    "three halves": halves(lambda a, b: torch.cat((a, b, a), -1).sin()),
    "one half twice": halves(lambda a, b: torch.cat((a, -a), -1).sin()),
    "a half and another tensor": halves(lambda a, b: torch.cat((a * b, torch.ones_like(a)), -1)),
    "a half that is returned": halves(lambda a, b: (c := -b, torch.cat((c, a), -1).sin())),
    "a half that is reduced": halves(lambda a, b: torch.cat((b - b.mean(-1, True), a), -1)),
    "halves that are never joined": halves(lambda a, b: a * b.sigmoid()),
    "a rotation that Inductor finishes": lambda q, cos, sin: embed(q, cos, sin.double()),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    regions = matched(NEAR_MISSES[name])
    assert regions[0].fused and not joined(regions)


TAILS = {
    "a slice before": lambda q, cos, sin: embed(q.flatten(0, 1)[None, 5:], cos, sin),
    "a slice after": lambda *args: embed(*args)[:, 1:].cumsum(-1),
    "a sum after": lambda *args: embed(*args).sum((1, 3)),
    "a norm of the whole row before": lambda q, *tables: embed(F.layer_norm(q, q.shape[2:]), *tables),
    "twice": lambda q, *tables: embed(embed(q, *tables).transpose(1, 2), *tables),
    "a scale of each head on a half": lambda q, *_: torch.cat((q[..., HALF:] * q.amax(-1, True), q[..., :HALF]), -1),
    "whole heads": lambda q, *_: (q + swapped(q, 2, HEADS // 2)).sin(),
}


@pytest.mark.parametrize("name", TAILS)
def test_among_other_ops(name):
    assert joined(matched(TAILS[name]))


def test_the_region_without_the_halves_is_offered_next():
    class Choosy(Judge):
        def refusal(self, region):
            return "no halves" if "join" in region.program.line else None

    (region,) = regions_of(normed, *tensors(F32), torch.randn(HEAD), judge=Choosy(Options(executor="reference")))
    assert region.fused and region.ops[-2:] == ("mul", "mul") and side_inputs(region.program) == ["[1,N%64]"]


def test_a_table_that_is_changed_in_place_is_copied_again():
    def function(x, w, table):
        first = rotate_half((x @ w).view(2, 4, HEADS, HEAD)) * table
        table.mul_(2)
        return first, rotate_half((x @ w).view(2, 4, HEADS, HEAD)) * table

    inputs = torch.randn(8, WIDTH), torch.randn(WIDTH, HEADS * HEAD), torch.randn(4, 1, HEAD)
    assert len(joined(regions_of(function, *inputs, functional=False))) == 2


@pytest.mark.parametrize(
    ("tail", "products"), [(lambda y: y.sum(-1), 0), (lambda y: F.glu(y), 2), (lambda y: y[..., 8:].relu(), 1)]
)
def test_a_repeating_vector_stops_neither_algebra_nor_slices(tail, products):
    (region,) = matched(lambda q, cos, _: tail((q * cos[0, 0]).flatten(-2)))
    assert len(region.program.products) == products and not region.stops
