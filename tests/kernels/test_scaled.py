"""float32 as three float16 products: what passes the guard is accurate in every element, and the rest is redone."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

import fxfuse
from fxfuse.backend import backend
from fxfuse.debug.verify import fault_in
from fxfuse.runtime.device import gpu_of
from tests.kernels.cases import CASES, F32, PRESCALED, SCALED, SCALED_SWAPPED
from tests.kernels.harness import Case, run_poisoned

M, K, N = 333, 1024, 520
LARGEST = torch.finfo(F32).max

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_hopper():
    if not gpu_of(0).hopper:
        pytest.skip("only Hopper scales")


@pytest.fixture(params=[SCALED, SCALED_SWAPPED], ids=str)
def tiling(request):
    return request.param


def executable(case, program, inputs, guarded=True):
    from fxfuse.runtime.executable import Pending

    plan = case.plan(program, inputs)
    kept = [each for each in plan.launches if guarded or each.kernel.name.split("_")[1] not in ("split", "redo")]
    return Pending(program, replace(plan, launches=tuple(kept)), case.sizes, 0).result()


class Products(NamedTuple):
    guarded: torch.Tensor
    unguarded: torch.Tensor
    split: torch.Tensor
    exact: torch.Tensor
    terms: torch.Tensor  # the sum of their magnitudes

    def is_accurate(self, got):
        return bool(((got - self.exact).abs() <= 2**-20 * self.terms + 2**-149).all())

    def error(self, got):
        return ((got - self.exact) / self.terms).nan_to_num().norm()


def products(tiling, change, depth=K):
    case = Case("bare", F32, (M, depth, N), tiling)
    program, inputs = case.build("cuda", exact=False)
    change(*inputs)
    ways = ((case, True), (case, False), (replace(case, tiling=replace(tiling, scaled=False)), True))
    results = (run_poisoned(executable(each, program, inputs, guarded), inputs)[0] for each, guarded in ways)
    x, w = (each.double() for each in inputs)
    return Products(*results, x @ w, x.abs() @ w.abs())


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


def ramp(decades, length):
    return torch.logspace(-decades, decades, length, device="cuda")


def against_each_other(decades, shuffled, x, w):
    scales = ramp(decades, K)[torch.randperm(K) if shuffled else slice(None)]
    x.mul_(scales), w.div_(scales[:, None])


def hidden_column(x, w):
    """One element of the product is made of faint terms alone, among others that are large."""
    x[7, 1:] *= 1e-9
    w[0, 11] = 0


def picked(x, w):
    x.mul_(ramp(6, K)[torch.randperm(K)]), w.copy_(torch.eye(K, N))


def faint_weights(x, w):
    w[1:, 11] *= 1e-9
    x[7, 0] = 0


def huge(x, w):
    x[0] = LARGEST
    w.abs_().mul_(1e-3)


PASSING = {
    "normal": lambda x, w: None,
    "positive": lambda x, w: (x.abs_(), w.abs_()),
    "after a ReLU": lambda x, w: x.relu_(),
    "gradients near 1e-30": lambda x, w: x.mul_(1e-30),
    "weights near 1e-30": lambda x, w: w.mul_(1e-30),
    "rows of any scale": lambda x, w: (x.mul_(ramp(15, M)[:, None]), w.mul_(ramp(15, N))),
    "zero rows": lambda x, w: (x[::3].zero_(), w[:, ::5].zero_(), x[1, 100:].zero_()),
    "one large term in each row": lambda x, w: x.mul_(1e-3)[:, 100].fill_(1),
    "outlier features": lambda x, w: x[:, 5::300].mul_(3000),
    "outlier weights": lambda x, w: w[5::300].mul_(3000),
}
FAILING = {
    "faint elements alone": hidden_column,
    "faint weights alone": faint_weights,
    "an identity": picked,
    "columns at 1e6": functools.partial(against_each_other, 6, False),
    "shuffled columns at 1e6": functools.partial(against_each_other, 6, True),
}


@pytest.mark.parametrize("case", [each for each in CASES if each.tiling and each.tiling.scaled], ids=str)
def test_every_schedule_is_right_with_no_redo(case):
    program, inputs = case.build("cuda", exact=False)
    got = run_poisoned(executable(case, program, inputs, guarded=False), inputs)
    assert fault_in(program, inputs, case.sizes, got) is None


@pytest.mark.parametrize("name", PASSING)
def test_ordinary_operands_pass_the_guard_and_beat_the_split(tiling, name):
    got = products(tiling, PASSING[name])
    assert same_bits(got.guarded, got.unguarded) and got.is_accurate(got.guarded)
    assert got.error(got.guarded) < got.error(got.split)


@pytest.mark.parametrize("name", FAILING)
def test_operands_that_need_the_guard_get_the_split(tiling, name):
    got = products(tiling, FAILING[name])
    assert same_bits(got.guarded, got.split) and not got.is_accurate(got.unguarded)


@pytest.mark.parametrize("swapped", [False, True])
def test_a_copy_of_the_larger_operand_changes_no_bit_and_no_verdict(swapped):
    special = (lambda x, w, value=value: x[3, 5].fill_(value) for value in (math.inf, math.nan))
    for change in (*PASSING.values(), *FAILING.values(), huge, *special):
        ours, theirs = (products(replace(each, swapped=swapped), change) for each in (PRESCALED, SCALED))
        assert same_bits(ours.guarded, theirs.guarded) and same_bits(ours.unguarded, theirs.unguarded)


@pytest.mark.parametrize("shuffled", [False, True])
def test_columns_scaled_against_each_other_are_never_worse(tiling, shuffled):
    for decades in range(1, 16):
        got = products(tiling, functools.partial(against_each_other, decades, shuffled))
        better = got.is_accurate(got.guarded) and got.error(got.guarded) < got.error(got.split)
        assert better or same_bits(got.guarded, got.split), decades


@pytest.mark.parametrize("operand", [0, 1])
def test_the_largest_floats_stay_finite(tiling, operand):
    got = products(tiling, lambda x, w: huge(x, w) if operand == 0 else huge(w.T, x))
    assert got.guarded.isfinite().all() and (got.is_accurate(got.guarded) or same_bits(got.guarded, got.split))
    assert got.unguarded.isfinite().all() == (operand != tiling.swapped)  # only A's scale is undone within the sum


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("operand", [0, 1])
def test_infinities_and_nans_get_the_split(tiling, operand, special):
    got = products(tiling, lambda *operands: operands[operand][3, 5].fill_(special))
    assert same_bits(got.guarded, got.split) and torch.equal(got.guarded.isinf(), got.exact.isinf())
    assert math.isnan(special) or not got.unguarded.isinf().any()


@pytest.mark.parametrize(
    "case",
    [
        Case("contrastive", F32, (1100, 328, 20008), SCALED_SWAPPED),
        Case("add_norm", F32, (9000, 72, 333), replace(SCALED, row_ctas=3, relayed=True)),
        Case("gelu", F32, (600, 1100, 520), replace(SCALED, helped=True)),
        Case("gelu", F32, (600, 1100, 520), replace(PRESCALED, helped=True)),
        Case("softmax", F32, (300, 328, 520), replace(SCALED, multicast=1, k_ctas=3)),
        Case("swiglu", F32, (200, 72, 200), replace(SCALED, products=2), "rrr", samples=9, batch="bh-"),
    ],
    ids=str,
)
def test_a_redo_replaces_all_that_the_first_try_wrote(case):
    def spoil(inputs):
        inputs[0][..., 0] = 2.0**30
        for right in inputs[1:]:
            if right.shape[-2] == case.shape[1]:
                right[..., 0, :] = 0

    case.check(change=spoil)


def test_each_replay_of_a_cuda_graph_asks_the_guard_anew(tiling):
    case = Case("bare", F32, (M, K, N), tiling)
    program, inputs = case.build("cuda", exact=False)
    run, graph, ordinary = executable(case, program, inputs), torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
    run(inputs)
    with torch.cuda.graph(graph):
        (replayed,) = run(inputs)
    for change in (hidden_column, PASSING["normal"], hidden_column):
        change(*(x.copy_(values) for x, values in zip(inputs, ordinary, strict=True)))
        graph.replay()
        assert same_bits(replayed, products(tiling, change).guarded)


@pytest.mark.parametrize("decades", [0, 6])
def test_a_large_layer_is_scaled_and_passes_verify(decades):
    def layer(x, w):
        return (x @ w.T).relu()

    x, w = (torch.randn(4096, 4096, device="cuda") * ramp(sign * decades, 4096) for sign in (1, -1))
    assert "fxfuse_scale" in fxfuse.explain(layer)(x, w).regions[0].stages
    got = torch.compile(layer, backend=backend, options={"verify": True})(x, w)
    assert (got - layer(x.double(), w.double())).abs().max() < 1e-3
