"""Models from transformers, peft and timm, run as their users run them.

The weights are random, and all but the sizes is left at its default, dropout and `use_cache` included. The model itself
is compiled, so the compiled code has to return all its outputs. A trunk is a model without its head.

The libraries are imported only by the workers that build a case, as that takes seconds.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import Caller, Case, Must, Size, Workload, upcast
from benchmarks.cases import models

TRUNK_VOCABULARY = 1024
_IGNORED = -100  # the label of padding


def llama_sft(size: Size) -> Workload:
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM(_llama_1b(size, layers=16, vocabulary=128256))
    ids, mask = _padded(model, 4, size(1024))
    labels = ids.masked_fill(mask == 0, _IGNORED)
    caller = passing("input_ids", "attention_mask", "labels", result="loss")
    # No token predicts a sequence's first.
    return Workload(model.train(), (ids, mask, labels), pieces=4, terms=mask.sum(1) - 1, caller=caller)


def lora_train(size: Size) -> Workload:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    trunk = AutoModel.from_config(_llama_1b(size, layers=3, vocabulary=TRUNK_VOCABULARY), dtype=torch.bfloat16)
    # By default each B starts as zeros, which would make the adapters' outputs and half their gradients zero.
    model = get_peft_model(trunk, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    return _trunk(model, 8, size(1024), trained_in=torch.bfloat16)


def qwen_train(size: Size) -> Workload:
    return _trunk(_qwen(size), 16, size(1024), trained_in=torch.float32)


def qwen_prefill(size: Size) -> Workload:
    return _trunk(_qwen(size), 32, size(512))


def llama_decode(size: Size) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    config = LlamaConfig(**_decoder(size, 4096, 14336, heads=32, head_width=128, layers=4, vocabulary=32000))
    model, length = LlamaForCausalLM(config).eval(), size(1024)
    ids, cache = torch.randint(config.vocab_size, (8, length)), StaticCache(config, max_cache_len=length)
    with torch.no_grad():
        model(ids[:, :-1], past_key_values=cache, logits_to_keep=1)

    # The cache's tensors are inputs, so that the float64 run gets its own copies of them.
    def keywords(token: Tensor, *states: Tensor) -> dict[str, Any]:
        for layer, keys, values in zip(cache.layers, states[::2], states[1::2], strict=True):
            layer.keys, layer.values = keys, values
            layer.cumulative_length.fill_(length - 1)  # each call advances it
        return {"input_ids": token, "past_key_values": cache}

    states = (tensor for layer in cache.layers for tensor in (layer.keys, layer.values))
    return Workload(model, (ids[:, -1:].clone(), *states), caller=Caller(keywords, lambda output, *_: output.logits))


def bert_train(size: Size) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    width = size(768)
    config = BertConfig(
        hidden_size=width,
        intermediate_size=size(3072),
        num_attention_heads=width // 64,
        num_hidden_layers=4,
        vocab_size=size(30522),
        problem_type="single_label_classification",  # or the first call sets it, and the second compiles again
    )
    model = BertForSequenceClassification(config)
    inputs = (*_padded(model, size(64), size(256)), torch.randint(config.num_labels, (size(64),)))
    caller = passing("input_ids", "attention_mask", "labels", result="loss", autocast=True)
    return Workload(model.train(), inputs, caller=caller)


def vit_train(size: Size) -> Workload:
    import timm

    width, pixels, classes = size(768), size(224), size(1000)
    model = timm.create_model(
        "vit_base_patch16_224", depth=4, embed_dim=width, num_heads=width // 64, img_size=pixels, num_classes=classes
    )
    inputs = (torch.randn(size(128), 3, pixels, pixels), torch.randint(classes, (size(128),)))
    caller = Caller(
        lambda images, _: {"x": images},
        lambda logits, _, labels: F.cross_entropy(upcast(logits), labels),
        autocast=True,
    )
    return Workload(model.train(), inputs, pieces=4, caller=caller)


def _decoder(
    size: Size, width: int, mlp: int, heads: int, head_width: int, layers: int, vocabulary: int
) -> dict[str, Any]:
    """The arguments of a config. All these models have 8 key heads."""
    return {
        "hidden_size": size(width),
        "intermediate_size": size(mlp),
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": size(heads * head_width) // heads,
        "num_hidden_layers": layers,
        "vocab_size": size(vocabulary),
    }


def _llama_1b(size: Size, layers: int, vocabulary: int) -> Any:
    from transformers import LlamaConfig

    sizes = _decoder(size, 2048, 8192, heads=32, head_width=64, layers=layers, vocabulary=vocabulary)
    return LlamaConfig(**sizes, tie_word_embeddings=True)


def _qwen(size: Size) -> nn.Module:
    from transformers import Qwen3Config, Qwen3Model

    sizes = _decoder(size, 1024, 3072, heads=16, head_width=128, layers=4, vocabulary=TRUNK_VOCABULARY)
    return Qwen3Model(Qwen3Config(**sizes))


def _trunk(model: Any, batch: int, length: int, trained_in: torch.dtype | None = None) -> Workload:
    """A trunk on a padded batch. To train it under autocast, give the dtype of its output as `trained_in`."""
    train = trained_in is not None
    upstream = torch.randn(batch, length, model.config.hidden_size, dtype=trained_in) if train else None
    caller = passing("input_ids", "attention_mask", result="last_hidden_state", autocast=train)
    return Workload(model.train(train), _padded(model, batch, length), upstream, pieces=4, caller=caller)


def _padded(model: Any, batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Tokens, and an attention mask whose lengths are spread evenly from 60% to 100%."""
    lengths = torch.linspace(0.6 * length, length, batch, dtype=torch.float32).round()
    return torch.randint(model.config.vocab_size, (batch, length)), (torch.arange(length) < lengths[:, None]).long()


def passing(*names: str, result: str, autocast: bool = False) -> Caller:
    """Passes the inputs under these names, and takes one field of what the model returns."""
    return Caller(
        lambda *inputs: dict(zip(names, inputs, strict=True)), lambda output, *_: getattr(output, result), autocast
    )


def cases() -> Iterator[Case]:
    infer = functools.partial(Case, "transformers", whole_model=True)
    train = functools.partial(infer, train=True)
    # Measuring it takes about 45 GiB, for the float64 run and again for the matmuls' copies, while the others are idle.
    sft = "Llama 1B, 16 layers, padded 4 x 1024"
    yield train("llama-sft", "bf16", sft, llama_sft, 18, Must(1.14))
    yield train("llama-sft-loss-only", "bf16", f"{sft}, `loss_only=True`", llama_sft, 18, loss_only=True)
    low = f'{sft}, `loss_only=True`, `memory="low"`'
    yield train("llama-sft-low", "bf16", low, llama_sft, 18, loss_only=True, low_memory=True)
    lora = "Llama 1B trunk in bf16, 3 layers, rank 16 with `init_lora_weights=False`, padded 8 x 1024"
    yield train("lora-train", "autocast", lora, lora_train, 5, Must(1.28))
    yield train("qwen-train", "autocast", "Qwen3 trunk, 4 layers, padded 16 x 1024", qwen_train, 7, Must(1.27))
    yield infer("qwen-prefill", "bf16", "Qwen3 trunk, 4 layers, padded 32 x 512", qwen_prefill, 2, Must(1.45))
    decode = "Llama 8B, 4 layers, 8 x 1, static cache of 1024 rewound to its last position"
    yield infer("llama-decode", "bf16", decode, llama_decode, 4, Must(1.3))
    bert = "BERT-base classifier, 4 layers, padded 64 x 256, `problem_type` set"
    yield train("bert-train", "autocast", bert, bert_train, 4, Must(1.10), dropout=True)
    yield train("vit-train", "autocast", "timm's ViT-B/16, 4 blocks, 128 images", vit_train, 4.5, Must(1.14))
    gpt2 = "GPT-2, 4 layers, 8 x 1024, loss only, no dropout"
    yield train("gpt2-train", "bf16", gpt2, functools.partial(models.gpt2, whole_graph=False), 8, Must(1.4))
