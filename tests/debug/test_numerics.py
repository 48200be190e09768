import math

import pytest
import torch

from fxfuse.debug import numerics
from fxfuse.debug.numerics import SPLIT_ERROR, check_indices, check_numerics, relative_error, split_allowance


@pytest.fixture
def exact():
    return torch.randn(32, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("scale", [1.0, 1e200, 1e-200])
def test_relative_error_holds_at_any_scale(exact, scale):
    assert relative_error(exact * scale * 1.25, exact * scale) == pytest.approx(0.25)


def test_relative_error_is_the_same_in_portions(exact, monkeypatch):
    got = exact.bfloat16()
    monkeypatch.setattr(numerics, "_PORTION", 100)
    assert relative_error(got, exact) == pytest.approx(((got.double() - exact).norm() / exact.norm()).item())


def test_relative_error_skips_what_is_not_finite():
    assert relative_error(torch.tensor([3.0, math.nan, 1.0]), torch.tensor([2.0, 1.0, math.inf])) == 0.5


def test_relative_error_of_zero_and_of_nothing():
    assert relative_error(torch.zeros(3), torch.zeros(3)) == 0
    assert relative_error(torch.ones(3), torch.zeros(3)) == math.inf
    assert relative_error(torch.ones(0, 3), torch.ones(0, 3)) == 0


def test_the_limit_is_twice_eager_or_the_allowance(exact):
    def off_by(error):
        return (exact * (1 + error)).float()

    check_numerics(off_by(1.9e-4), off_by(1e-4), exact)
    check_numerics(off_by(3e-4), off_by(1e-4), exact, allowance=4e-4)
    with pytest.raises(AssertionError, match=r"is 0\.00021, over the limit of 0\.0002"):
        check_numerics(off_by(2.1e-4), off_by(1e-4), exact)


def test_zeros_do_not_pass_for_a_wide_softmax():
    exact = torch.full((2, 100_000), 1e-5, dtype=torch.float64)
    with pytest.raises(AssertionError, match="relative error"):
        check_numerics(torch.zeros_like(exact).bfloat16(), exact.bfloat16(), exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lucky_scalar_does_not_set_the_limit(dtype):
    one = torch.ones((), dtype=dtype)
    check_numerics(one + torch.finfo(dtype).eps, one, one.double())
    with pytest.raises(AssertionError, match="relative error"):
        check_numerics(one + 8 * torch.finfo(dtype).eps, one, one.double())


def test_an_exact_zero_is_held_to_eager():
    zero, noise = torch.zeros(100, dtype=torch.float64), torch.full((100,), 1e-7)
    check_numerics(noise, -noise, zero)
    with pytest.raises(AssertionError, match="relative error"):
        check_numerics(noise * 3, noise, zero)


def test_a_mask_value_does_not_hide_other_errors(exact):
    exact[0, 0] = torch.finfo(torch.float32).min
    got = exact.float()
    check_numerics(got, exact.float(), exact)
    got[1] = 0
    with pytest.raises(AssertionError, match="relative error"):
        check_numerics(got, exact.float(), exact)


@pytest.mark.parametrize(("ours", "theirs"), [(math.nan, 1.0), (1.0, math.nan), (math.inf, -math.inf), (1.0, math.inf)])
def test_non_finite_values_must_be_in_eagers_places(ours, theirs):
    eager = torch.tensor([0.5, theirs])
    check_numerics(eager.clone(), eager, eager.double())
    with pytest.raises(AssertionError, match=r"at \[1\] got"):
        check_numerics(torch.tensor([0.5, ours]), eager, eager.double())


def test_shape_dtype_and_integers_must_be_eagers(exact):
    for got in (exact.half(), exact.float().T):
        with pytest.raises(AssertionError, match=r"but eager gives torch\.float32\[32, 64\]"):
            check_numerics(got, exact.float(), exact)
    with pytest.raises(AssertionError, match="1 of 2 elements"):
        check_numerics(torch.tensor([1, 2]), torch.tensor([1, 3]), torch.tensor([1, 3]))


def test_indices_may_differ_from_eagers_but_not_more_often_from_the_truth():
    exact = torch.arange(100)
    eager = exact.where(exact >= 10, -1)
    check_indices(exact.where(exact < 85, -1), eager, exact)
    with pytest.raises(AssertionError, match=r"25\.00% of the elements"):
        check_indices(exact.where(exact < 75, -1), eager, exact)
    for got in (exact.int(), exact[None]):
        with pytest.raises(AssertionError, match=r"but eager gives torch\.int64\[100\]"):
            check_indices(got, eager, exact)


@pytest.mark.parametrize(
    "product",
    [torch.nn.functional.linear, lambda x, w: x @ w.T, lambda x, w: torch.einsum("mk,nk->mn", x, w)],
    ids=["linear", "matmul", "einsum"],
)
def test_the_split_allowance_grows_with_what_follows_the_product(exact, product):
    state = torch.get_rng_state()
    assert split_allowance(lambda: product(exact, exact[:20] + 1)) == pytest.approx(SPLIT_ERROR, rel=0.3)
    assert split_allowance(lambda: product(exact.abs(), exact.abs()) ** 3) == pytest.approx(3 * SPLIT_ERROR, rel=0.3)
    assert split_allowance(exact.tanh) == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_the_split_allowance_counts_a_batch_of_products(exact):
    batch = torch.stack([exact, exact + 1])
    assert split_allowance(lambda: batch @ batch.mT) == pytest.approx(SPLIT_ERROR, rel=0.3)
    assert split_allowance(lambda: batch.bmm(exact.T.expand(2, -1, -1))) == pytest.approx(SPLIT_ERROR, rel=0.3)
