"""Fixtures for all the tests."""

import functools
import gc
import os
import warnings

import pytest
import torch

from fxfuse.failure import FxfuseWarning, warn_once
from fxfuse.runtime import device
from tests.support import overheads
from tests.support.target import CPU, Target


@functools.cache
def why_no_gpu():
    if not torch.cuda.is_available():
        return "needs a CUDA GPU"
    return device.gpu_of(0).refusal or device.unavailable()


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
        torch.set_num_threads(1)
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    overheads.cut()


def pytest_unconfigure():
    gc.unfreeze()  # Triton would report as leaked what `frozen_heap` keeps


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and why_no_gpu():
            item.add_marker(pytest.mark.skip(reason=why_no_gpu()))


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    """Runs a test on the CPU with the reference executor, and on the GPU with the kernels."""
    if request.param == "cpu":
        return CPU
    return Target("cuda", {"force": True})


@pytest.fixture
def on_hopper(target):
    """As `target`, for operands that only Hopper's main loop takes."""
    if target is not CPU and not device.gpu_of(0).hopper:
        pytest.skip("needs Hopper")
    return target


@pytest.fixture
def matmul_settings():
    """Sets attributes of `torch.backends.cuda.matmul` until the test ends."""
    matmul, before = torch.backends.cuda.matmul, {}

    def change(**values):
        for name, value in values.items():
            before.setdefault(name, getattr(matmul, name))
            setattr(matmul, name, value)

    yield change
    for name, value in before.items():
        setattr(matmul, name, value)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Spares the garbage collector the libraries, and what Dynamo keeps of earlier tests: millions of objects."""
    torch.compiler.reset()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in ("EXECUTOR", "FORCE", "FP32", "MEMORY", "VERIFY", "DISABLE", "DUMP_DIR"):
        monkeypatch.delenv(f"FXFUSE_{name}", raising=False)
    warn_once.cache_clear()
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def shared_gpu():
    """Workers share one GPU, and each one's allocator would keep the most that any of its tests has needed."""
    yield
    if torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def no_silent_fallback():
    """fxfuse turns its own failures into warnings, and then gives right answers. That must not pass for success.

    A test that expects one catches it with `pytest.warns`.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FxfuseWarning)
        yield
    ours = [str(warning.message) for warning in caught if issubclass(warning.category, FxfuseWarning)]
    assert not ours, "\n".join(ours)
