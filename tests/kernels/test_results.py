"""The kernels against the reference interpreter, on every schedule."""

import pytest

from fxfuse.runtime.device import gpu_of
from tests.kernels.cases import CASES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", CASES, ids=str)
def test_results_match_the_reference(case):
    if case.needs_hopper and not gpu_of(0).hopper:
        pytest.skip("only Hopper reads narrow operands, or takes experts")
    case.check()
