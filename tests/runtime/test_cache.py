"""The kernel cache, and what happens when it or the compiler fails."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from fxfuse.failure import FxfuseWarning
from fxfuse.kernels.plan import Kernel
from fxfuse.runtime import cache
from fxfuse.runtime.device import unavailable

if unavailable():
    pytest.skip(unavailable(), allow_module_level=True)

from fxfuse.runtime import compiler

KERNEL = Kernel("fxfuse_one", '#include "types.cuh"\nextern "C" __global__ void fxfuse_one(float* x) { *x = 1; }')
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def compiles(tmp_path, monkeypatch):
    """An empty cache, and the list of kernels that this process compiles."""
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path / "cache"))
    seen, compile_ = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda kernel, arch: seen.append(kernel) or compile_(kernel, arch))
    return seen


def build(_=None):
    return compiler.build(KERNEL, "sm_90a")


def test_eight_processes_fill_one_cache_and_a_ninth_compiles_nothing(compiles):
    with ProcessPoolExecutor(8, FORK) as pool:
        cubins = {binary.cubin for binary in pool.map(build, range(8))}
    assert cubins == {build().cubin}
    assert not compiles
    assert list(cache.directory().iterdir()) == cache.entries() != []


def test_the_key_has_the_source_the_headers_the_flags_and_the_architecture(compiles, monkeypatch):
    build()
    compiler.build(Kernel(KERNEL.name, KERNEL.source.replace("= 1", "= 2")), "sm_90a")
    compiler.build(KERNEL, "sm_80")
    monkeypatch.setattr(compiler, "FLAGS", (*compiler.FLAGS, "-DOTHER"))
    build()
    monkeypatch.setitem(compiler.headers(), "types.cuh", compiler.headers()["types.cuh"] + "// edited")
    build()
    assert len(compiles) == len(cache.entries()) == 5


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-1] + b"!"]
)
def test_a_damaged_entry_is_replaced(compiles, damage):
    good = build()
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert build().cubin == good.cubin == build().cubin
    assert len(compiles) == 2


@pytest.mark.gpu  # NVRTC's own cache needs a driver
def test_a_kernel_has_its_report_again_once_the_cache_is_cleared(compiles):
    first = build()
    cache.entries()[0].unlink()
    assert build().registers == first.registers and len(compiles) == 2


def test_a_kill_in_mid_write_publishes_nothing():
    def die_writing():
        def write_half(path, data):
            with open(path, "wb") as file:
                file.write(data[: len(data) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

        Path.write_bytes = write_half
        build()

    process = FORK.Process(target=die_writing)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert cache.entries() == []
    assert build().registers > 0


def test_a_folder_that_cannot_be_written_warns_once(tmp_path):
    (tmp_path / "cache").write_text("a file, which stops even root")
    with pytest.warns(FxfuseWarning, match="cannot be written") as caught:
        assert build().cubin == build().cubin
    assert len(caught) == 1


def test_a_full_disk_warns_and_leaves_nothing(monkeypatch):
    def full(path, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.warns(FxfuseWarning, match="No space left"):
        assert build().cubin
    assert list(cache.directory().iterdir()) == []


def test_a_compile_error_quotes_the_compiler():
    with pytest.raises(compiler.CompileError, match='identifier "missing" is undefined'):
        compiler.build(Kernel("fxfuse_bad", "__global__ void fxfuse_bad() { missing(); }"), "sm_90a")
    assert cache.entries() == []
