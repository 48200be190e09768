"""What a call asks of the driver, under each setting and on machines that are not at hand. The driver is a mock."""

import dataclasses
import subprocess
import sys
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from fxfuse.failure import FxfuseWarning
from fxfuse.ir import reference
from fxfuse.kernels.cost.estimate import estimate
from fxfuse.kernels.cost.rates import speeds_of
from fxfuse.kernels.plan import Kernel
from fxfuse.kernels.target import H100, Layout
from fxfuse.runtime import device, op
from tests.kernels.harness import Case

if device.unavailable():
    pytest.skip(device.unavailable(), allow_module_level=True)

from fxfuse.runtime import compiler, driver, executable, executor

OK, F32, BF16 = driver.cu.CUresult.CUDA_SUCCESS, torch.float32, torch.bfloat16
PRIMARY, OTHER_DEVICE, CALLERS = 0x100, 0x200, 0x300
CLUSTERED = Case("bare", BF16, (8, 8192, 512))  # it divides K


class Driver:
    """The calls that need a GPU. A function is the number of the context that it was loaded in."""

    def __init__(self):
        self.contexts, self.launches, self.room, self.version, self.serial = [PRIMARY], [], 100, 13000, 1

    def cuCtxGetCurrent(self):
        return OK, driver.cu.CUcontext(self.contexts[-1])

    def cuCtxGetDevice(self):
        if not self.contexts[-1]:
            return driver.cu.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        return OK, driver.cu.CUdevice(int(self.contexts[-1] == OTHER_DEVICE))

    def cuLaunchKernelEx(self, config, function, *_):
        assert function == (self.contexts[-1], self.serial)
        overlap = driver.cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlapped = any(config.attrs[i].id == overlap for i in range(config.numAttrs))
        self.launches.append(SimpleNamespace(context=self.contexts[-1], ctas=config.gridDimX, overlapped=overlapped))
        return (OK,)

    def functions(self):
        return {
            "cuInit": lambda flags: (OK,),
            "cuDriverGetVersion": lambda: (OK, self.version),
            "cuDeviceGet": lambda index: (OK, driver.cu.CUdevice(index)),
            "cuDevicePrimaryCtxRetain": lambda device: (OK, driver.cu.CUcontext(PRIMARY)),
            "cuCtxGetId": lambda handle: (OK, self.serial),
            "cuCtxPushCurrent": lambda handle: (OK, self.contexts.append(int(handle))),
            "cuCtxPopCurrent": lambda: (OK, self.contexts.pop()),
            "cuModuleLoadData": lambda cubin: (OK, (self.contexts[-1], self.serial)),
            "cuModuleGetFunction": lambda module, name: (OK, module),
            "cuFuncSetAttribute": lambda *_: (OK,),
            "cuOccupancyMaxActiveClusters": lambda *_: (OK, self.room),
        } | {name: getattr(self, name) for name in vars(Driver) if name.startswith("cu")}


class OnGpu(torch.Tensor):
    is_cuda = True

    def get_device(self):
        return 0


def forget():
    for remembered in (driver._context, executable._function, device.unavailable):
        remembered.cache_clear()
    executor._runners.clear()


@pytest.fixture
def cuda(monkeypatch):
    """Runs all of a call but NVRTC and the kernels. `sources` has those of the kernels that were asked for."""
    mock, built = Driver(), Future()
    mock.sources = []
    built.set_result(compiler.Binary(b"", ""))
    for name, function in mock.functions().items():
        monkeypatch.setattr(driver.cu, name, function)
    for module in (executor, executable):
        monkeypatch.setattr(module, "gpu_of", lambda index: H100)
    monkeypatch.setattr(driver, "Arguments", lambda *_: SimpleNamespace(address=0))
    monkeypatch.setattr(executable, "_binary", lambda kernel, _: mock.sources.append(kernel.source) or built)
    monkeypatch.setattr(executable, "current_stream", lambda index: 0)
    on_cpu = SimpleNamespace(**{**vars(torch), "device": lambda *_: "cpu"})
    monkeypatch.setattr(executable, "torch", on_cpu)
    forget()
    yield mock
    forget()


def call(case, name="fused"):
    program, inputs = case.build("cpu", exact=False)
    outputs = op.IMPLEMENTATIONS[name]([x.as_subclass(OnGpu) for x in inputs], case.sizes, program.line)
    return outputs, lambda: reference.run(program, inputs, case.sizes)


@pytest.mark.parametrize(
    ("written", "depth", "setting", "operand"),
    [
        ("split", 64, "tf32", "tf32"),
        ("split", 64, "bfx9", None),
        ("tf32", 64, "ieee", "split_f32"),
        ("tf32", 64, "none", "split_f32"),
        ("tf32", 8, "ieee", None),
        ("native", 64, "tf32", "tf32"),
        ("native", 64, "ieee", None),
    ],
)
def test_float32_follows_the_setting_at_the_call(cuda, monkeypatch, written, depth, setting, operand):
    case = Case("gelu", F32, (64, depth, 64), precision=written)
    for current in ("tf32" if setting != "tf32" else "ieee", setting):
        for module in (executor, executor.settings):
            monkeypatch.setattr(module, "fp32_precision", lambda current=current: current)
        cuda.sources.clear()
        (got,), wanted = call(case)
    if operand:
        assert any(f"using Operand = {operand};" in source for source in cuda.sources)
    else:
        assert not cuda.sources and torch.equal(got, wanted()[0])


def test_a_launch_is_in_the_callers_context_if_that_is_on_the_device(cuda):
    for current, wanted in [(PRIMARY, PRIMARY), (CALLERS, CALLERS), (0, PRIMARY), (OTHER_DEVICE, PRIMARY)]:
        cuda.contexts = [current]
        call(CLUSTERED)
        assert (cuda.launches[-1].context, cuda.contexts) == (wanted, [current])
    cuda.contexts, cuda.serial = [CALLERS], 2  # a new context, where the old one was
    call(CLUSTERED)


def test_a_cluster_that_cannot_be_resident_leaves_a_right_result_and_one_warning(cuda):
    cuda.room = 0
    with pytest.warns(FxfuseWarning, match="no room for a cluster") as caught:
        results = [call(CLUSTERED) for _ in range(2)]
    assert len(caught) == 1 and all(torch.equal(got, wanted()[0]) for (got,), wanted in results)


@pytest.mark.parametrize(("version", "overlapped"), [(12020, False), (12030, True)])
def test_launches_overlap_only_where_a_capture_could_hold_that(cuda, version, overlapped):
    cuda.version = version
    call(CLUSTERED)
    assert cuda.launches[-1].overlapped == overlapped


def test_the_carve_out_is_left_free(cuda):
    case = Case("gelu", BF16, (4096, 64, 4096))
    try:
        for reserved, ctas in [(None, 128), (32, 100), (1000, 8)]:  # 128 need no more waves than 132
            torch._C._set_sm_carveout_experimental(reserved)
            call(case)
            assert cuda.launches[-1].ctas == ctas
    finally:
        torch._C._set_sm_carveout_experimental(None)


def test_nothing_is_timed_under_deterministic_algorithms(cuda, monkeypatch):
    tuned = []
    monkeypatch.setattr(executor, "tuned_tiling", lambda *arguments: tuned.append(arguments))
    torch.use_deterministic_algorithms(True)
    try:
        call(CLUSTERED, "tuned")
    finally:
        torch.use_deterministic_algorithms(False)
    assert not tuned
    call(CLUSTERED, "tuned")
    assert tuned


def test_a_gpu_that_is_newer_than_nvrtc(monkeypatch, tmp_path, request):
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path))
    known = (compiler.nvrtc.nvrtcResult.NVRTC_SUCCESS, [80, 86, 90, 100, 101, 120])
    monkeypatch.setattr(compiler.nvrtc, "nvrtcGetSupportedArchs", lambda: known)
    targets = {"sm_90a": "sm_90a", "sm_103": "sm_100", "sm_121": "sm_120", "sm_130": None}
    assert {name: compiler.target_for(name) for name in targets} == targets
    kernel = Kernel("fxfuse_none", 'extern "C" __global__ void fxfuse_none() {}')
    assert "sm_80" in compiler.build(kernel, "sm_89").report

    request.addfinalizer(forget)
    forget()
    one_gpu = SimpleNamespace(is_available=lambda: True, device_count=lambda: 1)
    monkeypatch.setattr(device, "torch", SimpleNamespace(cuda=one_gpu))
    monkeypatch.setattr(driver, "version", compiler.version)
    monkeypatch.setattr(device, "gpu_of", lambda index: dataclasses.replace(H100, name="X1", capability=(13, 0)))
    assert "too old for X1, which is sm_130" in device.unavailable()


def test_a_hopper_card_with_slow_tensor_cores_leaves_float32_to_cublas():
    case = Case("gelu", F32, (4096, 512, 4096))
    program, inputs = case.build("cpu", exact=False)
    for name, count, pays in [("NVIDIA H20", 78, False), ("NVIDIA H20-3e", 78, False), ("NVIDIA H200", 132, True)]:
        gpu = dataclasses.replace(H100, name=name, multiprocessors=count)
        assert estimate(program, tuple(map(Layout.of, inputs)), case.sizes, gpu).pays == pays
        assert speeds_of(gpu).measured == pays
    assert not speeds_of(dataclasses.replace(H100, name="NVIDIA Graphics Device")).measured


_AFTER_MAIN = """
import threading
import fxfuse
from fxfuse.kernels.plan import Kernel

def work():
    threading.main_thread().join()
    from fxfuse.runtime import executable

    kernel = Kernel("fxfuse_none", 'extern "C" __global__ void fxfuse_none() {}')
    print(executable._binary(kernel, "sm_90a").result().cubin[1:4].decode())

threading.Thread(target=work).start()
"""


def test_a_thread_compiles_after_the_main_one_has_returned(monkeypatch, tmp_path, pytestconfig):
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path))
    ran = subprocess.run([sys.executable, "-c", _AFTER_MAIN], capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert ran.stdout == "ELF\n", ran.stderr
