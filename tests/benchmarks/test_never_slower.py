"""The random models of the never-slower benchmark, and its verdict."""

import dataclasses

import pytest
import torch

from benchmarks import never_slower
from benchmarks.draws import DTYPES, TAILS, Draw, draw
from benchmarks.never_slower import Outcome


def test_the_draws_are_seeded_and_cover_every_kind():
    draws = [draw(seed) for seed in range(300)]
    assert draws[7] == draw(7)
    assert {each.tail for each in draws} == set(TAILS) and {each.precision for each in draws} == set(DTYPES)
    assert 55 < sum(each.compiled_at is not None for each in draws) < 95
    assert 120 < sum(each.train for each in draws) < 180
    rows, widths = [each.shape[0] for each in draws], [size for each in draws for size in each.shape[1:]]
    assert (min(rows), max(rows), min(widths), max(widths)) == (2, 50000, 10, 5120)
    assert {0, 1, 8} <= {width % 64 for width in widths}


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_every_model_trains(tail):
    drawn = Draw(tail, "autocast", (6, 16, 24), train=True)
    model, inputs = drawn.model(), drawn.inputs(6)
    with drawn.mode("cpu"):
        output = model(*inputs)
    gradients = torch.autograd.grad(output, [inputs[0], model.linear.weight], torch.randn_like(output))
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


def test_a_draw_is_slower_only_past_both_limits():
    times = [(20, 21.4), (100, 102.9), (20, 21.6), (100, 103.2)]
    assert [Outcome(0, *pair, 1, 0.0).slower for pair in times] == [False, False, True, True]


@pytest.mark.parametrize(("alone", "status"), [(100.0, 0), (110.0, 1)])
def test_a_slower_draw_counts_as_it_is_timed_alone(monkeypatch, tmp_path, capsys, alone, status):
    def run(seeds, workers, file):
        outcomes = {seed: Outcome(seed, 100.0, 90.0, 1, 0.0) for seed in seeds}
        return outcomes | {1: dataclasses.replace(outcomes[1], fxfuse_us=alone if workers == 1 else 120.0)}

    monkeypatch.setattr(never_slower, "_run", run)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    assert never_slower.main(["--count", "3", "--workers", "2", "--out", str(tmp_path)]) == status
    assert f"{status} of 3 draws are slower" in capsys.readouterr().out
