"""The whole life of a case, really compiled, on the CPU. Only the measurements that need CUDA are replaced."""

from dataclasses import replace

import pytest
import torch

from benchmarks import inductor, report
from benchmarks.cases import CASES
from benchmarks.trial import SMALL, Settings, with_loss_only
from benchmarks.worker import Bench
from fxfuse.runtime import timing


@pytest.fixture
def bench(tmp_path, monkeypatch):
    def count_results(calls, seconds):
        return {name: 1.0 + len(call() or ()) for name, call in calls.items()}

    monkeypatch.setattr(timing, "device_times", count_results)
    monkeypatch.setattr(timing, "peak_memory", lambda call: sum(tensor.nbytes for tensor in call()))
    settings = Settings(options={"executor": "reference", "force": True}, device="cpu", cap=SMALL)
    bench = Bench(settings, tmp_path / "lock")
    yield bench
    bench.release()


def test_a_training_case_runs_from_compile_to_table(bench):
    case = CASES["blocks/mlp-train/bf16"]
    bench.prepare(case.name)
    with case.settings():
        products = inductor.bare_matmuls(bench.trial.steps["inductor"])
    result = bench.measure()

    assert len(products) == 6  # two forward, and two backward for each of them
    assert result.regions >= 2  # the activation, and its derivative
    assert set(result.device_us) == {"eager", "inductor", "fxfuse", "cublas"}
    assert all(1e-4 < result.error[name] < 1e-2 for name in ("eager", "inductor", "fxfuse"))
    assert result.peak_mib["fxfuse"] == SMALL * SMALL * torch.bfloat16.itemsize / 2**20  # gradients are not counted
    assert "| mlp-train, bf16 | 16384 x 768 x 3072 | fusion |" in report.to_markdown({}, [(case, result)])
    assert report.progress(case, result).startswith("blocks/mlp-train/bf16: 1.00x")


def test_a_model_with_dropout_compiles_once_and_is_wrong_only_if_not_finite(bench, monkeypatch):
    graphs, compile_with = [], torch.compile

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    # Inductor would take a minute, and what matters here is what Dynamo sees.
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile_with(f, backend=lambda *args: keep(*args)))
    case, bench.settings = CASES["transformers/bert-train/autocast"], replace(bench.settings, masks=False)
    bench.prepare(case.name)
    result = bench.measure()

    assert len(graphs) == 2  # one for each compiled contender
    assert set(result.device_us) == {"eager", "inductor", "fxfuse"}
    assert not result.wrong(case) and "| not measured: dropout |" in report.to_markdown({}, [(case, result)])
    bench.trial.steps["fxfuse"] = lambda: [torch.tensor(torch.nan)]
    assert bench.measure().wrong(case)


def test_loss_only_leaves_the_other_contenders_their_logits(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    plain = CASES["transformers/llama-sft-loss-only/bf16"].build("cpu", SMALL)
    plain.model.config.num_hidden_layers = 1
    ours = with_loss_only(plain, {})
    assert [each.call(each.model).logits is None for each in (ours, plain)] == [True, False]
    assert [*map(id, ours.leaves)] == [*map(id, plain.leaves)]
