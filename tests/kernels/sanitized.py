"""Runs every schedule on ragged shapes, for compute-sanitizer to watch.

The Plans are made for a GPU of eight multiprocessors, so that a small product still gives each CTA several tiles.
With the arguments `first step`, it runs that share of them.
"""

import sys
from dataclasses import replace

import torch

from fxfuse.kernels.plan import round_up
from fxfuse.kernels.target import H100
from tests.kernels.cases import CASES
from tests.kernels.programs import COLUMN_MULTIPLE


def _cases():
    """One case for each tiling and dtype, batched, routed and neither, and each Program in both orientations."""
    seen = set()
    for case in CASES:
        swapped, divided = bool(case.tiling and case.tiling.swapped), (bool(case.samples), case.ends, case.live[0])
        kinds = {(case.tiling, case.dtype.itemsize, divided, case.needs_hopper, case.operands), (case.program, swapped)}
        if not kinds <= seen:
            seen |= kinds
            yield case


def launches(first=0, step=1):
    """The Program, Plan, sizes and inputs of a share of the cases, at small shapes."""
    for case in list(_cases())[first::step]:
        m, k, n = case.shape
        samples = case.samples and min(case.samples, 5)
        whole_rows = case.tiling and case.tiling.row_ctas
        n = n if n < 2001 or whole_rows else round_up(1056, COLUMN_MULTIPLE.get(case.program, 1))
        gpu = replace(H100, multiprocessors=max(8, case.tiling.cluster if whole_rows else 0))
        small = replace(case, shape=(min(m, 601), k, n), samples=samples)
        program, inputs = small.build("cuda" if torch.cuda.is_available() else "meta")
        program.check_inputs(inputs, small.sizes)  # as the executor does, since the kernels trust the Program
        yield program, small.plan(program, inputs, gpu), small.sizes, inputs


if __name__ == "__main__":
    from fxfuse.runtime.executable import Pending

    share = launches(*map(int, sys.argv[1:]))
    calls = [(plan, Pending(program, plan, sizes, 0), inputs) for program, plan, sizes, inputs in share]
    for plan, pending, inputs in calls:
        print(*(launch.kernel.name for launch in plan.launches), flush=True)  # so that a hang shows where it is
        pending.result()(inputs)
        torch.cuda.synchronize()
    print(f"ran {len(calls)} plans")
