"""Program + layouts + GPU -> Plan."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fxfuse.ir.extent import COLUMN, ROW, TILE
from fxfuse.ir.program import Output, Program
from fxfuse.ir.value import Value, ancestry, cast, expand
from fxfuse.kernels.codegen.fold import fold_launches
from fxfuse.kernels.codegen.gemm import gemm_launches
from fxfuse.kernels.codegen.ledger import Ledger
from fxfuse.kernels.codegen.sweep import sweep_launch
from fxfuse.kernels.cost.choice import check_limits, choose, ranked
from fxfuse.kernels.plan import Address, Launch, Plan, View, Workspace, output_view
from fxfuse.kernels.schedule.lowering import ONE, lower, row_sums, summing_rows, with_sums
from fxfuse.kernels.schedule.stages import cut
from fxfuse.kernels.schedule.tiling import Tiling
from fxfuse.kernels.target import Gpu, Layout


def plan(
    program: Program, layouts: Sequence[Layout], sizes: Sequence[int], gpu: Gpu, tiling: Tiling | None = None
) -> Plan:
    """The launches of one call, whose sizes are all positive. `tiling` overrules the cost model's choice."""
    check_limits(program, layouts, sizes)
    inputs = [View(Address(number), layout) for number, layout in enumerate(layouts)]
    placed = zip(program.outputs, program.places, strict=True)
    outputs = [output_view(output, len(inputs) + place, sizes) for output, place in placed]
    planner = _Planner(gpu, Workspace(len(inputs) + len(set(program.places))), tiling)
    planner.run(program, inputs, outputs, sizes)
    return Plan(tuple(planner.launches), planner.workspace.bytes)


def tilings(program: Program, layouts: Sequence[Layout], sizes: Sequence[int], gpu: Gpu) -> list[Tiling]:
    """What `plan` may be given, with the cost model's favourite first. A Program with no matmul has none."""
    lowered, extended = with_sums(program, layouts, sizes)
    return [choice.schedule.tiling for choice in ranked(lowered, extended, gpu)] if lowered.products else []


def _sweeps_alike(program: Program, left: Layout, sizes: Sequence[int]) -> bool:
    """Whether a sweep writes rows as long as the left operand's, and so can sum those in the same kernel."""
    writes_tile = not program.products and any(value.extent == TILE for value in program.results)
    return writes_tile and left.shape[1] == sizes[1] and left.strides[1] == 1


class _Planner:
    def __init__(self, gpu: Gpu, workspace: Workspace, tiling: Tiling | None) -> None:
        self.gpu, self.workspace, self.tiling = gpu, workspace, tiling
        self.launches: list[Launch] = []

    def run(self, program: Program, inputs: Sequence[View], outputs: Sequence[View], sizes: Sequence[int]) -> None:
        program, sums = lower(program, len(inputs))
        inputs = list(inputs)
        weighing = {value.position for value in ancestry(sums) if value.op == "input"}  # other sums read these
        for value in sums:
            kept, vector = self._sum_one_operand(value, program.precision, inputs, sizes)
            if value.extent == ROW and len(inputs) not in weighing and _sweeps_alike(program, kept.layout, sizes):
                program = summing_rows(program, len(inputs), value.args[0])
                inputs.append(vector.transposed)
            else:
                total = self._matrix_vector(kept, vector)
                inputs.append(total if value.extent == ROW else total.transposed)
        if program.products:
            choice = choose(program, tuple(view.layout for view in inputs), self.gpu, self.tiling)
            ledger = Ledger(program, choice.stages, inputs, outputs, sizes, self.gpu, self.workspace)
            self.launches += gemm_launches(ledger, choice.schedule, choice.budget)
        else:
            ledger = Ledger(program, cut(program, 1), inputs, outputs, sizes, self.gpu, self.workspace)
        for sweep in ledger.stages.sweeps:
            self.launches.append(sweep_launch(ledger, sweep, follows=bool(self.launches)))

    def _sum_one_operand(
        self, value: Value, precision: str, inputs: Sequence[View], sizes: Sequence[int]
    ) -> tuple[View, View]:
        """Sums the operand that a `dot_sum`'s result lacks, in float32. What is left is a matrix times that vector."""
        left, right, weights = value.args
        kept, summed = inputs[left.position], inputs[right.position]
        if value.extent == COLUMN:
            kept, summed = summed.transposed, kept.transposed
        vector = None
        if weights is not ONE:
            vector = self.workspace.vector(summed.layout.shape[1], torch.float32)
            along = COLUMN if value.extent == ROW else ROW
            program = Program((Output(expand(cast(weights, torch.float32), along)),), precision)
            self.run(program, inputs, [vector if along == ROW else vector.transposed], sizes)
        return kept, self._matrix_vector(summed, vector)

    def _matrix_vector(self, matrix: View, vector: View | None) -> View:
        """[R,C] times [C,1], or times ones."""
        layout = matrix.layout
        result = self.workspace.vector(layout.shape[0], torch.float32)
        if layout.strides[0] < layout.strides[1]:
            self.launches += fold_launches(matrix.transposed, vector, result.transposed, self.gpu, self.workspace)
        else:
            program = Program((Output(row_sums(0, layout.dtype, 1 if vector else None)),))
            self.run(program, [matrix, vector.transposed] if vector else [matrix], [result], layout.shape)
        return result
