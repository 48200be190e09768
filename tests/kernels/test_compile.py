"""Every kind of kernel compiles, for every supported architecture. This needs NVRTC, and no GPU."""

from dataclasses import replace

import pytest

from fxfuse.ir.ops import BOOLEAN, FLOAT, POINTWISE
from fxfuse.kernels.target import H100, SMALLEST_SHARED_MEMORY, Gpu
from fxfuse.runtime.device import unavailable
from tests.kernels.cases import (
    BF16,
    COOPERATIVE,
    F32,
    HALF_TILINGS,
    NARROW,
    PINGPONG,
    SPLIT_TILINGS,
    batched,
    eight_bits,
    every_program,
    halved,
    narrow_operands,
    routed,
)
from tests.kernels.harness import Case
from tests.kernels.programs import applying

pytestmark = pytest.mark.skipif(unavailable() is not None, reason=str(unavailable()))

OTHER_GPUS = [
    Gpu("A100", (8, 0), 108, 166912),
    Gpu("L4", (8, 9), 58, SMALLEST_SHARED_MEMORY),
    Gpu("B200", (10, 0), 148, 232448),
    Gpu("RTX 5090", (12, 0), 170, SMALLEST_SHARED_MEMORY),
]


def compiled(case, gpu=H100):
    from fxfuse.runtime.compiler import build

    launches = case.plan(*case.build("meta"), gpu).launches
    assert all(launch.shared_bytes <= gpu.shared_memory for launch in launches)
    binaries = [build(launch.kernel, gpu.architecture) for launch in launches]
    assert all(binary.cubin.startswith(b"\x7fELF") and "warning" not in binary.report for binary in binaries)
    return binaries


SMALL = [case for case in every_program() if case.shape[0] in (1, 21)]  # two for each Program


@pytest.mark.parametrize("case", SMALL[::8] + SMALL[3::8], ids=str)
def test_every_program(case):
    compiled(case)


@pytest.mark.parametrize(
    ("dtype", "tiling"), [(BF16, t) for t in HALF_TILINGS] + [(F32, t) for t in SPLIT_TILINGS], ids=str
)
def test_every_schedule_without_spills(dtype, tiling):
    assert not any(binary.spill_bytes for binary in compiled(Case("softmax", dtype, (1100, 1024, 2048), tiling)))


@pytest.mark.parametrize("tiling", [PINGPONG, COOPERATIVE], ids=str)
@pytest.mark.parametrize("program", ["gelu", "saved_gelu", "gelu_backward", "cross_entropy", "argmax"])
def test_common_epilogues_fit_beside_the_largest_tiles(program, tiling):
    assert not any(binary.spill_bytes for binary in compiled(Case(program, BF16, (4096, 768, 3072), tiling)))


@pytest.mark.parametrize("case", [*batched(), *halved()][::11], ids=str)
def test_batches_and_halves(case):
    compiled(case)


@pytest.mark.parametrize(
    "case",
    [
        Case("sum_of_maxima", BF16, (2048, 128, 180), samples=2048, batch="-b-"),
        Case("sum_of_maxima", BF16, (1024, 128, 1024), samples=512),
        Case("modulated_norm", BF16, (256, 1024, 1024), samples=64, batch="b-b"),
        Case("gelu", F32, (1024, 1024, 1024), layout="rrr", samples=32),
        Case("rotary", BF16, (4096, 2048, 2048)),
        Case("autocast_residual", BF16, (3032, 3072, 3072), replace(PINGPONG, max_strip=32)),
        Case("normed_rotary", BF16, (16384, 1024, 2048)),
        Case("four_terms", BF16, (8192, 2048, 2048), layout="rrr"),
        Case("cross_entropy", BF16, (4096, 1536, 151936), precision="promoted"),
        *[*narrow_operands()][1:3],
        *[*eight_bits()][3:10:3],
        *[*routed()][:3],
    ],
    ids=str,
)
def test_common_layers_without_spills(case):
    assert not any(binary.spill_bytes for binary in compiled(case))


@pytest.mark.parametrize(
    ("case", "registers"),
    [
        (Case("add_norm", BF16, (16384, 768, 768)), 8),
        (Case("softmax", BF16, (16384, 1024, 4096)), 8),
        (Case("modulated_norm", BF16, (256, 1152, 1152), samples=64, batch="b-b"), 64),
    ],
    ids=str,
)
def test_whole_rows_beside_the_largest_tile_spill_few_registers(case, registers):
    tiling = replace(PINGPONG, row_ctas=-(-case.shape[2] // PINGPONG.width), relayed=True)
    assert compiled(replace(case, tiling=tiling))[-1].spill_bytes <= 4 * registers


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_every_op_of_the_table(dtype):
    names = [name for name, op in POINTWISE.items() if FLOAT in op.kinds or BOOLEAN in op.kinds]
    for first in range(0, len(names), 16):
        compiled(Case(applying(*names[first : first + 16]), dtype, (16, 512, 256), replace(NARROW, k_ctas=1)))


@pytest.mark.parametrize("gpu", OTHER_GPUS, ids=lambda gpu: gpu.architecture)
def test_other_gpus(gpu):
    compiled(Case("cross_entropy", BF16, (4096, 512, 4096)), gpu)
    compiled(Case("add_norm", F32, (512, 512, 4096)), gpu)
    compiled(Case("swiglu", F32, (8, 514, 4096), precision="tf32"), gpu)
    compiled(Case("contrastive", F32, (180, 512, 200), samples=9), gpu)
    compiled(Case("algebra", BF16, (512, 512, 4096)), gpu)
