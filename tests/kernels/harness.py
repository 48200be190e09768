"""Makes a Program's inputs in a chosen layout, and holds the kernels' results against the reference."""

from dataclasses import dataclass, replace

import torch
from torch.overrides import TorchFunctionMode

from fxfuse.debug.numerics import check_numerics
from fxfuse.debug.verify import fault_in
from fxfuse.ir import reference
from fxfuse.ir.extent import LEFT, RIGHT, ROW
from fxfuse.kernels.planner import plan
from fxfuse.kernels.schedule.tiling import Tiling
from fxfuse.kernels.target import H100, Layout
from tests.kernels.programs import build

ALLOWANCE = {torch.float32: 2**-19, torch.bfloat16: 2**-7, torch.float16: 2**-10}
_ROLES = {LEFT: 0, RIGHT: 1}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Poison(TorchFunctionMode):
    """Fills uninitialised tensors with one byte. Left alone, the allocator may hand back an earlier right answer."""

    def __init__(self, byte):
        super().__init__()
        self.byte, self.addresses = byte, set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.empty, torch.empty_strided):
            result.untyped_storage().fill_(self.byte)
            self.addresses.add(result.data_ptr())
        return result


def run_poisoned(executable, inputs, rows=None):
    """Runs with the outputs, the workspace and shared memory full of ones, which is NaN in every float, then of zeros.

    One poison would not do: it is the right answer wherever a NaN or a True is due. Only so many `rows` count.
    """
    runs = []
    for byte in (0xFF, 0x00):
        if inputs[0].is_cuda:  # cuBLAS leaves its operands in the shared memory of every multiprocessor
            square = torch.full((2048, 4096), byte, dtype=torch.uint8, device="cuda").view(torch.bfloat16)
            torch.mm(square, square)
        with _Poison(byte) as poison:
            runs.append(executable(inputs))
        assert all(output.data_ptr() in poison.addresses for output in runs[-1]), "an output escaped the poison"
        runs[-1] = [output[:rows] for output in runs[-1]]
    for number, pair in enumerate(zip(*runs, strict=True)):
        first, second = (output.view(_BITS[output.itemsize]) for output in pair)
        places = (first != second).nonzero()
        assert not len(places), (
            f"output {number} differs between two runs in {len(places)} elements, first at {places[0].tolist()}: "
            "they are unwritten, made from unwritten memory, or raced for"
        )
    return runs[0]


@dataclass(frozen=True)
class Case:
    """`layout` has a letter for the left operand, the right one and the other inputs: r for row-major,
    c for column-major, and o for rows that start one element off alignment.

    With `samples`, `batch` has a letter for the same three: - if the samples share a 2-D tensor, b if they follow one
    another, p if their rows are interleaved, u if they lie an odd distance apart, and e if one tensor is expanded to
    all. With h, only the inputs at even positions are batched.

    With `ends`, the Program is routed, and those are the ends of the experts' rows. `live` has what a live
    Program's count is of, and the count.
    """

    program: object
    dtype: torch.dtype
    shape: tuple[int, int, int]  # M, K, N
    tiling: Tiling | None = None
    layout: str = "rcr"
    precision: str | None = None
    samples: int | None = None
    batch: str = "bbb"
    operands: tuple = (None, None)  # the dtypes of the left and the right ones, if they have eight bits
    ends: tuple[int, ...] = ()
    live: tuple = (None, None)

    def __str__(self):
        name = getattr(self.program, "__name__", self.program)
        parts = (name, self.precision or str(self.dtype)[6:], "x".join(map(str, self.shape)), self.layout, self.tiling)
        parts += (self.samples and f"batch {self.samples} {self.batch}", *self.operands)
        parts += (
            self.ends and f"{len(self.ends)} experts to {self.ends[-1]}",
            self.live[0] and "live {} {}".format(*self.live),
        )
        return "-".join(str(part).replace(" ", "_") for part in parts if part)

    @property
    def sizes(self):
        return (self.shape[0], self.shape[2], self.samples)[: 3 if self.samples else 2]

    @property
    def needs_hopper(self):
        return any(self.operands) or self.precision == "promoted" or bool(self.ends or self.live[0])

    def build(self, device, exact=True):
        """With `exact`, floats are multiples of 1/8: every product is exact, so even an argmax has one right answer."""
        program, values = build(
            self.program, self.dtype, self.precision, batched=self._is_batched, operands=self.operands
        )
        torch.manual_seed(0)
        inputs = [self._input(value, self._depth(program, value), device, exact) for value in values]
        last = self.live[1:] if self.live[0] else self.ends
        inputs += [torch.tensor([last], dtype=torch.int32, device=device)] if last else []
        return replace(program, routed=bool(self.ends), live=self.live[0]), inputs

    def plan(self, program, inputs, gpu=H100):
        tiling = self.tiling if gpu.hopper else None  # another GPU takes the planner's choice of portable tiling
        return plan(program, [Layout.of(each) for each in inputs], self.sizes, gpu, tiling)

    def executable(self, program, inputs):
        from fxfuse.runtime.device import gpu_of
        from fxfuse.runtime.executable import Pending

        return Pending(program, self.plan(program, inputs, gpu_of(0)), self.sizes, 0).result()

    def check(self, exact=True, change=lambda inputs: None, allowance=None, device="cuda"):
        """Each element's range catches a local fault, and the norm a loss of precision that stays within the ranges."""
        program, inputs = self.build(device, exact)
        change(inputs)
        executable, (program, plain, sizes) = self.executable(program, inputs), program.live_part(inputs, self.sizes)
        got, inputs = run_poisoned(executable, inputs, sizes[0] if self.live[0] else None), plain
        # Sums on the grid are exact even in fp8, whose own bound is far wider.
        held = replace(program, precision="native") if self.operands[0] else program
        fault = fault_in(held, inputs, sizes, got)
        assert fault is None, fault
        wanted = reference.run(program, inputs, sizes)
        truths = reference.evaluate(program, inputs, sizes, exact=True)
        for ours, theirs, truth in zip(*map(program.outputs_in, (got, wanted)), truths, strict=True):
            check_numerics(ours, theirs, truth, allowance=allowance or ALLOWANCE[self.dtype])
        return got

    def _is_batched(self, extent, position):
        spacing = self.batch[_ROLES.get(extent, 2)]
        return bool(self.samples) and spacing != "-" and (spacing != "h" or position % 2 == 0)

    def _depth(self, program, operand):
        """The further terms of a sum are shorter than a block of K, longer than one, and the shortest aligned."""
        depths = (self.shape[1], 16, 136, 8)
        found = (
            depth for dot in program.products for depth, term in zip(depths, dot.terms, strict=False) if operand in term
        )
        return next(found, self.shape[1])

    def _input(self, value, k, device, exact):
        m, _, n = self.shape
        shape = {LEFT: (m, k), RIGHT: (k, n)}.get(value.extent) or value.shape(m, n)
        role = _ROLES.get(value.extent, 2)
        count = self.samples if value.batched else len(self.ends) * (value.extent == RIGHT)
        order, spacing = self.layout[role], self.batch[role] if count else "-"
        rows, columns = shape[::-1] if order == "c" else shape
        copies, pitch = 1 if spacing in "-e" else count, columns + (order == "o")
        strides = (pitch, copies * pitch, 1) if spacing == "p" else (rows * pitch + (spacing == "u"), pitch, 1)
        tensor = torch.empty_strided((copies, rows, pitch), strides, dtype=value.dtype, device=device)[..., -columns:]
        tensor = tensor.mT if order == "c" else tensor
        if value.dtype == torch.int64:
            tensor.random_(n if value.extent == ROW else m)
        elif value.dtype == torch.bool:
            tensor.random_(2)
        elif value.dtype in self.operands:
            tensor.copy_(torch.randint(-4, 5, tensor.shape, device=device) / (8 if tensor.is_floating_point() else 1))
        elif exact:
            tensor.random_(-4, 5).div_(8)
        else:
            tensor.normal_(std=k**-0.5 if value.extent == RIGHT else 1)
        return tensor.expand(count, -1, -1) if count else tensor[0]
