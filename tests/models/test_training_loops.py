"""What a training script does around an unmodified Hugging Face model."""

import copy

import peft
import pytest
import torch
from torch._dynamo.utils import counters

from fxfuse.backend import backend
from fxfuse.debug.numerics import check_numerics, relative_error
from fxfuse.ir.extent import TILE
from tests.models import zoo

FP32, BF16 = torch.float32, torch.bfloat16


def loss_of(model, batch):
    return model(**batch, use_cache=False).loss


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradient(model, batch, loss=loss_of):
    return flat(torch.autograd.grad(loss(model, batch), [x for x in model.parameters() if x.requires_grad]))


def fused(tracer, graph, op):
    return [region for region in tracer.report.regions if region.fused and region.graph == graph and op in region.ops]


def check_gradient(target, model, batch, **options):
    compiled, tracer = target.compile(loss_of, **options)
    zoo.check(gradient(model, batch, compiled), gradient, model, batch)
    return tracer


def test_a_model_that_returns_its_logits_stores_them_once(target):
    model, batch = zoo.build("gpt2", BF16, target.device)
    compiled, tracer = target.compile(model)
    zoo.check(gradient(compiled, batch), gradient, model, batch)
    (head,) = fused(tracer, "forward", "sumexp")
    assert [value.dtype for value in head.program.results if value.extent == TILE] == [BF16]
    assert fused(tracer, "backward", "gelu_tanh_slope")


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_tied_weights_in_low_memory(target, name):
    model, batch = zoo.build(name, BF16, target.device)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    softmaxes = fused(check_gradient(target, model, batch, memory="low"), "forward", "sumexp")
    (head,) = (region for region in softmaxes if region.batch == 1)  # Gemma's attention is a batch of them
    assert "2 more matmuls" in head.reason


def test_gradient_checkpointing(target):
    model, batch = zoo.build("llama", BF16, target.device)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        tracer = check_gradient(target, model, batch)
    assert any(len(region.program.products) == 2 for region in fused(tracer, "backward", "silu"))  # recomputed


def test_lora_on_frozen_weights(target):
    model, batch = zoo.build("llama", BF16, target.device)
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "up_proj", "down_proj"], init_lora_weights=False)
    tracer = check_gradient(target, peft.get_peft_model(model, config), batch)
    assert fused(tracer, "forward", "sumexp") and fused(tracer, "backward", "sigmoid")


def steps(model, batch, loss, scaler=None, count=3):
    """How far a few steps of a fused optimizer move the weights, each step summing the gradients of two batches."""
    before, device = flat(model.parameters()), model.device.type
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, fused=True)
    scaler = scaler or torch.amp.GradScaler(device, enabled=False)
    for _ in range(count):
        for part in (batch, batch | {"labels": batch["input_ids"].flip(0)}):
            with torch.autocast(device, torch.float16, enabled=scaler.is_enabled()):
                value = loss(model, part)
            scaler.scale(value / 2).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return flat(model.parameters()) - before


@pytest.mark.parametrize("memory", ["default", "low"])
def test_accumulation_with_a_grad_scaler_and_a_fused_optimizer(target, memory):
    model, batch = zoo.build("gpt2", FP32, target.device)
    compiled, tracer = target.compile(loss_of, memory=memory)
    # The first step overflows float16 and must be skipped. The scale then falls to one that works.
    scalers = [torch.amp.GradScaler(target.device, init_scale=2.0**30, backoff_factor=2.0**-20) for _ in range(2)]
    got, eager = (steps(copy.deepcopy(model), batch, *pair) for pair in zip((compiled, loss_of), scalers, strict=True))
    exact = steps(model.double(), batch, loss_of, count=2)
    assert scalers[0].get_scale() == scalers[1].get_scale() == 2.0**10
    check_numerics(got, eager, exact)
    assert fused(tracer, "forward", "sumexp") and fused(tracer, "backward", "gelu_tanh_slope")


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["default", "low"])
def test_cuda_graphs(memory):
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 1003)).cuda()

    def loss(model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    compiled = torch.compile(
        loss, backend=backend, options={"force": True, "memory": memory, "triton.cudagraphs": True}
    )
    skips = counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # warm up, record, replay
        torch.compiler.cudagraph_mark_step_begin()
        batch = torch.randn(300, 64, device="cuda"), torch.randint(1003, (300,), device="cuda")
        assert relative_error(gradient(model, batch, compiled), gradient(model, batch, loss)) < 1e-5
        with torch.no_grad():
            model[2].weight.mul_(1.5)
    assert counters["inductor"]["cudagraph_skips"] == skips
