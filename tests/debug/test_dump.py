"""Dumps, their page, logging and TORCH_TRACE."""

import ast
import itertools
import json
import logging
import random
import re
from collections import Counter
from html.parser import HTMLParser

import pytest
import torch
from torch import nn
from torch._logging._internal import trace_log

import fxfuse
from fxfuse import FxfuseWarning
from fxfuse.backend import backend
from fxfuse.ir.program import parse as parse_program
from fxfuse.options import Options, parse
from fxfuse.passes.judge import Judge
from fxfuse.report.layout import Box, arrange
from fxfuse.runtime import device
from tests.support.graphs import fuse_traced, trace

REFERENCE = {"executor": "reference"}
WIDTH = 64


class Page(HTMLParser):
    """The tags, ids, links and text of a page, and the classes of what is drawn."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.ids, self.links, self.text, self.drawn = set(), set(), set(), "", Counter()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids.update(value for name, value in attributes if name == "id")
        self.links.update(value for name, value in attributes if name in ("href", "src"))
        self.drawn.update(value for name, value in attributes if (tag, name) == ("g", "class"))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def no_nvrtc(monkeypatch):
    """Saves the time of compiling."""
    monkeypatch.setattr(device, "unavailable", lambda: "NVRTC could not be loaded")


def dump_layers(folder, depth=1):
    def model(x, w):
        for _ in range(depth):
            x = ((x @ w).relu() @ w).tanh()
        return x

    gm = trace(model, torch.randn(WIDTH, WIDTH), torch.randn(WIDTH, WIDTH))
    return fuse_traced(gm, Judge(Options(executor="reference", dump_dir=str(folder))))


def test_a_training_step_is_dumped_on_a_warm_cache(target, tmp_path, monkeypatch):
    model, x = target.place(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()).bfloat16(), torch.randn(8, WIDTH))
    monkeypatch.setenv("FXFUSE_DUMP_DIR", str(tmp_path))
    for _ in range(2):
        torch.compiler.reset()
        target.compile_with_inductor(model)(x.bfloat16()).sum().backward()
    (run,) = tmp_path.iterdir()
    names = ["00_forward", "01_backward", "02_forward", "03_backward"]
    assert sorted(Page(run / "index.html").links) == [f"{name}/index.html" for name in names]

    graph = run / "02_forward"
    before, after = ((graph / name).read_text() for name in ("before.py", "after.py"))
    assert "aten.addmm" in ast.unparse(ast.parse(before)) and "ops.fxfuse" not in before
    assert "aten.addmm" not in ast.unparse(ast.parse(after)) and "ops.fxfuse" in after
    program = (graph / "program_0.txt").read_text()
    assert parse_program(program).line in after
    assert json.loads((graph / "report.json").read_text())["regions"][0]["program"] == program.strip()
    (source,) = (path.read_text() for path in graph.glob("program_0_*_fxfuse_linear*.cu"))
    assert "__global__" in source
    assert device.unavailable() or re.match(r"// sm_\w+: \d+ registers, \d+ bytes spilled", source)
    page = Page(graph / "index.html")
    assert program.strip() in page.text and source in page.text
    assert "#program-0" in page.links and page.links <= {f"#{name}" for name in page.ids}


def test_repeated_layers_are_folded(tmp_path, no_nvrtc):
    assert len(dump_layers(tmp_path, depth=100)) == 200
    (graph,) = tmp_path.glob("*/00_inference")
    page = Page(graph / "index.html")
    assert page.drawn == {"region": 2, "op": 4, "fold": 1} and "The 2 sites above, 99 more times" in page.text
    assert page.text.index("Inductor") < page.text.index("Data flows down") and len(page.text) < 30_000
    assert len(list(graph.glob("program_*.txt"))) == 2
    assert "not compiled: NVRTC could not be loaded" in page.text


def test_no_box_covers_another_box_or_an_edge():
    chance = random.Random(0)
    boxes = {i: Box(chance.randint(20, 200), chance.randint(20, 90)) for i in range(60)}
    inputs = {i: chance.sample(range(i), min(i, chance.randint(0, 3))) for i in boxes}
    layout = arrange(boxes, inputs)
    for a, b in itertools.combinations(boxes.values(), 2):
        assert abs(a.x - b.x) > (a.width + b.width) / 2 or a.y + a.height < b.y or b.y + b.height < a.y
    assert len(layout.edges) == sum(map(len, inputs.values()))
    for (x, y), (to_x, to_y) in (hop for edge in layout.edges for hop in itertools.pairwise(edge)):
        beside = [box for box in boxes.values() if y < box.y + box.height and box.y < to_y]
        assert y <= to_y and all(x == to_x and abs(x - box.x) > box.width / 2 for box in beside)


def test_a_fault_in_a_page_costs_no_fusion(tmp_path, monkeypatch, no_nvrtc):
    monkeypatch.setattr("fxfuse.report.picture.draw", lambda *args: 1 / 0)
    with pytest.warns(FxfuseWarning, match="a graph is not dumped"):
        assert all(entry.fused for entry in dump_layers(tmp_path))


def test_the_users_text_stays_text(tmp_path, no_nvrtc):
    name, line = "/up/</title><script>alert(1)</script>", "return model(x).relu()  # </pre><img src=x> ''' \x0c"
    model, file = nn.Sequential(), tmp_path / "<i>&amp;.py"
    model.add_module(name, nn.Linear(WIDTH, WIDTH))
    file.write_text(f"def call(x):\n    {line}\n")
    scope = {"model": model}
    exec(compile(file.read_text(), str(file), "exec"), scope)
    with torch.no_grad():
        fxfuse.explain(scope["call"], options={**REFERENCE, "dump_dir": tmp_path / "dump"})(torch.randn(8, WIDTH))
    (graph,) = tmp_path.glob("dump/*/00_inference")
    page = Page(graph / "index.html")
    assert not page.tags & {"script", "img", "i"}
    assert all(text in page.text for text in (name, "</pre><img src=x>", file.name))
    assert all(re.fullmatch(r"[\w.-]+", path.name) for path in (tmp_path / "dump").rglob("*"))
    for code in graph.glob("*.py"):
        assert "<img" not in ast.unparse(ast.parse(code.read_text()))


def test_ranks_stay_apart(tmp_path, monkeypatch, no_nvrtc):
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setattr("os.getpid", lambda rank=rank: rank)
        dump_layers(tmp_path)
    assert sorted(path.parent.name.split("_")[1] for path in tmp_path.glob("*/00_inference")) == ["rank0", "rank1"]


def test_a_folder_that_cannot_be_written_costs_no_fusion(tmp_path, no_nvrtc):
    (tmp_path / "file").touch()
    with pytest.warns(FxfuseWarning, match="dumps cannot be written") as caught:
        assert all(entry.fused for _ in range(2) for entry in dump_layers(tmp_path / "file"))
    assert len(caught) == 1


def test_the_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FXFUSE_DUMP_DIR", "here")
    assert parse(None)[0].dump_dir == str(tmp_path / "here")
    assert parse({"dump_dir": None}) == (Options(), {})
    with pytest.raises(ValueError, match="must be a path"):
        parse({"dump_dir": True})


def test_logging_and_the_structured_trace(caplog, monkeypatch):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(trace_log, "handlers", [handler])
    monkeypatch.setattr(trace_log, "disabled", False)
    caplog.set_level(logging.DEBUG, "fxfuse")
    compiled = torch.compile(lambda x: x @ x, backend=backend, options={**REFERENCE, "fx_graph_cache": False})
    compiled(torch.randn(WIDTH, WIDTH))
    assert "inference graph: 1 of 1 matmul fused" in caplog.text and "fused: matmul" in caplog.text
    (ours,) = (each for each in records if each.metadata.get("artifact", {}).get("name") == "fxfuse_inference_report")
    assert "fused: matmul" in ours.payload


def test_the_log_shows_regions_on_a_warm_cache(caplog):
    for level in (logging.WARNING, logging.INFO):
        caplog.set_level(level, "fxfuse")
        torch.compiler.reset()
        compiled = torch.compile(lambda x: (x @ x).relu(), backend=backend, options=REFERENCE)
        for _ in range(2):
            compiled(torch.randn(56, 56))
    assert [text for name, _, text in caplog.record_tuples if name == "fxfuse"] == [
        "a region runs on a 56 x 56 product: ReLU"
    ]
