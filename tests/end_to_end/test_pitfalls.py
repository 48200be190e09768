"""Inputs that have broken other fusing compilers. Each test stands for one kind of fault; eager is always right."""

import math
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.data import K, M, N, linear
from tests.support.target import Target, assert_fused

BF16, INF, NAN = torch.bfloat16, math.inf, math.nan
GPU = Target("cuda", {"force": True})


def given(values, rows=3, dtype=torch.float32):
    """x, weight and bias for which every row of the layer's output is `values`."""
    bias = torch.as_tensor(values, dtype=dtype)
    return torch.ones(rows, 16, dtype=dtype), torch.zeros(len(bias), 16, dtype=dtype), bias


def assert_near(got, want, digits=6):
    """Against a value worked out by hand, element by element."""
    want = torch.as_tensor(want, dtype=got.dtype).expand(got.shape)
    torch.testing.assert_close(got.detach().cpu(), want, rtol=10.0**-digits, atol=0, equal_nan=True)


def gradients(target, function, *inputs):
    """The loss, and its gradient for each float input."""
    inputs = [x.requires_grad_() if x.is_floating_point() else x for x in target.place(*inputs)]
    compiled, tracer = target.compile(function)
    loss = compiled(*inputs)
    assert_fused(tracer.report)
    return loss, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])


# Arguments, broadcasting and promotion


def test_alpha_and_beta(target):
    ones = torch.ones(8), torch.ones(4, 16), torch.ones(16, 8)
    assert_near(target.run(lambda b, x, w: torch.addmm(b, x, w, alpha=0.25, beta=3).relu(), *ones), 7)


def test_the_dimension_of_a_softmax(target):
    assert_near(target.run(lambda x, w, b: F.linear(x, w, b).softmax(0), *given([0] * 8, rows=4)), 0.25)


def test_the_two_gelus_stay_apart(target):
    def both(x, w, b):
        y = F.linear(x, w, b)
        return F.gelu(y), F.gelu(y, approximate="tanh")

    exact, approximate = target.run(both, *given([-3] * 8))
    assert_near(exact, -0.004050, digits=3)
    assert_near(approximate, -0.003637, digits=3)


def test_an_add_that_is_no_bias(target):
    got = target.run(lambda x, a, b: x @ a + x @ b, torch.ones(8, 16), torch.ones(16, 1), torch.ones(16, 8))
    assert got.shape == (8, 8)
    assert_near(got, 32)


def test_promotion(target):
    ones = torch.ones(8, 16, dtype=BF16)
    got = target.run(lambda x, w, t: x @ w.T + t, ones, ones, torch.full((8, 8), 0.01))
    assert got.dtype == torch.float32
    assert_near(got, 16.01)


# State


def test_mutation(target):
    def model(x, w):
        y = x @ w.T
        y[:, 0] += 1
        x.zero_()
        return y.amax(1)

    x, w = target.place(torch.ones(8, 16), torch.ones(8, 16))
    assert_near(target.compile_with_inductor(model)(x, w), 17)
    assert not x.any()


def test_weights_are_never_stale(target):
    (layer,), (x,) = target.place(nn.Linear(16, 8, bias=False)), target.place(torch.ones(4, 16))
    nn.init.ones_(layer.weight)
    compiled, tracer = target.compile(lambda x: (layer(x).relu(), layer(x + 0).sum(1) / 8))

    def step():
        layer.weight.grad = -2 * layer.weight.detach()
        torch.optim.SGD(layer.parameters(), lr=1, fused=True).step()

    with torch.no_grad():
        for i, triple in enumerate(
            (lambda: None, lambda: layer.weight.mul_(3), lambda: layer.weight.data.mul_(3), step)
        ):
            triple()
            for result in compiled(x):
                assert_near(result, 16 * 3**i)
    assert_fused(tracer.report)


def test_equal_results_do_not_share_memory(target):
    first, second = target.run(lambda x, w, b: ((y := F.linear(x, w, b)).relu(), y.relu()), *given([1] * 8))
    first.zero_()
    assert_near(second, 1)


# Infinities, NaNs and ties


def test_logits_masked_but_for_the_target(target):
    bias = torch.full((50257,), -INF).index_fill(0, torch.tensor(40000), 0)
    loss = target.run(lambda x, w, b, t: F.cross_entropy(F.linear(x, w, b), t), *given(bias), torch.full((3,), 40000))
    assert_near(loss, 0)


@pytest.mark.parametrize(("fill", "logsumexp"), [(-INF, -INF), (INF, INF)])
def test_a_row_of_infinities(target, fill, logsumexp):
    def model(x, w, b):
        y = F.linear(x, w, b)
        return y.softmax(1), y.logsumexp(1), y.argmax(1), y.logsumexp((0, 1))

    for got, want in zip(target.run(model, *given([fill] * 600)), (NAN, logsumexp, 0, logsumexp), strict=True):
        assert_near(got, want)


def test_huge_logits(target):
    got = target.run(lambda x, w, b: (F.linear(x, w, b) * 1e14).softmax(1), *given([1, 2, -1]))
    assert_near(got, [0, 1, 0])


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_logits_masked_with_the_lowest_float(target, dtype):
    def model(x, w, b, mask):
        return F.linear(x, w, b).masked_fill(mask, torch.finfo(dtype).min).softmax(1)

    assert_near(target.run(model, *given([5] * 600, dtype=dtype), torch.arange(600) < 598), [0] * 598 + [0.5] * 2)


def test_nan_wins_a_max(target):
    values, indices = target.run(lambda x, w, b: F.linear(x, w, b).max(1), *given([1, NAN, 9, NAN]))
    assert_near(values, NAN)
    assert_near(indices, 1)


def test_the_first_of_ties_across_tiles(target):
    bias = torch.zeros(1000).index_fill(0, torch.tensor([5, 700]), 1)
    assert_near(target.run(lambda x, w, b: F.linear(x, w, b).argmax(1), *given(bias)), 5)


def test_a_value_minus_itself_is_not_zero(target):
    assert_near(target.run(lambda x, w, b: (y := F.linear(x, w, b)) - y, *given([1, INF])), [0, NAN])


# Rounding


def test_forward_and_backward_round_alike(target):
    x, w = torch.ones(1, 2, dtype=BF16), torch.tensor([[1, 0], [1, 2**-10]], dtype=BF16)
    assert_near(target.run(lambda x, w: (x @ w.T).argmax(1), x, w), 0)
    assert_near(gradients(target, lambda x, w: (x @ w.T).amax(), x, w)[2], 0.5)


def test_the_edge_of_a_tile_is_not_counted(target):
    got = target.run(lambda x, w, b: F.layer_norm(F.linear(x, w, b), (1536,), eps=0), *given([1, 3] * 768))
    assert_near(got, [-1, 1] * 768)


def test_a_large_mean_does_not_cancel_the_variance(target):
    got = target.run(lambda x, w, b: F.layer_norm(F.linear(x, w, b), (1536,)), *given([9999, 10001] * 768))
    assert_near(got, [-1, 1] * 768, digits=3)


def test_columns_of_very_different_scale(target):
    x, w, b = linear()
    scale = torch.logspace(-6, 6, K)
    target.check(lambda x, w, b: F.linear(x, w, b).relu(), x * scale, w / scale, b)


# Losses and their gradients


def test_logits_used_twice(target):
    def loss(x, w, b, t):
        z = F.linear(x, w, b)
        return F.cross_entropy(z, t) + z.square().sum()

    *_, bias = gradients(target, loss, *given([1, 0, 0, 0], rows=1), torch.zeros(1, dtype=torch.long))
    assert_near(bias, [1.4754, 0.1749, 0.1749, 0.1749], digits=3)


def test_a_weight_for_each_token(target):
    def loss(x, w, b, t):
        return (F.cross_entropy(F.linear(x, w, b), t, reduction="none") * t).sum()

    assert_near(gradients(target, loss, *given([0] * 4), torch.arange(3))[-1], [0.75, -0.25, -1.25, 0.75], digits=5)


@pytest.mark.parametrize(("reduction", "want"), [("mean", NAN), ("sum", 0)])
def test_every_label_ignored(target, reduction, want):
    def loss(x, w, b, t):
        return F.cross_entropy(F.linear(x, w, b), t, reduction=reduction)

    value, *grads = gradients(target, loss, *linear(m=3, n=4), torch.full((3,), -100))
    assert_near(value, want)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("label", [4, -1])
def test_a_bad_label_is_an_error(label):
    with pytest.raises(RuntimeError, match="out of bounds"):
        Target("cpu", {"executor": "reference"}).run(
            lambda x, w, b, t: F.cross_entropy(F.linear(x, w, b), t), *given([0] * 4), torch.full((3,), label)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("label", [4, -1])
def test_a_bad_label_is_an_error_on_the_gpu(label, pytestconfig):
    """In a process of its own, because a device-side assert ends the CUDA context, as it does in eager."""
    script = f"""
import torch
from tests.support.target import Target
loss = lambda x, w, t: torch.nn.functional.cross_entropy(x @ w.T, t)
Target("cuda", dict(force=True)).run(loss, torch.ones(3, 16), torch.ones(4, 16), torch.full((3,), {label})).item()
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert ran.returncode != 0
    assert "device-side assert" in ran.stderr and "index out of bounds" in ran.stdout + ran.stderr


def test_long_sums_in_half_precision(target):
    x, w = torch.ones(65536, 16, dtype=BF16), torch.zeros(4, 16, dtype=BF16)
    *_, dw = gradients(target, lambda x, w, t: F.cross_entropy(x @ w.T, t), x, w, torch.zeros(65536, dtype=torch.long))
    assert_near(dw, [[-0.75], [0.25], [0.25], [0.25]])


def test_checkpointing_still_saves_memory(target):
    def swiglu(x, a, b, c):
        return (F.silu(x @ a.T) * (x @ b.T)) @ c

    def saved_bytes(function):
        tracer = target.check(function, linear()[0], *(linear()[1] for _ in range(3)), train=True)
        saved = tracer.graphs[0].graph.output_node().all_input_nodes
        return sum(node.meta["val"].nbytes for node in saved if node.meta["val"].shape == (M, N))

    assert saved_bytes(lambda *args: checkpoint(swiglu, *args, use_reentrant=False)) == 0 < saved_bytes(swiglu)


# Shapes and layouts


def test_an_empty_batch(target):
    x, w, b = (tensor.requires_grad_() for tensor in target.place(*linear(m=0, k=16)))
    compiled, tracer = target.compile(lambda x, w, b: F.gelu(F.linear(x, w, b)))
    y = compiled(x, w, b)
    assert y.shape == (0, N)
    assert_near(torch.autograd.grad(y.sum(), w)[0], 0)
    assert all(region.reason == "the product is empty" for region in tracer.report.regions)


LAYOUTS = {
    "starts-one-element-in": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "padded-rows": lambda x: F.pad(x, (0, 14))[:, :-14],
    "every-other-column": lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
    "expanded": lambda x: x[:1].expand(x.shape),
    "swapped-axes": lambda x: x.view(6, 25, -1).transpose(0, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_and_misaligned_inputs(target, layout):
    x, w, b = linear(BF16, k=50)
    target.check(lambda x, w, b: F.gelu(F.linear(x, w, b)), LAYOUTS[layout](x), w, b)


def test_an_odd_vocabulary(target):
    inputs = *given(torch.zeros(50257), dtype=BF16), torch.tensor([0, 40000, 50256])
    loss, _, _, bias = gradients(target, lambda x, w, b, t: F.cross_entropy(F.linear(x, w, b).float(), t), *inputs)
    assert_near(loss, 10.8249, digits=5)
    assert_near(bias, torch.full((50257,), 1 / 50257).index_fill(0, inputs[-1], -1 / 3), digits=2)


# What only a GPU can show


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    y = GPU.run(lambda x, w: (x @ w.T).relu(), torch.ones(524296, 64, dtype=BF16), torch.ones(4096, 64, dtype=BF16))
    assert [bound.item() for bound in y.aminmax()] == [64, 64]


def relu_and_its_sum(x, w):
    y = (x @ w.T).relu()
    return y, y.sum(1)


@pytest.mark.gpu
def test_capture_and_replay_on_a_side_stream():
    x, w = GPU.place(torch.ones(M, K), torch.ones(N, K))
    compiled, tracer = GPU.compile(relu_and_its_sum)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert_near(compiled(x, w)[1], K * N)
    with torch.cuda.graph(graph, stream=stream):
        y, total = compiled(x, w)
    x.mul_(2)
    graph.replay()
    assert_near(y, 2 * K)
    assert_near(total, 2 * K * N)
    assert_fused(tracer.report)


@pytest.mark.gpu
def test_two_threads_on_two_streams():
    x, w, _ = GPU.place(*linear())
    compiled, tracer = GPU.compile(relu_and_its_sum)
    want, results = compiled(x, w), []
    torch.cuda.synchronize()

    def work():
        compiled(x, w)  # the kernel is this thread's first CUDA call
        with torch.cuda.stream(torch.cuda.Stream()):
            results.extend(compiled(x, w) for _ in range(20))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert len(results) == 40
    assert_fused(tracer.report)
    assert all(torch.equal(a, b) for result in results for a, b in zip(result, want, strict=True))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu():
    Target("cuda:1", GPU.options).check(relu_and_its_sum, *linear()[:2])
    assert torch.cuda.current_device() == 0
