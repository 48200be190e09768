"""What `fuse_graph` returns can be saved, and runs in a process that has only imported fxfuse."""

import subprocess
import sys

import torch
from torch import nn
from torch.utils import cpp_extension

import fxfuse

_LOAD = """
import glob
import sys
import fxfuse
import torch

assert not {"torch._inductor", "torch._dynamo"} & set(sys.modules)
for name in ("fused", "tuned", "reference", "verified", "chunked"):
    getattr(torch.ops.fxfuse, name)
x, wanted = torch.load(sys.argv[1] + "/call.pt")
for model in (
    torch.export.load(sys.argv[1] + "/plain.pt2").module(),
    torch.export.load(sys.argv[1] + "/verified.pt2").module(),
    *map(torch._inductor.aoti_load_package, glob.glob(glob.escape(sys.argv[1]) + "/aoti.pt2")),
):
    torch.testing.assert_close(model(x), wanted, atol=1e-4, rtol=1e-4)
"""


@torch.no_grad()
def test_a_saved_program_loads_after_a_plain_import(target, tmp_path, pytestconfig):
    model, x = target.place(nn.Sequential(nn.Linear(72, 40), nn.ReLU()), torch.randn(50, 72))
    torch.save((x, model(x)), tmp_path / "call.pt")
    for name in ("verified", "plain"):
        fused = fxfuse.fuse_graph(torch.export.export(model, (x,)), target.options | {"verify": name == "verified"})
        program = torch.export.export(fused, (x,))
        assert "fxfuse" in program.graph_module.code
        torch.export.save(program, tmp_path / f"{name}.pt2")
    if not x.is_cuda or cpp_extension.CUDA_HOME:  # on a GPU, AOTInductor needs a CUDA toolkit
        quick = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
        path = str(tmp_path / "aoti.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=quick)
    ran = subprocess.run(
        [sys.executable, "-c", _LOAD, tmp_path], capture_output=True, text=True, cwd=pytestconfig.rootpath
    )
    assert ran.returncode == 0, ran.stderr
