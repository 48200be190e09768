"""Tiny Hugging Face models with random weights, and how a compiled one is held against eager."""

import copy

import torch
import transformers as hf

from fxfuse.debug.numerics import check_numerics, split_allowance

WIDTH, MLP, VOCABULARY = 64, 176, 523  # an odd vocabulary, as GPT-2's is
BATCH, LENGTH = 3, 24
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_SIZES = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_hidden_layers": 1, "num_attention_heads": 4}
_DECODER = {**_TOKENS, **_SIZES, "num_key_value_heads": 2, "head_dim": 16}


def gpt2():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=WIDTH, n_inner=MLP, n_layer=1, n_head=4, **_TOKENS))
    model.loss_type = "ForCausalLM"  # otherwise it logs a warning, which breaks the graph before the loss
    return model


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**_TOKENS, **_SIZES))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, num_labels=40, **_SIZES))


def t5():
    sizes = {"d_model": WIDTH, "d_ff": MLP, "d_kv": 16, "num_layers": 1, "num_heads": 4}
    # Making the cache breaks T5's graph. generate() is told to use one.
    return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, use_cache=False, **_TOKENS, **sizes))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER))


def gemma2():
    return hf.Gemma2ForCausalLM(hf.Gemma2Config(**_DECODER, query_pre_attn_scalar=16, final_logit_softcapping=3.0))


MODELS = {make.__name__: make for make in (gpt2, bert, vit, t5, llama, gemma2)}


def build(name, dtype, device):
    """The model in eval mode, and a batch for it with labels and, for text, some padding."""
    model = MODELS[name]().eval()
    with torch.no_grad():
        # As initialised, biases are zero, scales are one and activations are almost linear, which would hide mistakes.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.3)
            elif name != "t5":  # T5 does not scale its attention scores, and relies on its own initialisation
                parameter.normal_(std=WIDTH**-0.5)
    if name == "vit":
        batch = {"pixel_values": torch.randn(BATCH, 3, 32, 32).to(dtype), "labels": torch.randint(40, (BATCH,))}
    else:
        ids, mask = torch.randint(2, VOCABULARY, (BATCH, LENGTH)), torch.ones(BATCH, LENGTH, dtype=torch.int64)
        mask[0, -5:] = 0
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return model.to(device, dtype), {key: value.to(device) for key, value in batch.items()}


def check(got, run, model, batch):
    """Holds `got` to the numerics test, against `run(model, batch)` in the model's own dtype and in float64."""
    wide = copy.deepcopy(model).double()
    wide_batch = {key: value.double() if value.is_floating_point() else value for key, value in batch.items()}
    allowance = split_allowance(lambda: run(wide, wide_batch)) if model.dtype == torch.float32 else 0
    check_numerics(got, run(model, batch), run(wide, wide_batch), allowance=allowance)
