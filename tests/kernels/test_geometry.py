"""The order of tiles: the real headers, compiled for the host by walk.cpp, on the arguments that the planner makes."""

import collections
import itertools
import random
import re
import struct
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import fxfuse.kernels
from fxfuse.kernels.cost.choice import matmul_of
from fxfuse.kernels.plan import Launch, divisor, round_up
from fxfuse.kernels.planner import tilings
from fxfuse.kernels.schedule.tiling import Schedule
from fxfuse.kernels.target import H100, Layout
from tests.kernels.cases import BF16, CASES, F32
from tests.kernels.harness import Case

HEADERS = Path(fxfuse.kernels.__file__).with_name("csrc")


@dataclass(frozen=True)
class Matmul:
    case: Case
    launch: Launch
    routing: bytes = b""  # what follows the Problem on walk.cpp's input

    @property
    def tiling(self):
        """As it stands in the kernel's source."""
        return re.search(r"struct Tiling \{.*?\};", self.launch.kernel.source, re.DOTALL).group()

    def arguments(self, cuda_type):
        types = re.findall(r"__grid_constant__ (?:Batched<)?(\w+)", self.launch.kernel.source)
        return [each for kind, each in zip(types, self.launch.arguments, strict=True) if kind == cuda_type]


def drawn():
    """Row reductions at any size and tiling. With few multiprocessors a warpgroup takes many tiles."""
    draw = random.Random(0)
    for number in range(200):
        shape = (
            draw.randint(1, draw.choice([100, 6000])),
            draw.choice([520, 2600]),
            draw.randint(1, draw.choice([1500, 30000])),
        )
        case = Case("logsumexp", draw.choice([BF16, F32]), shape, layout=draw.choice(["rcr", "rcr", "oor"]))
        if number >= 150:
            shape, batch = (shape[0] // 4 + 1, *shape[1:]), draw.choice(["bb-", "b--", "-b-"])
            case = replace(case, shape=shape, samples=draw.randint(2, 7), batch=batch)
        gpu = replace(H100, multiprocessors=draw.choice([132, 114, 16]))
        program, inputs = case.build("meta")
        yield replace(case, tiling=draw.choice(tilings(program, [*map(Layout.of, inputs)], case.sizes, gpu))), gpu


@pytest.fixture(scope="module")
def matmuls():
    found = []
    for case, gpu in [*((case, H100) for case in CASES if case.tiling and not (case.ends or case.live[0])), *drawn()]:
        for launch in case.plan(*case.build("meta"), gpu).launches:
            if launch.kernel.name.startswith("fxfuse_linear"):
                found.append(Matmul(case, launch))
                if 0 < launch.crew < launch.ctas:  # the runtime may launch fewer clusters
                    found.append(Matmul(case, replace(launch, ctas=launch.ctas - launch.crew)))
    return found


def drawn_routings():
    """Even and skewed ones, some of which leave rows over, and ends that are any integers at all."""
    draw = random.Random(0)
    for _ in range(60):
        m, experts = draw.randint(1, draw.choice([40, 9000])), draw.choice([1, 8, 256])
        ends = sorted(int(m * draw.random() ** draw.choice([1, 9])) for _ in range(experts))
        ends = draw.choice([ends, [*ends[1:], m], [draw.randint(-m, 2 * m) for _ in ends]])
        program, n = draw.choice([("swiglu", 8 * draw.randint(1, 300)), ("logsumexp", draw.randint(1, 9000))])
        case = Case(program, BF16, (m, draw.choice([64, 520]), n), ends=tuple(ends))
        gpu, (program, inputs) = replace(H100, multiprocessors=draw.choice([132, 16])), case.build("meta")
        yield replace(case, tiling=draw.choice(tilings(program, [*map(Layout.of, inputs)], case.sizes, gpu))), gpu


@pytest.fixture(scope="module")
def routed():
    found = []
    for case, gpu in [*((case, H100) for case in CASES if case.tiling and case.ends), *drawn_routings()]:
        program, inputs = case.build("meta")
        plan = case.plan(program, inputs, gpu)
        schedule = Schedule(case.tiling, matmul_of(program, [*map(Layout.of, inputs)]), gpu)
        listing, launch = (x for x in plan.launches if x.kernel.name.startswith(("fxfuse_routes", "fxfuse_linear")))
        numbers = (*listing.arguments[-1].fields, *case.ends, min(schedule.most_routes, listing.ctas * listing.threads))
        found.append(Matmul(case, launch, struct.pack(f"{len(numbers)}i", *numbers)))
    return found


class Host:
    def __init__(self, folder, matmuls):
        self.binary, self.tilings = folder / "walk", sorted({each.tiling for each in matmuls})
        lines = [f"namespace t{number} {{ {text} }}" for number, text in enumerate(self.tilings)]
        walks = ", ".join(f"{{walk<Geometry<t{n}::Tiling>>, cover<Geometry<t{n}::Tiling>>}}" for n in range(len(lines)))
        (folder / "tilings.h").write_text("\n".join([*lines, f"Walk* const WALKS[][2] = {{{walks}}};"]))
        source = Path(__file__).with_name("walk.cpp")
        subprocess.run(["g++", "-std=c++17", f"-I{HEADERS}", f"-I{folder}", source, "-o", self.binary], check=True)

    def run(self, data, *words):
        ran = subprocess.run([self.binary, *map(str, words)], input=data, capture_output=True, check=True, timeout=60)
        return [tuple(map(int, line.split())) for line in ran.stdout.splitlines()]

    def walk(self, matmul, *words):
        (problem,), launch = matmul.arguments("Problem"), matmul.launch
        data = struct.pack(problem.format, *problem.fields) + matmul.routing
        return self.run(data, self.tilings.index(matmul.tiling), launch.ctas, launch.cluster, *words)

    def parts(self, matmul):
        """The warpgroup, sample, first row and first column of each part. A cluster's tile may hang over the edge."""
        parts, (m, n, *_) = self.walk(matmul), matmul.case.sizes
        return [part[:4] for part in parts if part[2] < m and part[3] < n]


@pytest.fixture(scope="module")
def host(tmp_path_factory, matmuls, routed):
    return Host(tmp_path_factory.mktemp("walk"), matmuls + routed)


def test_every_tile_is_visited_exactly_once(host, matmuls):
    for matmul in matmuls:
        (m, n, *_), (rows, columns) = matmul.case.sizes, matmul.case.tiling.warpgroup_shape
        visited = sorted(part[1:] for part in host.parts(matmul))
        samples = range(matmul.case.samples or 1)
        once = visited == list(itertools.product(samples, range(0, m, rows), range(0, n, columns)))
        assert once, str(matmul.case)


def test_the_parts_of_a_tile_cover_k_once_and_helpers_start_before_their_owner(host, matmuls):
    helped = 0
    for matmul in (each for each in matmuls if each.case.tiling.helped or each.case.tiling.k_ctas > 1):
        blocks, parts = matmul.arguments("Problem")[0].fields[6], sorted(host.walk(matmul, "k"))
        for _, group in itertools.groupby(parts, lambda part: part[:3]):
            *_, firsts, ends, ctas, jobs = zip(*group, strict=True)
            assert (*firsts, blocks) == (0, *ends) and all(map(int.__lt__, firsts, ends)), str(matmul.case)
            if matmul.case.tiling.helped and len(ctas) > 1:
                helped += 1
                assert ctas[0] > max(ctas[1:]) and jobs[0] == jobs[1], str(matmul.case)
    assert helped


def test_tiles_that_share_a_slot_belong_to_one_warpgroup_and_come_in_rising_order(host, matmuls, routed):
    """The warpgroup carries the slot's state from one to the next, with no lock; see TileReduction."""
    shared = 0
    for matmul in matmuls + routed:
        if matmul.case.program != "logsumexp" or matmul.case.tiling.row_ctas:
            continue
        (partials,), width = matmul.arguments("Partials"), matmul.case.tiling.warpgroup_shape[1]
        _, slots, *_ = partials.fields
        done = {}
        for warpgroup, sample, row, column in host.parts(matmul):
            if column >= slots * width:
                shared += 1
                assert done.get((sample, row, column - slots * width)) == warpgroup, str(matmul.case)
            done[sample, row, column] = warpgroup
    assert shared


def test_each_row_is_stored_once_and_by_its_own_expert(host, routed):
    for matmul in routed:
        (m, n), (rows, columns) = matmul.case.sizes, matmul.case.tiling.warpgroup_shape
        borders = [*itertools.accumulate((min(end, m) for end in matmul.case.ends), max, initial=0), m]
        wanted = [
            (expert, row, column, end)
            for expert, (first, end) in enumerate(itertools.pairwise(borders))
            for row, column in itertools.product(range(first, end, rows), range(0, n, columns))
        ]
        assert sorted(part[1:5] for part in host.walk(matmul) if part[2] < part[4]) == wanted, str(matmul.case)


def test_a_warpgroup_finds_its_blocks_where_the_producer_put_them_and_rows_left_over_load_nothing(host, routed):
    left_over = 0
    for matmul in routed:
        case, loaded, counts = matmul.case, {}, collections.Counter()
        for expert, row, column, first, end, cta, _ in host.walk(matmul, "k"):
            loaded[cta, counts[cta]] = (expert, row, column, end - first)
            counts[cta] += end - first
        parts = host.walk(matmul)
        assert len(parts) == len(loaded) * case.tiling.warpgroups, str(case)
        for warpgroup, expert, row, column, _, blocks, before in parts:
            row -= warpgroup % case.tiling.warpgroups * case.tiling.i
            spare = expert == len(case.ends)
            left_over += spare
            beyond = (0, case.shape[0], round_up(case.shape[2], 64))
            wanted = (*(beyond if spare else (expert, row, column)), blocks)
            assert loaded[warpgroup // 2, before] == wanted, str(case)
            assert blocks == (1 if spare else matmul.arguments("Problem")[0].fields[6]), str(case)
    assert left_over


def test_a_divisor_divides(host):
    draw = random.Random(0)
    divisors = [1, 2, 3, 7, 2**16, 2**31 - 1, *(draw.randint(1, 10**6) for _ in range(200))]
    pairs = [(n, by) for by in divisors for n in (0, by - 1, by, 2**31 - 1, draw.randrange(2**31))]
    data = b"".join(struct.pack("4I", n, *divisor(by)) for n, by in pairs)
    assert host.run(data, "divide") == [divmod(n, by) for n, by in pairs]
