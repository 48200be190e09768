"""`verify=True`: an operator that runs a region, and then holds each element of its results against the reference."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, unquote

import torch
from torch import Tensor

from fxfuse.debug.bounds import output_ranges
from fxfuse.failure import VerificationError, warn_once
from fxfuse.ir import reference
from fxfuse.ir.program import Program, parse
from fxfuse.kernels.target import Layout, is_empty
from fxfuse.runtime import op, settings

log = logging.getLogger(__name__)

_SCRIPT = '''\
"""Runs one fxfuse region on the inputs on which it failed verification. Exits with 1 while it still fails."""

import sys
from pathlib import Path

import torch

from fxfuse.debug.verify import fault_in
from fxfuse.ir.program import parse

REGION = {region!r}
PROGRAM = """
{program}
"""
SIZES = {sizes}

torch.backends.cuda.matmul.fp32_precision = {mode!r}
inputs = torch.load(Path(__file__).with_name("inputs.pt"), map_location={device!r})
outputs = torch.ops.fxfuse.{name}(inputs, SIZES, PROGRAM)
if fault := fault_in(parse(PROGRAM), inputs, SIZES, outputs):
    sys.exit(f"{{REGION}}: {{fault}}")
print(f"{{REGION}}: the results are right")
'''


def fault_in(program: Program, inputs: Sequence[Tensor], sizes: Sequence[int], outputs: Sequence[Tensor]) -> str | None:
    """Describes the first output with an element that rounding cannot explain, if there is one."""
    program, inputs, sizes = program.live_part(inputs, sizes)
    if is_empty([*map(Layout.of, inputs)], sizes):
        return None
    outputs = program.outputs_in(outputs)
    firsts: dict[int, str] = {}
    counts = [0] * len(outputs)
    with torch.no_grad():
        for number, part, bounds in output_ranges(program, inputs, sizes):
            got = outputs[number][part]
            wrong = bounds.excludes(got)
            counts[number] += int(wrong.sum())
            if counts[number] and number not in firsts:
                first = tuple(map(int, torch.unravel_index(wrong.flatten().byte().argmax(), got.shape)))
                value, low, high = (float(tensor[first]) for tensor in (got, *bounds))
                place = [*(axis.start + i for axis, i in zip(part, first, strict=False)), first[-1]]
                firsts[number] = f"at {place} it is {value:.8g}, and the reference allows {low:.8g} to {high:.8g}"
    if not firsts:
        return None
    number = min(firsts)
    name, total = program.names[program.results[number]], outputs[number].numel()
    return f"output {number} ({name}) is off in {counts[number]} of {total} elements: {firsts[number]}"


def arguments(operator: object, region: str, folder: str | None) -> tuple[str, str, str]:
    """What `verified` takes after the Program. Inductor quotes these in its code, so the user's text is encoded."""
    name = str(operator).split(".")[1]
    return name, quote(region), encoded(folder)


def encoded(folder: str | None) -> str:
    return quote(folder or "", errors="surrogateescape")


def _run(
    inputs: Sequence[Tensor], sizes: Sequence[int], program: str, name: str, region: str, folder: str
) -> list[Tensor]:
    outputs = op.IMPLEMENTATIONS[name](inputs, sizes, program)
    if inputs[0].is_cuda and torch.cuda.is_current_stream_capturing():
        warn_once("calls inside a CUDA graph are not verified, because the check has to wait for the device")
        return outputs
    if (current := settings.at_call(parse(program), inputs)) is None:  # no kernel of ours ran
        return outputs
    region = unquote(region)
    try:
        fault = fault_in(current, inputs, sizes, outputs)
    except torch.OutOfMemoryError:
        warn_once(f"{region} is not verified, because its float64 reference does not fit in memory")
        return outputs
    if fault is None:
        log.debug("verified %s", region)
        return outputs
    mode, device = "tf32" if current.precision == "tf32" else "ieee", inputs[0].device.type
    script = _SCRIPT.format(region=region, program=current, sizes=list(sizes), mode=mode, device=device, name=name)
    raise VerificationError(f"{region}\n{fault}\n{_save(script, inputs, unquote(folder, errors='surrogateescape'))}")


def _save(script: str, inputs: Sequence[Tensor], folder: str) -> str:
    """Returns the sentence that tells the user where the script is."""
    try:
        parent = Path(folder or tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        home = Path(tempfile.mkdtemp(prefix="fxfuse-repro-", dir=parent))
        # Whole storages are saved, so strides and alignment survive, and with them the choice of kernel.
        torch.save([tensor.detach() for tensor in inputs], home / "inputs.pt")
        (home / "repro.py").write_text(script, encoding="utf-8")
    except (OSError, RuntimeError) as error:  # torch.save raises RuntimeError when the disk is full
        return f"A script that reproduces this could not be saved: {error}"
    return f"To reproduce: python {home / 'repro.py'}"


def _allocate(inputs: Sequence[Tensor], sizes: Sequence[int], program: str, *_: object) -> list[Tensor]:
    return reference.allocate(parse(program), sizes, inputs[0].device)


_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define(
    "verified(Tensor[] inputs, SymInt[] sizes, str program, str name, str region, str folder) -> Tensor[]",
    tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag),
)
_library.impl("verified", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fxfuse::verified", _allocate, lib=_library)

verified = torch.ops.fxfuse.verified.default
