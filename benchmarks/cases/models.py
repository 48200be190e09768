"""Hugging Face models at their easiest to fuse. `transformers.py` runs such models as their users do.

The weights are random. There is no dropout, padding or KV cache, and a language model returns only its loss.

`transformers` is imported only by the workers that build one, as that takes seconds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import nn

from benchmarks.case import Case, Model, Must, Size, Workload

_HEAD_WIDTH = 64


def vit(size: Size) -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    width, pixels = size(768), size(224)
    config = ViTConfig(
        hidden_size=width,
        intermediate_size=size(3072),
        num_attention_heads=width // _HEAD_WIDTH,
        image_size=pixels,
        num_labels=size(1000),
    )
    model = Model(lambda m, images: m.vit(images).logits, vit=ViTForImageClassification(config))
    return Workload(model.eval(), (torch.randn(size(64), 3, pixels, pixels),))


def gpt2(size: Size, whole_graph: bool = True) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    width, vocabulary = size(768), size(50257)
    config = GPT2Config(
        n_embd=width,
        n_head=width // _HEAD_WIDTH,
        n_layer=4,
        vocab_size=vocabulary,
        bos_token_id=0,
        eos_token_id=0,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config)
    if whole_graph:  # otherwise it logs a warning, which breaks the graph before the loss
        model.loss_type = "ForCausalLM"
    return _scoring(model, torch.randint(vocabulary, (8, size(1024))))


def llama(size: Size) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    width, vocabulary = size(2048), size(128256)
    heads = width // _HEAD_WIDTH
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=size(8192),
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 4),
        num_hidden_layers=4,
        vocab_size=vocabulary,
        use_cache=False,
    )
    return _scoring(LlamaForCausalLM(config), torch.randint(vocabulary, (4, size(2048))))


def _scoring(language_model: nn.Module, ids: torch.Tensor) -> Workload:
    # With no dropout, eval mode and train mode are the same function.
    model = Model(lambda m, ids: m.language_model(ids, labels=ids).loss, language_model=language_model)
    return Workload(model.eval(), (ids,), pieces=4)


def cases() -> Iterator[Case]:
    vit_shape, eased = "ViT-base, 64 images", "loss only, no padding, no dropout, no cache"
    gpt2_shape, llama_shape = f"4 layers, 8 x 1024; {eased}, `loss_type` set", f"4 layers, 4 x 2048; {eased}"
    rows: list[tuple[str, str, str, Callable[[Size], Workload], float, Must]] = [
        ("vit-infer", "fp32", vit_shape, vit, 2, Must(2.2)),
        # Inductor is slower than eager here, because of the attention mask's strides.
        ("vit-infer", "bf16", vit_shape, vit, 1.5, Must(1.15, over="eager")),
        ("gpt2-score", "bf16", gpt2_shape, gpt2, 3, Must(1.3)),
        ("gpt2-train", "bf16", gpt2_shape, gpt2, 6, Must(1.15)),
        ("llama-score", "bf16", llama_shape, llama, 7, Must(1.08)),
        ("llama-train", "bf16", llama_shape, llama, 14, Must(1.05)),
    ]
    for label, precision, shape, make, gib, must in rows:
        yield Case("models", label, precision, shape, make, gib, must, train=label.endswith("-train"), whole_model=True)
