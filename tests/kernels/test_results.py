"""The kernels against the reference interpreter, on every schedule."""

import pytest

from tests.kernels.cases import CASES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", CASES, ids=str)
def test_results_match_the_reference(case):
    case.check()
