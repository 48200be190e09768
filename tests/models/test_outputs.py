"""Unmodified Hugging Face models give eager's logits, gradients and generated text."""

import huggingface_hub
import pytest
import torch
import transformers as hf

from fxfuse.explainer import Tracer
from tests.models import zoo

PRETRAINED = "distilbert/distilgpt2"
NEW_TOKENS = 5


def logits(model, batch):
    return model(**batch).logits


def gradient(model, batch):
    """One vector, because some parameters' own gradients are zero but for rounding, as a key's bias's is."""
    parts = torch.autograd.grad(model(**batch).loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def fused(tracer, graph):
    return [region for region in tracer.report.regions if region.fused and region.graph == graph]


@pytest.mark.parametrize("name", zoo.MODELS)
@torch.no_grad()
def test_logits_in_bfloat16(name, target):
    model, batch = zoo.build(name, torch.bfloat16, target.device)
    compiled, tracer = target.compile(model)
    zoo.check(logits(compiled, batch), logits, model, batch)
    assert fused(tracer, "inference")


@pytest.mark.parametrize("name", zoo.MODELS)
def test_gradients(name, target):
    model, batch = zoo.build(name, torch.float32, target.device)
    compiled, tracer = target.compile(model)
    zoo.check(gradient(compiled, batch), gradient, model, batch)
    assert fused(tracer, "forward") and fused(tracer, "backward")


@pytest.mark.parametrize("name", ["gpt2", "t5", "gemma2"])
@torch.no_grad()
def test_generate(name, target):
    """The prompt, then tokens one at a time on a growing cache, which makes the sizes dynamic."""

    def generate(model, batch):
        settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "use_cache": True}
        return model.generate(**batch, **settings, output_logits=True, return_dict_in_generate=True)

    model, batch = zoo.build(name, torch.float32, target.device)
    batch = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}  # padded on the left
    tracer = Tracer(target.options)
    model.forward = torch.compile(model.forward, backend=tracer)
    got = generate(model, batch)
    del model.forward

    assert torch.equal(got.sequences, generate(model, batch).sequences)
    zoo.check(torch.stack(got.logits), lambda *args: torch.stack(generate(*args).logits), model, batch)
    assert any(region.shape[0] == zoo.BATCH for region in fused(tracer, "inference")), "no decoding step was fused"


@pytest.mark.parametrize("name", ["bert", "llama"])
@torch.no_grad()
def test_logits_with_inductor_compiling_the_rest(name, target):
    model, batch = zoo.build(name, torch.bfloat16, target.device)
    zoo.check(logits(target.compile_with_inductor(model), batch), logits, model, batch)


def hub_answers():
    """One request. With no network, from_pretrained would keep trying for over a minute."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(PRETRAINED, "config.json"))
    except Exception:  # the type depends on the hub's HTTP client
        return False
    return True


@pytest.fixture(scope="module")
def pretrained():
    offline = not hub_answers()
    try:
        kinds = (hf.AutoModelForCausalLM, hf.AutoTokenizer)
        return [kind.from_pretrained(PRETRAINED, local_files_only=offline) for kind in kinds]
    except OSError:
        if offline:
            pytest.skip(f"{PRETRAINED} is not cached, and the Hugging Face Hub cannot be reached")
        raise


@torch.no_grad()
def test_pretrained_weights(pretrained, target):
    """Trained weights have what random ones lack: outliers, and logits far from zero."""
    model, tokenizer = pretrained
    model.to(target.device)
    batch = dict(tokenizer("One, two, three, four, five, six, seven,", return_tensors="pt").to(target.device))
    compiled, tracer = target.compile(model)
    got = logits(compiled, batch)

    zoo.check(got, logits, model, batch)
    assert tokenizer.decode(got[0, -1].argmax()) == " eight"
    assert sum("gelu_tanh" in region.ops for region in fused(tracer, "inference")) == model.config.n_layer
