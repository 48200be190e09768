"""What users may have kept from commit 3d69aa2 still runs.

That commit wrote or ran each file in `saved/`. A failure here is a break for those users: mend fxfuse, not the file.
"""

import json
import runpy
from pathlib import Path

import pytest
import torch

from fxfuse.debug.verify import fault_in
from fxfuse.ir.program import parse
from fxfuse.kernels.planner import plan
from fxfuse.kernels.target import H100, Layout
from tests.compatibility.calls import M, N, digest, inputs_of

SAVED = Path(__file__).with_name("saved")
PROGRAMS = json.loads((SAVED / "programs.json").read_text())  # between them: every op, extent, dtype and precision


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_keeps_its_text_and_its_results(name):
    text, inputs = PROGRAMS[name]["text"], inputs_of(PROGRAMS[name]["text"])
    assert parse(text).line == text
    outputs = torch.ops.fxfuse.reference(inputs, [M, N], text)
    for output, (layout, mean) in zip(outputs, PROGRAMS[name]["results"], strict=True):
        assert digest(output) == (layout, pytest.approx(mean, rel=2e-3, abs=1e-3))
    assert plan(parse(text), [*map(Layout.of, inputs)], (M, N), H100).launches


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_on_the_kernels(name):
    text = PROGRAMS[name]["text"]
    inputs = [tensor.cuda() for tensor in inputs_of(text)]
    assert fault_in(parse(text), inputs, [M, N], torch.ops.fxfuse.fused(inputs, [M, N], text)) is None


@pytest.mark.parametrize("line", (SAVED / "schemas.txt").read_text().splitlines(), ids=lambda line: line.split("(")[0])
def test_an_operator_takes_the_arguments_that_it_took(line):
    old = torch._C.parse_schema(line)
    assert getattr(torch.ops.fxfuse, old.name.removeprefix("fxfuse::")).default._schema.is_backward_compatible_with(old)


def test_a_script_that_verify_saved(capsys, matmul_settings):
    matmul_settings(fp32_precision="ieee")  # the script sets it, and this puts it back
    runpy.run_path(str(SAVED / "repro.py"))
    assert "the results are right" in capsys.readouterr().out


def test_a_script_that_uses_the_public_api():
    runpy.run_path(str(SAVED / "public_api.py"))
