"""The device's math and reductions, on the values where they could part from PyTorch's."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch

from fxfuse.ir import reference
from fxfuse.ir.extent import COLUMN, ROW, TILE, group
from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.kernels.schedule.tiling import Tiling
from tests.kernels.cases import BF16, F32, PINGPONG, SPLIT, SPLIT_SWAPPED
from tests.kernels.harness import Case, run_poisoned
from tests.kernels.programs import applying

pytestmark = pytest.mark.gpu

SPECIAL = [0.0, -0.0, 1.0, -1.0, 1e-20, -1e-20, 50.0, -50.0, 200.0, -200.0, 1e14, -1e14, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("name", POINTWISE)
def test_an_op_on_small_huge_and_special_values(name, dtype):
    case = Case(applying(name), dtype, (16, 8, 1024), Tiling(1, 16, swapped=True))
    program, inputs = case.build("cuda")
    inputs[0].zero_()
    for number, tile in enumerate(inputs[2:]):
        tile.copy_(torch.randn(16, 1024) * torch.logspace(-3, 1.5, 16)[:, None])
        tile[0, :225] = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2)[:, number % 2]
    (got,) = run_poisoned(case.executable(program, inputs), inputs)
    (wanted,) = reference.run(program, inputs, case.sizes)
    if name.endswith("slope"):  # PyTorch's own formula overflows to NaN where the slope is plainly 0 or 1
        got, wanted = (x.masked_fill(inputs[2].abs() > 1e10, 0) for x in (got, wanted))
    # Where a result is a difference of terms near 1, as GELU's far tail is, its error is absolute.
    floor = 2e-6 if name.startswith("gelu") or name == "fma" else 1e-30
    torch.testing.assert_close(got, wanted, rtol=2e-6 if dtype == F32 else 2**-7, atol=floor, equal_nan=True)


@pytest.mark.parametrize("name", ["exp", "expm1", "log1p", "tanh", "erf", "sigmoid", "silu"])
def test_the_approximations_are_as_good_as_verify_assumes(name):
    """TF32 has them, and a result that is wide enough to show their error."""
    case = Case(applying(name), F32, (16, 8, 1024), Tiling(1, 16, swapped=True), precision="tf32")
    program, inputs = case.build("cuda")
    inputs[0].zero_(), inputs[2].copy_(torch.linspace(-0.9, 3, 16 * 1024).view(16, 1024))
    (got,) = run_poisoned(case.executable(program, inputs), inputs)
    torch.testing.assert_close(got.double(), POINTWISE[name].reference(inputs[2].double()), rtol=2**-17, atol=0)


def test_quotients_by_huge_and_subnormal_numbers():
    numbers = torch.tensor([3e38, -1e38, 8e37, 1.0, 2e-38, -1e-38, 1e-42, 0.0])
    case = Case(applying("div"), F32, (8, 8, 8), Tiling(1, 16, swapped=True))
    program, inputs = case.build("cuda")
    inputs[0].zero_(), inputs[2].copy_(numbers), inputs[3].copy_(numbers[:, None])
    (got,) = run_poisoned(case.executable(program, inputs), inputs)
    torch.testing.assert_close(got, inputs[2] / inputs[3], rtol=2e-6, atol=1e-44, equal_nan=True)


@pytest.mark.parametrize(
    ("to", "tiling"),
    [*product([ROW, COLUMN, group(8), group(100)], [PINGPONG, SPLIT_SWAPPED]), (ROW, replace(SPLIT, sweep_rows=True))],
    ids=str,
)
def test_reductions_of_infinities_nans_and_ties(to, tiling):
    def reductions(b):
        x = b.op("add", b.linear(bias=False), b.input(TILE))
        # On an operand of its own, or its state would answer `sumexp` too. A mask that is finite must add nothing.
        entropy = b.reduce("sumxexp", b.op("maximum", x, -1e30) if tiling.swapped else b.op("neg", x), to)
        results = [entropy, *(b.reduce(name, x, to) for name in REDUCTIONS if name not in ("pick", "sumxexp"))]
        return results + [b.softmax(x, ROW)] * tiling.sweep_rows  # for which the sweep holds its rows

    def plant(inputs):
        inputs[0].zero_()
        tile = inputs[2].T if to == COLUMN else inputs[2]
        tile[0], tile[1], tile[2] = -math.inf, math.inf, 0.0
        tile[2, ::2] = -0.0
        tile[3, :300] = -math.inf
        tile[4, [5, 6, 397]] = math.nan
        tile[5, [7, 390]], tile[5, 200] = math.inf, math.nan
        tile[6, -1], tile[7, -1] = math.inf, -math.inf

    tiling = Tiling(2, 128, pingpong=True) if tiling.pingpong else tiling
    Case(reductions, BF16 if tiling.pingpong else F32, (400, 8, 400), tiling).check(change=plant)


@pytest.mark.parametrize("tiling", [SPLIT, SPLIT_SWAPPED, Tiling(1, 128, portable=True)], ids=str)
class TestSplit:
    @pytest.mark.parametrize("depth", [8, 1000, 16384])
    def test_a_product_keeps_19_bits(self, tiling, depth):
        Case("bare", F32, (256, depth, 256), tiling).check(exact=False)

    def test_positive_terms_do_not_drift(self, tiling):
        Case("bare", F32, (256, 16384, 256), tiling).check(exact=False, change=lambda xs: [x.abs_() for x in xs])

    def test_the_largest_floats_stay_finite(self, tiling):
        def plant(inputs):
            left, right = inputs
            left[0], right[:, 0] = 0, 0
            left[:, 0], right[0] = 0.5, 0.25
            left[0, 0] = torch.finfo(F32).min

        (product,) = Case("bare", F32, (256, 64, 256), tiling).check(exact=False, change=plant)
        assert product[0].isfinite().all()

    @pytest.mark.parametrize("operand", [0, 1])
    def test_infinities_and_nans_come_out_as_in_float32(self, tiling, operand):
        def plant(inputs):
            inputs[operand][3, 5], inputs[operand][9, 11], inputs[operand][20, 21] = math.inf, -math.inf, math.nan

        Case("bare", F32, (256, 64, 256), tiling).check(exact=False, change=plant)
