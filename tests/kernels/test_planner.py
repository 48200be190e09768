"""What Plans look like. Planning is pure, so none of this needs CUDA."""

import re
from dataclasses import replace

import pytest
import torch

from fxfuse.ir.baseline import Baseline
from fxfuse.ir.extent import COLUMN, DEPTH, ROW, TILE, ProgramError
from fxfuse.ir.program import Output, parse
from fxfuse.ir.value import cast, pointwise, reduce
from fxfuse.kernels.codegen.ledger import Ledger
from fxfuse.kernels.cost.choice import choose
from fxfuse.kernels.cost.estimate import estimate
from fxfuse.kernels.plan import Address, TensorMap
from fxfuse.kernels.schedule.lowering import with_sums
from fxfuse.kernels.schedule.tiling import Tiling
from fxfuse.kernels.target import H100, SMALLEST_SHARED_MEMORY, Gpu, Layout, is_empty
from tests.kernels import sanitized
from tests.kernels.cases import BF16, CASES, COOPERATIVE, F32, PINGPONG
from tests.kernels.harness import Case

MIB = 2**20
A100, RTX_4090 = Gpu("A100", (8, 0), 108, 166912), Gpu("RTX 4090", (8, 9), 128, SMALLEST_SHARED_MEMORY)


def plan_of(*arguments, **keywords):
    case = Case(*arguments, **keywords)
    return case.plan(*case.build("meta"))


def roles(plan):
    return [launch.kernel.name.split("_")[1] for launch in plan.launches]


def evicted_first(plan):
    """For each operand of a Plan's only kernel."""
    (launch,) = plan.launches
    return [policy != 0x1000 << 48 for policy in launch.arguments[0].fields[:2]]


def pays(case, gpu=H100, **baseline):
    program, inputs = case.build("meta")
    return estimate(program, tuple(map(Layout.of, inputs)), case.sizes, gpu, Baseline(**baseline)).pays


def test_every_case_has_a_plan_whose_kernels_are_named_for_a_profile():
    for case in CASES:
        assert all(launch.kernel.name.startswith("fxfuse_") for launch in case.plan(*case.build("meta")).launches)


@pytest.mark.parametrize(
    ("program", "kernels"),
    [
        ("gelu", ["linear"]),
        ("swiglu", ["linear"]),
        ("logsumexp", ["linear", "finish"]),
        ("softmax", ["linear", "finish"]),
        ("cross_entropy", ["linear", "finish", "finish"]),
        ("batch_norm_softmax", ["linear", "finish", "finish"]),
    ],
)
def test_a_program_is_cut_only_at_reductions_that_cross_tiles(program, kernels):
    assert roles(plan_of(program, BF16, (4096, 1024, 4096), Tiling(1, 256))) == kernels


def test_the_calls_that_the_sanitizer_watches_are_valid():
    assert all(plan.launches for _, plan, _, _ in sanitized.launches())


def test_algebra_runs_no_matmul():
    assert "linear" not in roles(plan_of("algebra", F32, (2048, 8192, 8192)))


@pytest.mark.parametrize(("k", "layout", "readers"), [(1024, "rcr", 1), (512, "rcr", 2), (1024, "ccr", 2)])
def test_the_sweep_that_writes_a_residual_also_sums_the_left_operand(k, layout, readers):
    launches = plan_of("algebra_residual", BF16, (2048, k, 1024), layout=layout).launches
    reads_left = [any(Address(0) in each.fields for each in launch.arguments) for launch in launches]
    assert sum(reads_left) == readers and reads_left[-1] == (readers == 1)


def test_every_kernel_finds_its_inputs_in_the_shape_that_it_reads(monkeypatch):
    def checked(ledger, value):
        found = view(ledger, value)
        assert value.extent.span == DEPTH or found.layout.shape == value.extent.shape(*ledger.sizes[:2])
        return found

    view = Ledger.view
    monkeypatch.setattr(Ledger, "view", checked)
    assert all(case.plan(*case.build("meta")).launches for case in CASES if str(case).startswith("algebra"))


@pytest.mark.parametrize(
    ("program", "shape"),
    [("argmax", (65536, 128, 16384)), ("contrastive", (16384, 512, 16384)), ("cross_entropy", (8192, 2048, 128256))],
)
def test_a_reduction_stores_no_tile(program, shape):
    assert plan_of(program, BF16, shape).workspace_bytes < 64 * MIB


@pytest.mark.parametrize("program", ["softmax", "add_norm"])
def test_a_normalised_tile_is_finished_in_its_output(program):
    assert plan_of(program, BF16, (4096, 1024, 8192)).workspace_bytes < 4 * MIB


@pytest.mark.parametrize(
    ("shape", "copied"),
    [
        ((32768, 1024, 4096), True),
        ((4096, 1024, 32768), True),
        ((16384, 768, 768), False),  # too few tiles read each part of it
        ((1024, 8192, 8192), False),  # it is larger than the product
        ((4096, 2048, 128256), False),  # it is over the limit
    ],
)
def test_float32_copies_its_larger_operand_only_where_that_pays_and_takes_little_memory(shape, copied):
    (m, k, n), plan = shape, plan_of("gelu", F32, shape)
    assert ("prescale" in roles(plan)) == copied
    assert 0 <= plan.workspace_bytes - 4 * k * (2 * min(m, n) + copied * max(m, n)) < 10 * MIB


def test_a_frugal_program_never_copies_its_larger_operand():
    case = Case("gelu", F32, (32768, 1024, 4096))
    program, inputs = case.build("meta")
    assert roles(case.plan(parse(replace(program, frugal=True).line), inputs)) == ["scale", "linear", "split", "redo"]


def test_only_a_long_single_product_is_scaled():
    assert roles(plan_of("gelu", F32, (4096, 4096, 4096)))[-2:] == ["split", "redo"]
    assert "redo" not in roles(plan_of("gelu", F32, (16384, 256, 4096))) + roles(
        plan_of("four_terms", F32, (4096,) * 3)
    )


def test_a_weight_gradient_with_too_few_tiles_is_helped_and_a_long_row_is_relayed():
    assert "HELPED = true" in plan_of("bare", BF16, (3072, 16384, 768), layout="crr").launches[-1].kernel.source
    assert roles(plan_of("add_norm", BF16, (32768, 1024, 4096))) == ["clear", "linear"]


@pytest.mark.parametrize(("depth", "aligned"), [(10, False), (16, True)])
def test_packing_short_rows_takes_up_the_gain_of_a_small_layer(depth, aligned):
    def scaled_residual(b):
        return [b.op("add", b.op("mul", b.linear(), b.input(COLUMN)), b.input(TILE))]

    case = Case(scaled_residual, BF16, (8993, depth, 384))
    assert pays(case, aligned=aligned) == aligned


@pytest.mark.parametrize(("depth", "taken"), [(39, False), (71, True)])
def test_odd_rows_are_not_expected_to_halve_the_speed_of_cublas_in_a_thin_product(depth, taken):
    case = Case(lambda b: [Output(b.op("gelu", b.linear()), padded=True)], BF16, (20000, depth, 159))
    assert pays(case, aligned=False) == taken


@pytest.mark.parametrize("shape", [(168, 3584, 3720), (256, 4096, 3072), (817, 2560, 1024), (565, 4096, 768)])
def test_one_wave_that_shares_its_weights_takes_the_plainest_tiling(shape):
    (launch,) = plan_of("bare", BF16, shape).launches
    assert launch.cluster == 1 and "SWAPPED = false" in launch.kernel.source


@pytest.mark.parametrize(
    ("dtype", "shape", "boxes"),
    [
        (BF16, (540, 512, 1024), [128, 28, 128]),
        (BF16, (512, 512, 1000), [128, 128, 128, 104]),
        (F32, (540, 512, 1000), [128, 128]),
    ],
)
def test_an_operands_last_box_ends_with_it_unless_zeros_are_needed(dtype, shape, boxes):
    case = Case("logsumexp", dtype, shape, Tiling(1, 128))
    arguments = case.plan(*case.build("meta")).launches[-2].arguments
    assert [each.box_rows for each in arguments if isinstance(each, TensorMap)] == boxes


@pytest.mark.parametrize(("columns", "largest"), [(4096, True), (4088, False)])
def test_the_largest_tile_relays_only_rows_that_need_no_mask(columns, largest):
    source = plan_of("add_norm", BF16, (32768, 1024, columns)).launches[-1].kernel.source
    assert ("SLABS = 2, WIDTH = 192" in source and "RELAYED = true" in source) == largest


def test_a_mask_is_not_left_to_the_portable_loop_on_hopper():
    assert roles(plan_of("saved_relu", BF16, (8192, 59, 512))) == ["pack", "pack", "linear"]


@pytest.mark.parametrize(
    ("shape", "first"), [((8192, 2048, 512), [True, False]), ((128, 16384, 16384), [False, False])], ids=str
)
def test_one_wave_lets_go_of_its_operands_unless_memory_limits_it(shape, first):
    assert evicted_first(plan_of("gelu", BF16, shape)) == first


@pytest.mark.parametrize(("depth", "first"), [(8192, True), (2048, False)])
def test_two_waves_let_go_of_operands_that_overflow_the_cache(depth, first):
    assert evicted_first(plan_of("gelu", BF16, (4096, depth, 2048), Tiling(1, 256))) == [first, first]


@pytest.mark.parametrize(
    ("name", "shape", "recalled"),
    [
        ("softmax", (700, 4000, 7000), True),
        ("softmax", (700, 400, 7000), False),
        ("softmax", (700, 4000, 7001), False),
        ("softmax", (7000, 4000, 7000), False),
        ("gelu", (700, 4000, 7000), False),
    ],
    ids=str,
)
def test_the_first_of_two_long_waves_is_recalled_for_a_sweep(name, shape, recalled):
    (source,) = (x.kernel.source for x in plan_of(name, BF16, shape, PINGPONG).launches if "linear" in x.kernel.name)
    assert bool(re.search(r"&v\d+_out\);", source)) == recalled


@pytest.mark.parametrize(("tiles", "ctas"), [(100, 100), (157, 132), (256, 128), (260, 130), (128 * 40, 132)])
def test_a_few_multiprocessors_idle_if_that_evens_out_the_waves(tiles, ctas):
    assert plan_of("gelu", BF16, (128 * tiles, 512, 256), Tiling(1, 256)).launches[0].ctas == ctas


@pytest.mark.parametrize("tokens", [4096, 8192])
def test_a_small_weights_gradient_does_not_divide_its_depth(tokens):
    assert plan_of("bare", BF16, (768, tokens, 768), layout="crr").launches[-1].cluster == 1


def test_every_helped_case_has_jobs():
    for case in (case for case in CASES if case.tiling and case.tiling.helped):
        program, inputs = case.build("meta")
        choice = choose(*with_sums(program, [*map(Layout.of, inputs)], case.sizes), H100, case.tiling)
        assert choice.schedule.jobs.blocks, case


@pytest.mark.parametrize(
    ("name", "tiling", "bays", "patches", "depth"),
    [
        ("bare", PINGPONG, 5, 1, 2),
        ("gelu", PINGPONG, 4, 2, 2),
        ("saved_relu", PINGPONG, 4, 2, 2),
        ("gelu_backward", PINGPONG, 4, 1, 2),
        ("bare", COOPERATIVE, 4, 2, 2),
        ("gelu_backward", COOPERATIVE, 3, 2, 2),
    ],
    ids=str,
)
def test_a_patch_is_given_up_only_for_a_bay_that_counts(name, tiling, bays, patches, depth):
    source = plan_of(name, BF16, (4096, 768, 3072), tiling).launches[0].kernel.source
    assert f"BAYS = {bays}," in source and f"STORE_PATCHES = {patches};" in source
    assert f"STREAM_DEPTH = {depth};" in source


@pytest.mark.parametrize(("name", "stores", "depth"), [("add_norm", 3, 3), ("modulated_norm", 1, 2)])
def test_streams_and_stores_share_their_patches_only_if_the_first_pass_stores_nothing(name, stores, depth):
    source = (
        plan_of(name, BF16, (4096, 768, 768), replace(PINGPONG, row_ctas=4, relayed=True)).launches[-1].kernel.source
    )
    assert f"PATCHES = 3, STORE_PATCHES = {stores};" in source and f"STREAM_DEPTH = {depth};" in source


@pytest.mark.parametrize(
    ("name", "columns", "row_ctas", "edges", "spare"),
    [
        ("logsumexp", 768, 0, "0", False),
        ("logsumexp", 704, 0, "RIGHT_EDGE", False),
        ("contrastive", 768, 0, "BOTTOM_EDGE", False),
        ("contrastive", 700, 0, "BOTTOM_EDGE | RIGHT_EDGE", False),
        ("softmax", 704, 4, "0, true", True),
        ("softmax", 700, 4, "RIGHT_EDGE, true", False),
    ],
)
def test_only_the_edges_that_cut_a_reduction_are_masked(name, columns, row_ctas, edges, spare):
    source = plan_of(name, BF16, (4096, 768, columns), replace(PINGPONG, row_ctas=row_ctas)).launches[0].kernel.source
    assert f"each_strip<{edges}>" in source and ("SPARE_STRIPS = true" in source) == spare


def test_a_second_pass_in_registers_recomputes_nothing():
    def capped_softmax(b):
        return [b.softmax(b.op("mul", b.op("tanh", cast(b.linear(), F32)), 3.0), ROW)]

    (launch,) = plan_of(capped_softmax, BF16, (4096, 768, 768), replace(PINGPONG, row_ctas=4)).launches
    assert launch.kernel.source.count("hyperbolic_tangent(") == 1


def test_a_kept_tile_that_a_sweep_also_reads_is_stored_in_its_narrowest_form():
    def centered(b):
        x = b.linear()
        y = pointwise("sub", pointwise("mul", x, b.input(ROW, F32)), reduce("max", b.op("mul", x, 2.0), ROW))
        return [y, reduce("sum", y, COLUMN)]

    tiling = replace(PINGPONG, row_ctas=4)
    assert plan_of(centered, BF16, (4096, 768, 768), tiling).workspace_bytes < 4096 * 768 * 3


@pytest.mark.parametrize(
    ("shape", "layout", "band"),
    [
        ((3072, 8192, 768), "crr", 1),
        ((768, 8192, 3072), "crr", 6),
        ((128256, 4096, 2048), "crr", 1),
        ((32768, 1024, 4096), "rcr", 3),
        ((16384, 4096, 4096), "rcr", 8),
    ],
)
def test_a_band_is_low_where_a_wave_spans_the_product(shape, layout, band):
    program, inputs = Case("bare", BF16, shape, layout=layout).build("meta")
    assert choose(program, tuple(map(Layout.of, inputs)), H100).schedule.band == band


@pytest.mark.parametrize(("columns", "loops"), [(768, 0), (8192, 0), (65536, 2), (8191, 2)])
def test_a_row_that_fits_in_registers_is_read_once(columns, loops):
    source = plan_of("softmax", BF16, (1024, 64, columns), Tiling(1, 256, sweep_rows=True)).launches[-1].kernel.source
    assert source.count("ROLLED while") == loops and source.count(".load(") == max(1, 2 * loops)


@pytest.mark.parametrize("layout", ["rcr", "rrr", "crr", "ccr"])
def test_aligned_half_precision_operands_are_read_in_place(layout):
    assert plan_of("gelu", BF16, (4096, 1024, 4096), layout=layout).workspace_bytes == 0


@pytest.mark.parametrize(("batch", "copies"), [("bb-", 8), ("b--", 1), ("be-", 1)])
def test_a_shared_operand_is_split_once(batch, copies):
    plan = plan_of("gelu", F32, (256, 512, 384), Tiling(1, 128), samples=8, batch=batch)
    assert plan.workspace_bytes == copies * 2 * 512 * 384 * 4


def test_a_reduction_of_many_samples_stores_no_tile():
    assert plan_of("sum_of_maxima", BF16, (2048, 128, 180), samples=2048, batch="-b-").workspace_bytes < 40 * MIB


def test_the_number_of_samples_is_not_in_the_source():
    plans = [plan_of("gelu", BF16, (200, 72, 200), Tiling(1, 128), samples=samples) for samples in (2, 3, 1000)]
    assert len({launch.kernel for plan in plans for launch in plan.launches}) == 1


def test_too_many_samples_are_declined_and_none_is_an_empty_call():
    with pytest.raises(ProgramError, match="2\\^40 elements"):
        plan_of("gelu", BF16, (1, 8, 8), samples=2**31)
    assert is_empty([Layout.of(torch.empty(0, 8, 8)), Layout.of(torch.empty(8, 8))], (8, 8, 0))


def test_batch_sizes_share_a_few_kernels():
    sizes = [*range(1, 200, 7), *range(200, 20000, 397)]
    plans = [plan_of("logsumexp", BF16, (m, 1024, 4096)) for m in sizes]
    assert len({launch.kernel for plan in plans for launch in plan.launches}) <= 16


def test_dimensions_past_the_limit_are_declined():
    with pytest.raises(ProgramError, match="dimensions up to"):
        pays(Case("gelu", BF16, (2**31, 8, 8)))


def test_what_pays():
    assert pays(Case("gelu", BF16, (16384, 768, 3072)))
    assert pays(Case("bare", F32, (4096, 4096, 4096)))
    assert not pays(Case("bare", BF16, (4096, 4096, 4096)))
    assert not pays(Case("bare", F32, (4096, 4096, 4096), precision="tf32"))
    assert pays(Case("softmax", F32, (1024, 8192, 8192), precision="tf32"))  # long enough to hide the host's time


def test_a_tile_that_inductor_would_not_store_earns_no_credit():
    case = Case("saved_gelu", BF16, (16384, 768, 3072))
    assert pays(case)
    assert not pays(case, absorbed=True)


def test_an_unmeasured_gpu_takes_only_wide_margins():
    assert pays(Case("bare", F32, (4096, 4096, 4096)), A100)
    assert not pays(Case("bare", F32, (4096, 4096, 4096)), RTX_4090)  # its float32 is as fast as its TF32
    assert not pays(Case("gelu", torch.bfloat16, (16384, 2048, 3072)), A100)
    assert pays(Case("algebra", BF16, (2048, 8192, 8192)), RTX_4090)


def test_a_kernel_reads_early_only_the_inputs_of_a_plan_that_has_begun():
    early = 0
    for case in CASES:
        for number, launch in enumerate(case.plan(*case.build("meta")).launches):
            if "finish" not in launch.kernel.name:
                continue
            before, wait, after = launch.kernel.source.partition("\n  follow_previous_kernel();")
            assert wait and "load_early" not in after
            assert not re.search(r"\.(load|store|merge)[<(]", before)
            assert number or "load_early" not in before
            early += "load_early" in before
    assert early


@pytest.mark.parametrize(("k", "promotion"), [(1024, "256B"), (1000, "128B")])
def test_rows_that_straddle_lines_are_multicast_and_fill_single_lines(k, promotion):
    (launch,) = plan_of("gelu", BF16, (4096, k, 1024)).launches
    assert launch.arguments[1].promotion.endswith(promotion)
    assert k == 1024 or launch.cluster == 2


def test_a_mask_is_stored_through_patches():
    (launch,) = plan_of("saved_relu", BF16, (20000, 1024, 1000)).launches
    assert "store_patch<bool>" in launch.kernel.source and "store_direct" not in launch.kernel.source


@pytest.mark.parametrize(
    "case",
    [
        Case("add_norm", BF16, (12608, 1000, 384)),
        Case("add_norm", BF16, (20000, 3584, 192)),
        Case("autocast_norm", BF16, (20000, 1000, 256)),
        Case("autocast_residual", BF16, (19376, 1144, 3512)),
    ],
    ids=str,
)
def test_narrow_and_misaligned_regions_do_not_pay(case):
    assert not pays(case)


@pytest.mark.parametrize("case", [Case("stacked", BF16, (18800, 1024, 46)), Case("stacked", F32, (18800, 4096, 256))])
def test_a_sweep_down_long_columns_does_not_pay(case):
    assert not pays(case)
    assert pays(replace(case, program="softmax"))
