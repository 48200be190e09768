import importlib.metadata
import re

import pytest
import torch

from fxfuse import cli
from fxfuse.cli import demo
from fxfuse.ir import reference
from fxfuse.runtime import device

# The command reads its version from the installed package, and the demo finds the backend by its entry point.
pytestmark = pytest.mark.skipif(
    not importlib.metadata.entry_points(group="console_scripts", name="fxfuse"), reason="fxfuse is not installed"
)
ON_CPU = ["demo", "--cpu", "--dtype", "float32"]


@pytest.fixture
def one_model(monkeypatch):
    monkeypatch.setattr(demo, "MODELS", {"gelu-softmax": demo.GeluSoftmax})


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--version"], 0, r"fxfuse \d+\.\d+"),
        (["--help"], 0, r"demo +compile four models"),
        ([], 2, "required: COMMAND"),
        (["demo", "--dtype", "int8"], 2, "invalid choice: 'int8'"),
    ],
)
def test_arguments(arguments, status, text, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(arguments)
    assert stopped.value.code == status
    assert re.search(text, "".join(capsys.readouterr()))


@pytest.mark.usefixtures("one_model")
def test_the_demo_without_a_gpu_compiles_and_checks_but_times_nothing(capsys):
    if missing := device.unavailable():
        pytest.skip(missing)
    assert cli.main(ON_CPU) == 0
    text, bar = capsys.readouterr()
    assert "0/1" not in bar
    assert re.search(r"fused +matmul > .*gelu", text)
    assert re.search(r"compiled +fxfuse_\w+ \(sm_90a, \d+ registers", text)
    assert "Every result passes" in text and "Nothing was timed" in text
    assert "speedup" not in text


@pytest.mark.usefixtures("one_model")
def test_the_demo_shows_progress_on_a_terminal_and_says_when_there_is_no_nvrtc(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(device, "unavailable", lambda: "NVRTC could not be loaded")
    assert cli.main(ON_CPU) == 0
    text, bar = capsys.readouterr()
    assert re.search(r"0/1, \S+: gelu-softmax, float32", bar) and "0/1" not in text
    assert "No kernel is compiled: NVRTC could not be loaded" in text
    assert "sm_90a" not in text


@pytest.mark.usefixtures("one_model")
def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    run = reference.run
    monkeypatch.setattr(reference, "run", lambda *args: [output.mul_(1.001) for output in run(*args)])
    assert cli.main(ON_CPU) == 1
    text = capsys.readouterr().out
    assert "the relative error against float64 is 0.001" in text
    assert "FAILED: gelu-softmax in float32" in text


@pytest.mark.gpu
@pytest.mark.usefixtures("one_model")
def test_the_demo_on_a_gpu_shows_every_contender(capsys):
    assert cli.main(["demo", "--dtype", "float32"]) == 0
    text = capsys.readouterr().out
    assert torch.cuda.get_device_name() in text
    assert re.search(r"time +eager \d+ us, Inductor \d+ us, fxfuse \d+ us", text)
    assert "over Inductor (float32 on tensor cores)" in text
