"""Every class of the family: each chain must fuse whole, and meet the numerics test."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxfuse.debug.numerics import check_numerics
from fxfuse.ir.extent import TILE
from tests.support.data import K, M, N, linear, on_grid
from tests.support.target import SPLIT_ERROR, leftovers

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def cases(table):
    """Each row once. The dtypes take turns, which keeps the suite short; the property test mixes them further."""
    dtypes = (FP32, BF16, FP32, FP16)
    rows = [pytest.param(row, dtypes[i % 4], id=name) for i, (name, row) in enumerate(table.items())]
    return pytest.mark.parametrize(("row", "dtype"), rows)


MATMULS = {
    "no-bias": lambda x, w, b: F.linear(x, w),
    "operator": lambda x, w, b: x @ w.T + b,
    "addmm": lambda x, w, b: torch.addmm(b, x, w.T, alpha=0.5, beta=-2),
    "addmm-beta-0": lambda x, w, b: torch.addmm(b / 0, x, w.T, beta=0),
    "einsum": lambda x, w, b: torch.einsum("mk,nk->mn", x, w),
    "einsum-transposed": lambda x, w, b: torch.einsum("mk,nk->nm", x, w),
    "weight-first": lambda x, w, b: w @ x.T + b[:, None],
    "both-transposed": lambda x, w, b: x.T.contiguous().T @ w.T.contiguous(),
    "rank-1": lambda x, w, b: F.linear(x[0], w, b),
    "rank-4": lambda x, w, b: F.linear(x.view(2, 3, -1, K), w, b),
    "swapped-axes": lambda x, w, b: F.linear(x.view(6, -1, K).transpose(0, 1), w, b),
    "expanded": lambda x, w, b: F.linear(x[:1].expand(M, K), w, b),
}


@cases(MATMULS)
def test_matmuls(target, row, dtype):
    target.check(lambda x, w, b: F.gelu(row(x, w, b)), *linear(dtype))


# y is the product; r, c and t are a row's value, a column's value and a whole tile.
POINTWISE = {
    "arithmetic": lambda y, r, c, t: (2 - y * r + c) / (t.abs() + 1) - y / 3,
    "alpha": lambda y, r, c, t: torch.sub(torch.add(y, t, alpha=0.25), c, alpha=3),
    "scalar-tensor": lambda y, r, c, t: y * c[0] + r.mean(),
    "powers": lambda y, r, c, t: (y**2, y**3, (y.abs() + 1) ** -0.5, (y.abs() + 1) ** 1.7, 2**y),
    "relus": lambda y, r, c, t: (F.relu(y), F.leaky_relu(y, 0.2), F.relu6(y * 3), F.prelu(y, c)),
    "gelus": lambda y, r, c, t: (F.gelu(y), F.gelu(y, approximate="tanh")),
    "sigmoids": lambda y, r, c, t: (F.silu(y), torch.sigmoid(y), torch.tanh(y), F.logsigmoid(y)),
    "softplus": lambda y, r, c, t: (F.mish(y), F.softplus(y, beta=2, threshold=3)),
    "elus": lambda y, r, c, t: (F.elu(y), F.selu(y), F.celu(y, 0.5)),
    "hard": lambda y, r, c, t: (F.hardtanh(y), F.hardswish(y), F.hardsigmoid(y)),
    "bounds": lambda y, r, c, t: (y.clamp(-0.5, 1), torch.min(y, t), torch.max(y, c), y.clamp(min=r)),
    "exp-log": lambda y, r, c, t: (y.exp(), (y.abs() + 1).log(), (y.abs() + 1).sqrt(), (y * y + 1).rsqrt()),
    "masks": lambda y, r, c, t: (torch.where(t > 0, y, c), y.masked_fill((r > 0) & ~(c < 0), -3.0), y * (t >= 0.5)),
    "casts": lambda y, r, c, t: (y.float() * 3, (y + t).bfloat16()),
    "used-twice": lambda y, r, c, t: y * torch.tanh(y) + y,
    "through-views": lambda y, r, c, t: (y.view(6, -1, N).transpose(0, 1) * c).permute(2, 1, 0).relu(),
    "partial-broadcast": lambda y, r, c, t: y.view(6, -1, N) * r[:6, :, None] + c,
    "per-head-scale": lambda y, r, c, t: y.view(M, -1, 8) * c[:8],
}


@cases(POINTWISE)
def test_pointwise(target, row, dtype):
    sides = [torch.randn(shape).to(dtype) for shape in ((M, 1), (N,), (M, N))]
    target.check(lambda x, w, b, *sides: row(F.linear(x, w, b), *sides), *linear(dtype), *sides)


REDUCTIONS = {
    "sum-mean": lambda y, dim: (y.tanh().sum(dim), y.abs().mean(dim, keepdim=True)),
    "max-min": lambda y, dim: (y.amax(dim), y.amin(dim)),
    "logsumexp": lambda y, dim: F.softplus(torch.logsumexp(y, dim)),
    "var-norm": lambda y, dim: (y.var(dim), y.std(dim, correction=0), torch.linalg.vector_norm(y, dim=dim)),
}


@cases(REDUCTIONS)
@pytest.mark.parametrize("dim", [1, 0, (0, 1)], ids=["rows", "columns", "both"])
def test_reductions(target, row, dtype, dim):
    target.check(lambda x, w, b: row(F.linear(x, w, b), dim), *linear(dtype))


EXACT = {
    "argmax": lambda y: (y.argmax(1), y.argmin(0)),
    "max-with-index": lambda y: (y.max(dim=0), y.min(dim=1, keepdim=True)),
    "argmax-of-all": lambda y: (y.argmax(), y.argmin()),
    "argmax-in-groups": lambda y: y.view(M, -1, 8).argmax(-1),
    "comparisons": lambda y: (y > 0.3, y <= y.T.amin(1) + 4, y.relu() != 0),
    "equal-to-its-max": lambda y: y == y.amax(1, keepdim=True),
    "count": lambda y: ((y > 0).sum(1), (y > 4).any(0), (y > -9).all()),
    "logic": lambda y: (torch.logical_and(y, y > 1), y.isfinite(), (y > 1) + (y < -1)),
    "to-integer": lambda y: y.long() * 3 + 1,
}


@cases(EXACT)
def test_indices_and_masks(target, row, dtype):
    target.check(lambda x, w: row(x @ w.T), on_grid(M, K, dtype=dtype), on_grid(N, K, dtype=dtype))


STACKED = {
    "max-then-mean": lambda y: y.amax(1).mean(),
    "mean-then-logsumexp": lambda y: y.relu().mean(0).logsumexp(0),
    "norm-of-centred-maxima": lambda y: (y.amax(0) - y.amax(0).mean()).norm(),
    "entropy-of-columns": lambda y: -(y.softmax(0) * y.log_softmax(0)).sum(0),
    "cross-entropy-of-two-temperatures": lambda y: -(y.softmax(1) * (y * 2).log_softmax(1)).sum(1),
    "softmax": lambda y: y.softmax(-1),
    "softmax-of-columns": lambda y: y.softmax(0),
    "scaled-softmax": lambda y: ((y / 0.7).softmax(1), (y * -3).log_softmax(1)),
    "log-softmax": lambda y: F.gelu(y).log_softmax(1),
    "normalize": lambda y: F.normalize(y, dim=1),
    "rms-norm": lambda y: F.rms_norm(y, (N,), eps=1e-6),
    "instance-norm": lambda y: F.instance_norm(y.unsqueeze(1)).squeeze(1),
    "written-out-layer-norm": lambda y: (d := y - y.mean(-1, True)) / (d.pow(2).mean(-1, True) + 1e-5).sqrt(),
    "softmax-in-heads": lambda y: y.view(M, 11, 24).softmax(-1),
    "max-pool": lambda y: F.max_pool1d(y.unsqueeze(1), 4).squeeze(1),
    "average-pool": lambda y: F.avg_pool1d(F.gelu(y), 8).amax(1),
    "adaptive-pool": lambda y: F.adaptive_avg_pool1d(y.relu(), 88),
    "maxout": lambda y: y.view(M, -1, 2).max(-1).values.tanh(),
    "value-and-its-reduction": lambda y: (y.relu(), y.relu().sum(0)),
}


@cases(STACKED)
def test_stacked_and_applied_reductions(target, row, dtype):
    target.check(lambda x, w, b: row(F.linear(x, w, b)), *linear(dtype))


LAYERS = {
    "layer-norm": lambda: [nn.LayerNorm(1024), nn.GELU()],
    "rms-norm": lambda: [nn.RMSNorm(1024, eps=1e-6)],
    "batch-norm": lambda: [nn.BatchNorm1d(1024), nn.Softmax(1)],
    "eval-batch-norm": lambda: [nn.BatchNorm1d(1024).eval(), nn.ReLU()],
    "groups-of-16": lambda: [nn.SiLU(), nn.GroupNorm(64, 1024)],
    "groups-of-512": lambda: [nn.GroupNorm(2, 1024), nn.Hardtanh()],
    "glu": lambda: [nn.GLU()],
    "mlp": lambda: [nn.GELU(), nn.Linear(1024, 96), nn.Tanh(), nn.Linear(96, 10), nn.LogSoftmax(1)],
}


@cases(LAYERS)
def test_layers(target, row, dtype):
    model = nn.Sequential(nn.Linear(K, 1024), *row())
    for layer in model[1:]:
        for parameter in layer.parameters() if "Norm" in type(layer).__name__ else ():
            nn.init.normal_(parameter)
    target.check(model.to(dtype), torch.randn(M, K).to(dtype))


GATES = {
    "halves": lambda x, w, b, v: (parts := F.linear(x, w, b).chunk(2, -1))[0] * F.gelu(parts[1]),
    "two-products": lambda x, w, b, v: F.silu(F.linear(x, w, b)) * F.linear(x, v),
    "interleaved": lambda x, w, b, v: (y := F.linear(x, w, b))[:, ::2].sigmoid() * y[:, 1::2],
    "rank-3": lambda x, w, b, v: F.linear(h := x.view(6, -1, K), v) * F.gelu(F.linear(h, w, b)),
    "unbound": lambda x, w, b, v: torch.mul(*F.linear(x, w, b).view(M, 2, -1).unbind(1)).amax(1),
}


@cases(GATES)
def test_gates(target, row, dtype):
    tracer = target.check(row, *linear(dtype), linear(dtype)[1])
    assert {len(region.program.products) for region in tracer.report.regions} == {2}


ALGEBRA = {
    "mean": lambda y, r, c: (y - c).mean(1, keepdim=True),
    "weighted-sum": lambda y, r, c: (y * c / 2 + r).sum(1) * 1.5,
    "column-mean": lambda y, r, c: ((1 - y) * r * c).mean(0).tanh(),
    "everything": lambda y, r, c: (y + y * 2).sum(),
    "pooled": lambda y, r, c: F.avg_pool1d(y, 4).sum(1),
}


@cases(ALGEBRA)
def test_a_sum_of_an_affine_function_needs_no_matmul(target, row, dtype):
    sides = torch.randn(M, 1).to(dtype), torch.randn(N).to(dtype)
    tracer = target.check(lambda x, w, b, r, c: row(F.linear(x, w, b), r, c), *linear(dtype), *sides)
    assert not tracer.report.regions[0].program.products


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize(("shape", "train"), [((M, K), False), ((3, 7, K), False), ((M, K), True)])
def test_a_residual_around_such_a_sum_joins_its_region(target, dtype, shape, train):
    def residual(x, w, b):
        return F.gelu(F.linear(x, w, b).mean(-1, keepdim=True)) + x.clone()

    inputs = torch.randn(shape), torch.randn(K, K) / K**0.5, torch.randn(K)
    region = target.check(residual, *(x.to(dtype) for x in inputs), train=train, whole=not train).report.regions[0]
    assert region.fused and not region.program.products
    assert TILE in {value.extent for value in region.program.results}


def test_such_a_sum_may_weigh_another(target):
    def both(x, w):
        y = F.linear(x, w)
        rows = y.mean(1, keepdim=True)
        return x + rows, (y * rows).sum(0)

    assert not target.check(both, torch.randn(M, K), torch.randn(K, K)).report.regions[0].program.products


@pytest.mark.parametrize(("reduce", "own"), [(torch.mean, False), (torch.amax, True)], ids=["stranger", "matmul"])
def test_any_other_tail_of_the_products_size_stays_outside(target, reduce, own):
    def tail(x, w, other):
        return reduce(x @ w, 1, keepdim=True) + (x if own else other)

    tracer = target.check(tail, torch.randn(M, K), torch.randn(K, K), torch.randn(M, K), whole=False)
    assert tracer.report.regions[0].fused and leftovers(tracer) == ["aten.add"]


@pytest.mark.parametrize("n", [N, K])
def test_a_tail_that_leaves_the_extents_stays_outside(target, n):
    tracer = target.check(lambda x, w, b: F.linear(x, w, b).amax(1, keepdim=True) + x, *linear(n=n), whole=False)
    assert tracer.report.regions[0].fused
    assert leftovers(tracer) == ["aten.add"]


def test_dropout_reads_its_mask(target):
    def model(x, w, b):
        return F.dropout(F.linear(x, w, b).exp(), 0.25)

    x, w, b = target.place(*linear())
    compiled, tracer = target.compile(model)
    got = compiled(x, w, b)
    kept = got != 0
    assert 0.73 < kept.float().mean() < 0.77
    eager, exact = (F.linear(x.to(t), w.to(t), b.to(t)).exp() * kept / 0.75 for t in (FP32, torch.float64))
    check_numerics(got, eager, exact, allowance=2 * SPLIT_ERROR)
    assert not leftovers(tracer)
    assert [layout.dtype for layout in tracer.report.regions[0].layouts if layout.shape == (M, N)] == [torch.bool]
