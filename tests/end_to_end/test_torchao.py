"""The graphs that torchao emits for its 8-bit configurations."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.case import Model
from fxfuse.debug.numerics import relative_error
from tests.support.target import CPU, assert_fused

ao = pytest.importorskip("torchao.quantization")
float8 = pytest.importorskip("torchao.float8")

BF16, INT8, E4M3, E5M2 = torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2


def inference(config):
    return lambda model: ao.quantize_(model, config)


def training(recipe):
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    return lambda model: float8.convert_to_float8_training(model, config=config)


# Each with the dtypes of the kernels' operands.
CONFIGURATIONS = {
    "int8 weights": (inference(ao.Int8WeightOnlyConfig(set_inductor_config=False)), {BF16, INT8}),
    "float8 weights": (inference(ao.Float8WeightOnlyConfig(set_inductor_config=False)), {BF16, E4M3}),
    "int8": (inference(ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)), {INT8}),
    "float8": (inference(ao.Float8DynamicActivationFloat8WeightConfig(set_inductor_config=False)), {E4M3}),
    "float8 by rows": (
        inference(ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)),
        {E4M3},
    ),
    "training": (training("tensorwise"), {E4M3, E5M2}),
    "training by rows": (training("rowwise"), {E4M3}),
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_gated_mlp(on_hopper, name, monkeypatch):
    (quantise, dtypes), train = CONFIGURATIONS[name], name.startswith("training")
    if on_hopper is CPU:  # so that it emits what it would for a GPU
        monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: False)
        monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda granularity: None)
    layers = {"gate": nn.Linear(128, 256), "up": nn.Linear(128, 256), "down": nn.Linear(256, 128)}
    model = Model(lambda p, x: p.down(F.silu(p.gate(x)) * p.up(x)), **layers).bfloat16()
    model, x = on_hopper.place(model, torch.randn(4, 40, 128, dtype=BF16, requires_grad=train))
    wide = copy.deepcopy(model).double()
    quantise(model)

    def results(function, owner, x):
        with torch.set_grad_enabled(train):
            y = function(x)
            return [y, *torch.autograd.grad(y, [x, *owner.parameters()], y.detach())] if train else [y]

    def error(function):
        return max(map(relative_error, results(function, model, x), results(wide, wide, x.double())))

    compiled, tracer = on_hopper.compile(model)
    assert error(compiled) < (0.15 if on_hopper is CPU else 1.2 * error(model))  # the CPU has few 8-bit kernels
    assert_fused(tracer.report)
    regions = tracer.report.regions
    assert {x.dtype for region in regions for term in region.program.terms for x in term} == dtypes
    assert regions[1].paired and "silu" in regions[0].ops
