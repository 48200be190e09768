"""Uses what version 0.1.0 documented or exported, as a user's script would."""

import json
import logging

import torch
from torch import nn

import fxfuse
from fxfuse.backend import backend
from fxfuse.cli import main
from fxfuse.debug.numerics import check_numerics
from fxfuse.ir.program import parse

FIELDS = "graph module source shape dtype batch fused reason ops program paired stages saved_bytes stops"
FIELDS += " graph_break advice"
OPTIONS = dict(executor="reference", force=True, fp32="split", memory="default", verify=False, dump_dir=None)

assert {"FxfuseWarning", "VerificationError", "explain", "fuse_graph"} <= set(fxfuse.__all__)
assert issubclass(fxfuse.FxfuseWarning, UserWarning) and issubclass(fxfuse.VerificationError, RuntimeError)
assert callable(main)

model, x = nn.Sequential(nn.Linear(32, 64), nn.ReLU()).bfloat16().requires_grad_(False), torch.randn(8, 32).bfloat16()
report = fxfuse.explain(lambda x: model(x).cumsum(1), options=OPTIONS, dynamic=False, judge=None)(x)
(region,), (entry,) = report.regions, json.loads(report.to_json())["regions"]
assert (type(report).__name__, type(region).__name__) == ("Report", "RegionReport")
assert all(hasattr(region, name) and name in entry for name in FIELDS.split())
assert (region.graph, region.shape, region.dtype, region.fused) == ("inference", (8, 32, 64), "bfloat16", True)
assert region.ops == ("add", "relu") and parse(entry["program"]) == region.program
assert region.stops[0].op == "aten.cumsum" and {"op", "source", "reason"} <= entry["stops"][0].keys()
assert report.graph_breaks == json.loads(report.to_json())["graph_breaks"] == []
assert "1 of 1 matmul fused" in str(report) and "<table>" in report._repr_html_()
assert {"fxfuse", "fxfuse.debug.dump", "fxfuse.debug.verify"} <= logging.root.manager.loggerDict.keys()

exact = model(x).double()
check_numerics(fxfuse.fuse_graph(torch.export.export(model, (x,)), OPTIONS)(x), model(x), exact, allowance=2**-7)
check_numerics(torch.compile(model, backend=backend, options=OPTIONS)(x), model(x), exact, allowance=2**-7)
