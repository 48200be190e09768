"""Runs `fxfuse.compile` without Inductor's code generation, and shows what it fused."""

import pytest
from torch import Tensor

from fxfuse.explainer import Tracer
from fxfuse.in_place import compiler


class Graphs(Tracer):
    def __init__(self):
        super().__init__()
        self.count = 0  # of Dynamo's graphs

    def backend(self, gm, inputs, *, mode, options):
        self.options = {"shape_padding": False, **options}
        self.count += 1
        return self(gm, inputs)

    def _finish(self, *given):
        run = super()._finish(*given)
        # Trainer scales the loss in place, which autograd forbids on a view. Inductor's results are never views to it.
        return lambda *args: [x.detach() if isinstance(x, Tensor) else x for x in run(*args)]

    def fused(self, graph, op):
        return [each for each in self.report.regions if each.fused and each.graph == graph and op in each.ops]


@pytest.fixture
def graphs(monkeypatch):
    graphs = Graphs()
    monkeypatch.setattr(compiler, "backend", graphs.backend)
    return graphs
