"""Random chains, shapes, dtypes and layouts. Each must meet the numerics test, and most must fuse whole.

FXFUSE_TEST_CHAINS sets how many are drawn, and FXFUSE_TEST_SEED the first seed. A test's id is its seed.
"""

import os

import pytest
import torch
import torch.nn.functional as F

from tests.support.chains import ACROSS_SAMPLES, EIGHT_BITS, draw
from tests.support.data import linear
from tests.support.target import assert_fused, leftovers

FIRST, COUNT = int(os.environ.get("FXFUSE_TEST_SEED", "0")), int(os.environ.get("FXFUSE_TEST_CHAINS", "30"))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_random_chain(target, seed):
    chain, inputs = draw(seed)
    print(chain)  # shown if the test fails
    tracer = target.check(chain.function(), *inputs, whole=False)
    assert_fused(tracer.report)
    # Wide groups may be cut into samples, which spares storing the tile and leaves what combines them to Inductor.
    assert not leftovers(tracer) or tracer.report.regions[0].program.batched, tracer.report


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_random_batch(target, seed):
    train = seed % 3 == 0
    chain, inputs = draw(seed, train, batched=True)
    print(chain)
    tracer = target.check(chain.function(), *inputs, train=train, whole=False)
    assert_fused(tracer.report)
    if not train and chain.batch in ("both", "shared_left") and chain.steps[-1][0] not in ACROSS_SAMPLES:
        assert not leftovers(tracer), tracer.report


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT // 2))
def test_random_chain_in_training(target, seed):
    chain, inputs = draw(seed, train=True)
    print(chain)
    target.check(chain.function(), *inputs, train=True)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT // 3))
def test_random_chain_in_eight_bits(on_hopper, seed):
    chain, inputs = draw(seed, eight_bits=list(EIGHT_BITS)[seed % len(EIGHT_BITS)])
    print(chain)
    report = on_hopper.check(chain.function(), *inputs, whole=False).report
    assert_fused(report)
    assert {term[1].dtype.itemsize for region in report.regions for term in region.program.terms} == {1}, report


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT // 3))
def test_random_chain_of_experts(on_hopper, seed):
    chain, inputs = draw(seed, routed=True)
    print(chain)
    tracer = on_hopper.check(chain.function(), *inputs, whole=False)
    assert_fused(tracer.report)
    stops = {stop.code for region in tracer.report.regions for stop in region.stops}
    assert not leftovers(tracer) or "reduces_experts" in stops, tracer.report


@pytest.mark.parametrize("seed", range(FIRST, FIRST + max(1, COUNT // 10)))
def test_a_norm_after_a_very_short_product(target, seed):
    def model(x, w, b, choice, residual, gain):
        y = F.linear(x, w, b)
        return F.rms_norm(torch.where(choice > 0, y, -y) + residual, gain.shape, gain)

    torch.manual_seed(seed)
    sides = (torch.randn(shape).bfloat16() for shape in ((1024, 384), (1024, 384), (384,)))
    target.check(model, *linear(torch.bfloat16, 1024, 2, 384), *sides, train=True)
