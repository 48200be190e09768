import csv
import json

import pytest

from benchmarks import chart, report
from benchmarks.cases import CASES
from benchmarks.result import Result


def result(speedup, regions=1, peak=0, **more):
    times = {"eager": 200.0, "inductor": 100.0 * speedup, "fxfuse": 100.0}
    return Result(device_us=times, peak_mib={"fxfuse": peak}, regions=regions, **more)


@pytest.mark.parametrize(
    ("name", "measured", "misses"),
    [
        ("blocks/nearest/bf16", result(3.1), []),
        ("blocks/nearest/bf16", result(2.9, peak=65), ["speed", "memory"]),
        ("blocks/add-norm/bf16", result(1.31, regions=0), ["not fused"]),
        ("founding/max-center/bf16", result(0.99, regions=0), []),
        ("models/vit-infer/bf16", result(0.5), []),  # this must is over eager
        ("small/tiny-gelu/bf16", result(1, wall_us={"inductor": 40, "fxfuse": 50}), ["wall time"]),
        ("blocks/gelu/bf16", result(2, error={"eager": 3e-3, "fxfuse": 5e-3}), []),
        ("blocks/gelu/bf16", result(2, error={"eager": 3e-3, "fxfuse": 0.1}), ["wrong result"]),
        ("floor/gelu-m1-k128/bf16", result(1), None),
        ("floor/gelu-m1-k128/bf16", Result(failure="out of memory"), ["failed"]),
    ],
)
def test_musts(name, measured, misses):
    assert measured.misses(CASES[name]) == misses


def test_means_keep_algebra_apart_and_a_failure_misses_their_must():
    rows = [
        (CASES["family/sigmoid-sum/fp32"], result(2)),
        (CASES["family/scaled-softmax/fp32"], result(8)),
        (CASES["family/scale-sum/fp32"], result(50)),
    ]
    tables = report.to_markdown({"GPU": "none"}, rows)
    assert (
        "| family | fp32 | fp32 splitting | 2 | 2.00 | 4.00 | 2.00, sigmoid-sum | 3.9 over Inductor | yes |" in tables
    )
    assert "| family | fp32 | algebra | 1 | 2.00 | 50.00 |" in tables

    rows.append((CASES["family/max-pool-sum/fp32"], Result(failure="out of memory")))
    assert "| 2 of 3 | 2.00 | 4.00 | 2.00, sigmoid-sum | 3.9 over Inductor | no |" in report.to_markdown({}, rows)
    cases = json.loads(report.to_json({}, rows))["cases"]
    assert cases["family/scaled-softmax/fp32"]["speedup"] == 8
    assert cases["family/max-pool-sum/fp32"]["failure"] == "out of memory"


def test_the_gain_from_attention_masks_is_kept_apart():
    measured = result(1.5)
    measured.device_us["masks"] = 120.0
    tables = report.to_markdown({}, [(CASES["models/llama-train/bf16"], measured)])
    assert "| Speedup | Over masks |" in tables and "| 1.50 | 1.20 |" in tables


def test_the_chart_is_drawn_from_the_csv(tmp_path):
    rows = [
        (CASES["transformers/lora-train/autocast"], result(1.25)),
        (CASES["batches/bmm-fp32/fp32"], result(2.5, error={"fxfuse": 1e-6})),
        (CASES["blocks/gelu/bf16"], Result(failure="out of memory")),
    ]
    text = report.to_csv({"GPU": "none", "torch": "2"}, rows)
    lines = [(x["shape"], x["inductor_device_us"], x["fxfuse_error"]) for x in csv.DictReader(text.splitlines())]
    assert lines == [(rows[0][0].shape, "125.0", ""), (rows[1][0].shape, "250.0", "1.0e-06")]
    (tmp_path / "results.csv").write_text(text)
    chart.draw(tmp_path / "results.csv", tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert all(label in drawn for label in ("lora-train, autocast", "1.25x", "2.50x")) and "gelu" not in drawn
