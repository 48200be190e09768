"""CTAs that wait for each other. Only kernels of milliseconds do, so most of these tests make short ones do so."""

from dataclasses import replace

import pytest
import torch

from fxfuse.kernels.schedule import tiling
from fxfuse.kernels.schedule.tiling import Tiling
from fxfuse.kernels.target import H100
from fxfuse.runtime.device import gpu_of, unavailable
from tests.kernels.cases import BF16, COOPERATIVE, F32, PINGPONG, SCALED
from tests.kernels.harness import Case, run_poisoned

SHORT = [
    Case("four_terms", BF16, (2200, 200, 5008), PINGPONG),
    Case("bare", BF16, (5000, 3080, 1000), replace(COOPERATIVE, helped=True), layout="crr"),
    Case("add_norm", BF16, (20000, 200, 768), replace(PINGPONG, row_ctas=4, relayed=True)),
    Case("gelu", F32, (1100, 2100, 2008), replace(SCALED, helped=True)),
    Case("side_inputs", BF16, (2200, 200, 5008), Tiling(1, 256), ends=(5, 5, 300, 1555)),
    Case("gelu", BF16, (5008, 1000, 2000), COOPERATIVE, live=("depth", 385), layout="crr"),
]


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(tiling, "_PACE", 2)
    monkeypatch.setattr(tiling, "_DRIFTING_BLOCKS", 0)


@pytest.fixture
def hopper():
    if not gpu_of(0).hopper:
        pytest.skip("only Hopper's kernel is paced")


def paced(plan):
    sources = (launch.kernel.source for launch in plan.launches)
    return [" PACE = 0;" not in source for source in sources if "struct Tiling" in source]


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ((8192, 2048, 128256), True),
        ((8192, 128256, 2048), True),
        ((8192, 2048, 8192), False),
        ((1024, 1 << 20, 4096), False),
    ],
    ids=str,
)
def test_only_a_long_kernel_of_several_waves_is_paced(shape, wanted):
    case = Case("gelu", BF16, shape, COOPERATIVE)
    assert paced(case.plan(*case.build("meta"))) == [wanted]


@pytest.mark.parametrize("case", SHORT[:4], ids=str)
def test_one_kernel_clears_the_count_and_the_mailboxes(case, hasty):
    names = [launch.kernel.name for launch in case.plan(*case.build("meta")).launches]
    assert names.count("fxfuse_clear") == 1


def test_a_redo_is_not_paced_by_the_count_of_the_first_try(hasty):
    case = Case("gelu", F32, (1100, 2100, 2008), SCALED)
    assert paced(case.plan(*case.build("meta"))) == [True, False]


@pytest.mark.skipif(unavailable() is not None, reason=str(unavailable()))
@pytest.mark.parametrize("case", SHORT[:2], ids=str)
def test_the_producer_has_registers_for_it(case, hasty):
    from fxfuse.runtime.compiler import build

    plan = case.plan(*case.build("meta"))
    assert paced(plan) == [True] and not build(plan.launches[-1].kernel, H100.architecture).spill_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("case", SHORT, ids=str)
def test_results_match_the_reference(case, hasty, hopper):
    assert paced(case.plan(*case.build("meta"), gpu_of(0)))[0]
    case.check()


@pytest.mark.gpu
def test_nobody_waits_for_ever_for_a_cta_that_has_no_room_to_start(hasty, hopper):
    from fxfuse.runtime.executable import Pending

    case, gpu = Case("gelu", BF16, (5000, 520, 5008), COOPERATIVE), gpu_of(0)
    program, inputs = case.build("cuda")
    plan = case.plan(program, inputs, replace(gpu, multiprocessors=2 * gpu.multiprocessors))
    assert paced(plan) == [True] and plan.launches[-1].ctas > gpu.multiprocessors
    (got,) = run_poisoned(Pending(program, plan, case.sizes, 0).result(), inputs)
    assert torch.equal(got, case.check()[0])
