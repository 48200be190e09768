"""When the machine lets the kernels down, a training step still gives the right result, after one warning.

These go through the real backend, Inductor and NVRTC. With no GPU, the judge takes CPU tensors for an H100's, and the
driver is replaced: it loads any cubin, and a launch runs the reference.
"""

import errno
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.codecache import FxGraphCache
from torch._inductor.utils import fresh_cache

from fxfuse import FxfuseWarning
from fxfuse.backend import backend
from fxfuse.host import inductor
from fxfuse.ir import reference
from fxfuse.ir.program import parse
from fxfuse.kernels.target import H100
from fxfuse.passes import fusion, pipeline
from fxfuse.runtime import cache, device, op
from tests.support.data import linear
from tests.support.target import compare

if device.unavailable():
    pytest.skip(device.unavailable(), allow_module_level=True)

from fxfuse.runtime import compiler, driver, executable, executor


def forget():
    for remembered in (device.unavailable, executable._binary, executable._function):
        remembered.cache_clear()
    executor._runners.clear()


@pytest.fixture
def step(target, monkeypatch, tmp_path):
    """Checks a forward and a backward on an empty kernel cache. Returns how many regions each graph kept."""
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path / "cache"))
    if target.device == "cpu":
        monkeypatch.setattr("fxfuse.patterns.region.Region.device", torch.device("cuda", 0))
        monkeypatch.setattr(pipeline, "uses_gpu", lambda graph: True)
        for module in (device, executor, executable):
            monkeypatch.setattr(module, "gpu_of", lambda index: H100)
        monkeypatch.setattr(driver, "context", lambda index: SimpleNamespace(identity=None))
        monkeypatch.setattr(driver, "load", lambda *arguments: None)
        monkeypatch.setattr(op, "_execute", lambda: lambda x, sizes, text: reference.run(parse(text), x, sizes))
    counts, rewrite = {}, fusion.rewrite  # a graph that is compiled again replaces its count
    monkeypatch.setattr(
        fusion, "rewrite", lambda *args: counts.update({inductor.graph_kind(): len(args[2])}) or rewrite(*args)
    )

    def model(x, w, b):
        return F.linear(x, w, b).relu()

    def run(cached=False, **options):
        forget()
        counts.clear()
        torch.compiler.reset()
        compiled = torch.compile(model, backend=backend, options={"force": True, "fx_graph_cache": cached, **options})
        compare(model, compiled, target.place(*linear(torch.bfloat16, m=64, k=64, n=64)), train=True)
        return list(counts.values())

    yield run
    forget()


def warned_once(step, cause):
    with pytest.warns(FxfuseWarning, match=cause) as caught:
        counts = step()
    assert [warning.category for warning in caught].count(FxfuseWarning) == 1
    return counts


def test_no_nvrtc(step, monkeypatch):
    def missing():
        raise RuntimeError('Failure finding "libnvrtc.so.13": No such file')

    monkeypatch.setattr(compiler, "nvrtc", SimpleNamespace(nvrtcVersion=missing))
    assert warned_once(step, "NVRTC could not be loaded.*libnvrtc") == [0, 0]


def test_a_driver_that_is_too_old(step, monkeypatch):
    monkeypatch.setattr(driver, "version", lambda: (11, 8))
    if not torch.cuda.is_available():  # for this module alone: Inductor must go on seeing no GPU
        monkeypatch.setattr(device, "torch", SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True)))
    assert warned_once(step, r"driver supports CUDA 11\.8, too old") == [0, 0]


def test_kernels_that_do_not_compile(step, monkeypatch):
    broken = dict.fromkeys(compiler.headers(), "#error a damaged header")
    monkeypatch.setattr(compiler, "headers", lambda: broken)
    assert warned_once(step, "(?s)could not compile fxfuse_.*a damaged header") == [0, 0]


def test_a_failure_that_has_passed_is_not_kept_in_inductors_cache(step, monkeypatch):
    with fresh_cache():
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "build", lambda *arguments: 1 / 0)
            assert warned_once(lambda: step(cached=True), "division by zero") == [0, 0]
        assert step(cached=True) == [1, 2]
        assert step(cached=True) == []


def test_a_failure_is_not_sent_to_inductors_remote_cache(step, monkeypatch):
    entries = {}
    remote = SimpleNamespace(get=entries.get, put=entries.__setitem__)
    monkeypatch.setattr(FxGraphCache, "get_remote_cache", lambda: remote)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "build", lambda *arguments: 1 / 0)
        warned_once(lambda: step(fx_graph_remote_cache=True), "division by zero")
    assert not entries
    assert step(fx_graph_remote_cache=True) == [1, 2] and len(entries) == 2


@pytest.mark.parametrize(("number", "cause"), [(errno.ENOSPC, "No space left"), (errno.EROFS, "Read-only file system")])
def test_a_cache_that_cannot_be_written_still_gives_kernels(step, monkeypatch, number, cause):
    def write_bytes(path, data, write=Path.write_bytes):
        if cache.directory() in path.parents:
            raise OSError(number, cause)
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert warned_once(step, f"kernel cache .* cannot be written .{cause}") == [1, 2]
    assert not cache.entries()


def test_truncated_entries_are_replaced_with_no_warning(step):
    assert step() == [1, 2]
    sizes = {entry: entry.stat().st_size for entry in cache.entries()}
    victim = min(sizes)
    victim.write_bytes(victim.read_bytes()[:100])
    assert step() == [1, 2]
    assert victim.stat().st_size > 100 and set(cache.entries()) == set(sizes)
