"""Model files for the commands, and a way to run an exported file with no GPU."""

import textwrap
from pathlib import Path

import torch

from fxfuse.cli import exporter
from fxfuse.cli.model_file import ModelFile
from fxfuse.export import writer
from fxfuse.ir import reference
from fxfuse.kernels.planner import plan
from fxfuse.kernels.target import H100, Layout
from fxfuse.options import Options

EXAMPLES = Path(__file__).parents[2] / "examples" / "kernelbench"
FOUNDING = ("lse_chain", "gelu_softmax", "mean_residual", "max_center")

_TEMPLATE = """\
import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self, k, n):
        super(Model, self).__init__()
        self.linear = nn.Linear(k, n)
{init}

    def forward(self, {parameters}):
{forward}


def get_init_inputs():
    return [{k}, {n}]


def get_inputs():
    return [{inputs}]
"""


def source(
    forward="return F.gelu(self.linear(x))", init="", inputs="torch.randn(150, 72)", parameters="x", k=72, n=264
):
    forward, init = (textwrap.indent(textwrap.dedent(code), " " * 8) for code in (forward, init))
    return _TEMPLATE.format(forward=forward, init=init, inputs=inputs, parameters=parameters, k=k, n=n)


def model_file(folder, text=None, name="model.py", **parts):
    (folder / name).write_text(source(**parts) if text is None else text, encoding="utf-8")
    return folder / name


class Exported:
    """A file's export for an H100. `planned` holds the Program, layouts, sizes and Plan of each region."""

    def __init__(self, path, monkeypatch, dtype=None, evaluate=False):
        self.planned = []

        def recording(program, layouts, sizes, gpu):
            self.planned.append((program, layouts, sizes, plan(program, layouts, sizes, gpu)))
            return self.planned[-1][-1]

        monkeypatch.setattr(writer, "plan", recording)
        file = ModelFile(path)
        self.model, self.inputs = file.instantiate("cpu", dtype, evaluate)
        self.text, _ = exporter.export(file, self.model, self.inputs, Options(force=True), H100)
        self.module = exporter.load(self.text)
        self.new = exporter.instantiate(self.module, self.model, "cpu", dtype)

    def on_reference(self):
        """ModelNew on the CPU. The interpreter stands in for the kernels, and insists on their layouts."""

        def launch(number, buffers):
            program, layouts, sizes, planned = self.planned[number]
            inputs, outputs, workspace = buffers[: len(layouts)], buffers[len(layouts) : -1], buffers[-1]
            assert workspace.nbytes == planned.workspace_bytes
            for got, wanted in zip(map(Layout.of, inputs), layouts, strict=True):
                axes = zip(got.shape, got.strides, wanted.strides, strict=True)
                assert all(size == 1 or ours == theirs for size, ours, theirs in axes)
                assert got.sample_stride == wanted.sample_stride
                assert got.aligned or not wanted.aligned
            for output, result in zip(outputs, reference.run(program, inputs, sizes), strict=True):
                assert output.stride() == result.stride()
                output.copy_(result)

        self.module._fxfuse_kernels.launch = launch
        self.module._fxfuse_kernels.device_of = lambda x, name: torch.device("cpu")
        return self.new
