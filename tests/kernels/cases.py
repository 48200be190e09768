"""The schedules, and the Programs that run on each. Sizes leave ragged edges on every axis."""

from dataclasses import replace
from itertools import cycle, product

import torch

from fxfuse.kernels.schedule.tiling import Tiling
from tests.kernels.harness import Case
from tests.kernels.programs import COLUMN_MULTIPLE, HALVED, PROGRAMS, groups_across_strips, quantised

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
INT8, E4M3, E5M2 = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2

COOPERATIVE = Tiling(1, 256, multicast=2)
PINGPONG = Tiling(2, 192, pingpong=True, multicast=2)
NARROW = Tiling(1, 16, swapped=True, k_ctas=3)
SPLIT = Tiling(1, 128, multicast=2)
SPLIT_SWAPPED = Tiling(1, 128, swapped=True, multicast=2)
SCALED = replace(SPLIT, scaled=True)
SCALED_SWAPPED = replace(SPLIT_SWAPPED, scaled=True)
PRESCALED = replace(SCALED, prescaled=True)

HALF_TILINGS = [
    COOPERATIVE,
    PINGPONG,
    NARROW,
    Tiling(1, 192),
    Tiling(1, 128, k_ctas=2),
    Tiling(1, 64, k_ctas=4),
    Tiling(1, 256, k_ctas=4),
    Tiling(2, 128, pingpong=True),
    Tiling(1, 256, pingpong=True, multicast=2),
    Tiling(1, 64, pingpong=True),
    Tiling(1, 128, swapped=True, multicast=2),
    Tiling(1, 64, swapped=True, pingpong=True),
    Tiling(1, 32, swapped=True),
    Tiling(1, 192, swapped=True),
]
SPLIT_TILINGS = [SPLIT, SPLIT_SWAPPED, Tiling(1, 64, k_ctas=2), Tiling(1, 32, swapped=True), NARROW]
SPLIT_TILINGS += [SCALED, SCALED_SWAPPED, PRESCALED, Tiling(1, 128, k_ctas=3, scaled=True)]


def _case(name, dtype, shape, tiling=None, **rest):
    multiple = COLUMN_MULTIPLE.get(name, 1)
    if tiling and name in ("swiglu", "saved_swiglu", "gated_sum", "gated_adapter"):
        slabs, width = (2, min(tiling.width, 64)) if tiling.swapped else (tiling.slabs, tiling.width)
        tiling = replace(tiling, products=2, slabs=slabs, width=width)
    return Case(name, dtype, (*shape[:2], max(shape[2] // multiple, 1) * multiple), tiling, **rest)


def every_program():
    """Each Program in both orientations, on aligned and odd sizes, and on the planner's own choice."""
    for name in (name for name in PROGRAMS if name not in HALVED):
        yield _case(name, BF16, (700, 200, 1000), PINGPONG)
        yield _case(name, F16, (333, 136, 777), COOPERATIVE, layout="rco")
        yield _case(name, F32, (333, 100, 777), SPLIT_SWAPPED)
        yield _case(name, BF16, (21, 520, 600), NARROW)
        yield _case(name, F32, (1, 50, 97), layout="ooc")


def every_schedule():
    """Enough tiles that a persistent CTA takes several, and carries its partial states from one to the next."""
    for name in ("saved_gelu", "contrastive"):
        for dtype, tilings in ((BF16, HALF_TILINGS), (F32, SPLIT_TILINGS)):
            for tiling in tilings:
                yield _case(name, dtype, (300, 328, 520) if tiling.k_ctas > 1 else (1100, 328, 20008), tiling)
    for name in ("extremes", "add_norm", "gate_backward", "saved_relu"):
        yield _case(name, BF16, (2200, 72, 20008), PINGPONG)
        yield _case(name, BF16, (2200, 72, 20008), COOPERATIVE)
    for name in ("side_inputs", "dropout_add", "swiglu_backward", "gelu_backward", "add_norm", "group_norm"):
        yield _case(name, BF16, (2200, 72, 5008), replace(PINGPONG, max_strip=32))
        yield _case(name, F16, (2200, 72, 5008), replace(COOPERATIVE, max_strip=32))
    for name in ("contrastive", "logsumexp"):  # whole tiles across, but not whole clusters of swapped ones
        for tiling in (PINGPONG, Tiling(1, 128, swapped=True, multicast=2), Tiling(2, 128, portable=True)):
            yield _case(name, BF16, (2200, 72, 1152), tiling)
    yield _case("dropout_add", BF16, (2200, 72, 5008), PINGPONG)
    yield _case("dropout_add", F32, (2200, 72, 5008), SPLIT)
    yield _case("gated_sum", BF16, (2200, 72, 20008), PINGPONG)
    yield _case("saved_swiglu", F16, (300, 72, 1001), PINGPONG)
    yield _case("algebra", BF16, (3000, 520, 4104))
    yield _case("algebra_residual", BF16, (3000, 1032, 1032))
    yield _case("algebra_weighted_by_a_sum", BF16, (3000, 520, 520))
    for layout in ("orr", "ccr"):
        yield _case("algebra_residual", F32, (333, 777, 777), layout=layout)


def every_edge():
    """Operands that end just past a tile, with one CTA's share of a multicast, or before a pair's second CTA."""
    for tiling in (COOPERATIVE, Tiling(1, 256, pingpong=True, multicast=2), Tiling(1, 128, swapped=True, multicast=2)):
        for shape, layout in product([(257, 840, 264), (320, 840, 384), (384, 840, 456)], ("rcr", "crr")):
            yield _case("contrastive", BF16, shape, tiling, layout=layout)


def swept_rows():
    """Rows that a team holds from pass to pass, with or without threads to spare, and ones that it reads again."""
    swept = replace(PINGPONG, sweep_rows=True)
    for name in ("softmax", "add_norm", "stacked"):
        for shape in ((2200, 72, 768), (4501, 72, 512), (300, 72, 8192), (70, 72, 32768), (40, 72, 40001)):
            yield _case(name, BF16, shape, swept)
        yield _case(name, F32, (2201, 72, 1024), replace(SPLIT, sweep_rows=True))
    for name in ("gated_norm", "norm_backward", "batch_norm_softmax"):
        yield _case(name, BF16, (301, 72, 1024), swept)
    yield _case("softmax", BF16, (33, 72, 65536), swept)
    yield _case("softmax", F16, (301, 72, 1001), swept)
    yield _case("softmax", BF16, (700, 4000, 7000), swept)  # two waves, of which the first is recalled
    yield _case("modulated_norm", BF16, (201, 72, 256), swept, samples=7, batch="b-b")


def whole_rows():
    """Rows that are finished in registers, by one CTA or by a cluster."""
    for name in ("softmax", "add_norm", "logsumexp", "gated_norm"):
        yield _case(name, BF16, (20000, 72, 760), Tiling(2, 192, pingpong=True, row_ctas=4))
        yield _case(name, F16, (20000, 72, 101), Tiling(1, 128, pingpong=True, row_ctas=1))
        yield _case(name, F32, (9000, 72, 333), Tiling(1, 128, row_ctas=3))
    yield _case("gated_norm", BF16, (20000, 72, 760), Tiling(2, 192, pingpong=True, row_ctas=4, max_strip=32))
    yield _case("argmax", BF16, (9000, 72, 2000), Tiling(1, 256, row_ctas=8))
    yield _case("add_norm", BF16, (20000, 72, 288), Tiling(2, 192, pingpong=True, row_ctas=2, max_strip=32))
    yield _case("softmax", BF16, (9000, 72, 512), Tiling(1, 256, pingpong=True, row_ctas=2))


def relayed_rows():
    """Rows that are finished in registers by CTAs that are no cluster."""

    def relayed(tiling, columns):
        return replace(tiling, row_ctas=-(-columns // tiling.width), relayed=True)

    for name in ("softmax", "add_norm", "gated_norm"):
        yield _case(name, BF16, (20000, 72, 760), relayed(Tiling(2, 128, pingpong=True, multicast=2), 760))
        yield _case(name, F16, (2100, 72, 8200), relayed(Tiling(1, 256), 8200))
        yield _case(name, BF16, (20000, 72, 1144), relayed(PINGPONG, 1144))
        for columns in (768, 4096):  # whole tiles; and whole strips, with several rounds of letters
            yield _case(name, BF16, (9000 if columns < 1000 else 2100, 72, columns), relayed(PINGPONG, columns))
    yield _case("argmax", F16, (2100, 72, 1024), relayed(replace(PINGPONG, max_strip=32), 1024))
    yield _case("add_norm", F32, (9000, 200, 333), relayed(SCALED, 333))
    yield _case("add_norm", F32, (9000, 200, 320), relayed(PRESCALED, 320))
    yield _case("argmax", BF16, (9000, 72, 4000), relayed(COOPERATIVE, 4000))
    yield _case("softmax", BF16, (9000, 72, 520), relayed(Tiling(1, 256, pingpong=True), 520), layout="oor")
    yield _case(
        "modulated_norm", BF16, (200, 72, 760), relayed(Tiling(2, 128, pingpong=True), 760), samples=75, batch="b-b"
    )


def helped():
    """Last waves whose helpers take several jobs each, and whose tiles have several jobs each."""
    wide, narrow = replace(COOPERATIVE, helped=True), Tiling(1, 128, helped=True)
    yield _case("bare", BF16, (3000, 3080, 1000), wide, layout="crr")
    yield _case("contrastive", BF16, (2200, 1800, 2504), wide)
    yield _case("side_inputs", F16, (1100, 2312, 2008), narrow)
    yield _case("four_terms", BF16, (600, 2120, 520), narrow)
    yield _case("gelu", BF16, (100, 2312, 1500), replace(narrow, swapped=True), samples=7)
    yield _case("logsumexp", F32, (600, 1100, 520), narrow)
    yield _case("gelu", F32, (1100, 2100, 2008), replace(SCALED, helped=True))


def scaled():
    """Three float16 products, in each layout and with rows of each length that the scaling kernel tells apart."""
    for layout, depth in (("rrr", 200), ("ccr", 232), ("crr", 5000), ("oor", 1100), ("rcr", 33000)):
        yield _case("gelu", F32, (328, depth, 520), SCALED, layout=layout)
    yield _case("swiglu", F32, (328, 200, 521), SCALED)
    yield _case("gelu", F32, (200, 260, 200), SCALED_SWAPPED, samples=37, layout="crr")
    yield _case("swiglu", F32, (200, 260, 200), SCALED, samples=9, batch="-h-")
    yield _case("swiglu", F32, (333, 204, 521), PRESCALED, samples=5, batch="ph-")
    yield _case("gelu", F32, (100, 260, 333), replace(PRESCALED, swapped=True), samples=7, batch="b--")
    yield _case("gelu", F32, (1100, 2100, 2008), replace(PRESCALED, helped=True))
    yield _case("logsumexp", F32, (200, 1100, 200), replace(PRESCALED, multicast=1, k_ctas=3))
    yield _case("add_norm", F32, (9000, 72, 333), replace(PRESCALED, row_ctas=3, relayed=True))


def narrow_operands():
    """8-bit weights, and 16-bit operands of a float32 product, on each kind of tiling that takes them."""
    wide = Tiling(1, 128, swapped=True, multicast=2)
    yield _case("gelu", BF16, (5, 1104, 600), NARROW, operands=(None, INT8))
    yield _case("swiglu", F16, (21, 528, 20008), Tiling(1, 32, swapped=True), operands=(None, INT8))
    yield _case("add_norm", BF16, (333, 208, 5008), wide, operands=(None, E4M3))
    yield _case("swiglu", BF16, (100, 200, 521), Tiling(1, 64, swapped=True), layout="crr", operands=(None, E5M2))
    yield _case(
        "gelu", F16, (100, 2320, 1500), replace(wide, multicast=1, helped=True), samples=7, operands=(None, INT8)
    )
    yield _case("cross_entropy", BF16, (1100, 584, 20008), Tiling(1, 192, multicast=2), precision="promoted")
    yield _case("swiglu", F16, (328, 72, 520), Tiling(1, 128), layout="crr", precision="promoted")
    yield _case("logsumexp", BF16, (21, 1100, 600), NARROW, precision="promoted")
    yield _case("contrastive", BF16, (1100, 2312, 2008), Tiling(1, 128, helped=True), precision="promoted")


def eight_bits():
    """Products of two 8-bit operands, and 8-bit results through each kind of store."""
    fast, slow = ({"precision": name, "operands": (E4M3, E4M3)} for name in ("fp8_fast", "fp8"))
    integers = {"operands": (INT8, INT8)}
    yield _case("swiglu", BF16, (2200, 400, 5008), PINGPONG, **fast)
    yield _case("add_norm", BF16, (1100, 272, 5008), COOPERATIVE, precision="fp8_fast", operands=(E5M2, E4M3))
    yield _case("gelu", F16, (21, 1040, 600), NARROW, precision="fp8_fast", operands=(E5M2, E4M3))
    yield _case("saved_gelu", BF16, (2200, 400, 5008), Tiling(1, 192, multicast=2), **slow)
    yield _case("logsumexp", BF16, (300, 333, 520), Tiling(1, 128, k_ctas=2), layout="crr", **slow)
    yield _case("saved_relu", BF16, (2200, 400, 5008), PINGPONG, **integers)
    yield _case("bare", F32, (3000, 6160, 1000), replace(COOPERATIVE, helped=True), precision="native", **integers)
    yield _case("swiglu", BF16, (21, 1040, 600), NARROW, **integers)
    yield _case(quantised, BF16, (2200, 72, 5008), PINGPONG)
    yield _case(quantised, F16, (333, 72, 777), replace(COOPERATIVE, max_strip=32))
    yield _case(quantised, BF16, (2200, 72, 512), Tiling(1, 256, row_ctas=2))
    yield _case(quantised, F32, (333, 72, 520), Tiling(1, 128, portable=True))
    yield _case(quantised, BF16, (21, 520, 600), NARROW)


def every_layout():
    for layout in ("rrr", "ccr", "crr", "oor"):
        yield _case("gelu", BF16, (328, 200, 520), PINGPONG, layout=layout)
        yield _case("swiglu", F16, (328, 200, 520), COOPERATIVE, layout=layout)
        yield _case("swiglu", BF16, (72, 200, 520), Tiling(1, 64, swapped=True), layout=layout)
        yield _case("gelu", BF16, (24, 200, 520), NARROW, layout=layout)
        yield _case("gelu", F32, (328, 200, 520), SPLIT, layout=layout)
        yield _case("swiglu", F32, (328, 200, 520), SPLIT_SWAPPED, layout=layout)
        yield _case("gelu", F32, (328, 200, 520), COOPERATIVE, layout=layout, precision="tf32")
        yield _case("algebra", F32, (328, 200, 520), layout=layout)


def portable():
    """The main loop for sm_80 and later."""
    wide, swapped = Tiling(2, 128, portable=True), Tiling(1, 32, swapped=True, portable=True)
    for name in ("side_inputs", "contrastive", "add_norm", "pools"):
        yield _case(name, BF16, (1100, 200, 5000), wide)
        yield _case(name, F32, (333, 100, 777), swapped)
    for layout in ("rcr", "rrr", "ccr", "oor"):
        yield _case("gelu", F16, (328, 204, 520), wide, layout=layout)
        yield _case("swiglu", BF16, (328, 200, 520), wide, layout=layout)
        yield _case("swiglu", BF16, (72, 200, 520), replace(swapped, width=64), layout=layout)
        yield _case("gelu", BF16, (9, 56, 520), replace(swapped, width=16), layout=layout)
        yield _case("swiglu", F32, (328, 200, 520), replace(wide, slabs=1), layout=layout)
        yield _case("gelu", F32, (328, 200, 520), wide, layout=layout, precision="tf32")


def batched():
    """Each Program once, on tilings, dtypes and ways to batch that go round at different rates; then the rest."""
    schedules = [
        (BF16, (200, 72, 360), PINGPONG, 75),
        (F16, (180, 136, 333), COOPERATIVE, 37),
        (F32, (100, 100, 333), SPLIT_SWAPPED, 37),
        (BF16, (21, 520, 200), NARROW, 3),
        (BF16, (180, 72, 200), Tiling(1, 128, portable=True), 37),
    ]
    batches = ["bbb", "b-h", "-bb", "ppp", "ehh", "bb-", "uuu"]
    names = [name for name in PROGRAMS if not name.startswith("algebra") and name not in HALVED]
    for name, (dtype, shape, tiling, samples), batch in zip(names, cycle(schedules), cycle(batches), strict=False):
        yield _case(name, dtype, shape, tiling, samples=samples, batch=batch)

    def case(name, dtype, shape, tiling, samples, batch, **rest):
        return _case(name, dtype, shape, tiling, samples=samples, batch=batch, **rest)

    # Rows so long that a warpgroup carries partial states along them, with the samples in either arrangement.
    for batch in ("b--", "-b-"):
        yield case("logsumexp", BF16, (200, 72, 20008), Tiling(1, 64, pingpong=True), 3, batch)
    # Streams and patches, masks too, of tiles that are batched and that are shared.
    yield case("side_inputs", BF16, (200, 72, 400), PINGPONG, 75, "bbb")
    yield case("dropout_add", F16, (200, 72, 400), replace(COOPERATIVE, max_strip=32), 75, "b-h")
    yield case("saved_relu", BF16, (200, 72, 400), COOPERATIVE, 75, "ppp", layout="crr")
    yield case("side_inputs", BF16, (200, 72, 400), Tiling(1, 128), 9, "--u")
    yield case("modulated_norm", BF16, (200, 72, 760), Tiling(2, 192, pingpong=True, row_ctas=4), 75, "b-b")
    yield case("argmax", BF16, (300, 128, 180), Tiling(2, 192, pingpong=True, row_ctas=1), 150, "-b-")
    yield case("softmax", F32, (180, 72, 333), Tiling(1, 128, row_ctas=3), 37, "bbb")
    yield case("softmax", BF16, (180, 72, 200), replace(PINGPONG, sweep_rows=True), 150, "bb-")
    yield case("sum_of_maxima", BF16, (200, 72, 520), Tiling(1, 128, pingpong=True), 400, "bb-")
    yield case("center", BF16, (5, 72, 9), None, 700, "bbb")
    yield case("contrastive", BF16, (200, 328, 200), Tiling(1, 128, k_ctas=2), 5, "bbb")
    yield case("gelu", BF16, (72, 72, 200), Tiling(1, 64, swapped=True, pingpong=True), 75, "bbb", layout="crr")
    # Two right operands, of which only one is batched.
    yield case("swiglu", BF16, (200, 72, 200), COOPERATIVE, 9, "bh-", layout="rrr")
    yield case("swiglu", F32, (200, 72, 200), SPLIT, 9, "-h-")
    yield case("swiglu", BF16, (40, 72, 200), Tiling(1, 32, swapped=True, portable=True), 9, "ph-")
    yield case("gelu", F32, (200, 100, 200), SPLIT, 37, "bb-", layout="rrr")
    yield case("gelu", F32, (200, 100, 200), Tiling(1, 128, portable=True), 9, "ubb", layout="crr")
    yield case("gelu", F32, (200, 100, 200), COOPERATIVE, 9, "bpb", layout="crr", precision="tf32")
    yield case("add_norm", BF16, (1, 72, 200), None, 37, "bbb")
    yield case("add_norm", BF16, (200, 72, 200), None, 9, "eee")
    yield case("add_norm", BF16, (200, 72, 200), None, 1, "bbb")


def sums():
    """Terms that end inside a CTA's share of K, in each layout, and over many tiles."""
    for tiling in (Tiling(1, 64, k_ctas=4), Tiling(1, 128, k_ctas=2), Tiling(1, 32, swapped=True, portable=True)):
        yield _case("four_terms", BF16, (300, 328, 520), tiling)
    for layout, tiling in (("rrr", PINGPONG), ("ccr", COOPERATIVE), ("oor", Tiling(2, 128, portable=True))):
        yield _case("four_terms", BF16, (2200, 72, 5008), tiling, layout=layout)
    yield _case("four_terms", F32, (328, 200, 520), COOPERATIVE, layout="rrr", precision="tf32")
    yield _case("four_terms", BF16, (200, 72, 200), PINGPONG, samples=9, batch="hh-")


def halved():
    """Halves within a strip and across strips, and groups of several strips."""
    pingpong = Tiling(2, 128, pingpong=True, multicast=2)
    for name in HALVED:
        yield _case(name, BF16, (2200, 72, 5008), pingpong)
        yield _case(name, F16, (333, 136, 777), COOPERATIVE, layout="rco")
        yield _case(name, F32, (333, 100, 777), Tiling(1, 128, portable=True), layout="ooc")
    for name in ("normed_rotary", "autocast_rotary", "heads"):
        yield _case(name, BF16, (2200, 72, 5008), replace(COOPERATIVE, max_strip=32))
        yield _case(name, BF16, (2200, 72, 5008), replace(pingpong, max_strip=32))
    yield _case("rotary", BF16, (2200, 72, 5008), PINGPONG)
    yield _case(groups_across_strips, BF16, (333, 72, 960), PINGPONG)
    yield _case("rotary", F32, (300, 328, 520), Tiling(1, 64, k_ctas=2))
    yield _case("normed_rotary", BF16, (200, 72, 400), pingpong, samples=37, batch="b-h")


def routed():
    """Experts with no rows, one row and many; rows left over; and ends that fall, or lie outside the rows."""
    uneven = (0, 1, 1, 17, 145, 145, 900, 1028, 1300, 2200)
    left_over, wild = (5, 5, 300, 555), (-7, 300, 40, 2**31 - 1, 100, -(2**31))
    pingpong, narrow = Tiling(2, 128, pingpong=True), replace(COOPERATIVE, max_strip=32)
    yield _case("swiglu", BF16, (2200, 200, 5008), pingpong, ends=uneven)
    yield _case("saved_swiglu", BF16, (2200, 200, 5008), PINGPONG, ends=left_over, layout="rrr")
    yield _case("swiglu_backward", BF16, (2200, 200, 5008), narrow, ends=uneven, layout="rrr")
    yield _case("side_inputs", F16, (2200, 72, 5008), Tiling(1, 256), ends=left_over)
    yield _case("four_terms", BF16, (2200, 72, 5008), Tiling(1, 128, pingpong=True), ends=left_over)
    yield _case("saved_relu", BF16, (700, 200, 777), Tiling(1, 64, pingpong=True), ends=wild, layout="cor")
    yield _case("logsumexp", BF16, (2200, 72, 20008), Tiling(1, 64, pingpong=True), ends=left_over)
    yield _case("add_norm", BF16, (2200, 72, 1000), COOPERATIVE, ends=uneven, batch="-e-")
    yield _case("pools", BF16, (700, 72, 1000), PINGPONG, ends=wild)
    yield _case("gelu", BF16, (700, 200, 520), PINGPONG, ends=(0,) * 255 + (700,))
    yield _case("gelu", BF16, (700, 200, 520), pingpong, ends=(0,))
    yield _case("swiglu", BF16, (600, 72, 200), ends=tuple(range(1, 1025)))


def live():
    """Counts inside a tile or a block, on its edge, and outside the product."""
    pingpong = Tiling(2, 128, pingpong=True)
    yield _case("logsumexp", BF16, (2200, 200, 5003), PINGPONG, live=("rows", 1100))
    yield _case("saved_gelu", BF16, (2200, 200, 5008), COOPERATIVE, live=("rows", 2**31 - 1))
    yield _case("gelu", BF16, (700, 5003, 200), pingpong, live=("rows", 64), layout="orr")
    yield _case("gelu", BF16, (100, 9000, 200), live=("rows", 64), layout="rrr")  # it divides K
    yield _case("gelu", BF16, (5008, 1000, 520), COOPERATIVE, live=("depth", 385), layout="crr")
    yield _case("gelu", BF16, (5008, 1000, 1000), PINGPONG, live=("depth", 128), layout="crr")
    yield _case("gelu", F16, (5008, 1000, 520), pingpong, live=("depth", -5))
    yield _case("gelu", BF16, (520, 1000, 8), live=("depth", 2**31 - 1), layout="crr")


CASES = [*every_program(), *every_schedule(), *whole_rows(), *every_layout(), *portable(), *batched()]
CASES += [*sums(), *halved(), *relayed_rows(), *helped(), *scaled(), *narrow_operands(), *eight_bits(), *routed()]
CASES += [*live(), *swept_rows(), *every_edge()]
