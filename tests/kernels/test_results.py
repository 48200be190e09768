"""The kernels against the reference interpreter, on every schedule."""

import pytest
import torch.nn.functional as F

from fxfuse.kernels.schedule.tiling import Tiling
from fxfuse.runtime.device import gpu_of
from tests.kernels.cases import BF16, CASES
from tests.kernels.harness import Case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", CASES, ids=str)
def test_results_match_the_reference(case):
    if case.needs_hopper and not gpu_of(0).hopper:
        pytest.skip("only Hopper reads narrow operands, or takes experts")
    case.check()


def test_an_unaligned_output_shares_its_patches_with_a_stream():
    def align_the_residual(inputs):
        inputs[:] = [F.pad(x, (0, 7))[:, :761] if x.shape == (20000, 761) else x for x in inputs]

    tiling = Tiling(2, 128, pingpong=True, row_ctas=6, relayed=True)
    Case("add_norm", BF16, (20000, 72, 761), tiling).check(change=align_the_residual)
