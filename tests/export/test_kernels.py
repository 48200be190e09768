"""The exported CUDA: built by nvcc, and on a GPU run."""

import copy
import json
import struct
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from fxfuse.cli import exporter
from fxfuse.cli.console import show_errors
from fxfuse.cli.model_file import ModelFile
from fxfuse.kernels.plan import Struct
from fxfuse.options import Options
from fxfuse.runtime import device, driver
from tests.support.exports import EXAMPLES, FOUNDING, Exported, model_file

RESIDENT_CLUSTERS = 15  # as in recorder.h

pytestmark = pytest.mark.skipif(
    not (Path(cpp_extension.CUDA_HOME or "", "include", "cuda.h").exists() and cpp_extension.is_ninja_available()),
    reason="needs ninja, and a CUDA toolkit in CUDA_HOME",
)


@pytest.fixture(autouse=True)
def own_build_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))


def encode_as_the_recorder_does(element, rank, data, shape, pitches, box, steps, *flags):
    words = [int(element) | rank << 8, data, int.from_bytes(bytes(map(int, flags)), "little")]
    words += map(int, (*shape, *pitches, *box, *steps))
    return driver.cu.CUresult.CUDA_SUCCESS, struct.pack(f"{len(words)}Q", *words).ljust(128, b"\0")


def test_it_builds_and_launches_what_the_runtime_would(tmp_path, monkeypatch, capfd):
    parts = {
        "init": "self.half_precision = nn.Linear(256, 768, dtype=torch.bfloat16)",
        "forward": "return self.linear(x).softmax(1), F.layer_norm(self.half_precision(y), [768]), (z @ z.mT).amax(2)",
        "parameters": "x, y, z",
        "inputs": "torch.empty(64, 2048), torch.empty(16384, 256).bfloat16(), torch.empty(9, 200, 64).bfloat16()",
    }
    exported = Exported(model_file(tmp_path, k=2048, n=2048, **parts), monkeypatch)
    assert "variant1" in exported.text and "tensor_map<3>" in exported.text
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"-include {Path(__file__).with_name('recorder.h')}")
    kernels = exported.module._fxfuse_kernels
    kernels.build()

    monkeypatch.setattr(driver.cu, "cuTensorMapEncodeTiled", encode_as_the_recorder_does)
    monkeypatch.setattr(driver, "_encode", driver._encode.__wrapped__)  # its cache must not keep these
    pointers, stream = [(number + 1) << 40 for number in range(8)], 0x7F00_0000_1234
    for number, (*_, plan) in enumerate(exported.planned):
        capfd.readouterr()
        kernels.module.run(number, 0, stream, *pointers)
        records = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
        for launch, record in zip(plan.launches, records, strict=True):
            shared = launch.shared_bytes
            ctas = launch.ctas
            if launch.crew:
                ctas = min(ctas, RESIDENT_CLUSTERS * launch.cluster // launch.crew * launch.crew)
            assert record[:7] == [ctas, launch.threads, shared, shared, launch.cluster, 1, stream]
            for argument, got in zip(launch.arguments, record[7:], strict=True):
                encode = driver._struct if isinstance(argument, Struct) else driver._tensor_map
                assert got.startswith(encode(argument, pointers).hex())  # C++ pads a struct's end
    assert any(launch.crew for *_, plan in exported.planned for launch in plan.launches)
    with pytest.raises(RuntimeError, match="cudaSetDevice failed: invalid device"):
        kernels.module.run(0, 99, stream, *pointers)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", FOUNDING)
@torch.no_grad()
def test_a_founding_model_meets_the_numerics_test(name, dtype):
    file = ModelFile(EXAMPLES / f"{name}.py")
    model, (x,) = file.instantiate("cuda", dtype)
    text, _ = exporter.export(file, model, [x], Options(force=True), device.gpu_of(0))
    new = exporter.instantiate(exporter.load(text), model, "cuda", dtype)
    for each in (x, torch.randn_like(x)):
        assert show_errors({"eager": copy.deepcopy(model)(each), "export": new(each)}, model, [each])

    wanted = new(x)
    shifted = torch.empty(x.numel() + 1, dtype=dtype, device="cuda")[1:].view_as(x).copy_(x)
    assert torch.equal(new(shifted), wanted) and torch.equal(new(x.T.contiguous().T), wanted)
    if dtype == torch.float32 and name in ("lse_chain", "gelu_softmax") and device.gpu_of(0).hopper:
        spoiled = x.clone()
        spoiled[0, 0] = torch.inf  # which fails a scaled product's guard, and in these models spoils one row
        assert "fxfuse_redo" in text
        torch.testing.assert_close(new(spoiled)[1:], wanted[1:])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # it records only what is launched on the current stream
        replayed = new(x)
    replayed.zero_()
    graph.replay()
    assert torch.equal(replayed, wanted)


@pytest.mark.gpu
@torch.no_grad()
def test_a_prescaled_product_meets_the_numerics_test(tmp_path):
    file = ModelFile(model_file(tmp_path, k=1024, n=4096, inputs="torch.randn(8192, 1024)"))
    model, (x,) = file.instantiate("cuda", torch.float32)
    text, _ = exporter.export(file, model, [x], Options(), device.gpu_of(0))
    assert "fxfuse_prescale" in text or not device.gpu_of(0).hopper
    new = exporter.instantiate(exporter.load(text), model, "cuda", torch.float32)
    assert show_errors({"eager": model(x), "export": new(x)}, model, [x])
