"""Random chains, shapes, dtypes and layouts. Each must fuse whole and meet the numerics test.

FXFUSE_TEST_CHAINS sets how many are drawn, and FXFUSE_TEST_SEED the first seed. A test's id is its seed.
"""

import os

import pytest

from tests.support.chains import draw

FIRST, COUNT = int(os.environ.get("FXFUSE_TEST_SEED", "0")), int(os.environ.get("FXFUSE_TEST_CHAINS", "30"))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_random_chain(target, seed):
    chain, inputs = draw(seed)
    print(chain)  # shown if the test fails
    target.check(chain.function(), *inputs)
