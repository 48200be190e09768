"""Which matmuls of a real model fuse, and with what. The function that is compiled returns only the loss."""

from collections import Counter

import pytest
import torch

from fxfuse.ir.extent import TILE
from tests.models import zoo

LAYER_NORM = ["add", "mean", "rsqrt"]  # with the residual
RMS_NORM = ["add", "mul", "mean", "rsqrt"]
ROTARY = ["mul", "neg", "mul", "add"]
LOSS = ["sumexp", "pick", "sum"]

# The end of a module's path, and the ops that its region has to hold, each at least that often.
SITES = {
    "gpt2": {"attn.c_proj": LAYER_NORM, "mlp.c_fc": ["gelu_tanh"], "mlp.c_proj": LAYER_NORM, "lm_head": LOSS},
    "bert": {
        "attention.output.dense": LAYER_NORM,
        "intermediate.dense": ["gelu"],
        "0.output.dense": LAYER_NORM,
        "transform.dense": ["gelu", *LAYER_NORM],
        "predictions.decoder": LOSS,
    },
    "vit": {"o_proj": LAYER_NORM, "fc1": ["gelu"], "fc2": LAYER_NORM, "classifier": LOSS},
    "t5": {
        "SelfAttention.o": RMS_NORM,
        "EncDecAttention.o": RMS_NORM,
        "DenseReluDense.wi": ["relu"],
        "DenseReluDense.wo": RMS_NORM,
        "lm_head": LOSS,
    },
    "llama": {
        "q_proj": ROTARY,
        "k_proj": ROTARY,
        "o_proj": RMS_NORM,
        "gate_proj": ["silu", "mul"],
        "up_proj": ["silu", "mul"],
        "down_proj": RMS_NORM,
        "lm_head": LOSS,
    },
    "gemma2": {
        "q_proj": ROTARY,
        "k_proj": ROTARY,
        "o_proj": 2 * RMS_NORM,  # one norm before the residual, and one after it
        "gate_proj": ["gelu_tanh", "mul"],
        "up_proj": ["gelu_tanh", "mul"],
        "down_proj": 2 * RMS_NORM,
        "lm_head": ["tanh", *LOSS],
    },
}


def loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize("name", zoo.MODELS)
@torch.no_grad()
def test_sites_fuse_and_the_loss_is_right(name, target):
    model, batch = zoo.build(name, torch.float32, target.device)
    compiled, tracer = target.compile(loss)
    zoo.check(compiled(model, batch), loss, model, batch)

    for site, ops in SITES[name].items():
        regions = [region for region in tracer.report.regions if region.module.endswith(site)]
        assert regions, f"{site} is not in the report\n{tracer.report}"
        for region in regions:
            assert region.fused and Counter(ops) <= Counter(region.ops), f"{site} should hold {ops}\n{region}"
            if site in ("gate_proj", "up_proj"):
                assert len(region.program.products) == 2, region
            if "sumexp" in ops:
                assert TILE not in {value.extent for value in region.program.results}, "the logits are stored"
