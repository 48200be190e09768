"""explain, bench, export, doctor and cache, as their user sees them."""

import importlib.metadata
import json
import re

import pytest
import torch

from fxfuse import cli
from fxfuse.cli import bench, commands, doctor
from fxfuse.cli.model_file import ModelFile
from fxfuse.ir import reference
from fxfuse.runtime import cache, device, timing
from tests.support.exports import Exported, model_file, source

pytestmark = pytest.mark.skipif(
    not importlib.metadata.entry_points(group="console_scripts", name="fxfuse"), reason="fxfuse is not installed"
)


@pytest.fixture
def run(capsys):
    def command(*arguments):
        status = cli.main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return command


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(commands, "why_no_gpu", lambda: "PyTorch sees no NVIDIA GPU.")
    monkeypatch.setattr(doctor, "_present_gpu", lambda: None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (source().replace("class Model", "class Net"), "lacks a class `Model`"),
        (source().replace("def get_inputs", "def inputs"), "lacks a function `get_inputs`"),
        (source().replace("def get_init_inputs", "def other"), "lacks a function `get_init_inputs`"),
        (source() + "Model = print", "must be a subclass of torch.nn.Module"),
        ("import sys\nsys.exit(0)", r"model\.py:2: loading it called sys\.exit\(0\)"),
        (source(forward="raise SystemExit"), r"model\.py:13: .* called sys\.exit\(None\)"),
        ("def (", "loading it failed with SyntaxError"),
        ("\nimport no_such_module", r"model\.py:2: loading it failed with ModuleNotFoundError"),
        (source().replace("[72, 264]", "[72]"), r"Model\(\*get_init_inputs\(\)\) failed with TypeError"),
        (source().replace("[72, 264]", "None"), r"get_init_inputs\(\) must return a list, not NoneType"),
        (source(inputs="torch.randn(3, 5)"), r"model\.py:13: .* failed with RuntimeError"),
    ],
    ids=lambda value: "file" if "\n" in value else value,
)
@pytest.mark.parametrize("command", ["explain", "export"])
def test_a_bad_file_gets_a_message(command, text, message, tmp_path, run):
    status, out, err = run(command, model_file(tmp_path, text))
    assert (status, out) == (2, "")
    assert re.search(f"fxfuse {command}: .*{message}", err) and "Traceback" not in err


def test_bad_paths_and_variables_get_a_message(tmp_path, run, monkeypatch):
    file = model_file(tmp_path)
    assert "cannot read" in run("explain", tmp_path / "absent.py")[2]
    assert "Is a directory" in run("bench", tmp_path)[2]
    assert "is the model file itself" in run("export", file, "-o", file)[2]
    assert "cannot write" in run("export", file, "--force", "-o", tmp_path / "absent" / "new.py")[2]
    status, _, err = run("export", file, "--force", "-o", tmp_path / ("long" * 100))
    assert status == 2 and "File name too long" in err
    monkeypatch.setenv("FXFUSE_FP32", "fast")
    for command in (["explain", file], ["bench", file], ["export", file], ["demo"]):
        assert run(*command) == (2, "", f"fxfuse {command[0]}: FXFUSE_FP32 must be 'split' or 'native', not 'fast'\n")
    assert file.read_text() == source()


@pytest.mark.usefixtures("no_gpu")
def test_explain_judges_as_if_on_an_h100(tmp_path, run):
    file = model_file(tmp_path, forward="return self.linear(x)")
    status, out, err = run("explain", file, "--dtype", "bfloat16", "--json")
    (region,) = json.loads(out)["regions"]
    assert (status, region["dtype"], region["fused"]) == (0, "bfloat16", False)
    assert "as if on an H100" in err and "NVIDIA GPU" not in region["reason"]
    regions = json.loads(run("explain", file, "--force", "--backward", "--json")[1])["regions"]
    assert {(region["graph"], region["fused"]) for region in regions} == {("forward", True), ("backward", True)}


@pytest.mark.usefixtures("no_gpu")
def test_explain_gives_json_whatever_the_file_prints_and_no_advice_for_a_bare_product(tmp_path, run):
    file = model_file(
        tmp_path, "print('hello')\n" + source(forward="return self.linear(x)", inputs="torch.randn(64, 72)")
    )
    _, out, err = run("explain", file, "--dtype", "bfloat16", "--json")
    (region,) = json.loads(out)["regions"]
    assert "hello" in err and "bare product" in region["reason"] and not region["advice"]


@pytest.mark.usefixtures("no_gpu")
def test_explain_chunks_a_head_without_a_gpu(tmp_path, run, monkeypatch):
    monkeypatch.setenv("FXFUSE_MEMORY", "low")
    file = model_file(tmp_path, forward="return self.linear(x).logsumexp(1).mean()")
    assert "chunk" in run("explain", file, "--backward", "--force")[1]
    assert "tokens in chunks" in run("explain", file, "--backward", "--force", "--details")[1]


@pytest.mark.usefixtures("no_gpu")
def test_export_says_why_it_cannot(tmp_path, run):
    file = model_file(tmp_path, forward="return self.linear(x).relu() if x.sum() > 0 else x")
    assert re.search(r"model\.py:13: .*depends on a tensor's values", run("export", file)[2])
    message = run("export", model_file(tmp_path), "--fp32", "native")[2]
    assert "nothing is fused" in message and "--force" not in message


@pytest.mark.usefixtures("no_gpu")
def test_export_writes_beside_the_file(tmp_path, run):
    status, out, err = run("export", model_file(tmp_path, "import networkx\n" + source()), "--force")
    assert status == 0 and "model_fxfuse.py, for NVIDIA H100 (sm_90a)" in out
    assert "planned for an H100" in err and "imports networkx" in err
    assert "class ModelNew(Model)" in (tmp_path / "model_fxfuse.py").read_text()


@pytest.mark.usefixtures("no_gpu")
def test_bench_needs_a_gpu(tmp_path, run):
    status, _, err = run("bench", model_file(tmp_path))
    assert status == 2 and "bench needs a GPU" in err
    assert "--measure needs a GPU" in run("explain", model_file(tmp_path), "--measure")[2]


def test_bench_checks_and_reports_every_contender(tmp_path, monkeypatch, capsys):
    """On the CPU, with the measurements that need CUDA replaced, and without Inductor's slow code generation."""
    times, compile_ = {"eager": 30.0, "Inductor": 20.0, "fxfuse": 10.0, "export": 10.2}, torch.compile
    monkeypatch.setattr(timing, "device_times", lambda calls, seconds: {name: times[name] for name in calls})
    monkeypatch.setattr(timing, "peak_memory", lambda call: call().nbytes)
    monkeypatch.setattr(
        torch,
        "compile",
        lambda model, backend="", **rest: compile_(model, backend=backend) if callable(backend) else model,
    )
    exported, options = Exported(model_file(tmp_path), monkeypatch), {"executor": "reference"}
    assert bench.run(exported.model, exported.inputs, options, exported.on_reference())
    text = capsys.readouterr().out
    assert re.search(r"error +eager \S+, Inductor \S+, fxfuse \S+, export \S+", text)
    assert "3.00x over eager, 2.00x over Inductor" in text and "takes 1.020 of the backend's time" in text

    correct = reference.run
    monkeypatch.setattr(reference, "run", lambda *args: [output.mul_(1.001) for output in correct(*args)])
    assert not bench.run(exported.model, exported.inputs, options, exported.new)
    assert re.search("FAILED +export: the relative error", capsys.readouterr().out)

    random = ModelFile(model_file(tmp_path, forward="return F.dropout(self.linear(x))"))
    assert bench.run(*random.instantiate("cpu"), options)
    assert "not checked: two eager calls give different results" in capsys.readouterr().out


@pytest.mark.usefixtures("no_gpu")
def test_doctor_compiles_its_kernel_without_a_gpu(run):
    if missing := device.unavailable():
        pytest.skip(missing)
    status, out, _ = run("doctor")
    assert status == 1 and "compiles for sm_90a; it was not run" in out
    assert re.findall(r"^  (\w+)", out.partition("To fix:")[2], re.MULTILINE) == ["GPU"]


def test_doctor_says_what_to_fix(tmp_path, run, monkeypatch):
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(model_file(tmp_path) / "below_a_file"))
    monkeypatch.setenv("FXFUSE_FORCE", "maybe")
    monkeypatch.setattr(device, "unavailable", lambda: "the driver supports CUDA 12.4, too old")
    status, out, _ = run("doctor")
    fixes = out.partition("To fix:")[2]
    assert status == 1
    assert "Set FXFUSE_CACHE_DIR" in fixes and "FXFUSE_FORCE must be" in fixes and "Update the NVIDIA driver" in fixes


def test_doctor_notices_a_misspelt_variable(run, monkeypatch):
    monkeypatch.setenv("FXFUSE_MEMROY", "low")
    assert "Did you mean FXFUSE_MEMORY?" in run("doctor")[1]


def test_cache_shows_and_clears_only_kernels(tmp_path, run, monkeypatch):
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path))
    other = model_file(tmp_path)
    cache.write("key", bytes(1 << 20))
    assert run("cache") == (0, f"{tmp_path}: 1 kernel, 1.0 MiB\n", "")
    assert run("cache", "clear") == (0, f"{tmp_path}: removed 1 kernel, 1.0 MiB\n", "")
    assert list(tmp_path.iterdir()) == [other]


@pytest.mark.gpu
def test_doctor_runs_its_kernel(run):
    status, out, _ = run("doctor")
    assert status == 0 and "runs and passes the numerics test" in out, out


@pytest.mark.gpu
def test_bench_on_a_gpu(tmp_path, run):
    status, out, err = run("bench", model_file(tmp_path), "--force")
    assert status == 0, out + err
    assert re.search(r"time +eager \S+ us, Inductor \S+ us, fxfuse \S+ us", out)
